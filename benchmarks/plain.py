"""GFL and CEASC written as the equations read: eager, level by level, image by image, dense under the masks.

This stands in for the released code, which needs a CUDA extension and an old PyTorch. It shares a model's weights and
none of its code, so the tests use it as their oracle too.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_iou, generalized_box_iou_loss

from drone_ood.structures import Targets

BINS = 17


def pyramid(model: Any, images: Tensor) -> list[Tensor]:
    """The backbone and FPN, unfolded."""
    backbone, neck = model.backbone, model.neck
    maps = backbone.body((images - backbone.mean) / backbone.std)
    merged = [lateral(maps[pick]) for lateral, pick in zip(neck.laterals, backbone.picks, strict=True)]
    for at in range(len(merged) - 1, 0, -1):
        merged[at - 1] = merged[at - 1] + F.interpolate(merged[at], size=merged[at - 1].shape[2:])
    levels = [output(x) for output, x in zip(neck.outputs, merged, strict=True)]
    for extra in neck.extras:
        levels.append(extra(levels[-1]))
    return levels


def dense_tower(tower: Any, x: Tensor) -> Tensor:
    """One branch of the dense head on one level."""
    for conv, norm in zip(tower.convs, tower.norms, strict=True):
        x = F.relu(norm(conv(x)), inplace=True)
    return tower.predictor(x)


def masked_tower(tower: Any, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """One CEASC branch on one level, under a `[batch, 1, h, w]` mask. Returns its output and its L_norm."""
    context, errors = tower.context.conv(x), []
    grouped = (len(x), tower.norms[0].num_groups, -1)
    variance, mean = torch.var_mean(context.reshape(grouped), 2, keepdim=True)
    for conv, norm in zip(tower.convs, tower.norms, strict=True):
        full = conv(x)
        normalised = ((full.reshape(grouped) - mean) / (variance + norm.eps).sqrt()).reshape(full.shape)
        feature = mask * (normalised * norm.weight[:, None, None] + norm.bias[:, None, None])
        with torch.no_grad():
            teacher = mask * torch.group_norm(full, norm.num_groups, norm.weight, norm.bias)
        errors.append(F.mse_loss(feature, teacher))
        x = F.relu(feature + context)
    return mask * tower.predictor(x) + (1 - mask) * tower.inactive[:, None, None], torch.stack(errors).mean()


def sampled_mask(tower: Any, x: Tensor, noise: Tensor | None = None) -> Tensor:
    """A hard Gumbel sample with the soft one's gradient. `noise` is the difference of the two Gumbel draws."""
    logits = tower.mask(x).to(tower.mask.weight.dtype)
    if noise is None:
        noise = torch.empty_like(logits).exponential_().log() - torch.empty_like(logits).exponential_().log()
    soft = (logits + noise).sigmoid()
    return (soft >= 0.5).to(soft.dtype) + (soft - soft.detach())


def centres(level: Tensor, stride: int) -> Tensor:
    """`[h * w, 2]` anchor centres in pixels."""
    ticks = (torch.arange(side, device=level.device) * float(stride) for side in level.shape[2:])
    return torch.cartesian_prod(*ticks).flip(1)


def atss(boxes: Tensor, points: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    """The box that each anchor of one image learns, or -1, from full boxes-by-anchors tables."""
    anchors = torch.cat([torch.cat([p - 4 * s, p + 4 * s], 1) for p, s in zip(points, strides, strict=True)])
    if not len(boxes):
        return torch.full_like(anchors[:, 0], -1, dtype=torch.long)
    iou, middles = box_iou(anchors.to(boxes.dtype), boxes), (boxes[:, :2] + boxes[:, 2:]) / 2
    nearest, start = [], 0
    for level in points:
        distances = (level[:, None] - middles).square().sum(2)
        nearest.append(distances.topk(min(9, len(level)), 0, largest=False).indices + start)
        start += len(level)
    candidates = torch.cat(nearest)
    overlaps, spots = iou.gather(0, candidates), torch.cat(list(points))[candidates]
    inside = torch.cat([spots - boxes[:, :2], boxes[:, 2:] - spots], 2).amin(2) > 0.01
    chosen = inside & (overlaps >= overlaps.mean(0) + overlaps.std(0))
    best, gt_idx = torch.full_like(iou, -1).scatter(0, candidates, torch.where(chosen, overlaps, -1)).max(1)
    return torch.where(best >= 0, gt_idx, -1)


def _rows(level: Tensor) -> Tensor:
    return level.permute(0, 2, 3, 1).flatten(0, 2)


def _to_boxes(raw: Tensor, points: Tensor) -> Tensor:
    reach = (raw.view(-1, 4, BINS).softmax(2) * torch.arange(BINS, device=raw.device)).sum(2)
    return torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1)


def losses(model: Any, images: Tensor, targets: Targets, noise: Any = None) -> dict[str, Tensor]:
    """Every weighted loss term, without ignored regions. `noise[branch][level]` fixes the masks' draws."""
    levels, head = pyramid(model, images), model.head
    points = [centres(level, stride) for level, stride in zip(levels, model.strides, strict=True)]
    assigned = []
    for image in range(len(images)):
        own = (targets.batch_idx == image).nonzero()[:, 0]
        assigned.append(F.pad(own, (0, 1), value=-1)[atss(targets.boxes[own], points, model.strides)])
    batch_idx = [level.flatten() for level in torch.stack(assigned).split([len(p) for p in points], 1)]

    parts: dict[str, list[Tensor]] = {name: [] for name in ("qfl", "giou", "dfl", "weights", "norm", "amm")}
    for at, (x, gt_idx, stride) in enumerate(zip(levels, batch_idx, model.strides, strict=True)):
        outputs = []
        for branch, tower in enumerate(head.towers):
            if hasattr(tower, "mask"):
                mask = sampled_mask(tower, x, noise and noise[branch][at])
                output, error = masked_tower(tower, x, mask)
                parts["norm"].append(head.alpha * error)
                parts["amm"].append(head.beta * (mask.mean() - (gt_idx >= 0).to(mask.dtype).mean()) ** 2)
            else:
                output = dense_tower(tower, x)
            outputs.append(_rows(output).to(model.level_scales.dtype))
        positive = (gt_idx >= 0).nonzero()[:, 0]
        logits, raw = outputs[0], outputs[1][positive] * model.level_scales[at]
        spots, gt_boxes = points[at].repeat(len(images), 1)[positive] / stride, targets.boxes[gt_idx[positive]] / stride
        boxes, weights = _to_boxes(raw, spots), logits.detach()[positive].sigmoid().amax(1)

        quality = torch.zeros_like(logits)
        quality[positive, targets.labels[gt_idx[positive]]] = box_iou(boxes.detach(), gt_boxes).diagonal()
        entropy = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
        parts["qfl"].append((entropy * (quality - logits.sigmoid()).abs() ** 2).sum())
        parts["giou"].append((generalized_box_iou_loss(boxes, gt_boxes) * weights).sum())
        reach = torch.cat([spots - gt_boxes[:, :2], gt_boxes[:, 2:] - spots], 1).clamp(0, BINS - 1.1).flatten()
        low = reach.long()
        left, right = (F.cross_entropy(raw.view(-1, BINS), bins, reduction="none") for bins in (low, low + 1))
        parts["dfl"].append(((left * (low + 1 - reach) + right * (reach - low)).view(-1, 4).mean(1) * weights).sum())
        parts["weights"].append(weights.sum())

    sums = {name: torch.stack(values).sum() for name, values in parts.items() if values}
    count, weight = max(1, sum(int((gt_idx >= 0).sum()) for gt_idx in batch_idx)), sums["weights"].clamp(min=1)
    terms = {"qfl": sums["qfl"] / count, "giou": 2 * sums["giou"] / weight, "dfl": 0.25 * sums["dfl"] / weight}
    return terms | {name: sums[name] / len(parts[name]) for name in ("norm", "amm") if name in sums}


@torch.no_grad()
def detect(model: Any, images: Tensor) -> list[Tensor]:
    """For a dense model, each image's `[n, 6]` detections on the CPU, from the top 1000 positions of each level."""
    levels = pyramid(model, images)
    outputs = [[dense_tower(tower, x) for tower in model.head.towers] for x in levels]
    results = []
    for image in range(len(images)):
        found = []
        for (logits, raw), stride, scale in zip(outputs, model.strides, model.level_scales, strict=True):
            scores = _rows(logits[image, None]).sigmoid()
            best = scores.amax(1).topk(min(1000, len(scores))).indices
            boxes = _to_boxes(_rows(raw[image, None])[best] * scale, centres(raw, stride)[best] / stride) * stride
            row, label = (scores[best] > model.min_score).nonzero().T
            found.append(torch.column_stack([boxes[row], scores[best[row], label], label]))
        rows = torch.cat(found)
        rows[:, 0:4:2], rows[:, 1:4:2] = (
            rows[:, 0:4:2].clamp(0, images.shape[3]),
            rows[:, 1:4:2].clamp(0, images.shape[2]),
        )
        kept = batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], model.nms_iou)[: model.max_detections]
        results.append(rows[kept].cpu())
    return results
