"""CEASC: Du et al., "Adaptive Sparse Convolutional Networks with Global Context Enhancement for Faster Object
Detection on Drone Images", CVPR 2023.

Each branch has a mask H and a context G, both read from the pyramid X. With X_0 = X, layer j computes

    F_j = H * CEGN(conv_j(X_{j-1}))        group norm that uses the statistics of G
    X_j = relu(F_j + G)

so an inactive position holds relu(G) in every layer. L_norm pulls F_j towards H * GN(conv_j(X_{j-1})).
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from drone_ood.errors import choose, require_number
from drone_ood.models.heads.base import Branch, Head, HeadOutput, Tower
from drone_ood.models.heads.contexts import CONTEXTS, Context
from drone_ood.models.heads.masks import FixedRatio, LayerwiseAMM, MaskTarget, gumbel_gate
from drone_ood.models.heads.norms import NORMS, Observed, SparseNorm
from drone_ood.sparse.backward import Support, closed_gate
from drone_ood.sparse.conv import ActiveRows, Epilogue, active_rows
from drone_ood.sparse.dense import dense_conv, thin_conv
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import Moments, group_moments

Residual = Callable[[Tensor, Tensor], Tensor]


def _global(x: Tensor, context: Tensor) -> Tensor:
    return context


def _focal(x: Tensor, context: Tensor) -> Tensor:
    return x


def _nothing(x: Tensor, context: Tensor) -> Tensor:
    return torch.zeros_like(x)


def _logit(chance: float, setting: str) -> float:
    return math.log(require_number(chance, setting, 1e-6, 1 - 1e-6) / (1 - chance))


RESIDUALS: dict[str, Residual] = {"global": _global, "focal": _focal, "none": _nothing}


class Learned(NamedTuple):
    """A tower's training pass."""

    output: Tensor
    """`[rows, outputs]`."""
    pairs: list[tuple[Tensor, Tensor]]
    """For each layer, the sparse feature F and its dense counterpart at the active rows."""
    patches: Callable[[Tensor], Tensor]
    """What the predictor read at some of the active rows."""


class SparseTower(Tower):
    """One CEASC branch on packed rows."""

    def __init__(
        self, width: int, depth: int, branch: Branch, norm: type[SparseNorm], context: type[Context], residual: Residual
    ) -> None:
        super().__init__(width, depth, branch, norm)
        self.mask = nn.Conv2d(width, 1, 3, padding=1)
        self.context = context(width) if norm.reads_context or residual is _global else Context(width)
        self.residual = residual

    def _layers(self) -> list[tuple[nn.Conv2d, SparseNorm]]:
        return cast("list[tuple[nn.Conv2d, SparseNorm]]", list(zip(self.convs, self.norms, strict=True)))

    def _surroundings(self, x: Tensor, layout: Layout, mask: Tensor) -> tuple[Tensor, Moments | None]:
        """What every layer adds, and the context's statistics if the norm reads them."""
        context, norm = self.context(x, layout, mask), self._layers()[0][1]
        moments = group_moments(context, layout, norm, correction=1) if norm.reads_context else None
        return self.residual(x, context), moments

    @torch.no_grad()
    def infer(self, x: Tensor, layout: Layout, keep: Tensor, rows: ActiveRows) -> Tensor:
        """`[rows, outputs]`, computed only at the `rows` that the mask `keep` lists."""
        residual, moments = self._surroundings(x, layout, keep)
        canvas = residual.relu()
        for conv, norm in self._layers():
            if norm.reads_outputs:
                values = rows.conv(x, conv, torch.zeros_like(x))
                affine = norm.transform(layout, moments, Observed(values, layout.members(layout.segments) & keep))
                x = (affine.apply(values, layout.segments) * keep[:, None] + residual).relu_().to(x.dtype)
            else:
                x = rows.conv(x, conv, canvas, Epilogue(norm.transform(layout, moments, None), residual))
        return rows.conv(x, self.predictor, self.blank(x))

    def learn(self, x: Tensor, layout: Layout, gate: Tensor, support: Support) -> Learned:
        """Run under the `[rows]` gate of zeros and ones.

        The convolutions run on every row without gradients, because L_norm needs whole-map statistics and the gate's
        gradient needs what an inactive row would have been. Gradients flow through the support alone, and are exact.
        """
        residual, moments = self._surroundings(x, layout, gate)
        active, ring = support.take(x)
        active_residual, ring_residual = support.take(residual)
        active_gate, ring_gate = support.take(gate)
        resting, ring_passes = ring_residual.relu(), ring_residual > 0
        segments = layout.segments[support.active]

        canvas, pairs = residual.detach().relu(), []
        for conv, norm in self._layers():
            full = dense_conv(x, layout, conv)
            values = support.conv(conv, active, ring, full)
            outputs = Observed(values, layout.members(segments)) if norm.reads_outputs else None
            affine = norm.transform(layout, moments, outputs)
            feature = active_gate[:, None] * affine.apply(values, segments)
            with torch.no_grad():
                pairs.append((feature, norm.dense_transform(full, layout).take(full, layout, support.active)))
            active = (feature + active_residual).to(full.dtype).relu_()
            ring = closed_gate(resting, ring_gate, affine.take(full, layout, support.ring).mul_(ring_passes))
            x = canvas.index_copy_(0, support.active, active.detach())

        full = dense_conv(x, layout, self.predictor)
        full = full.index_copy(0, support.active, support.conv(self.predictor, active, ring, full))
        output = torch.addcmul(self.inactive, gate[:, None], full - self.inactive)
        return Learned(output, pairs, partial(support.patches_at, active, ring))

    def learn_sparsely(
        self, x: Tensor, layout: Layout, keep: Tensor, support: Support
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """`Learned.output` and `Learned.patches` under a mask that needs no gradient. No inactive row is convolved."""
        residual, moments = self._surroundings(x, layout, keep)
        active, ring = support.take(x)
        active_residual, ring_residual = support.take(residual)
        resting, segments = ring_residual.relu(), layout.segments[support.active]
        for conv, norm in self._layers():
            values = support.conv(conv, active, ring)
            outputs = Observed(values, layout.members(segments)) if norm.reads_outputs else None
            feature = norm.transform(layout, moments, outputs).apply(values, segments)
            active, ring = (feature + active_residual).to(values.dtype).relu_(), resting
        output = self.blank(x).index_copy_(0, support.active, support.conv(self.predictor, active, ring))
        return output, partial(support.patches_at, active, ring)


class CEASCHead(Head):
    """One sparse tower for each branch. `alpha` weighs L_norm, and `beta` the mask's loss.

    A mask gives each position a chance, and its bias starts at the chance `start`. At inference, positions with
    `threshold` or more are computed.
    """

    def __init__(
        self,
        width: int,
        branches: Sequence[Branch],
        *,
        depth: int = 4,
        norm: str = "ce_gn",
        context: str = "pointwise",
        residual: str = "global",
        threshold: float = 0.5,
        start: float = 0.5,
        mask: MaskTarget | None = None,
        alpha: float = 1.0,
        beta: float = 10.0,
    ) -> None:
        super().__init__(width, branches)
        parts = (
            choose(NORMS, norm, "head.norm"),
            choose(CONTEXTS, context, "head.context"),
            choose(RESIDUALS, residual, "head.residual"),
        )
        self.towers = nn.ModuleList(SparseTower(width, depth, branch, *parts) for branch in branches)
        self.mask_target = mask or LayerwiseAMM()
        self.cut = _logit(threshold, "head.threshold")
        """The threshold as a logit."""
        for conv in self.mask_convs():
            conv.get_parameter("bias").data += _logit(start, "head.start")
        self.alpha, self.beta = require_number(alpha, "loss.alpha"), require_number(beta, "loss.beta")

    def tower(self, branch: int) -> SparseTower:
        return cast("SparseTower", self.towers[branch])

    def mask_convs(self) -> list[nn.Conv2d]:
        """One for each branch, or one for all of them."""
        return [cast("nn.Conv2d", tower.mask) for tower in self.towers if hasattr(tower, "mask")]

    def forward(
        self, levels: Sequence[Tensor], positives: Tensor | None = None, ignored: Tensor | None = None
    ) -> HeadOutput:
        layout = Layout.of(levels)
        x = layout.pack(levels)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        logits = [thin_conv(x, layout, conv) for conv in self.mask_convs()]
        if self.training:
            return self._learn(x, layout, logits, positives, ignored)
        keeps = [logit >= self.cut for logit in logits]
        return self.infer(x, layout, [(keep, active_rows(keep, x, layout, self.crowded)) for keep in keeps])

    def infer(self, x: Tensor, layout: Layout, chosen: list[tuple[Tensor, ActiveRows]]) -> HeadOutput:
        """Run the towers, given what each of `mask_convs` keeps, as a mask and as a list."""
        chosen = chosen * (len(self.towers) // len(chosen))
        outputs = [layout.by_image(self.tower(at).infer(x, layout, *pair)) for at, pair in enumerate(chosen)]
        return HeadOutput(outputs, torch.stack([layout.by_image(keep) for keep, _ in chosen]), {})

    def _learn(
        self, x: Tensor, layout: Layout, logits: list[Tensor], positives: Tensor | None, ignored: Tensor | None
    ) -> HeadOutput:
        gates = [gumbel_gate(logit) for logit in logits]
        # Listing rows waits for the device, so every list is made before any tower's work is queued.
        supports = [Support(gate > 0, layout) for gate in gates]
        outputs, errors, readers = [], [], []
        for at, (gate, support) in enumerate(zip(gates, supports, strict=True)):
            output, pairs, patches = self.tower(at).learn(x, layout, gate, support)
            readers.append(patches)
            outputs.append(layout.by_image(output))
            # L_norm averages over whole levels, where inactive rows count as zero error.
            squares = torch.stack([(sparse - dense).square().mean(1) for sparse, dense in pairs]).mean(0)
            errors.append((squares / layout.segment_sizes[layout.segments[support.active]]).sum())
        masks = torch.stack([layout.by_image(gate) for gate in gates])
        losses, target = {"norm": self.alpha * torch.stack(errors).mean() / len(layout.segment_sizes)}, None
        if positives is None and isinstance(self.mask_target, FixedRatio):  # it needs to know nothing of objects
            positives = masks[0]
        if positives is not None:
            target = self.mask_target(positives.to(masks.dtype), layout)
            losses["amm"] = self.beta * (layout.level_means(masks) - target).square().mean()
        return HeadOutput(outputs, masks > 0, losses, target, readers[0])

    @torch.no_grad()
    def similarity(self, level: Tensor) -> Tensor:
        """`[layers, batch, h, w]` cosines between the first branch's sparse and dense features. NaN where inactive."""
        layout, tower = Layout.of([level]), self.tower(0)
        x = layout.pack([level])
        keep = thin_conv(x, layout, tower.mask) >= self.cut
        pairs = tower.learn(x, layout, keep.to(x.dtype), Support(keep, layout)).pairs
        cosines = x.new_full((len(pairs), len(x)), torch.nan)
        cosines[:, keep] = torch.stack([torch.cosine_similarity(*pair) for pair in pairs]).to(x.dtype)
        return cosines.view(len(pairs), len(level), *level.shape[2:])
