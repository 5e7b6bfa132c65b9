"""IRM, VREx and RSC as DomainBed defines them, applied to a detector's classifier."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.nn.functional import all_reduce

from drone_ood.errors import require_count, require_number
from drone_ood.models.detectors.base import Detector, Losses
from drone_ood.models.detectors.classified import Classified, Watcher
from drone_ood.ood.base import ERM, Step
from drone_ood.structures import Batch


class _Penalised(ERM):
    """A penalty whose weight is 1 for `warmup_steps`, and then `weight`."""

    compares_domains = True

    def __init__(self, model: Detector, domains: int, *, weight: float, warmup_steps: int = 500) -> None:
        super().__init__(model, domains)
        self.weight = require_number(weight, "ood.weight")
        self.warmup_steps = require_count(warmup_steps, "ood.warmup_steps", 0)

    def weight_at(self, step: int) -> float:
        """The penalty's weight."""
        return self.weight if step >= self.warmup_steps else 1.0


def irm_penalty(seen: Classified, domains: Tensor, count: int) -> Tensor:
    """The mean over domains of the product of two halves' loss derivatives at a logit scale of 1."""
    slopes = ((seen.probabilities(seen.logits) - F.one_hot(seen.labels, seen.logits.shape[1])) * seen.logits).sum(1)
    members = F.one_hot(domains, count).T
    halves = torch.stack([members * (members.cumsum(1) % 2 == parity) for parity in (0, 1)])
    means = (halves * slopes).sum(2) / halves.sum(2).clamp(min=1)
    return means.prod(0).sum() / (members.sum(1) > 1).sum().clamp(min=1)


class IRM(_Penalised):
    """Invariant risk minimisation: Arjovsky et al., 2019. The penalty is an estimate, and can be negative."""

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        watcher = Watcher()
        losses = model.losses(batch.images, batch.targets, watcher)
        penalties = [s.importance * irm_penalty(s, batch.domains[s.images], self.domains) for s in watcher.seen]
        return Step(losses.plus(irm=self.weight_at(step) * torch.stack(penalties).sum()), {})


def risk_variance(risks: Tensor, present: Tensor) -> Tensor:
    """The population variance of `[domains]` risks, among those `present` on any rank."""
    if dist.is_available() and dist.is_initialized():
        risks, present = all_reduce(torch.stack([risks, present]))
    risks = risks / present.clamp(min=1)
    shares = (present > 0) / (present > 0).sum()
    return (shares * (risks - (shares * risks).sum()).square()).sum()


class VREx(_Penalised):
    """Variance risk extrapolation: Krueger et al., ICML 2021. A domain's risk is the whole loss of its images alone."""

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        present = batch.domains.unique()
        members = [batch.domains == domain for domain in present]
        parts = [model.losses(batch.images[own], batch.targets.of_images(own)) for own in members]
        table = torch.stack([torch.stack(list(part.terms.values())) for part in parts])
        blank = table.new_zeros(self.domains)
        variance = risk_variance(blank.index_copy(0, present, table.sum(1)), blank.index_fill(0, present, 1))
        shares = [part.shares for part in parts if part.shares is not None]
        mean = Losses(
            dict(zip(parts[0].terms, table.mean(0), strict=True)), torch.stack(shares).mean(0) if shares else None
        )
        return Step(mean.plus(vrex=self.weight_at(step) * variance), {})


def challenged_logits(seen: Classified, feature_share: float, sample_share: float) -> Tensor:
    """Logits after muting the features that most favour the true class, in the samples that suffer most from it."""
    with torch.no_grad():
        gradients = seen.weight[seen.rows.gather(1, seen.labels[:, None])[:, 0]]
        strongest = gradients.topk(round(feature_share * gradients.shape[1])).indices
        muted = torch.zeros_like(gradients).scatter_(1, strongest, 1)
    lost = F.linear(seen.features * muted, seen.weight).gather(1, seen.rows).to(seen.logits.dtype)
    with torch.no_grad():
        drops = (seen.probabilities(seen.logits) - seen.probabilities(seen.logits - lost)).gather(
            1, seen.labels[:, None]
        )
        hardest = torch.zeros_like(drops).scatter_(0, drops.topk(round(sample_share * len(drops)), 0).indices, 1)
    return seen.logits - hardest * lost


class RSC(ERM):
    """Representation self-challenging: Huang et al., ECCV 2020."""

    def __init__(self, model: Detector, domains: int, *, feature_share: float = 1 / 3, sample_share: float = 1 / 3):
        super().__init__(model, domains)
        self.shares = (
            require_number(feature_share, "ood.feature_share", 0, 1),
            require_number(sample_share, "ood.sample_share", 0, 1),
        )

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        return Step(model.losses(batch.images, batch.targets, lambda seen: challenged_logits(seen, *self.shares)), {})
