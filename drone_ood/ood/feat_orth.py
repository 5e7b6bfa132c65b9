"""Feature orthogonalisation, from NAS-DO.

A second linear classifier predicts each image's domain from the features that the class is predicted from, and a
penalty keeps the two from using the same feature. As the paper writes it, the penalty needs weights of exactly zero,
which gradient steps never produce. So a weight counts as zero up to a threshold, and is zero in the forward pass too.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from drone_ood.errors import require_number
from drone_ood.models.detectors.base import Detector, Losses
from drone_ood.models.detectors.classified import Watcher
from drone_ood.ood.base import ERM, Step
from drone_ood.structures import Batch


def thresholded(weight: Tensor, threshold: float) -> Tensor:
    """`weight` with its small entries at zero. They still get gradients, so they can grow back."""
    return weight - (weight * (weight.abs() <= threshold)).detach()


def _by_feature(weight: Tensor) -> Tensor:
    """`[outputs, features]`, where each tap of a convolution is an output of its own."""
    return weight.movedim(1, -1).flatten(0, -2)


def overlap_penalty(first: Tensor, second: Tensor, threshold: float) -> Tensor:
    """The Frobenius norm of `1(first) @ 1(second).T`, scaled to lie from 0 to 1. The indicator's slope is the sign."""
    ones = [(w.abs() > threshold) + (w.abs() - w.abs().detach()) for w in (_by_feature(first), _by_feature(second))]
    with torch.autocast(first.device.type, enabled=False):
        counts = ones[0] @ ones[1].T
    return torch.linalg.matrix_norm(counts) / (first.shape[1] * math.sqrt(counts.numel()))


def shared_features(first: Tensor, second: Tensor, threshold: float) -> Tensor:
    """The share of features that both classifiers use."""
    used = [(_by_feature(weight).abs() > threshold).any(0) for weight in (first, second)]
    return (used[0] & used[1]).float().mean()


class _Losses(nn.Module):
    """`Detector.losses` as a module's forward, which is what `functional_call` runs."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, watcher: Watcher) -> Losses:
        return self.model.losses(batch.images, batch.targets, watcher)


class FeatOrth(ERM):
    """`lambda_ctx` weighs the domain classifier's loss, and `lambda_p` the penalty."""

    compares_domains = True

    def __init__(
        self,
        model: Detector,
        domains: int,
        *,
        lambda_ctx: float = 1.0,
        lambda_p: float = 300.0,
        threshold: float = 1e-3,
    ) -> None:
        super().__init__(model, domains)
        self.lambda_ctx = require_number(lambda_ctx, "loss.lambda_ctx")
        self.lambda_p = require_number(lambda_p, "loss.lambda_p")
        self.threshold = require_number(threshold, "ood.threshold")
        self.contexts = nn.ModuleList(nn.Linear(w.shape[1], domains) for w in self._weights(model).values())

    @staticmethod
    def _weights(model: Detector) -> dict[str, Tensor]:
        return {f"model.{name}": model.get_parameter(name) for name in model.classifier_weights()}

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        weights, watcher = self._weights(model), Watcher()
        masked = {name: thresholded(weight, self.threshold) for name, weight in weights.items()}
        losses = functional_call(_Losses(model), masked, (batch, watcher))

        rows = []
        for seen, weight, context in zip(watcher.seen, weights.values(), self.contexts, strict=True):
            own, domains, count = context.get_parameter("weight"), batch.domains[seen.images], max(len(seen.images), 1)
            logits = F.linear(
                seen.pooled(own.shape[1]), thresholded(own, self.threshold), context.get_parameter("bias")
            )
            entropy = F.cross_entropy(logits.float(), domains, reduction="sum") / count
            penalty, accuracy = (
                overlap_penalty(weight, own, self.threshold),
                (logits.argmax(1) == domains).sum() / count,
            )
            overlap = shared_features(weight, own, self.threshold)
            rows.append(torch.stack([seen.importance * entropy, seen.importance * penalty, accuracy, overlap]))
        entropy, penalty, accuracy, overlap = torch.stack(rows).T
        losses = losses.plus(context=self.lambda_ctx * entropy.sum(), feat_orth=self.lambda_p * penalty.sum())
        return Step(losses, {"feat_orth/context_accuracy": accuracy.mean(), "feat_orth/overlap": overlap.mean()})

    @torch.no_grad()
    def settle(self, model: Detector) -> None:
        for weight in self._weights(model).values():
            weight.copy_(thresholded(weight, self.threshold))
