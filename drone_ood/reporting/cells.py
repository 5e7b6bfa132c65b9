"""A picture of a genotype's cells."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D


def draw_cells(cells: Mapping[str, Sequence[Sequence[Mapping[str, Any]]]]) -> Figure:
    """Each cell's states from left to right, with an arc for each edge in its operation's colour."""
    figure = Figure((10, 3 * len(cells)), layout="constrained")
    used = sorted({edge["operation"] for nodes in cells.values() for edges in nodes for edge in edges})
    colours = {name: f"C{at}" for at, name in enumerate(used)}
    for axes, (kind, nodes) in zip(figure.subplots(len(cells)), cells.items(), strict=True):
        names = ["input 0", "input 1", *(f"node {at}" for at in range(len(nodes))), "output"]
        frame = {"boxstyle": "round,pad=0.5", "facecolor": "0.93"}
        labels = [axes.text(at, 0, name, ha="center", va="center", bbox=frame) for at, name in enumerate(names)]
        for node, edges in enumerate(nodes, 2):
            arcs = [
                (edge["input"], node, colours[edge["operation"]], bend)
                for edge, bend in zip(edges, (-0.35, 0.35), strict=True)
            ]
            for start, end, colour, bend in (*arcs, (node, len(names) - 1, "0.7", -0.2)):
                arrow = {"arrowstyle": "-|>", "color": colour, "linewidth": 2, "connectionstyle": f"arc3,rad={bend}"}
                axes.annotate(
                    "", (end, 0), (start, 0), arrowprops=arrow | {"patchA": labels[start], "patchB": labels[end]}
                )
        axes.set(title=f"{kind} cell", xlim=(-0.5, len(names) - 0.5), ylim=(-1, 1))
        axes.set_axis_off()
    legend = colours | {"concatenated": "0.7"}
    figure.legend([Line2D([], [], color=c) for c in legend.values()], list(legend), loc="outside lower center", ncols=4)
    return figure
