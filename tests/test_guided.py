"""The guided mask against the masked dense equations, and mask recall against counting."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain
from benchmarks.training import training_losses
from drone_ood.inference.placement import LevelMasks, coverage, place, reached
from drone_ood.inference.tiles import tile_windows
from drone_ood.metrics.masks import mask_counts, mask_scores
from drone_ood.models.heads.base import Branch
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.masks import GuidedMask
from drone_ood.structures import MaskStats
from tests.support import random_batch, randomise, read_json, run, small_model
from tests.test_sparse_head import ODD_SHAPES, assert_near, by_position, unlike_images

POSITIONS = sum(height * width for height, width in ODD_SHAPES)


def make_head(threshold=0.5, finishes_neck=False, **guidance):
    branches = [Branch("class", 3, inactive=-5.0), Branch("box", 8)]
    head = CEASCHead(64, branches, depth=2, beta=3.0, threshold=threshold, mask=GuidedMask(**guidance))
    if finishes_neck:
        head.finish_neck()
    randomise(head)
    head.tower(0).mask.bias.data.fill_(-0.5)
    return head


def as_maps(values):
    parts = values.split([height * width for height, width in ODD_SHAPES], 1)
    return [part.view(-1, 1, *shape) for part, shape in zip(parts, ODD_SHAPES, strict=True)]


def equations(head, levels, masks):
    if head.neck_output:
        levels = [head.neck_output(levels[0]).where(masks[0], levels[0]), *levels[1:]]
    return [
        by_position([plain.masked_tower(tower, x, mask.to(x.dtype))[0] for x, mask in zip(levels, masks, strict=True)])
        for tower in head.towers
    ]


@pytest.mark.parametrize(("threshold", "finishes_neck"), [(0.5, False), (0.2, True)])
@torch.no_grad()
def test_both_branches_run_under_the_one_mask(device, threshold, finishes_neck):
    head, levels = make_head(threshold, finishes_neck).eval().to(device), unlike_images(64, ODD_SHAPES, device=device)
    result, masks = head(levels), [head.tower(0).mask(x).sigmoid() >= threshold for x in levels]
    assert 0.05 < result.masks.float().mean() < 0.95
    for output, kept, want in zip(result.outputs, result.masks, equations(head, levels, masks), strict=True):
        assert torch.equal(kept, by_position(masks)[..., 0])
        assert_near(output, want)


@pytest.mark.parametrize("finishes_neck", [False, True])
def test_loss_and_every_gradient_equal_the_equations(finishes_neck):
    head = make_head(finishes_neck=finishes_neck, weight=4.0).double()
    levels = [x.double().requires_grad_() for x in unlike_images(64, ODD_SHAPES)]
    positives, ignored = torch.rand(2, 2, POSITIONS) < 0.1
    result = head(levels, positives, ignored)
    assert result.masks[:, positives].all() and not result.masks.all()

    logits = by_position([head.tower(0).mask(x) for x in levels])[..., 0]
    missed, wasted = F.softplus(-logits)[positives].sum(), F.softplus(logits)[~positives & ~ignored].sum()
    want = 3.0 * (missed + wasted / 4.0) / positives.sum()
    torch.testing.assert_close(result.losses["mask"], want)

    leaves, probes = [*levels, *head.parameters()], [torch.randn_like(output) for output in result.outputs]
    ours, theirs = (
        torch.autograd.grad(loss + sum((x * probe).sum() for x, probe in zip(outputs, probes, strict=True)), leaves)
        for loss, outputs in [
            (result.losses["mask"], result.outputs),
            (want, equations(head, levels, as_maps(result.masks[0]))),
        ]
    )
    torch.testing.assert_close(ours, theirs)


def test_training_draws_thresholds_from_the_stated_range():
    head, levels = make_head(spread=2.0), [x.repeat(200, 1, 1, 1) for x in unlike_images(64, ODD_SHAPES, batch=1)]
    logits = by_position([head.tower(0).mask(x) for x in levels])[..., 0]
    masks = head(levels, torch.zeros(200, POSITIONS)).masks[0]
    lowest_on, highest_off = logits.where(masks, torch.inf).amin(1), logits.where(~masks, -torch.inf).amax(1)
    assert (lowest_on > highest_off).all() and masks[logits >= 0].all() and not masks[logits < -2].any()
    assert lowest_on.min() < -1.5 and lowest_on.max() > -0.3


def test_a_training_step_convolves_only_active_positions():
    head, levels = make_head(spread=0.0), [x.requires_grad_() for x in unlike_images(64, [(40, 40)], batch=1)]
    head.tower(0).mask.bias.data.fill_(-1e4)

    def operations(share):
        with FlopCounterMode(display=False) as counter:
            result = head(levels, torch.arange(1600)[None] < share * 1600)
            sum(output.sum() for output in result.outputs).backward()
        return counter.get_total_flops()

    empty, tenth, full = map(operations, (0, 0.1, 1))
    assert tenth - empty == pytest.approx((full - empty) / 10) and empty < full / 10


@pytest.mark.parametrize("detector", ["gfl", "retinanet", "fsaf", "faster_rcnn"])
@pytest.mark.parametrize("counts", [(0, 0), (900, 1)])
def test_every_detector_trains_it(detector, counts):
    model, batch = small_model("mask=guided", f"detector={detector}"), random_batch(counts, (128, 128))
    with torch.autocast("cpu", torch.bfloat16):
        terms = training_losses(model, batch.images, batch.targets)
    sum(terms.values()).backward()
    assert terms["mask"] > 0 and "norm" not in terms
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


@given(st.integers(0, 1000), st.sampled_from([None, 64]))
def test_reached_objects_equal_a_search_of_every_position(seed, tile):
    random, size, strides = np.random.default_rng(seed), (160, 96), (8, 16, 64)
    points = [
        (left + x, top + y)
        for left, top, right, bottom in ([(0, 0, *size)] if tile is None else tile_windows(size, tile))
        for stride in strides
        for y in range(0, bottom - top, stride)
        for x in range(0, right - left, stride)
    ]
    masks = random.random((2, len(points))) < 0.3
    centres, sides = random.uniform(0, size, (30, 2)), random.uniform(1, 40, (30, 2))
    on = np.array(points)[masks.all(0)]
    want = (np.abs(on[:, None] - centres) <= np.maximum(sides, 8) / 2).all(2).any(0)
    levels = list(place(torch.from_numpy(masks), size, strides, tile))
    assert reached(levels, np.hstack([centres - sides / 2, centres + sides / 2])).tolist() == want.tolist()


def test_recall_counts_objects_by_size():
    boxes = np.array([[0, 0, side, side] for side in (10, 20, 30, 100)], float)
    first = mask_counts(MaskStats(0.1, np.array([True, False, False, True])), boxes)
    second = mask_counts(MaskStats(0.3, np.array([True])), boxes[:1])
    want = {"mask/active": 0.2, "mask/recall": 0.6, "mask/recall_small": 0.5, "mask/recall_large": 1.0}
    assert mask_scores(np.stack([first, second])) == pytest.approx(want)
    assert mask_scores(mask_counts(MaskStats(1.0), boxes)[None]) == {"mask/active": 1.0}


def test_the_threshold_is_a_dial_and_recall_is_given_for_each_domain(tmp_path, trained):
    scores = []
    for threshold in (0.999999, 0.5, 0.000001):
        run(
            "eval",
            f"ckpt={trained}",
            "shift=time",
            "data.scenes.val=16",
            f"head.threshold={threshold}",
            f"run_dir={tmp_path}",
        )
        scores.append(read_json(tmp_path / "metrics.json"))
    closed, usual, opened = scores
    assert closed["mask/active"] < usual["mask/active"] < opened["mask/active"]
    assert closed["mask/recall"] < usual["mask/recall"] <= opened["mask/recall"] == 1
    assert opened["domain/night/mask/recall"] == opened["ood/mask/recall_small"] == 1


@pytest.mark.parametrize("stride", [8, 32])
def test_a_drawn_position_is_centred_where_its_boxes_are_measured_from(stride):
    masks = np.zeros((1, 128 // stride, 128 // stride), bool)
    masks[0, 1, 2] = True
    lit = np.argwhere(coverage([LevelMasks(masks, stride, (0, 0, 128, 128))], (128, 128)))
    assert len(lit) == (stride // 4) ** 2 and (4 * (lit + 0.5).mean(0)).tolist() == [stride, 2 * stride]
