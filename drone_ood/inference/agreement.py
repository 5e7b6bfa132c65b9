"""How far one model's detections agree with another's."""

from collections.abc import Iterable

import torch
from torchvision.ops import box_iou

from drone_ood.inference.predictor import Predictor
from drone_ood.structures import SHOWN_SCORE, Batch, Detections

_SAME_IOU = 0.7
_SAME_SCORE = 0.1


def _is_matched(first: Detections, second: Detections) -> torch.Tensor:
    """For each confident box of `first`, whether `second` has its class in its place, with much the same score."""
    boxes, scores, labels = (part[first.scores >= SHOWN_SCORE] for part in first)
    is_alike = (labels[:, None] == second.labels) & ((scores[:, None] - second.scores).abs() <= _SAME_SCORE)
    return (is_alike & (box_iou(boxes, second.boxes) >= _SAME_IOU)).any(1)


def agreement(reference: Predictor, other: Predictor, batches: Iterable[Batch]) -> dict[str, float]:
    """The shares of the reference's confident boxes that the other has (`recall`), and the reverse (`precision`)."""
    found = [pair for batch in batches for pair in zip(reference.run(batch), other.run(batch), strict=True)]
    matches = {
        "recall": torch.cat([_is_matched(wanted.detections, got.detections) for wanted, got in found]),
        "precision": torch.cat([_is_matched(got.detections, wanted.detections) for wanted, got in found]),
    }
    shares = {name: float(each.float().mean()) for name, each in matches.items() if len(each)}
    return {"images": len(found), "boxes": len(matches["recall"])} | shares
