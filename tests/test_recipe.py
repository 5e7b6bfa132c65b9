"""The parts of the shipped model's recipe, the shipped model, and fine-tuning from it."""

import socket

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

import drone_ood
from benchmarks import plain
from benchmarks.subjects import config
from drone_ood.api.run_folder import RunFolder
from drone_ood.data.images import Resize
from drone_ood.data.index import IndexBuilder
from drone_ood.data.samples import Sample
from drone_ood.data.zoom import ZoomCrop
from drone_ood.models.assigners.tal import TaskAligned
from drone_ood.models.backbones.features import DepthwiseConv
from drone_ood.models.detectors.gfl import distribution_focal_loss
from drone_ood.sparse.layout import Layout
from drone_ood.training.auto import suitable_settings
from drone_ood.training.muon import Muon
from drone_ood.training.transfer import transfer_weights
from tests.support import priors_of, random_targets, read_json, rebuild, run, small_model, write_image, write_text

STRIDES = (8, 16, 32)


def pyramid(batch, size):
    return [torch.empty(batch, 0, size[1] // stride, size[0] // stride) for stride in STRIDES]


@given(st.integers(0, 999))
def test_task_aligned_assignment_equals_a_search_of_every_position(seed):
    torch.manual_seed(seed)
    levels, targets = pyramid(1, (160, 128)), random_targets([12], (160, 128), largest=120)
    priors, points = (
        priors_of(Layout.of(levels), STRIDES),
        [plain.centres(*pair) for pair in zip(levels, STRIDES, strict=True)],
    )
    scores, corners = torch.rand(420, 3), torch.cat(points) - 30 * torch.rand(420, 2)
    boxes = torch.cat([corners, torch.cat(points) + 30 * torch.rand(420, 2)], 1)
    matched, quality = TaskAligned(topk=4).refine(targets, priors, lambda _, at, label: (scores[at, label], boxes[at]))

    iou, chosen = box_iou(targets.boxes, boxes), torch.zeros(12, 420, dtype=torch.bool)
    alignment = scores.T[targets.labels].double() ** 0.5 * iou.double() ** 6
    for gt_idx, box in enumerate(targets.boxes):
        centre, sides, start, own = (box[:2] + box[2:]) / 2, box[2:] - box[:2], 0, []
        for stride, level in zip(STRIDES, points, strict=True):
            if (stride == 8 or sides.max() >= 3 * stride) and (stride == 32 or sides.max() < 12 * stride):
                near = (level - centre).norm(dim=1).topk(9, largest=False).indices
                own += (near[((level[near] - centre).abs() <= sides.clamp(min=16) / 2).all(1)] + start).tolist()
            start += len(level)
        assert (TaskAligned()(targets, priors)[0, own] >= 0).all()
        chosen[gt_idx, sorted(own, key=lambda at: -alignment[gt_idx, at])[:4]] = True
    best, want = torch.where(chosen, iou, -1).max(0)
    clear = best > 0.01  # without overlap, every candidate ties
    assert torch.equal(matched[0, clear], want[clear])
    for gt_idx in want[clear].unique():
        own = matched[0] == gt_idx
        target = alignment[gt_idx, own] / alignment[gt_idx, own].max() * iou[gt_idx, own].max()
        torch.testing.assert_close(quality[0, own], target.float(), atol=1e-4, rtol=1e-3)


def test_a_box_between_the_positions_still_gets_positives():
    targets = random_targets([1], (64, 64))._replace(boxes=torch.tensor([[18.0, 17, 21, 23]]))
    assert (TaskAligned()(targets, priors_of(Layout.of(pyramid(1, (64, 64))), STRIDES)) == 0).sum() == 4


@given(st.floats(-1, 19.9))
def test_the_best_distribution_over_fine_bins_has_the_distance_as_its_mean(distance):
    bins, logits = small_model("detector.bins=fine", "head.depth=1").bins, torch.zeros(17, requires_grad=True)
    target = 1 / 17 - torch.autograd.grad(distribution_focal_loss(logits, torch.tensor(distance), bins), logits)[0]
    assert (target * bins).sum().item() == pytest.approx(distance, abs=1e-4) and (target > 1e-5).sum() <= 2


def test_muon_follows_pytorchs_muon_and_adamw():
    ours = [torch.randn(32, 40, 3, 3), torch.randn(32)]
    theirs = [ours[0].movedim(1, -1).flatten(1).clone(), ours[1].clone()]
    optimizers = [
        Muon(ours, 0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:1], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.01, weight_decay=0.1),
    ]
    for _ in range(3):
        ours[0].grad, ours[1].grad = torch.randn(32, 40, 3, 3), torch.randn(32)
        theirs[0].grad, theirs[1].grad = ours[0].grad.movedim(1, -1).flatten(1).clone(), ours[1].grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([ours[0].movedim(1, -1).flatten(1), ours[1]], theirs, atol=5e-4, rtol=0)


def test_a_depthwise_convolution_keeps_single_precision_on_a_cpu():
    conv, x = DepthwiseConv(8, 8, 5, groups=8), torch.randn(1, 8, 9, 9).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        inside = conv(x)
    assert torch.equal(inside, conv(x.float()).bfloat16())


@given(st.integers(0, 2**32 - 1))
def test_zoomed_boxes_move_with_their_pixels(seed):
    pixels = np.zeros((300, 400, 3), np.uint8)
    pixels[100:140, 200:260] = 255
    sample = Sample(pixels, np.array([[200.0, 100, 260, 140]]), np.array([0]))
    result = ZoomCrop(96, np.ones(1)).cut(sample, Resize(200), np.random.default_rng(seed))
    rows, columns = np.nonzero(result.pixels.min(2) > 200)
    assert result.pixels.shape == (96, 96, 3)
    if len(result.boxes) and len(rows):
        assert np.abs(result.boxes[0] - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() < 1.6


def test_zoomed_crops_favour_rare_classes():
    boxes = np.array([[50.0, 50, 70, 70], [900, 900, 920, 920]])
    sample, zoom = Sample(np.zeros((1000, 1000, 3), np.uint8), boxes, np.arange(2)), ZoomCrop(64, np.array([900, 100]))
    seen = np.concatenate([zoom.cut(sample, Resize(None), np.random.default_rng(at)).labels for at in range(600)])
    assert (seen == 1).sum() / (seen == 0).sum() == pytest.approx(3, rel=0.25)


@pytest.mark.parametrize(
    ("size", "side", "want"),
    [
        ((8000, 6000), 16, {"data.tile": 640}),
        ((4000, 3000), 100, {"data.image_size": 800}),
        ((1920, 1080), 24, {"data.image_size": 1600, "data.crop": 320}),
        ((640, 512), 8, {"data.image_size": 1280}),
        ((1280, 720), 400, {"data.image_size": 512, "data.crop": 480}),
    ],
)
def test_the_default_scale_suits_the_objects(size, side, want):
    builder = IndexBuilder()
    builder.add("a", "a.jpg", size, [[0, 0, side, side, 0, 1]])
    chosen = config("data=yolo")
    got = suitable_settings(chosen.auto, builder.finish(), chosen.data, torch.device("cpu"))
    assert want.items() <= got.items() and ("data.tile" in got) == ("data.tile" in want)


@pytest.mark.parametrize("detector", ["gfl", "retinanet", "faster_rcnn"])
def test_classes_are_carried_over_by_name(detector):
    settings = f"detector={detector}", "head=dense", "head.depth=1", "detector.min_score=0"
    source, model = (small_model(*settings, num_classes=count).eval() for count in (3, 2))
    assert transfer_weights(source, model, [], {0: 2, 1: 0}) == []
    images, sizes = torch.randint(256, (1, 3, 64, 64)), torch.tensor([[64.0, 64]])
    before, after = (each.decode(each.head(x := each.pyramid(images)), x, sizes)[0] for each in (source, model))
    best, wanted = after[after[:, 5] == 0][0], before[before[:, 5] == 2]
    assert (wanted[:, :4] - best[:4]).abs().amax(1).min() < 1e-3
    assert detector == "faster_rcnn" or best[4].item() == pytest.approx(wanted[0, 4].item())


def test_the_shipped_model_finds_real_objects_without_a_network(unpack, tmp_path, monkeypatch):
    photo = sorted(unpack("visdrone/val.tar").rglob("*.jpg"))[0]
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it opened a connection"))
    run("predict", f"source={photo}", f"run_dir={tmp_path}")
    result, rows = (
        drone_ood.load()(photo),
        np.loadtxt(f"{photo.parents[1]}/annotations/{photo.stem}.txt", delimiter=","),
    )
    assert len(result.names) == len(read_json(tmp_path / "predictions.json"))
    cars = torch.from_numpy(np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])[rows[:, 5] == 4])
    assert (box_iou(cars, torch.from_numpy(result.boxes)).amax(1) > 0.5).float().mean() > 0.6


def test_the_shipped_model_is_small_and_has_no_cap():
    shipped = RunFolder.read_model("drone_fast")
    detector = shipped.metadata.settings["detector"]
    assert shipped.path.stat().st_size < 10e6 and detector["candidates"] is detector["max_detections"] is None


def test_own_data_starts_from_the_shipped_model(tmp_path, capsys):
    write_text(tmp_path / "data/classes.txt", "cow\nTruck")
    for at, name in enumerate(("train/a", "train/b", "val/c")):
        write_image(tmp_path / f"data/images/{name}.jpg", (160, 96 + at))
        write_text(tmp_path / f"data/labels/{name}.txt", "0 0.5 0.5 0.25 0.5")
    data = "data=yolo", f"data.root={tmp_path / 'data'}"
    tuned = drone_ood.train(*data, "trainer.max_steps=1", "optimizer.lr=0", "logger=csv", f"run_dir={tmp_path / 'run'}")
    assert "Starting from drone_fast. Classes kept: Truck.\n" in capsys.readouterr().out
    before, after = (rebuild(path).head.tower(0).predictor.weight for path in ("drone_fast", tuned.dir))
    assert torch.equal(before[5], after[1]) and RunFolder(tuned.dir).read_settings()["data"]["image_size"] == 320
    assert [config(*data, other).init for other in ("init=imagenet", "recipe=paper", "backbone=tiny")] == [
        "imagenet",
        None,
        None,
    ]
