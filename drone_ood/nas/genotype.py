"""A found architecture, as stored in `genotype.json`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Meta, Struct

from drone_ood.files import read_json

FORMAT = 1

SwinOperation = Literal["swin_light", "swin_heavy", "skip"]
DartsOperation = Literal["max_pool", "average_pool", "skip", "separable3", "separable5", "dilated3", "dilated5"]
TowerOperation = Literal["full1", "full2", "full3", "full1+", "full2+", "thin1", "thin2", "thin3", "thin1+", "thin2+"]
"""So many standard or depthwise-separable layers. With a plus, a dilated separable one follows."""
TOWER_OPERATIONS: tuple[TowerOperation, ...] = get_args(TowerOperation)
KINDS = ("normal", "reduction")

Channels = Annotated[int, Meta(ge=8, le=2048, multiple_of=8)]
Few = Annotated[int, Meta(ge=1, le=16)]


class Stage(Struct, forbid_unknown_fields=True):
    """The size of a Swin operation."""

    width: Channels
    depth: Few
    heads: Few

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError("heads must divide width")


class Space(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A backbone's search space: `depth` cells in four stages, of `width` and then twice, four and eight times as much.

    The operations are NAS-DO's Swin stages, or with `darts` NAS-OoD's convolutions and pools.
    """

    width: Channels
    nodes: Few
    window: Few | None = None
    swin_light: Stage | None = None
    swin_heavy: Stage | None = None
    darts: bool = False
    depth: Annotated[int, Meta(ge=4, le=40, multiple_of=4)] = 4

    def __post_init__(self) -> None:
        if not self.darts and None in (self.window, self.swin_light, self.swin_heavy):
            raise ValueError("Swin operations need window, swin_light and swin_heavy")

    @property
    def operations(self) -> tuple[str, ...]:
        """What an edge may be."""
        return get_args(DartsOperation if self.darts else SwinOperation)


class Edge(Struct, frozen=True, forbid_unknown_fields=True):
    """An operation on an earlier state. States 0 and 1 are the cell's inputs, and state 2 is its first node."""

    input: int
    operation: SwinOperation | DartsOperation | TowerOperation

    @staticmethod
    def numbered(candidate: int, operations: tuple[Any, ...]) -> "Edge":
        """A node's candidates are numbered input by input."""
        return Edge(candidate // len(operations), operations[candidate % len(operations)])


Nodes = list[tuple[Edge, Edge]]


def _check(found: int, cells: dict[str, Nodes], count: int, operations: tuple[str, ...]) -> None:
    if found > FORMAT:
        raise ValueError(f"it has format {found}, and this drone-ood reads up to {FORMAT}")
    for kind, nodes in cells.items():
        if len(nodes) != count:
            raise ValueError(f"{kind} must list {count} nodes")
        for node, edges in enumerate(nodes):
            if edges[0] == edges[1] or not all(0 <= edge.input < node + 2 for edge in edges):
                raise ValueError(f"{kind}[{node}] needs two different edges from inputs 0 to {node + 1}")
            if not all(edge.operation in operations for edge in edges):
                raise ValueError(f"{kind}[{node}] needs operations from {', '.join(operations)}")


class Genotype(Struct, forbid_unknown_fields=True):
    """A backbone: the two edges into each node of the normal cells, and of the reduction cells."""

    part: ClassVar[str] = "backbone"

    format: int
    space: Space
    normal: Nodes
    reduction: Nodes

    def __post_init__(self) -> None:
        _check(self.format, self.cells, self.space.nodes, self.space.operations)

    @property
    def cells(self) -> dict[str, Nodes]:
        """Each kind's nodes."""
        return {kind: getattr(self, kind) for kind in KINDS}

    @property
    def method(self) -> str:
        """The `nas` that searches this space."""
        return "nas_ood" if self.space.darts else "nas_do"


class Towers(Struct, forbid_unknown_fields=True):
    """A head: the two edges into each node of the box tower's cells, and of the class tower's."""

    part: ClassVar[str] = "head"
    method: ClassVar[str] = "nas_fad"

    format: int
    box_tower: Annotated[Nodes, Meta(min_length=1, max_length=16)]
    class_tower: Nodes

    def __post_init__(self) -> None:
        _check(self.format, self.cells, len(self.box_tower), TOWER_OPERATIONS)

    @property
    def cells(self) -> dict[str, Nodes]:
        """Each tower's nodes."""
        return {"box": self.box_tower, "class": self.class_tower}


def genotype_file(path: str | Path) -> Path:
    """A run folder stands for the file in it."""
    return Path(path, "genotype.json") if Path(path).is_dir() else Path(path)


def read_genotype(path: str | Path) -> Genotype | Towers:
    """Read and check a `genotype_file`."""
    file = genotype_file(path)
    return read_json(file, Towers) if "box_tower" in read_json(file, dict) else read_json(file, Genotype)
