"""NAS-OoD's generator (Bai et al., ICCV 2021), which restyles images into a domain that no training image is from.

It moves them away from the real ones in the eyes of a domain classifier, keeps their objects recognisable, must be able
to undo its change, and makes the detector's loss as high as it can. Geometry is kept, so the boxes still hold.
"""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn
from torch.func import functional_call
from torchvision.ops import roi_align

from drone_ood.models.detectors.base import Detector
from drone_ood.ood.base import ERM, Step
from drone_ood.settings import NonNegative
from drone_ood.structures import Batch

_MEAN, _SPREAD = 115.0, 58.0
_CYCLE, _CATEGORY, _DISTANCE = 10.0, 0.01, 0.01
_CROP, _CROPS, _EMBEDDING = 32, 64, 64


def _layer(conv: nn.Module, width: int) -> nn.Sequential:
    return nn.Sequential(conv, nn.InstanceNorm2d(width, affine=True), nn.ReLU())


class Generator(nn.Module):
    """Adds a change to normalised images, given their domain and the one to move them to. At first it adds none."""

    def __init__(self, domains: int, width: int) -> None:
        super().__init__()
        self.domains, middle = domains, 4 * width
        self.enter = _layer(nn.Conv2d(3, width, 7, padding=3), width)
        self.down = nn.Sequential(
            _layer(nn.Conv2d(width + 2 * domains, 2 * width, 4, 2, 1), 2 * width),
            _layer(nn.Conv2d(2 * width, middle, 4, 2, 1), middle),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *_layer(nn.Conv2d(middle, middle, 3, padding=1), middle),
                *_layer(nn.Conv2d(middle, middle, 3, padding=1), middle)[:2],
            )
            for _ in range(3)
        )
        self.up = nn.Sequential(
            *(_layer(nn.ConvTranspose2d(2 * each, each, 4, 2, 1), each) for each in (2 * width, width))
        )
        self.leave = nn.Conv2d(width, 3, 7, padding=3, bias=False)
        nn.init.zeros_(self.leave.weight)

    def forward(self, images: Tensor, origin: Tensor, destination: Tensor) -> Tensor:
        codes = F.one_hot(torch.stack([origin, destination], 1), self.domains).flatten(1)
        x = self.enter(images)
        x = self.down(torch.cat([x, codes[..., None, None].expand(-1, -1, *x.shape[2:]).to(x.dtype)], 1))
        for block in self.blocks:
            x = x + block(x)
        return images + self.leave(self.up(x)).tanh()


class _Judge(nn.Module):
    """A classifier of four blocks. Returns its embeddings and its logits."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        convs = [nn.Conv2d(inputs, _EMBEDDING, 3, 2, 1) for inputs in (3, *[_EMBEDDING] * 3)]
        self.blocks = nn.Sequential(*(part for conv in convs for part in (conv, nn.ReLU())))
        self.classifier = nn.Linear(_EMBEDDING, outputs)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.blocks(images).mean((2, 3))
        return embeddings.float(), self.classifier(embeddings).float()

    def frozen(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """With gradients for the images alone."""
        return functional_call(self, {name: weight.detach() for name, weight in self.named_parameters()}, (images,))


def sinkhorn_distance(first: Tensor, second: Tensor, regularisation: float = 1.0, iterations: int = 100) -> Tensor:
    """The squared Euclidean cost of moving one set of `[n, d]` points onto another, under the entropic optimal plan."""
    costs = (first[:, None] - second).square().sum(2)
    with torch.no_grad():
        plan = -costs / regularisation
        for _ in range(iterations):
            plan = (plan.log_softmax(1) - math.log(len(first))).log_softmax(0) - math.log(len(second))
    return (plan.exp() * costs).sum()


class NovelDomain(ERM):
    """While it `learns`, the detector sees only generated images.

    Otherwise the generator is fixed, and for the second half of the run half of each batch is also seen generated.
    """

    compares_domains = True

    def __init__(
        self,
        model: Detector,
        num_domains: int,
        *,
        width: Annotated[int, Meta(ge=4, le=256)] = 64,
        lr: NonNegative = 1e-4,
        learns: bool = True,
    ) -> None:
        super().__init__(model, num_domains)
        self.learns, self.needs_search, self.own_rate = learns, not learns, lr if learns else None
        self.generator = Generator(num_domains + 1, width)
        self.domain_judge, self.class_judge = _Judge(num_domains), _Judge(model.num_classes)
        self.requires_grad_(learns)

    def forward(self, model: Detector, batch: Batch, step: int) -> Step:
        assert batch.domains is not None
        real, novel = (batch.images - _MEAN) / _SPREAD, torch.full_like(batch.domains, self.num_domains)
        if not self.learns:
            plain = super().forward(model, batch, step)
            if self.progress < 0.5:
                return plain
            half = torch.arange(len(real), device=real.device) < (len(real) + 1) // 2
            made = self.generator(real[half], batch.domains[half], novel[half]) * _SPREAD + _MEAN
            more = Step.of(model, model.forward_train(made, batch.targets.of_images(half))).losses
            return plain._replace(losses={name: (2 * term + more[name]) / 3 for name, term in plain.losses.items()})

        made = self.generator(real, batch.domains, novel)
        reversed_gradient = 2 * made.detach() - made
        result = Step.of(model, model.forward_train(reversed_gradient * _SPREAD + _MEAN, batch.targets))
        chosen = torch.randperm(len(batch.targets.labels), device=real.device)[:_CROPS]
        regions = torch.column_stack([batch.targets.batch_idx, batch.targets.boxes])[chosen]

        def entropy(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, batch.targets.labels[chosen], reduction="sum") / max(len(chosen), 1)

        real_crops, made_crops = (roi_align(each.float(), regions, _CROP, sampling_ratio=1) for each in (real, made))
        embeddings, domain_logits = self.domain_judge(real)
        own = {
            "judges": F.cross_entropy(domain_logits, batch.domains) + entropy(self.class_judge(real_crops)[1]),
            "cycle": _CYCLE * (self.generator(made, novel, batch.domains) - real).abs().mean(),
            "category": _CATEGORY * entropy(self.class_judge.frozen(made_crops)[1]),
            "distance": -_DISTANCE * sinkhorn_distance(embeddings.detach(), self.domain_judge.frozen(made)[0]),
        }
        return result._replace(
            losses=result.losses | own, logged={"generator/change": (made - real).detach().abs().mean()}
        )
