"""NAS-FAD's search space for a head: Zhong et al., "Representation Sharing for Fast Object Detector Search and Beyond",
ECCV 2020.

The box tower reads the pyramid, and the class tower reads the box tower and the pyramid. All levels share the weights.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from drone_ood.models.heads.base import Branch, Head, HeadOutput, groups_for
from drone_ood.models.heads.dense import DenseTower
from drone_ood.nas.genotype import FORMAT, TOWER_OPERATIONS, Edge, Few, Nodes, Towers
from drone_ood.sparse.layout import Layout

_STREAMS = "full", "thin"


def _inner(width: int) -> int:
    """An edge's width, which is 96 in a tower of 256."""
    return max(8, 3 * width // 64 * 8)


def _normed(width: int, *convs: nn.Module) -> nn.Sequential:
    # Two channels a group at least, as a level may be a single position.
    return nn.Sequential(*convs, nn.GroupNorm(groups_for(width // 2), width), nn.ReLU(inplace=True))


def _layer(width: int, stream: str, dilation: int = 1) -> nn.Module:
    if stream == "full":
        return _normed(width, nn.Conv2d(width, width, 3, padding=1, bias=False))
    depthwise = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, groups=width, bias=False)
    return _normed(width, depthwise, nn.Conv2d(width, width, 1, bias=False))


def _edge(width: int, operation: str) -> nn.Module:
    inner = _inner(width)
    layers = [_layer(inner, operation[:4]) for _ in range(int(operation[4]))]
    layers += [_layer(inner, "thin", dilation=2)] if operation.endswith("+") else []
    return nn.Sequential(nn.Conv2d(width, inner, 1), *layers, nn.Conv2d(inner, width, 1))


class _SharedStream(nn.Module):
    """A stream's five operations from five layers: a chain of three, with a dilated branch after the first two.

    Those two pass through a linear layer before they are mixed, so a prefix need not also be a good final feature.
    """

    def __init__(self, width: int, stream: str) -> None:
        super().__init__()
        self.chain = nn.ModuleList(_layer(width, stream) for _ in range(3))
        self.adapters = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(2))
        self.dilated = nn.ModuleList(_layer(width, "thin", dilation=2) for _ in range(2))

    def forward(self, x: Tensor) -> list[Tensor]:
        *prefixes, last = [x := layer(x) for layer in self.chain]
        adapted, dilated = (
            [layer(y) for layer, y in zip(own, prefixes, strict=True)] for own in (self.adapters, self.dilated)
        )
        return [*adapted, last, *dilated]


class MixedEdge(nn.Module):
    """The softmax-weighted sum of `TOWER_OPERATIONS` and of zero, whose logit is the last."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = _inner(width)
        self.enter, self.leave = nn.Conv2d(width, inner, 1), nn.Conv2d(inner, width, 1)
        self.streams = nn.ModuleList(_SharedStream(inner, stream) for stream in _STREAMS)
        self.logits = nn.Parameter(torch.randn(len(TOWER_OPERATIONS) + 1) * 1e-3)

    def choices(self, x: Tensor) -> list[Tensor]:
        """Each operation's output, at the edge's width."""
        x = self.enter(x)
        return [y for stream in self.streams for y in stream(x)]

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(sum(weight * y for weight, y in zip(self.logits.softmax(0), self.choices(x), strict=False)))


class TowerCell(nn.Module):
    """Each node sums its edges, which are given with their inputs. The nodes are joined and reduced to `width`."""

    def __init__(self, width: int, nodes: Sequence[Sequence[tuple[int, nn.Module]]], is_last: bool = True) -> None:
        super().__init__()
        self.inputs = [[at for at, _ in edges] for edges in nodes]
        self.nodes = nn.ModuleList(nn.ModuleList(edge for _, edge in edges) for edges in nodes)
        reduce = nn.Conv2d(len(nodes) * width, width, 1)
        self.reduce = reduce if is_last else _normed(width, reduce)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        states = [first, second]
        for inputs, edges in zip(self.inputs, cast("list[nn.ModuleList]", self.nodes), strict=True):
            states.append(cast("Tensor", sum(edge(states[at]) for at, edge in zip(inputs, edges, strict=True))))
        return self.reduce(torch.cat(states[2:], 1))

    def strongest(self) -> Nodes:
        """Of a cell of mixed edges: each node's two with the highest logit for any operation but zero."""
        found = []
        for edges in cast("list[list[MixedEdge]]", self.nodes):
            best, operations = torch.stack([edge.logits[:-1] for edge in edges]).max(1)
            first, second = (Edge(at, TOWER_OPERATIONS[operations[at]]) for at in sorted(best.topk(2).indices.tolist()))
            found.append((first, second))
        return found


class _CellHead(Head):
    is_sparse = False

    def __init__(self, width: int, branches: Sequence[Branch], cells: Callable[[str], list[TowerCell]]) -> None:
        super().__init__(width, branches)
        self.cells = nn.ModuleDict({f"{name}_tower": nn.ModuleList(cells(name)) for name in ("box", "class")})
        self.towers = nn.ModuleList(DenseTower(width, 0, branch, nn.Identity) for branch in branches)

    def cells_of(self, tower: str) -> list[TowerCell]:
        """The cells of the `box` or the `class` tower."""
        return cast("list[TowerCell]", self.cells[f"{tower}_tower"])

    def _run(self, tower: str, first: Tensor, second: Tensor) -> Tensor:
        for cell in self.cells_of(tower):
            first, second = second, cell(first, second)
        return second

    def forward(
        self, levels: Sequence[Tensor], positives: Tensor | None = None, ignored: Tensor | None = None
    ) -> HeadOutput:
        boxes = [self._run("box", x, x) for x in levels]
        classes = [self._run("class", y, x) for y, x in zip(boxes, levels, strict=True)]
        towers = cast("list[DenseTower]", self.towers)
        outputs, patches = zip(
            *(tower.forward_train(boxes if at else classes) for at, tower in enumerate(towers)), strict=True
        )
        return HeadOutput([Layout.of(levels).by_image(each) for each in outputs], None, {}, patches=patches[0])


class SuperHead(_CellHead):
    """One cell a tower, with a mixed edge from every earlier state to each of its `nodes`."""

    def __init__(self, width: int, branches: Sequence[Branch], *, nodes: Few = 3) -> None:
        def cells(_: str) -> list[TowerCell]:
            return [TowerCell(width, [[(at, MixedEdge(width)) for at in range(node + 2)] for node in range(nodes)])]

        super().__init__(width, branches, cells)

    def genotype(self) -> Towers:
        """The present choice."""
        return Towers(FORMAT, *(self.cells_of(tower)[0].strongest() for tower in ("box", "class")))


class FoundHead(_CellHead):
    """Two cells a tower, as the genotype `cells` has them."""

    def __init__(self, width: int, branches: Sequence[Branch], *, cells: Towers) -> None:
        def cell(tower: str, is_last: bool) -> TowerCell:
            nodes = [[(edge.input, _edge(width, edge.operation)) for edge in edges] for edges in cells.cells[tower]]
            return TowerCell(width, nodes, is_last)

        super().__init__(width, branches, lambda tower: [cell(tower, False), cell(tower, True)])
