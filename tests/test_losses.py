"""Assignment, losses and gradients against the plain equations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain
from benchmarks.training import training_losses
from drone_ood.models.assigners.atss import ATSS
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Targets
from tests.support import needs_gpu, priors_of, random_batch, random_targets, small_model

STRIDES = (8, 16, 32, 64, 128)


def gradients(model, terms):
    names, parameters = zip(*((n, p) for n, p in model.named_parameters() if p.requires_grad), strict=True)
    return dict(zip(names, torch.autograd.grad(sum(terms.values()), parameters), strict=True))


def both_ways(model, batch, device):
    """Our loss terms and the plain ones, under the same mask noise."""
    images, targets = batch.images.to(device), Targets(*(part.to(device) for part in batch.targets))
    targets = targets._replace(boxes=targets.boxes.to(model.level_scales.dtype))
    layout = Layout.of(model.pyramid(images))
    torch.manual_seed(1)
    ours = training_losses(model, images, targets)
    torch.manual_seed(1)
    draws = [torch.rand(layout.rows, dtype=targets.boxes.dtype, device=device) for _ in range(2)]
    return ours, plain.losses(model, images, targets, [layout.unpack(d.logit(1e-7)[:, None]) for d in draws])


@pytest.mark.parametrize(
    ("head", "mask_bias"), [("dense", 0), ("ceasc", 0), ("ceasc", -2.5), ("ceasc", -30), ("ceasc", 30)]
)
def test_every_gradient_equals_that_of_the_plain_equations(head, mask_bias):
    model = small_model(f"head={head}", "width=64").double()
    for name, parameter in model.named_parameters():
        if ".mask." in name and name.endswith("bias"):
            parameter.data += mask_bias
    ours, theirs = both_ways(model, random_batch((4, 0, 7), (160, 96)), "cpu")
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-12)
    got, want = gradients(model, ours), gradients(model, theirs)
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-10)
    assert abs(mask_bias) > 3 or all(want[name].abs().max() > 1e-7 for name in want if name.startswith("head"))


def test_single_precision_gradients_on_both_paths(device):
    model = small_model("width=64", "head.depth=2").to(device)
    got, want = (gradients(model, terms) for terms in both_ways(model, random_batch(), device))
    for name in want:
        assert (got[name] - want[name]).norm() < 2e-3 * want[name].norm() + 1e-7, name


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_mixed_precision_follows_single_precision(where):
    model, batch = small_model("width=64").to(where), random_batch((6, 9), (256, 192))
    want = gradients(model, both_ways(model, batch, where)[0])
    with torch.autocast(where, torch.bfloat16):
        terms = both_ways(model, batch, where)[0]
    got = gradients(model, terms)
    flat = [torch.cat([g.flatten() for name, g in side.items() if "head" in name]) for side in (got, want)]
    assert torch.cosine_similarity(*flat, 0) > 0.95


@given(st.integers(1, 24), st.integers(1, 24), st.lists(st.integers(0, 40), min_size=1, max_size=3), st.integers(0, 99))
def test_windowed_assignment_equals_the_full_search(columns, rows, counts, seed):
    torch.manual_seed(seed)
    size = (32 * columns, 32 * rows)
    levels = [torch.empty(len(counts), 0, -(-size[1] // stride), -(-size[0] // stride)) for stride in STRIDES]
    targets = random_targets(counts, size, largest=[30, 700][seed % 2])
    assigned = ATSS()(targets, priors_of(Layout.of(levels), STRIDES))
    points = [plain.centres(level, stride) for level, stride in zip(levels, STRIDES, strict=True)]
    for image in range(len(counts)):
        want = plain.atss(targets.boxes[targets.batch_idx == image], points, STRIDES)
        assert torch.equal(assigned[image], torch.where(want >= 0, want + sum(counts[:image]), -1))


@needs_gpu
def test_assignment_never_waits_for_the_gpu():
    layout = Layout.of([torch.empty(2, 0, 256 // stride, 256 // stride, device="cuda") for stride in STRIDES])
    targets = Targets(*(part.cuda() for part in random_targets([900, 3], (256, 256))))
    priors = priors_of(layout, STRIDES)
    want = ATSS()(targets, priors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = ATSS()(targets, priors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, want)


def test_ignored_regions_get_no_class_gradient():
    model, batch = small_model("head=dense"), random_batch((0, 0), (128, 96))
    targets = batch.targets._replace(ignored=torch.tensor([[15.0, 7, 41, 25]]), ignored_batch_idx=torch.tensor([1]))
    outputs = []
    model.head.register_forward_hook(lambda _, __, result: outputs.append(result.outputs[0]))
    loss = training_losses(model, batch.images, targets)["qfl"]
    silent = torch.autograd.grad(loss, outputs)[0].abs().sum(2) == 0
    want = torch.zeros(2, 12, 16, dtype=torch.bool)
    want[1, 1:4, 2:6] = True
    assert torch.equal(silent[:, : 12 * 16].view(2, 12, 16), want)


@pytest.mark.parametrize("head", ["dense", "ceasc"])
@pytest.mark.parametrize("counts", [(0,), (0, 0), (900, 1)])
def test_awkward_batches_give_finite_gradients(head, counts):
    model, batch = small_model(f"head={head}"), random_batch(counts, (128, 128))
    assert all(
        g.isfinite().all() for g in gradients(model, training_losses(model, batch.images, batch.targets)).values()
    )
