"""A found architecture, as stored in `genotype.json`."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from drone_ood.files import read_json

FORMAT = 1

Operation = Literal["swin_light", "swin_heavy", "skip"]
OPERATIONS: tuple[Operation, ...] = get_args(Operation)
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


class Space(Struct, forbid_unknown_fields=True):
    """The search space. The four cells have `width`, and then twice, four and eight times as much."""

    width: Channels
    nodes: Few
    window: Few
    swin_light: Stage
    swin_heavy: Stage


class Edge(Struct, frozen=True, forbid_unknown_fields=True):
    """An operation on an earlier state. States 0 and 1 are the cell's inputs, and state 2 is its first node."""

    input: int
    operation: Operation

    @staticmethod
    def numbered(candidate: int) -> "Edge":
        """A node's candidates are numbered input by input."""
        return Edge(candidate // len(OPERATIONS), OPERATIONS[candidate % len(OPERATIONS)])


class Genotype(Struct, forbid_unknown_fields=True):
    """The two edges into each node of the normal cell, and of the reduction cells."""

    format: int
    space: Space
    normal: list[tuple[Edge, Edge]]
    reduction: list[tuple[Edge, Edge]]

    def __post_init__(self) -> None:
        if self.format > FORMAT:
            raise ValueError(f"it has format {self.format}, and this drone-ood reads up to {FORMAT}")
        for kind in KINDS:
            if len(getattr(self, kind)) != self.space.nodes:
                raise ValueError(f"{kind} must list {self.space.nodes} nodes")
            for node, edges in enumerate(getattr(self, kind)):
                if edges[0] == edges[1] or not all(0 <= edge.input < node + 2 for edge in edges):
                    raise ValueError(f"{kind}[{node}] needs two different edges from inputs 0 to {node + 1}")

    @staticmethod
    def read(path: str | Path) -> "Genotype":
        """Read and check a file. A run folder stands for the one in it."""
        return read_json(Path(path, "genotype.json") if Path(path).is_dir() else Path(path), Genotype)
