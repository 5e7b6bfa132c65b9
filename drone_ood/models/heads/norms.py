"""Normalisation for sparse layers (CEASC's Table 4). Each comes down to one multiply-add for a segment and channel."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from drone_ood.models.heads.base import groups_for
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import Affine, Moments, group_moments, weighted_moments


class ActiveOutputs(NamedTuple):
    """A convolution's `[n, channels]` outputs, with `[segments, n]` ones where an active output lies in a segment."""

    values: Tensor
    members: Tensor


class SparseNorm(nn.GroupNorm):
    """Holds a layer's weight and bias. A subclass decides where the statistics come from."""

    reads_context = False
    reads_outputs = False
    """Whether it needs the layer's own outputs, which stops it from being fused into the convolution."""

    def __init__(self, width: int) -> None:
        super().__init__(groups_for(width), width)

    def transform(self, layout: Layout, context: Moments | None, outputs: ActiveOutputs | None) -> Affine:
        """The layer's multiply-add. It is given whichever statistics it reads."""
        raise NotImplementedError

    def dense_transform(self, full: Tensor, layout: Layout) -> Affine:
        """The multiply-add of a dense layer's norm. L_norm pulls the sparse layer towards it."""
        return group_moments(full, layout, self).affine(self)


class ContextNorm(SparseNorm):
    """CE-GN: group norm with the statistics of the context."""

    reads_context = True

    def transform(self, layout: Layout, context: Moments | None, outputs: ActiveOutputs | None) -> Affine:
        assert context is not None
        return context.affine(self)


class ActiveGroupNorm(SparseNorm):
    """Group norm over the active positions of each image and level."""

    reads_outputs = True

    def transform(self, layout: Layout, context: Moments | None, outputs: ActiveOutputs | None) -> Affine:
        assert outputs is not None
        mean, variance = weighted_moments(*outputs, self.num_groups)
        return Moments(mean, (variance + self.eps).rsqrt()).affine(self)


class ActiveInstanceNorm(ActiveGroupNorm):
    """Instance norm over the active positions of each image and level."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.num_groups = width


class ActiveBatchNorm(SparseNorm):
    """Batch norm over the active positions of all images and levels."""

    running: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.register_buffer("running", torch.stack([torch.zeros(width), torch.ones(width)]))

    @property
    def reads_outputs(self) -> bool:  # type: ignore[override]
        return self.training

    def transform(self, layout: Layout, context: Moments | None, outputs: ActiveOutputs | None) -> Affine:
        statistics = self.running
        if outputs is not None and len(outputs.values):
            statistics = torch.cat(weighted_moments(outputs.values, outputs.members.sum(0)[None], self.num_channels))
            self.running.lerp_(statistics.detach(), 0.1)
        mean, variance = statistics[:, None].expand(-1, len(layout.segment_sizes), -1)
        return Moments(mean, (variance + self.eps).rsqrt()).affine(self)


class NoNorm(SparseNorm):
    """Leaves the convolution as it is."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.requires_grad_(False)

    def transform(self, layout: Layout, context: Moments | None, outputs: ActiveOutputs | None) -> Affine:
        return Affine(*(table.repeat(len(layout.segment_sizes), 1) for table in (self.weight, self.bias)))

    def dense_transform(self, full: Tensor, layout: Layout) -> Affine:
        return self.transform(layout, None, None)


NORMS: dict[str, type[SparseNorm]] = {
    "ce_gn": ContextNorm,
    "gn": ActiveGroupNorm,
    "bn": ActiveBatchNorm,
    "in": ActiveInstanceNorm,
    "none": NoNorm,
}
