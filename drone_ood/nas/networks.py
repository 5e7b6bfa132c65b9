"""The super-net, and the network of one genotype. Both return each cell's map, at strides from 4 to 32."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from drone_ood.nas.cells import Cell, norm
from drone_ood.nas.coding import KEPT, SparseCode
from drone_ood.nas.genotype import FORMAT, KINDS, Edge, Genotype, Space

Edges = Mapping[str, Sequence[Sequence[Edge]]]


class _Cells(nn.Module):
    is_searched = True

    def __init__(self, space: Space, held: Edges) -> None:
        super().__init__()
        self.space = space
        self.stem = nn.Sequential(nn.Conv2d(3, space.width, 4, 4), norm(space.width, affine=True))
        stages = [at // (space.depth // 4) for at in range(space.depth)]
        self.kinds = [KINDS[stage > before] for before, stage in pairwise([0, *stages])]
        widths = [space.width * 2**stage for stage in (0, 0, *stages)]
        self.cells = nn.ModuleList(
            Cell((widths[at], widths[at + 1]), widths[at + 2], kind == "reduction", held[kind], space)
            for at, kind in enumerate(self.kinds)
        )

    def edges(self) -> Edges:
        """The edges into each node of each kind of cell."""
        raise NotImplementedError

    def mixing(self) -> Tensor:
        """`[kinds, nodes, edges]` weights."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> list[Tensor]:
        states, edges, weights = [self.stem(x)] * 2, self.edges(), self.mixing()
        for cell, kind in zip(self.cells, self.kinds, strict=True):
            states.append(cell(states[-2:], edges[kind], weights[KINDS.index(kind)]))
        return states[2:]


class SubNet(_Cells):
    """A genotype as an ordinary network."""

    def __init__(self, genotype: Genotype) -> None:
        self._edges = genotype.cells
        super().__init__(genotype.space, self._edges)
        self.mix = nn.Parameter(torch.ones(len(KINDS), genotype.space.nodes, KEPT))

    def edges(self) -> Edges:
        return self._edges

    def mixing(self) -> Tensor:
        return self.mix.clone()  # the operation counter cannot follow a view of a parameter


class SuperNet(_Cells):
    """Holds every candidate operation, and runs the chosen ones. Cells of a kind share their choice."""

    def __init__(self, space: Space) -> None:
        counts = [(node + 2) * len(space.operations) for node in range(space.nodes)]
        candidates = [[Edge.numbered(at, space.operations) for at in range(count)] for count in counts]
        super().__init__(space, {"normal": candidates, "reduction": candidates})
        self.codes = nn.ModuleDict(
            {kind: nn.ModuleList(SparseCode(count, 7 if space.darts else 4) for count in counts) for kind in KINDS}
        )

    def named_codes(self) -> Iterator[tuple[str, SparseCode]]:
        """Each node's code, with a name such as `normal0`."""
        for kind in KINDS:
            for node, code in enumerate(cast("list[SparseCode]", self.codes[kind])):
                yield f"{kind}{node}", code

    def edges(self) -> Edges:
        codes = cast("Mapping[str, list[SparseCode]]", self.codes)
        return {
            kind: [[Edge.numbered(at, self.space.operations) for at in code.support] for code in codes[kind]]
            for kind in KINDS
        }

    def mixing(self) -> Tensor:
        return torch.stack([code() for _, code in self.named_codes()]).view(len(KINDS), -1, KEPT)

    def genotype(self) -> Genotype:
        """The present choice."""
        normal, reduction = ([(first, second) for first, second in self.edges()[kind]] for kind in KINDS)
        return Genotype(FORMAT, self.space, normal, reduction)

    @torch.no_grad()
    def extract(self) -> SubNet:
        """The present choice with its weights, which gives the same outputs."""
        with torch.random.fork_rng([]):
            network = SubNet(self.genotype())
        own = self.state_dict() | {"mix": self.mixing()}
        network.load_state_dict({name: own[name] for name in network.state_dict()})
        return network
