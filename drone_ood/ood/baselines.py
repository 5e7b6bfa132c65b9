"""IRM, VREx and RSC, after DomainBed's definitions.

A batch holds only a few images of a domain, and the square of so noisy a mean is large without any shift. So the two
penalties square running means, and the batch supplies only the direction in which those move.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from drone_ood.models.detectors.base import ClassifierOutput, Detector, TrainOutput
from drone_ood.ood.base import ERM, Step
from drone_ood.settings import Natural, NonNegative, Ratio
from drone_ood.structures import Batch

_MEMORY = 50
"""The batches over which a running mean forgets."""


class _Penalised(ERM):
    """A penalty on one statistic of each domain. Its weight is at most 1 for `warmup_steps`, and then `weight`."""

    compares_domains = True
    running: Tensor
    """`[2, domains]`: the fading sums of the statistic, and of how often it was seen."""

    def __init__(self, model: Detector, num_domains: int, *, weight: NonNegative, warmup_steps: Natural = 500) -> None:
        super().__init__(model, num_domains)
        self.weight, self.warmup_steps = weight, warmup_steps
        self.register_buffer("running", torch.zeros(2, num_domains))
        self.register_load_state_dict_pre_hook(_start_afresh_if_missing)

    def weight_at(self, step: int) -> float:
        """The penalty's weight."""
        return self.weight if step >= self.warmup_steps else min(self.weight, 1.0)

    def restarts_optimizer(self, step: int) -> bool:
        return step == self.warmup_steps and self.weight > 1

    def smoothed(self, values: Tensor, domains: Tensor) -> Tensor:
        """The earlier steps' mean for each domain seen so far, with the gradient of this step's `values`."""
        sums, counts = self.running.clone()
        seen = torch.zeros_like(self.running).index_add_(
            1, domains, torch.stack([values.detach(), torch.ones_like(values)])
        )
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(seen.div_(dist.get_world_size()))
        self.running = self.running * (1 - 1 / _MEMORY) + seen
        slopes = torch.zeros_like(sums).index_add(0, domains, values - values.detach()) / seen[1].clamp(min=1e-6)
        return (sums / counts.clamp(min=1e-6) + slopes)[counts > 0]


def _start_afresh_if_missing(method: _Penalised, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.setdefault(f"{prefix}running", method.running)


def scale_slopes(model: Detector, output: TrainOutput) -> Tensor:
    """For each image, its estimate of the derivative of the detector's loss by a factor on the class logits, at 1."""
    scales = torch.ones(output.priors.layout.batch, device=output.matched_gt_idx.device, requires_grad=True)
    loss = torch.stack(list(model.losses(model.with_scaled_logits(output, scales)).values())).sum()
    return torch.autograd.grad(loss, scales, create_graph=True)[0] * len(scales)


class IRM(_Penalised):
    """Invariant risk minimisation: Arjovsky et al., 2019. No domain should gain from scaling the class logits."""

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        output = model.forward_train(batch.images, batch.targets)
        slopes = self.smoothed(scale_slopes(model, output), batch.domains)
        return Step.of(model, output, irm=self.weight_at(step) * slopes.square().sum() / max(len(slopes), 1))


class VREx(_Penalised):
    """Variance risk extrapolation: Krueger et al., ICML 2021. A domain's risk is the detector's loss on its images."""

    splits_batches = True

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        # One forward, as a batch norm that saw a single domain would take the shift out of it.
        output, present = model.forward_train(batch.images, batch.targets), batch.domains.unique()
        parts = [model.losses(model.for_images(output, batch.domains == domain)) for domain in present]
        table = torch.stack([torch.stack(list(part.values())) for part in parts])
        risks = self.smoothed(table.sum(1).float(), present)
        penalty = self.weight_at(step) * (risks - risks.mean()).square().sum() / max(len(risks), 1)
        return Step(dict(zip(parts[0], table.mean(0), strict=True)) | output.head.losses | {"vrex": penalty}, output)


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
