"""CEASC: Du et al., "Adaptive Sparse Convolutional Networks with Global Context Enhancement for Faster Object
Detection on Drone Images", CVPR 2023.

Each branch has a mask H and a context G, both read from the pyramid X. With X_0 = X, layer j computes

    F_j = H * CEGN(conv_j(X_{j-1}))        group norm that uses the statistics of G
    X_j = relu(F_j + G)

so an inactive position holds relu(G) in every layer. L_norm pulls F_j towards H * GN(conv_j(X_{j-1})).
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from drone_ood.errors import require_number
from drone_ood.models.heads.base import Branch, Head, HeadOutput, Tower
from drone_ood.models.heads.masks import LayerwiseAMM, gumbel_gate
from drone_ood.sparse.backward import Support, closed_gate
from drone_ood.sparse.conv import Epilogue, active_rows
from drone_ood.sparse.dense import dense_conv, linear, thin_conv
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import Moments, group_moments


class SparseTower(Tower):
    """One CEASC branch on packed rows."""

    def __init__(self, width: int, depth: int, branch: Branch) -> None:
        super().__init__(width, depth, branch)
        self.mask = nn.Conv2d(width, 1, 3, padding=1)
        self.context = nn.Conv2d(width, width, 1)
        self.inactive = branch.inactive

    def macs(self, active: float) -> float:
        return super().macs(active) + self.mask.weight.numel() + self.context.weight.numel()

    def _context(self, x: Tensor, layout: Layout) -> tuple[Tensor, Moments]:
        context = linear(x, self.context.weight.flatten(1), self.context.bias)
        return context, group_moments(context, layout, self.layers()[0][1], correction=1)

    @torch.no_grad()
    def infer(self, x: Tensor, layout: Layout, keep: Tensor, crowded: bool) -> Tensor:
        """`[rows, outputs]`, computed only where the `[rows]` mask `keep` is true."""
        rows = active_rows(keep, x, layout, crowded)
        context, moments = self._context(x, layout)
        canvas = context.relu()
        for conv, norm in self.layers():
            x = rows.conv(x, conv, canvas, Epilogue(moments.affine(norm), context))
        return rows.conv(x, self.predictor, x.new_full((len(x), self.predictor.out_channels), self.inactive))

    def learn(self, x: Tensor, layout: Layout, gate: Tensor, support: Support) -> tuple[Tensor, Tensor]:
        """`[rows, outputs]` under the `[rows]` gate of zeros and ones, and this branch's L_norm.

        The convolutions run on every row without gradients, because L_norm needs whole-map statistics and the gate's
        gradient needs what an inactive row would have been. Gradients flow through the support alone, and are exact.
        """
        context, moments = self._context(x, layout)
        active, ring = support.take(x)
        active_context, ring_context = support.take(context)
        active_gate, ring_gate = support.take(gate)
        resting, ring_passes = ring_context.relu(), ring_context > 0
        segments = layout.segments[support.active]

        canvas = context.detach().relu()
        errors = []
        for conv, norm in self.layers():
            full = dense_conv(x, layout, conv)
            affine = moments.affine(norm)
            feature = active_gate[:, None] * affine.apply(support.connect(full, conv, active, ring), segments)
            with torch.no_grad():
                teacher = group_moments(full, layout, norm).affine(norm).take(full, layout, support.active)
            errors.append((feature - teacher).square().mean(1))
            active = (feature + active_context).to(full.dtype).relu_()
            ring = closed_gate(resting, ring_gate, affine.take(full, layout, support.ring).mul_(ring_passes))
            x = canvas.index_copy_(0, support.active, active.detach())

        full = dense_conv(x, layout, self.predictor)
        full = full.index_copy(0, support.active, support.connect(full, self.predictor, active, ring))
        level_rows = layout.segment_sizes[segments] * layout.batch
        norm_loss = (torch.stack(errors).mean(0) / level_rows).sum() / len(layout.shapes)
        return gate[:, None] * (full.to(gate.dtype) - self.inactive) + self.inactive, norm_loss


class CEASCHead(Head):
    """One sparse tower for each branch. `alpha` weighs L_norm, and `beta` the mask's loss."""

    def __init__(
        self,
        width: int,
        branches: Sequence[Branch],
        *,
        depth: int = 4,
        mask: LayerwiseAMM | None = None,
        alpha: float = 1.0,
        beta: float = 10.0,
    ) -> None:
        super().__init__(width, branches)
        self.towers = nn.ModuleList(SparseTower(width, depth, branch) for branch in branches)
        self.mask_loss = mask or LayerwiseAMM()
        self.alpha, self.beta = require_number(alpha, "loss.alpha"), require_number(beta, "loss.beta")

    def forward(self, levels: Sequence[Tensor], positives: Tensor | None = None) -> HeadOutput:
        layout = Layout.of(levels)
        x = layout.pack(levels)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        towers = cast("list[SparseTower]", list(self.towers))
        logits = [thin_conv(x, layout, tower.mask) for tower in towers]
        if not self.training:
            keeps = [logit >= 0 for logit in logits]
            outputs = [
                layout.by_image(tower.infer(x, layout, keep, self.crowded))
                for tower, keep in zip(towers, keeps, strict=True)
            ]
            return HeadOutput(outputs, torch.stack([layout.by_image(keep) for keep in keeps]), {})

        gates = [gumbel_gate(logit) for logit in logits]
        # Listing rows waits for the device, so every list is made before any tower's work is queued.
        supports = [Support(gate > 0, layout) for gate in gates]
        results = [
            tower.learn(x, layout, gate, rows) for tower, gate, rows in zip(towers, gates, supports, strict=True)
        ]
        masks = torch.stack([layout.by_image(gate) for gate in gates])
        losses = {"norm": self.alpha * torch.stack([loss for _, loss in results]).mean()}
        if positives is not None:
            losses["amm"] = self.beta * self.mask_loss(
                layout.level_means(masks), layout.level_means(positives.to(masks.dtype))
            )
        return HeadOutput([layout.by_image(output) for output, _ in results], masks > 0, losses)
