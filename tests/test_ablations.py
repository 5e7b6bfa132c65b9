"""Every ablation of the sparse head, and QueryDet's cascade, against masked dense forms."""

import pytest
import torch
import torch.nn.functional as F

from drone_ood.models.heads.base import Branch
from drone_ood.models.heads.ceasc import RESIDUALS, CEASCHead
from drone_ood.models.heads.contexts import CONTEXTS, CrissCross
from drone_ood.models.heads.masks import FixedRatio, GlobalAMM, LayerwiseAMM
from drone_ood.models.heads.norms import NORMS
from drone_ood.models.heads.querydet import QueryDetHead
from drone_ood.sparse.layout import Layout
from tests.support import randomise
from tests.test_sparse_head import assert_near, by_position, unlike_images

ABLATIONS = [
    *({"norm": name} for name in NORMS),
    *({"context": name} for name in CONTEXTS if name != "pointwise"),
    *({"residual": name} for name in RESIDUALS if name != "global"),
    {"norm": "gn", "residual": "none"},
]
SHAPES = [(7, 9), (4, 5)]


def statistics(name, norm, fulls, masks, contexts, training):
    """Each level's mean and variance, as maps that broadcast."""

    def over(values, groups, correction=0):
        variance, mean = torch.var_mean(values.reshape(groups, -1), 1, correction=correction)
        return [x.repeat_interleave(len(values) // groups)[:, None, None] for x in (mean, variance)]

    if name == "bn":
        active = torch.cat([f.transpose(0, 1)[:, m[:, 0] > 0] for f, m in zip(fulls, masks, strict=True)], 1)
        return [over(active, len(active)) if training else norm.running[..., None, None]] * len(fulls)
    levels = []
    for full, mask, context in zip(fulls, masks, contexts, strict=True):
        if name == "ce_gn":
            images = [over(image, 32, correction=1) for image in context]
        else:
            groups = 32 if name == "gn" else full.shape[1]
            images = [over(image[:, m[0] > 0], groups) for image, m in zip(full, mask, strict=True)]
        levels.append([torch.stack(part) for part in zip(*images, strict=True)])
    return levels


def masked_dense(tower, levels, masks, norm="ce_gn", residual="global", context=None):
    contexts = [tower.context.level(x, mask) for x, mask in zip(levels, masks, strict=True)]
    added = {"global": contexts, "focal": levels, "none": [0] * len(levels)}[residual]
    for conv, layer in zip(tower.convs, tower.norms, strict=True):
        fulls = [conv(x) for x in levels]
        if norm != "none":
            moments = statistics(norm, layer, fulls, masks, contexts, tower.training)
            fulls = [(x - mean) / (variance + 1e-5).sqrt() for x, (mean, variance) in zip(fulls, moments, strict=True)]
            fulls = [x * layer.weight[:, None, None] + layer.bias[:, None, None] for x in fulls]
        levels = [F.relu(mask * x + extra) for mask, x, extra in zip(masks, fulls, added, strict=True)]
    return by_position([mask * (tower.predictor(x) + 5) - 5 for x, mask in zip(levels, masks, strict=True)])


def ablated(options):
    head = CEASCHead(64, [Branch("class", 3, inactive=-5.0)], depth=2, **options)
    if options.get("norm") != "none":
        return randomise(head)
    randomise(head.tower(0).convs)
    return head


@pytest.mark.parametrize("options", ABLATIONS, ids=str)
@torch.no_grad()
def test_sparse_inference_equals_the_masked_dense_form(device, options):
    head, levels = ablated(options).to(device).eval(), unlike_images(64, SHAPES, device=device)
    masks = [(head.tower(0).mask(x) >= 0).float() for x in levels]
    assert_near(head(levels).outputs[0], masked_dense(head.tower(0), levels, masks, **options))


@pytest.mark.parametrize("options", ABLATIONS, ids=str)
def test_sparse_gradients_equal_those_of_the_masked_dense_form(options):
    head, levels = ablated(options).double(), [x.double().requires_grad_() for x in unlike_images(64, SHAPES)]
    layout, tower = Layout.of(levels), head.tower(0)
    torch.manual_seed(1)
    ours = head(levels).outputs[0]
    torch.manual_seed(1)
    noise = layout.unpack(torch.rand(layout.rows, dtype=torch.float64).logit(1e-7)[:, None])
    soft = [(head.tower(0).mask(x) + draw).sigmoid() for x, draw in zip(levels, noise, strict=True)]
    theirs = masked_dense(tower, levels, [(p >= 0.5) + (p - p.detach()) for p in soft], **options)
    inputs, weights = [*levels, *(p for p in head.parameters() if p.requires_grad)], torch.randn_like(ours)
    got, want = (torch.autograd.grad((output * weights).sum(), inputs) for output in (ours, theirs))
    torch.testing.assert_close(got, want)


def test_criss_cross_reads_only_its_row_and_column():
    context, x = randomise(CrissCross(16)), torch.randn(1, 16, 5, 6, requires_grad=True)
    reach = torch.autograd.grad(context.level(x, None)[0, :, 2, 3].sum(), x)[0].abs().sum((0, 1)) > 0
    assert torch.equal(reach, (torch.arange(5)[:, None] == 2) | (torch.arange(6) == 3))


@pytest.mark.parametrize(
    ("target", "want"), [(LayerwiseAMM(), [0.25, 1]), (GlobalAMM(), [0.4, 0.4]), (FixedRatio(0.9), [0.1, 0.1])]
)
def test_mask_targets(target, want):
    layout = Layout.of([torch.empty(1, 0, 2, 2), torch.empty(1, 0, 1, 1)])
    assert target(torch.tensor([[1.0, 0, 0, 0, 1]]), layout).tolist() == pytest.approx(want)


@torch.no_grad()
def test_querydet_cascade_equals_its_masked_dense_form(device):
    head = QueryDetHead(32, [Branch("class", 3, inactive=-5.0)], depth=2, sparse_levels=2, margin=1)
    head, levels = randomise(head).to(device).eval(), unlike_images(32, [(23, 18), (12, 9), (6, 5)], device=device)
    head.query.predictor.bias -= head.query(levels[2:]).quantile(0.9) + 1.73

    def run(tower, x, mask):
        for conv in tower.convs:
            x = F.relu(conv(x)) * mask
        return torch.where(mask, tower.predictor(x), tower.inactive[:, None, None])

    masks = [torch.ones_like(levels[2][:, :1], dtype=torch.bool)]
    for fine, coarse in ((levels[1], levels[2]), (levels[0], levels[1])):
        asked = (run(head.query, coarse, masks[0]).sigmoid() > 0.15).repeat_interleave(2, 2).repeat_interleave(2, 3)
        masks.insert(0, F.max_pool2d(asked[..., : fine.shape[2], : fine.shape[3]].float(), 3, 1, 1) > 0)
    result = head(levels)
    assert 0 < masks[1].float().mean() < 1 and torch.equal(result.masks[0], by_position(masks)[..., 0])
    assert_near(result.outputs[0], by_position([run(head.tower(0), *pair) for pair in zip(levels, masks, strict=True)]))
