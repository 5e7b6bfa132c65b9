"""Muon: Jordan et al., 2024, with the scaling of Liu et al., 2025, under which it shares AdamW's rate and decay.

PyTorch's own takes only two-dimensional parameters, and needs a second optimizer for the rest.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from drone_ood.devices import has_bfloat16

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
_MIN_CHANNELS = 24
"""Thinner weights, such as a stem's, depthwise ones and a class predictor's, are AdamW's."""


def orthogonalise(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values near 1, by five Newton-Schulz steps."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], _NEWTON_SCHULZ
    x = (matrix.T if is_tall else matrix).to(torch.bfloat16 if has_bfloat16(matrix.device) else matrix.dtype)
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class Muon(torch.optim.AdamW):
    """Orthogonalised Nesterov momentum for weight matrices and convolutions, and AdamW for everything else."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None or weight.ndim < 2 or min(weight.shape[:2]) < _MIN_CHANNELS:
                    continue
                if not (state := self.state[weight]):
                    state.update(momentum_buffer=torch.zeros_like(weight), step=torch.zeros(()))
                momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - _MOMENTUM)
                ahead = weight.grad.lerp(momentum, _MOMENTUM).movedim(1, -1)
                update = orthogonalise(ahead.flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(
                    update.reshape(ahead.shape).movedim(-1, 1), alpha=-0.2 * group["lr"] * max(update.shape) ** 0.5
                )
                weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss
