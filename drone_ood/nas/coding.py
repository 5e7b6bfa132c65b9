"""Choosing operations by sparse coding: Yang et al., "ISTA-NAS", NeurIPS 2020, which NAS-DO follows.

A node has n candidate operations but only a short trainable vector b. A sparse z with A z close to b says which
candidates run, and their mixing weights are a function of b, so b learns by gradient while only they execute.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

KEPT = 2
"""Operations that each node runs."""

_MAX_ITERATIONS = 50_000


def lasso(matrix: np.ndarray, target: np.ndarray, penalty: float) -> np.ndarray:
    """The z that minimises `|matrix @ z - target|^2 / 2 + penalty * |z|_1`.

    This is FISTA with restarts. A tiny penalty converges very slowly from zero, so it is lowered in steps.
    """
    gram, reach = matrix.T @ matrix, matrix.T @ target
    rate, z = 1 / np.linalg.eigvalsh(gram)[-1], np.zeros(matrix.shape[1])
    for level in np.geomspace(max(np.abs(reach).max(), penalty), penalty, 8):
        ahead, momentum = z, 1.0
        for _ in range(_MAX_ITERATIONS):
            moved = ahead - rate * (gram @ ahead - reach)
            new = moved - np.clip(moved, -rate * level, rate * level)
            if np.abs(new - ahead).max() < 1e-6 * rate * level:
                z = new
                break
            momentum = 1.0 if (ahead - new) @ (new - z) > 0 else momentum + 1
            ahead, z = new + (momentum - 1) / (momentum + 2) * (new - z), new
    return z


class SparseCode(nn.Module):
    """One node's choice among `candidates`."""

    matrix: Tensor
    z: Tensor
    chosen: Tensor
    settled: Tensor

    def __init__(self, candidates: int, measurements: int = 4, penalty: float = 1e-5) -> None:
        super().__init__()
        self.penalty = penalty
        self.b = nn.Parameter(torch.randn(measurements) * 1e-3)
        # A column shorter than the others can lie inside their hull, and the lasso would then never choose it.
        self.register_buffer("matrix", F.normalize(torch.randn(measurements, candidates), dim=0))
        self.register_buffer("z", torch.zeros(candidates))
        self.register_buffer("chosen", torch.arange(KEPT))
        self.register_buffer("settled", torch.tensor(False))
        self.support: list[int] = []
        """`chosen` on the host, so that a forward pass does not wait for the device."""
        self.register_load_state_dict_post_hook(SparseCode.read_support)
        self.recover()

    def read_support(self, *_: object) -> None:
        """Bring `support` up to date with `chosen`."""
        self.support = self.chosen.tolist()

    @torch.no_grad()
    def recover(self) -> float:
        """Solve for z and keep its largest entries. Returns how far z moved."""
        matrix, target = (x.detach().double().cpu().numpy() for x in (self.matrix, self.b))
        z = torch.from_numpy(lasso(matrix, target, self.penalty))
        change = float((z - self.z.cpu()).norm())
        self.z.copy_(z)
        self.chosen.copy_(z.abs().argsort(descending=True, stable=True)[:KEPT].sort().values)
        self.read_support()
        return change

    def forward(self) -> Tensor:
        """The chosen operations' mixing weights: `z_S + A_S^T (b - A_S z_S)`."""
        columns, z = self.matrix[:, self.chosen], self.z[self.chosen]
        return z + (columns * (self.b - (columns * z).sum(1))[:, None]).sum(0)
