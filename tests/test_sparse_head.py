"""The packed sparse head against the masked dense equations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain
from drone_ood.models.heads.base import Branch
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.dense import DenseHead
from drone_ood.sparse import conv
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import group_moments
from tests.support import needs_gpu, randomise

ODD_SHAPES = [(9, 13), (5, 7), (1, 2)]


def make_head(width, classes=3, depth=2, kind=CEASCHead):
    return randomise(kind(width, [Branch("class", classes, inactive=-5.0), Branch("box", 68)], depth=depth)).eval()


def unlike_images(width, shapes, batch=2, device="cpu"):
    contrast = torch.arange(1.0, batch + 1)[:, None, None, None]
    return [(torch.randn(batch, width, *shape) * contrast + contrast / 4).to(device) for shape in shapes]


def by_position(maps):
    return torch.cat([x.flatten(2) for x in maps], 2).transpose(1, 2)


def assert_near(got, want, tolerance=1e-4):
    torch.testing.assert_close(got.to(want.dtype), want, rtol=tolerance, atol=tolerance * float(want.abs().max()))


@torch.no_grad()
def assert_matches_equations(head, levels):
    result = head(levels)
    for tower, output, kept in zip(head.towers, result.outputs, result.masks, strict=True):
        masks = [(tower.mask(x) >= 0).float() for x in levels]
        assert torch.equal(kept, by_position(masks)[..., 0].bool())
        assert_near(
            output, by_position([plain.masked_tower(tower, *pair)[0] for pair in zip(levels, masks, strict=True)])
        )
    return result.masks.float().mean()


@pytest.mark.parametrize(("width", "classes"), [(64, 1), (96, 10), (100, 3), (128, 200), (256, 80), (512, 10)])
def test_sparse_outputs_equal_the_equations(device, width, classes):
    head = make_head(width, classes, depth=4 if width == 64 else 2).to(device)
    assert 0.1 < assert_matches_equations(head, unlike_images(width, [(5, 7), (3, 4), (1, 2)], device=device)) < 0.9


@pytest.mark.parametrize(("bias", "share"), [(-1e4, 0), (1e4, 1)])
def test_empty_and_full_masks(device, bias, share):
    head = make_head(64).to(device)
    for tower in head.towers:
        tower.mask.bias.data.fill_(bias)
    assert assert_matches_equations(head, unlike_images(64, ODD_SHAPES, device=device)) == share


@pytest.mark.parametrize("dense", [False, True])
def test_dense_fallback_changes_no_result(device, monkeypatch, dense):
    monkeypatch.setattr(conv, "break_even", lambda *_: 0 if dense else 1)
    monkeypatch.setattr(conv, "_PATCH_VALUES", 20_000)
    head = make_head(64).to(device)
    head.crowded = dense
    assert 0 < assert_matches_equations(head, unlike_images(64, ODD_SHAPES, batch=3, device=device)) < 1


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4), st.integers(1, 3))
def test_any_pyramid_shape(shapes, batch):
    torch.manual_seed(0)
    assert 0 <= assert_matches_equations(make_head(64), unlike_images(64, shapes, batch)) <= 1


@torch.no_grad()
def test_dense_head_equals_the_equations(device):
    head, levels = make_head(96, kind=DenseHead).to(device), unlike_images(96, ODD_SHAPES, device=device)
    for tower, output in zip(head.towers, head(levels).outputs, strict=True):
        assert_near(output, by_position([plain.dense_tower(tower, x) for x in levels]))


def test_moments_keep_their_precision_at_a_large_mean(device):
    levels = [torch.randn(1, 8, 130, 131, device=device) + 3000, torch.randn(1, 8, 2, 3, device=device) - 50]
    layout = Layout.of(levels)
    moments = group_moments(layout.pack(levels), layout, torch.nn.GroupNorm(2, 8), correction=1)
    for at, level in enumerate(levels):
        variance, mean = torch.var_mean(level.double().view(2, -1), 1)
        assert_near(moments.mean[at, ::4], mean, 1e-6)
        assert_near(moments.rstd[at, ::4], (variance + 1e-5).rsqrt())


def test_a_shape_first_seen_under_inference_mode_can_train():
    head, levels = make_head(64), unlike_images(64, [(11, 3)])
    with torch.inference_mode():
        head(levels)
    head.train()(levels).outputs[0].sum().backward()
    assert head.tower(0).mask.weight.grad.abs().sum() > 0


@needs_gpu
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
@torch.no_grad()
def test_half_precision_at_the_papers_size(batch, dtype, tolerance):
    shapes = [(100, 168), (50, 84), (25, 42), (13, 21), (7, 11)]
    head, levels = make_head(512, 10, depth=4).cuda(), unlike_images(512, shapes, batch, "cuda")
    with torch.autocast("cuda", dtype):
        result, again = head(levels), head(levels)
    for tower, output, repeat, kept in zip(head.towers, result.outputs, again.outputs, result.masks, strict=True):
        masks = [
            part.view(batch, 1, *s)
            for part, s in zip(kept.float().split([h * w for h, w in shapes], 1), shapes, strict=True)
        ]
        want = by_position([plain.masked_tower(tower, *pair)[0] for pair in zip(levels, masks, strict=True)])
        assert_near(output, want, tolerance)
        assert torch.equal(output, repeat)
