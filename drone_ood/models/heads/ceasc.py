"""CEASC: Du et al., "Adaptive Sparse Convolutional Networks with Global Context Enhancement for Faster Object
Detection on Drone Images", CVPR 2023.

Each branch has a mask H and a context G, both read from the pyramid X. With X_0 = X, layer j computes

    F_j = H * CEGN(conv_j(X_{j-1}))        group norm that uses the statistics of G
    X_j = relu(F_j + G)

so an inactive position holds relu(G) in every layer. L_norm pulls F_j towards H * GN(conv_j(X_{j-1})).
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drone_ood.errors import choose
from drone_ood.models.heads.base import Branch, Depth, Head, HeadOutput, Tower
from drone_ood.models.heads.contexts import CONTEXTS, Context
from drone_ood.models.heads.masks import GumbelMask, LayerwiseAMM, MaskPolicy, MaskTarget, mask_policies
from drone_ood.models.heads.norms import NORMS, ActiveOutputs, SparseNorm
from drone_ood.settings import Probability
from drone_ood.sparse.backward import Support, closed_gate
from drone_ood.sparse.conv import ActiveRows, Epilogue, TracedRows
from drone_ood.sparse.dense import dense_conv
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import Moments, group_moments

Residual = Callable[[Tensor, Tensor], Tensor]


def _global(x: Tensor, context: Tensor) -> Tensor:
    return context


def _focal(x: Tensor, context: Tensor) -> Tensor:
    return x


def _nothing(x: Tensor, context: Tensor) -> Tensor:
    return torch.zeros_like(x)


RESIDUALS: dict[str, Residual] = {"global": _global, "focal": _focal, "none": _nothing}


class TowerOutput(NamedTuple):
    """A tower's training pass."""

    output: Tensor
    """`[rows, outputs]`."""
    pairs: list[tuple[Tensor, Tensor]]
    """For each layer, the sparse feature F and its dense counterpart at the active rows."""
    patches: Callable[[Tensor], Tensor]
    """Gives the predictor's input patches at some of the active rows."""


class SparseTower(Tower):
    """One CEASC branch on packed rows."""

    mask: MaskPolicy
    context: Context

    def __init__(self, width: int, depth: int, branch: Branch, norm: type[SparseNorm], residual: Residual) -> None:
        super().__init__(width, depth, branch, norm)
        self.residual = residual

    def _layers(self) -> list[tuple[nn.Conv2d, SparseNorm]]:
        return cast("list[tuple[nn.Conv2d, SparseNorm]]", list(zip(self.convs, self.norms, strict=True)))

    def _residual_and_moments(self, x: Tensor, layout: Layout, mask: Tensor) -> tuple[Tensor, Moments | None]:
        """The residual that every layer adds, and the context's statistics if the norm reads them."""
        context, norm = self.context(x, layout, mask), self._layers()[0][1]
        moments = group_moments(context, layout, norm, correction=1) if norm.reads_context else None
        return self.residual(x, context), moments

    @torch.no_grad()
    def infer(self, x: Tensor, layout: Layout, keep: Tensor, rows: ActiveRows) -> Tensor:
        """`[rows, outputs]`, computed only at the `rows` that the mask `keep` lists."""
        residual, moments = self._residual_and_moments(x, layout, keep)
        if not isinstance(rows, TracedRows) or rows.valid is not None or self._layers()[0][1].reads_outputs:
            return self._infer_layers(x, residual, moments, layout, keep, rows)
        narrow, support, places = rows.narrowed
        output = self._infer_layers(
            F.embedding(support, x), F.embedding(support, residual), moments, layout, keep, narrow
        )
        return F.embedding(places, torch.cat([output, self.inactive[None].to(output.dtype)]))

    def _infer_layers(
        self, x: Tensor, residual: Tensor, moments: Moments | None, layout: Layout, keep: Tensor, rows: ActiveRows
    ) -> Tensor:
        canvas = residual.relu()
        for conv, norm in self._layers():
            if norm.reads_outputs:
                values = rows.conv(x, conv, torch.zeros_like(x))
                affine = norm.transform(layout, moments, ActiveOutputs(values, layout.members(layout.segments) & keep))
                x = (affine.apply(values, layout.segments) * keep[:, None] + residual).relu_().to(x.dtype)
            else:
                x = rows.conv(x, conv, canvas, Epilogue(norm.transform(layout, moments, None), residual))
        return rows.conv(x, self.predictor, self.inactive_outputs(x))

    def forward_gated(self, x: Tensor, layout: Layout, gate: Tensor, support: Support) -> TowerOutput:
        """Train under the `[rows]` gate of zeros and ones.

        The convolutions run on every row without gradients, because L_norm needs whole-map statistics and the gate's
        gradient needs what an inactive row would have been. Gradients flow through the support alone, and are exact.
        """
        residual, moments = self._residual_and_moments(x, layout, gate)
        active, ring = support.take(x)
        active_residual, ring_residual = support.take(residual)
        active_gate, ring_gate = support.take(gate)
        resting, ring_passes = ring_residual.relu(), ring_residual > 0
        segments = layout.segments[support.active]

        canvas, pairs = residual.detach().relu(), []
        for conv, norm in self._layers():
            full = dense_conv(x, layout, conv)
            values = support.conv(conv, active, ring, full)
            outputs = ActiveOutputs(values, layout.members(segments)) if norm.reads_outputs else None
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
        return TowerOutput(output, pairs, partial(support.patches_at, active, ring))

    def forward_masked(self, x: Tensor, layout: Layout, keep: Tensor, support: Support) -> TowerOutput:
        """Train under a mask that needs no gradient. No inactive row is convolved, so there are no `pairs`."""
        residual, moments = self._residual_and_moments(x, layout, keep)
        active, ring = support.take(x)
        active_residual, ring_residual = support.take(residual)
        resting, segments = ring_residual.relu(), layout.segments[support.active]
        for conv, norm in self._layers():
            values = support.conv(conv, active, ring)
            outputs = ActiveOutputs(values, layout.members(segments)) if norm.reads_outputs else None
            feature = norm.transform(layout, moments, outputs).apply(values, segments)
            active, ring = (feature + active_residual).to(values.dtype).relu_(), resting
        output = self.inactive_outputs(x).index_copy_(0, support.active, support.conv(self.predictor, active, ring))
        return TowerOutput(output, [], partial(support.patches_at, active, ring))


class CEASCHead(Head):
    """One sparse tower for each branch, under the policy `mask`. `alpha` weighs L_norm, and `beta` the mask's loss.

    A mask's bias starts at the probability `start`. Positions with a probability of `threshold` or more are computed.
    """

    def __init__(
        self,
        width: int,
        branches: Sequence[Branch],
        *,
        depth: Depth = 4,
        norm: str = "ce_gn",
        context: str = "pointwise",
        residual: str = "global",
        threshold: Probability = 0.5,
        start: Probability = 0.5,
        mask: MaskPolicy | MaskTarget | None = None,
        alpha: float = 1.0,
        beta: float = 10.0,
    ) -> None:
        super().__init__(width, branches)
        policy = mask if isinstance(mask, MaskPolicy) else GumbelMask(mask or LayerwiseAMM())
        parts = choose(NORMS, norm, "head.norm"), choose(RESIDUALS, residual, "head.residual")
        self.towers, make_context = nn.ModuleList(), choose(CONTEXTS, context, "head.context")
        for branch in branches:
            self.towers.append(tower := SparseTower(width, depth, branch, *parts))
            if len(self.towers) == 1 or not policy.shared:
                tower.mask = policy.for_branch(width, threshold, start)
            tower.context = (make_context if parts[0].reads_context or residual == "global" else Context)(width)
        self.neck_output: nn.Conv2d | None = None
        self.alpha, self.beta = alpha, beta

    def tower(self, branch: int) -> SparseTower:
        return cast("SparseTower", self.towers[branch])

    def finish_neck(self) -> None:
        """The mask reads the finest level as it arrives, and the convolution runs at the active positions alone."""
        if self.tower(0).mask.straight_through or not self.tower(0).mask.shared:
            super().finish_neck()
        self.neck_output = nn.Conv2d(self.width, self.width, 3, padding=1)
        nn.init.xavier_uniform_(self.neck_output.weight)

    def forward(
        self, levels: Sequence[Tensor], positives: Tensor | None = None, ignored: Tensor | None = None
    ) -> HeadOutput:
        layout = Layout.of(levels)
        x = layout.pack(levels)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if self.training:
            return self._forward_train(x, layout, positives, ignored)
        selections = [policy.select(x, layout, self.crowded) for policy in mask_policies(self)]
        missed = [selection.overflow for selection in selections if selection.overflow is not None]
        if self.neck_output:
            finished = selections[0].rows.conv(x, self.neck_output, x.clone())
            x = torch.where(layout.segments[:, None] < layout.batch, finished, x)
        selections *= len(self.towers) // len(selections)
        outputs = [layout.by_image(self.tower(at).infer(x, layout, *own[:2])) for at, own in enumerate(selections)]
        masks = torch.stack([layout.by_image(selection.keep) for selection in selections])
        return HeadOutput(outputs, masks, {}, overflow=torch.stack(missed).sum() if missed else None)

    def _forward_train(self, x: Tensor, layout: Layout, positives: Tensor | None, ignored: Tensor | None) -> HeadOutput:
        policies = mask_policies(self)
        logits = [policy.logits(x, layout) for policy in policies]
        gates = [policy.sample(each, layout, positives) for policy, each in zip(policies, logits, strict=True)]
        # Listing rows waits for the device, so every list is made before any tower's work is queued.
        supports = [Support(gate > 0, layout) for gate in gates]
        if self.neck_output:
            (active, ring), rows = supports[0].take(x), supports[0].active
            is_finest = layout.segments[rows, None] < layout.batch
            x = x.index_copy(0, rows, supports[0].conv(self.neck_output, active, ring).where(is_finest, active))
        forward = SparseTower.forward_gated if policies[0].straight_through else SparseTower.forward_masked
        outputs, errors, patches = [], [], []
        for tower, (gate, support) in zip(self.towers, cycle(zip(gates, supports, strict=True))):
            output, pairs, read = forward(cast("SparseTower", tower), x, layout, gate, support)
            patches.append(read)
            outputs.append(layout.by_image(output))
            if pairs:  # L_norm averages over whole levels, where inactive rows count as zero error
                squares = torch.stack([(sparse - dense).square().mean(1) for sparse, dense in pairs]).mean(0)
                errors.append((squares / layout.segment_sizes[layout.segments[support.active]]).sum())
        losses = {"norm": self.alpha * torch.stack(errors).mean() / len(layout.segment_sizes)} if errors else {}
        own = [
            each.loss(z, gate, layout, positives, ignored)
            for each, z, gate in zip(policies, logits, gates, strict=True)
        ]
        losses |= {name: self.beta * torch.stack([terms[name] for terms, _ in own]).mean() for name in own[0][0]}
        masks = torch.stack([layout.by_image(gate > 0) for gate in gates]).expand(len(outputs), -1, -1)
        return HeadOutput(outputs, masks, losses, own[0][1], patches[0])

    @torch.no_grad()
    def similarity(self, level: Tensor) -> Tensor | None:
        if not self.tower(0).mask.straight_through:
            return None
        layout = Layout.of([level])
        x = layout.pack([level])
        keep = self.tower(0).mask.select(x, layout).keep
        pairs = self.tower(0).forward_gated(x, layout, keep.to(x.dtype), Support(keep, layout)).pairs
        cosines = x.new_full((len(pairs), len(x)), torch.nan)
        cosines[:, keep] = torch.stack([torch.cosine_similarity(*pair) for pair in pairs]).to(x.dtype)
        return cosines.view(len(pairs), len(level), *level.shape[2:])
