"""Augmentation, ordering and batching."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from drone_ood.data.augment import Augment
from drone_ood.data.images import Resize
from drone_ood.data.loading import TrainBatchSampler, evaluation_batches, make_loader
from drone_ood.data.readers.demo import DemoScenes
from drone_ood.data.samples import DetectionDataset, Sample, SampleKey
from drone_ood.structures import Record


def grey_record(size, boxes=(), ignored=()):
    pixels = np.random.default_rng(0).integers(90, 110, (size[1], size[0], 3), np.uint8)
    boxes, ignored = (np.array(rows, np.float32).reshape(-1, 4) for rows in (boxes, ignored))
    return Record("x", pixels, size, boxes, np.arange(len(boxes)), ignored, np.full(len(ignored), -1))


def epochs(seed, workers, rank=0):
    batches = DetectionDataset([grey_record((320, 256))] * 8, Resize(320), Augment("paper", crop=32))
    order = TrainBatchSampler([(96, 64)] * 8, 2, 1, seed, rank, ranks=2)
    loader, images = make_loader(batches, order, workers, torch.device("cpu")), []
    for epoch in range(2):
        order.set_epoch(epoch)
        images += [batch.images.numpy().tobytes() for batch in loader]
    return images


def test_augmentation_differs_across_workers_ranks_and_epochs_and_repeats_for_a_seed():
    first = epochs(0, workers=2)
    assert len({*first, *epochs(0, workers=0, rank=1), *epochs(1, workers=0)}) == 24
    assert first == epochs(0, workers=0)


@given(st.integers(0, 2**32 - 1), st.sampled_from([None, 64]))
def test_boxes_move_with_their_pixels(seed, crop):
    pixels = np.zeros((128, 160, 3), np.uint8)
    pixels[50:70, 60:90] = 255
    boxes = np.array([[60, 50, 90, 70], [10, 10, 20, 10], [60, 50, 90, 70]], np.float32)
    result = Augment("paper", crop)(Sample(pixels, boxes, np.array([7, 8, -1])), Resize(None), seed)
    assume(crop is None or 7 in result.labels)
    assert result.labels.tolist() == [7, -1]
    rows, columns = np.nonzero(result.pixels.min(2) > 215)
    extent = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert (extent[:2] > result.boxes[:, :2] - 2).all() and (extent[2:] < result.boxes[:, 2:] + 2).all()
    assert crop or np.abs(extent - result.boxes).max() < 4


def test_a_batch_is_fitted_padded_and_scaled():
    records = [grey_record((2000, 1500), [[300, 150, 600, 450]]), grey_record((960, 540), [], [[0, 0, 96, 54]])]
    batch = DetectionDataset(records, Resize([1333, 800]))[[SampleKey(0), SampleKey(1)]]
    assert batch.images.shape == (2, 3, 800, 1344) and batch.sizes.tolist() == [[1067, 800], [1333, 750]]
    torch.testing.assert_close(batch.targets.boxes * batch.scales[0].repeat(2), torch.tensor([[300.0, 150, 600, 450]]))
    assert (batch.targets.batch_idx.tolist(), batch.targets.ignored_batch_idx.tolist()) == ([0], [1])
    assert batch.images[0, :, 799, 1067].tolist() == batch.images[1, :, 750, 0].tolist() == [124, 116, 104]


@given(st.lists(st.sampled_from([(64, 32), (32, 64), (64, 64)]), min_size=1, max_size=40), st.integers(1, 6))
def test_orders_cover_every_image(shapes, batch_size):
    training = TrainBatchSampler(shapes, batch_size, repeats=2, seed=0)
    batches = list(training)
    assert len(batches) == len(training) and {len(batch) for batch in batches} == {batch_size}
    assert np.bincount([pick.position for batch in batches for pick in batch], minlength=len(shapes)).min() >= 2
    assert sum(len({shapes[pick.position] for pick in batch}) > 1 for batch in batches) <= 4

    scoring = evaluation_batches([grey_record(shape) for shape in shapes], Resize(64), batch_size)
    assert sorted(pick.position for batch in scoring for pick in batch) == list(range(len(shapes)))
    assert all(len({shapes[pick.position] for pick in batch}) == 1 for batch in scoring)


def test_demo_scenes_have_every_class_every_light_and_empty_ground():
    source = DemoScenes(None, {"train": 60, "val": 60})
    train, val = source.read("train"), source.read("val")
    assert set(np.concatenate([record.labels for record in train])) == set(range(len(source.class_names)))
    assert any(len(record.boxes) == 0 for record in train)
    light = {
        name: np.mean([r.image.mean() for r in train.take(train.attributes["time"] == name)])
        for name in ("day", "dusk", "night")
    }
    assert light["day"] > light["dusk"] > light["night"]
    assert not {record.image.tobytes() for record in train} & {record.image.tobytes() for record in val}
    assert train[5].image == pytest.approx(source.read("train")[5].image)


@pytest.mark.parametrize(("room", "kept"), [(0, 0), (2.5, 2), (9, 4)])
def test_workers_share_the_images_that_fit_the_cache(tmp_path, room, kept):
    files = [tmp_path / f"{at}.png" for at in range(4)]
    for at, file in enumerate(files):
        Image.new("RGB", (32, 32), (at,) * 3).save(file)
    records = [Record(file.stem, file, (32, 32), np.zeros((0, 4)), np.zeros(0, np.int64)) for file in files]
    batches = DetectionDataset(records, Resize(None), cache_gb=room * 32 * 32 * 3 / 1e9)
    loader = make_loader(batches, [[SampleKey(at)] for at in range(4)], 2, torch.device("cpu"))
    for file in files:
        Image.new("RGB", (32, 32), (99,) * 3).save(file)
    assert [int(batch.images.max()) for batch in loader] == [*range(kept), *[99] * (4 - kept)]
