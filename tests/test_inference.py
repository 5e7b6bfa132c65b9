"""Folding, decoding, NMS and graphs against unoptimised equivalents."""

import pytest
import timm
import torch
from torchvision.ops import batched_nms, box_iou

from benchmarks import plain, subjects
from drone_ood.errors import InputError
from drone_ood.inference.fusion import fuse
from drone_ood.inference.runtimes.pytorch import TorchPredictor, optimise
from drone_ood.models.build import build_model
from drone_ood.models.detectors.nms import suppress
from drone_ood.models.necks.folded_fpn import FoldedFPN
from drone_ood.models.necks.fpn import FPN
from drone_ood.profiling import calibration
from drone_ood.profiling.cost import count_gmac
from drone_ood.sparse import backend
from tests.support import needs_gpu, random_batch, random_targets, randomise, small_model

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize("levels", [1, 2, 5])
@pytest.mark.parametrize(("channels", "top"), [((4, 6, 8), (3, 5)), ((3, 4, 6, 8), (1, 1)), ((5,), (2, 2))])
@torch.no_grad()
def test_folded_fpn_equals_the_fpn(channels, top, levels):
    fpn = randomise(FPN(channels, 16, [8 << at for at in range(levels)], extras="input")).double()
    scales = [2**at for at in reversed(range(len(channels)))]
    features = [torch.randn(2, c, top[0] * s, top[1] * s).double() for c, s in zip(channels, scales, strict=True)]
    torch.testing.assert_close(FoldedFPN(fpn)(features), fpn(features))


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_050", "test_efficientnet", "resnetv2_18", "test_convnext"])
@torch.no_grad()
def test_folded_backbone_equals_the_backbone(name):
    body, x = randomise(timm.create_model(name, features_only=True)).double().eval(), torch.randn(2, 3, 64, 96).double()
    want = body(x)
    fused = fuse(body)
    torch.testing.assert_close(list(fused(x)), want)
    assert name == "resnetv2_18" or not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())


@pytest.mark.parametrize(("count", "limit"), [(1, 5), (130, 500), (700, 150), (700, 500)])
def test_nms_equals_torchvision(device, count, limit):
    boxes = random_targets([count * 2], (90, 90)).boxes.view(2, count, 4)
    scores = torch.rand(2, count).sort(descending=True).values
    rows = torch.cat([boxes, scores[..., None], torch.randint(3, (2, count, 1))], 2)
    for image, got in zip(rows, suppress(rows.to(device), 0.1, 0.5, limit).cpu(), strict=True):
        image = image[image[:, 4] > 0.1]
        want = image[batched_nms(image[:, :4], image[:, 4], image[:, 5], 0.5)[:limit]]
        assert torch.equal(got[: len(want)], want) and not got[len(want) :].any()


def test_predictor_finds_what_plain_decoding_finds():
    model, batch = small_model("head=dense", "width=256").eval(), random_batch(size=(160, 96))
    calibration.set_candidates(model, batch.images, 150)
    predictor = TorchPredictor(model, CPU)
    assert isinstance(predictor.model.neck, FoldedFPN)
    scaled = batch._replace(scales=torch.tensor([[2.0, 3.0]] * 2))
    for found, want in zip(predictor(scaled), plain.detect(model, batch.images), strict=True):
        assert len(want) > 5
        torch.testing.assert_close(found.detections.boxes, want[:, :4] * torch.tensor([2, 3, 2, 3]), atol=0.02, rtol=0)
        torch.testing.assert_close(found.detections.scores, want[:, 4])
        assert torch.equal(found.detections.labels, want[:, 5].long())


def test_a_predictor_made_under_autocast_keeps_full_precision():
    model, batch = small_model("width=256", "detector.min_score=0"), random_batch()
    with torch.autocast("cpu", torch.bfloat16):
        inside = TorchPredictor(model, CPU)(batch)
    torch.testing.assert_close(inside, TorchPredictor(model, CPU)(batch), atol=0, rtol=0)


def test_an_inactive_box_branch_yields_no_detection():
    model, batch = small_model("detector.min_score=0").eval(), random_batch()
    model.head.tower(0).mask.bias.data.fill_(1e4)
    assert all(len(found.detections.scores) for found in TorchPredictor(model, CPU)(batch))
    model.head.tower(1).mask.bias.data.fill_(-1e4)
    assert not any(len(found.detections.scores) for found in TorchPredictor(model, CPU)(batch))


def test_boxes_stay_inside_the_unpadded_image():
    batch = random_batch()._replace(sizes=torch.tensor([[70.0, 40], [96, 64]]))
    found = TorchPredictor(small_model("detector.min_score=0"), CPU)(batch)
    assert [result.detections.boxes[:, 2:].amax(0).tolist() for result in found] == [[70, 40], [96, 64]]


def test_an_unpadded_input_is_refused():
    with pytest.raises(InputError, match="100x64 must be padded"):
        small_model().pyramid(torch.zeros(1, 3, 64, 100))


@pytest.mark.parametrize(
    ("detector", "published"), [("gfl", 524.95), ("retinanet", 529.81), ("fsaf", 518.25), ("faster_rcnn", 322.25)]
)
def test_dense_costs_match_the_paper(detector, published):
    model = build_model(subjects.config("head=dense", f"detector={detector}"), 10, download=False)
    assert count_gmac(model, subjects.scenes(1)) == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_counted_cost_follows_the_masks(share):
    model, batch = small_model("width=128").eval(), random_batch((1,), (256, 256))
    twin = calibration.dense_twin(model)
    calibration.set_active(model, batch.images, share)
    positions, towers = 32**2 + 16**2 + 8**2 + 4**2 + 2**2, 9 * 128 * (8 * 128 + 3 + 68)
    want = positions * (2 * 128 * (128 + 16) - (1 - share) * towers) / 1e9
    assert count_gmac(model, batch) - count_gmac(twin, batch) == pytest.approx(want, rel=0.01)


def assert_same_detections(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert len(theirs.detections.scores) > 5
        assert (box_iou(theirs.detections.boxes, ours.detections.boxes).amax(1) > 0.98).float().mean() > 0.9


def busy_model(batch):
    model = small_model("width=256", "backbone=resnet18").eval()
    calibration.set_active(model, batch.images, 0.4)
    calibration.set_candidates(model, batch.images, 200)
    return model


@needs_gpu
def test_graph_replays_follow_their_input_and_stay_bounded():
    batches = [random_batch(size=(128 + 32 * at, 128)) for at in range(12) for _ in range(3)]
    model = busy_model(batches[0])
    on_gpu, on_cpu = TorchPredictor(model, GPU, half=False), TorchPredictor(model, CPU)
    for batch in [*batches, *batches[::-1]]:
        assert_same_detections(on_gpu(batch), on_cpu(batch))
    assert len(on_gpu.graphs.entries) == 8 and all(on_gpu.graphs.entries.values())


@needs_gpu
def test_a_gpu_without_triton_gathers(monkeypatch):
    monkeypatch.setattr(backend, "has_kernels", lambda _: False)
    batch = random_batch(size=(160, 128))
    model = busy_model(batch)
    assert_same_detections(TorchPredictor(model, GPU, half=False)(batch), TorchPredictor(model, CPU)(batch))


@needs_gpu
@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "mobilenetv2_100"])
@torch.no_grad()
def test_half_precision_pyramid(backbone):
    model = small_model("width=512", f"backbone.name={backbone}").cuda().eval()
    images = random_batch(size=(320, 256)).images.cuda()
    for got, want in zip(optimise(model, GPU, half=True).pyramid(images), model.pyramid(images), strict=True):
        assert got.dtype == torch.float16 and (got - want).norm() < 0.01 * want.norm()
