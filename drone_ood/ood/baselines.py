"""IRM, VREx and RSC as DomainBed defines them, applied to a detector's classifier."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.nn.functional import all_reduce

from drone_ood.models.detectors.base import ClassifierOutput, Detector
from drone_ood.ood.base import ERM, Step
from drone_ood.settings import Natural, NonNegative, Ratio
from drone_ood.structures import Batch


class _Penalised(ERM):
    """A penalty whose weight is 1 for `warmup_steps`, and then `weight`."""

    compares_domains = True

    def __init__(self, model: Detector, num_domains: int, *, weight: NonNegative, warmup_steps: Natural = 500) -> None:
        super().__init__(model, num_domains)
        self.weight, self.warmup_steps = weight, warmup_steps

    def weight_at(self, step: int) -> float:
        """The penalty's weight."""
        return self.weight if step >= self.warmup_steps else 1.0


def irm_penalty(classifier: ClassifierOutput, domains: Tensor, count: int) -> Tensor:
    """The mean over domains of the product of two halves' loss derivatives at a logit scale of 1."""
    slopes = (
        (classifier.probabilities(classifier.logits) - F.one_hot(classifier.labels, classifier.logits.shape[1]))
        * classifier.logits
    ).sum(1)
    members = F.one_hot(domains, count).T
    halves = torch.stack([members * (members.cumsum(1) % 2 == parity) for parity in (0, 1)])
    means = (halves * slopes).sum(2) / halves.sum(2).clamp(min=1)
    return means.prod(0).sum() / (members.sum(1) > 1).sum().clamp(min=1)


class IRM(_Penalised):
    """Invariant risk minimisation: Arjovsky et al., 2019. The penalty is an estimate, and can be negative."""

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        output = model.forward_train(batch.images, batch.targets)
        penalties = [
            classifier.loss_weight * irm_penalty(classifier, batch.domains[classifier.batch_idx], self.num_domains)
            for classifier in model.classifiers(output)
        ]
        return Step.of(model, output, irm=self.weight_at(step) * torch.stack(penalties).sum())


def risk_variance(risks: Tensor, present: Tensor) -> Tensor:
    """The population variance of `[domains]` risks, among those `present` on any rank."""
    if dist.is_available() and dist.is_initialized():
        risks, present = all_reduce(torch.stack([risks, present]))
    risks = risks / present.clamp(min=1)
    weights = (present > 0) / (present > 0).sum()
    return (weights * (risks - (weights * risks).sum()).square()).sum()


class VREx(_Penalised):
    """Variance risk extrapolation: Krueger et al., ICML 2021. A domain's risk is the whole loss of its images alone."""

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        present = batch.domains.unique()
        members = [batch.domains == domain for domain in present]
        outputs = [model.forward_train(batch.images[own], batch.targets.of_images(own)) for own in members]
        parts = [Step.of(model, output).losses for output in outputs]
        table = torch.stack([torch.stack(list(part.values())) for part in parts])
        blank = table.new_zeros(self.num_domains)
        variance = risk_variance(blank.index_copy(0, present, table.sum(1)), blank.index_fill(0, present, 1))
        return Step(
            dict(zip(parts[0], table.mean(0), strict=True)) | {"vrex": self.weight_at(step) * variance}, outputs
        )


def challenged_logits(classifier: ClassifierOutput, feature_ratio: float, sample_ratio: float) -> Tensor:
    """Logits after muting the features that most favour the true class, in the samples that suffer most from it."""
    with torch.no_grad():
        gradients = classifier.weight[classifier.rows.gather(1, classifier.labels[:, None])[:, 0]]
        strongest = gradients.topk(round(feature_ratio * gradients.shape[1])).indices
        muted = torch.zeros_like(gradients).scatter_(1, strongest, 1)
    lost = (
        F.linear(classifier.features * muted, classifier.weight).gather(1, classifier.rows).to(classifier.logits.dtype)
    )
    with torch.no_grad():
        drops = (
            classifier.probabilities(classifier.logits) - classifier.probabilities(classifier.logits - lost)
        ).gather(1, classifier.labels[:, None])
        hardest = torch.zeros_like(drops).scatter_(0, drops.topk(round(sample_ratio * len(drops)), 0).indices, 1)
    return classifier.logits - hardest * lost


class RSC(ERM):
    """Representation self-challenging: Huang et al., ECCV 2020."""

    def __init__(self, model: Detector, num_domains: int, *, feature_ratio: Ratio = 0.333, sample_ratio: Ratio = 0.333):
        super().__init__(model, num_domains)
        self.ratios = feature_ratio, sample_ratio

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        output = model.forward_train(batch.images, batch.targets)
        logits = [challenged_logits(classifier, *self.ratios) for classifier in model.classifiers(output)]
        return Step.of(model, model.with_logits(output, logits))
