"""RetinaNet and Faster R-CNN against torchvision, and FSAF against worked cases."""

import pytest
import torch
from torchvision.models.detection import RetinaNet, roi_heads
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign, box_iou, roi_align

from benchmarks.training import training_losses
from drone_ood.models.assigners import max_iou
from drone_ood.models.assigners.base import BACKGROUND, UNDECIDED
from drone_ood.models.detectors import anchors, rcnn, roi
from drone_ood.sparse.layout import Layout
from tests.support import priors_of, random_batch, random_targets, small_model


def run_recorded(model, batch):
    """The loss terms, with the head's outputs and the anchors that they came from."""
    output = model.forward_train(batch.images, batch.targets)
    return model.losses(output), output.head, output.priors.boxes()


def per_image(targets, batch):
    return [{"boxes": targets.boxes[a:b], "labels": targets.labels[a:b]} for a, b in targets.spans(batch)]


def test_anchors_are_torchvisions_before_its_rounding():
    model, layout = small_model("detector=retinanet"), Layout.of([torch.empty(1, 0, 2, 3)])
    sides = [32 * 2 ** (octave / 3) for octave in range(3)]
    cell = AnchorGenerator().generate_anchors(sides, [0.5, 1, 2])
    ours = model.anchors(layout, model.stride_table).view(2, 3, 9, 4)
    assert torch.equal(ours[1, 2].round(), cell + torch.tensor([16, 8, 16, 8]))


@pytest.mark.parametrize("pairs", [2**24, 5000])
def test_matching_equals_torchvisions_in_any_number_of_pieces(monkeypatch, pairs):
    monkeypatch.setattr(max_iou, "_PAIRS_AT_ONCE", pairs)
    boxes, candidates = (random_targets([count], (200, 200)).boxes for count in (30, 2000))
    want = Matcher(0.5, 0.4, allow_low_quality_matches=True)(box_iou(boxes, candidates))
    assert torch.equal(max_iou.match(boxes, candidates, 0.4, 0.5, min_pos_iou=0), want)


def test_offsets_equal_torchvisions():
    boxes, references = (random_targets([50], (200, 200)).boxes for _ in range(2))
    offsets = anchors.encode_deltas(boxes, references)
    torch.testing.assert_close(offsets, BoxCoder((1.0,) * 4).encode_single(boxes, references))
    torch.testing.assert_close(anchors.decode_deltas(offsets, references), boxes, atol=1e-3, rtol=0)


def test_retinanet_losses_equal_torchvisions():
    model, batch = small_model("detector=retinanet", "head=dense"), random_batch((7, 0, 2), (160, 128))
    terms, output, priors = run_recorded(model, batch)
    backbone = torch.nn.Identity()
    backbone.out_channels = 8
    outputs = dict(zip(("cls_logits", "bbox_regression"), model.by_prior(output), strict=True))
    want = RetinaNet(backbone, 3).compute_loss(per_image(batch.targets, 3), outputs, [priors] * 3)
    torch.testing.assert_close(list(terms.values()), [want["classification"], want["bbox_regression"]])


def test_rpn_losses_equal_torchvisions(monkeypatch):
    monkeypatch.setattr(rcnn, "_RPN_SAMPLES", 10**6)  # so that both sample every anchor
    settings = "detector=faster_rcnn", "head=dense", "assigner.min_pos_iou=0", f"detector.box_beta={1 / 9}"
    model, batch = small_model(*settings, "detector.hidden=16"), random_batch((7, 0, 2), (160, 128))
    terms, output, priors = run_recorded(model, batch)
    network = RegionProposalNetwork(None, None, 0.7, 0.3, 10**6, 0.5, {}, {}, 0.7)
    labels, matched = network.assign_targets_to_anchors([priors] * 3, per_image(batch.targets, 3))
    raw, wanted = output.outputs[0], network.box_coder.encode(matched, [priors] * 3)
    want = network.compute_loss(raw[..., :3].flatten(), raw[..., 3:].reshape(-1, 4), labels, wanted)
    torch.testing.assert_close((terms["rpn_class"], terms["rpn_box"]), want)


def test_second_stage_targets_and_losses_equal_torchvisions():
    targets, stage = random_targets([6, 3], (100, 100)), roi.RoIStage(8, 16, 3, roi.StageConfig(0.5, (0.1, 0.2)))
    proposals = [random_targets([300], (100, 100)).boxes for _ in range(2)]
    regions = roi.choose_regions(proposals, targets, 0.5, 10**4)
    theirs = roi_heads.RoIHeads(None, None, None, 0.5, 0.5, 10**4, 0.25, None, 0.05, 0.5, 100)
    truths = [image | {"labels": image["labels"] + 1} for image in per_image(targets, 2)]
    boxes, _, labels, offsets = theirs.select_training_samples(proposals, truths)

    def outputs(boxes):  # any function of the box, so that the order of sampling does not matter
        waves = (boxes @ torch.linspace(0.01, 0.2, 80).view(4, 20)).sin()
        return waves[:, :4], waves[:, 4:]

    logits, raw = outputs(regions.boxes)
    got = stage.losses(logits, raw.view(-1, 4, 4), regions, targets, beta=1 / 9)
    assert (regions.matched_gt_idx >= 0).sum() > 12
    torch.testing.assert_close(tuple(got), roi_heads.fastrcnn_loss(*outputs(torch.cat(boxes)), labels, offsets))


def test_sampling_keeps_its_size_and_balance():
    matches = torch.tensor([5] * 100 + [BACKGROUND] * 100 + [UNDECIDED] * 100)
    picks = roi.sample(matches, 64, 0.25)
    assert len(set(picks.tolist())) == 64 and matches[picks].tolist() == [5] * 16 + [BACKGROUND] * 48


def test_boxes_pool_from_the_level_that_torchvision_picks():
    levels = [torch.randn(1, 4, 1024 // stride, 1024 // stride) for stride in (4, 8, 16, 32)]
    boxes, reference = random_targets([60], (1024, 1024), largest=900).boxes, MultiScaleRoIAlign(list("abcd"), 7, 2)
    reference(dict(zip("abcd", levels, strict=True)), [boxes], [(1024, 1024)])
    choice = reference.map_levels([boxes]).tolist()
    want = [roi_align(levels[at], [box[None]], 7, 0.25 / 2**at, 2, True) for at, box in zip(choice, boxes, strict=True)]
    assert len(set(choice)) == 4
    torch.testing.assert_close(roi.pool(levels, (4, 8, 16, 32), boxes, torch.zeros(60)), torch.cat(want))


def test_fsaf_marks_cores_and_the_smaller_box_wins():
    model, layout = small_model("detector=fsaf", "neck.strides=[8]"), Layout.of([torch.empty(1, 0, 16, 16)])
    targets = random_targets([2], (128, 128))._replace(boxes=torch.tensor([[58.0, 58, 70, 70], [4, 14, 124, 114]]))
    want = torch.full((16, 16), -1)
    want[7:10, 7:10], want[8, 8] = 1, 0  # the large core spans 52 to 76 by 54 to 74
    assert torch.equal(model.assigner(targets, priors_of(layout, model.strides)).view(16, 16), want)


def test_an_fsaf_box_trains_one_level():
    model, batch = small_model("detector=fsaf", "head=dense"), random_batch((1,), (256, 256))
    targets, outputs = batch.targets._replace(boxes=torch.tensor([[70.0, 80, 190, 180]])), []
    model.head.register_forward_hook(lambda _, __, result: outputs.append(result.outputs[1]))
    trained = torch.autograd.grad(training_losses(model, batch.images, targets)["iou"], outputs)[0][0].abs().sum(1) > 0
    layout = Layout.of(model.pyramid(batch.images))
    assert len(layout.cells[model.assigner(targets, priors_of(layout, model.strides))[0] >= 0, 2].unique()) == 5
    assert len(layout.cells[trained, 2].unique()) == 1
