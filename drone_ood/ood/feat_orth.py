"""Feature orthogonalisation, from NAS-DO.

A second linear classifier predicts each image's domain from the features that the class is predicted from, and a
penalty keeps the two from using the same feature. As the paper writes it, the penalty needs weights of exactly zero,
which gradient steps never produce. So a weight counts as zero up to a threshold, and is zero in the forward pass too.
"""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from drone_ood.models.detectors.base import Detector, TrainOutput
from drone_ood.ood.base import ERM, Step
from drone_ood.settings import NonNegative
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
    """The fraction of features that both classifiers use."""
    used = [(_by_feature(weight).abs() > threshold).any(0) for weight in (first, second)]
    return (used[0] & used[1]).float().mean()


class _TrainForward(nn.Module):
    """`Detector.forward_train` as a module's forward, which is what `functional_call` runs."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> TrainOutput:
        return self.model.forward_train(batch.images, batch.targets)


class FeatOrth(ERM):
    """`lambda_ctx` weighs the domain classifier's loss, and `lambda_p` the penalty."""

    compares_domains = True

    def __init__(
        self,
        model: Detector,
        num_domains: int,
        *,
        lambda_ctx: float = 0.1,
        lambda_p: float = 1.0,
        threshold: NonNegative = 1e-3,
    ) -> None:
        super().__init__(model, num_domains)
        self.lambda_ctx, self.lambda_p, self.threshold = lambda_ctx, lambda_p, threshold
        self.contexts = nn.ModuleList(nn.Linear(w.shape[1], num_domains) for w in self._weights(model).values())

    @staticmethod
    def _weights(model: Detector) -> dict[str, Tensor]:
        return {f"model.{name}": model.get_parameter(name) for name in model.classifier_weights()}

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        weights = self._weights(model)
        masked = {name: thresholded(weight, self.threshold) for name, weight in weights.items()}
        output, rows = functional_call(_TrainForward(model), masked, (batch,)), []
        for classifier, weight, context in zip(model.classifiers(output), weights.values(), self.contexts, strict=True):
            own, bias, domains = context.get_parameter("weight"), context.bias, batch.domains[classifier.batch_idx]
            logits = F.linear(classifier.pooled(own.shape[1]), thresholded(own, self.threshold), cast("Tensor", bias))
            entropy = F.cross_entropy(logits.float(), domains, reduction="sum") / max(len(domains), 1)
            terms = torch.stack([entropy, overlap_penalty(weight, own, self.threshold)]) * classifier.loss_weight
            accuracy = (logits.argmax(1) == domains).sum() / max(len(domains), 1)
            rows.append(torch.stack([*terms, accuracy, shared_features(weight, own, self.threshold)]))
        entropy, penalty, accuracy, overlap = torch.stack(rows).T
        result = Step.of(
            model, output, context=self.lambda_ctx * entropy.sum(), feat_orth=self.lambda_p * penalty.sum()
        )
        return result._replace(
            logged={"feat_orth/context_accuracy": accuracy.mean(), "feat_orth/overlap": overlap.mean()}
        )

    @torch.no_grad()
    def finalize(self, model: Detector) -> None:
        for weight in self._weights(model).values():
            weight.copy_(thresholded(weight, self.threshold))
