"""Curves of a run and of a benchmark."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drone_ood.files import replacing

Series = tuple[list[int], list[float]]


def read_history(path: Path) -> dict[str, Series]:
    """The steps and values of each column of a `metrics.csv`."""
    history: dict[str, Series] = defaultdict(lambda: ([], []))
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for name, value in row.items():
                if value:
                    history[name][0].append(int(row["step"]))
                    history[name][1].append(float(value))
    return dict(history)


def add_legend(figure: Figure | Axes, handles: Sequence[Any], names: Sequence[str], **placing: Any) -> None:
    """A legend whose names are shown as they are, whatever their dollar signs and underscores."""
    for text, name in zip(figure.legend(handles, ["."] * len(names), **placing).get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def plot_box_sizes(sides: Mapping[str, np.ndarray]) -> Figure:
    """For each split, a histogram of the square root of box area."""
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="box side in pixels", ylabel="boxes", xscale="log")
    for name, values in sides.items():
        axes.hist(values, np.geomspace(2, 2048, 51).tolist(), histtype="step", label=name)
    axes.legend()
    return figure


def plot_losses(history: Mapping[str, Series]) -> Figure:
    """Every loss term against the step."""
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="weighted loss", yscale="log")
    for name, series in history.items():
        if name.startswith("loss/"):
            axes.plot(*series, marker=".", label=name.removeprefix("loss/"))
    axes.legend()
    return figure


def plot_ap(history: Mapping[str, Series]) -> Figure:
    """Each protocol's AP and AP50 in validation, against the epoch."""
    figure, epochs = Figure((7, 4.5)), dict(zip(*history.get("epoch", ([], [])), strict=True))
    axes = figure.add_subplot(xlabel="epoch", ylabel="validation score")
    for name, (steps, values) in history.items():
        if re.fullmatch(r"(val/)?\w+/AP(50)?", name):
            axes.plot([epochs[step] + 1 for step in steps], values, marker=".", label=name.removeprefix("val/"))
    axes.legend()
    return figure


def plot_active(history: Mapping[str, Series]) -> Figure:
    """For each level, each branch's active ratio in training beside its target."""
    levels = sorted(name.split("/")[0] for name in history if name.startswith("mask_") and name.endswith("/target"))
    figure = Figure((3.2 * len(levels), 3.2), layout="constrained")
    for axes, level in zip(figure.subplots(1, len(levels), sharey=True, squeeze=False)[0], levels, strict=True):
        for name, series in history.items():
            if name.startswith(f"{level}/"):
                axes.plot(*series, "k--" if name.endswith("/target") else ".-", label=name.split("/")[1])
        axes.set(title=level.removeprefix("mask_"), xlabel="step")
    figure.axes[0].set_ylabel("active ratio")
    figure.axes[0].legend()
    return figure


def plot_search(history: Mapping[str, Series]) -> Figure:
    """How far each node's choice moved after each epoch, and the size of the chosen detector."""
    figure = Figure((11, 4), layout="constrained")
    moved, size = figure.subplots(1, 2)
    for name, series in history.items():
        if name.startswith("search_change/"):
            moved.plot(*series, marker=".", label=name.split("/")[1])
    moved.set(xlabel="step", ylabel="change of the architecture's weights")
    moved.legend()
    size.plot(*history["search/parameters"], marker=".")
    size.set(xlabel="step", ylabel="parameters")
    return figure


def plot_embedding(points: np.ndarray, colourings: Mapping[str, np.ndarray]) -> Figure:
    """The same `[n, 2]` points, once for each way of naming them."""
    figure = Figure((6.5 * len(colourings), 5), layout="constrained")
    for panel, (title, names) in zip(
        figure.subfigures(1, len(colourings), squeeze=False)[0], colourings.items(), strict=True
    ):
        axes = panel.add_subplot(title=f"t-SNE by {title}", xticks=[], yticks=[])
        marks = [axes.scatter(*points[names == name].T, s=8) for name in np.unique(names)]
        add_legend(axes, marks, np.unique(names).tolist())
    return figure


def plot_precision_recall(curves: Mapping[str, np.ndarray]) -> Figure:
    """Each class's precision at evenly spaced recalls."""
    figure = Figure((7, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    lines = [axes.plot(np.linspace(0, 1, len(precision)), precision)[0] for precision in curves.values()]
    add_legend(figure, lines, list(curves), loc="outside right upper", ncols=len(lines) // 20 + 1)
    return figure


def plot_corruptions(values: Mapping[str, float], score: str) -> Figure:
    """A score, and the masks' recall if there is one, against each corruption's strength. Strength 0 is clean."""
    keys = [key for key in (score, "mask/recall") if key in values]
    names = [found[1] for key in values if (found := re.fullmatch(f"corruption/(.*)/strength1/{score}", key))]
    figure = Figure((5 * len(keys) + 2, 4.5), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        series = (
            [values[key], *(values[f"corruption/{name}/strength{at}/{key}"] for at in (1, 2, 3))] for name in names
        )
        lines = [axes.plot(each, marker="o")[0] for each in series]
        axes.set(xlabel="strength", ylabel=key, xticks=range(4), ylim=(0, None))
    add_legend(figure, lines, names, loc="outside right upper")
    return figure


def plot_accuracy_latency(points: Mapping[str, tuple[float, float, float | None]], score: str) -> Figure:
    """Named points of latency, score and the score's deviation."""
    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="milliseconds an image", ylabel=score)
    marks = [
        axes.errorbar(latency, value, deviation, marker="osD^v"[at // 10 % 5], capsize=3)
        for at, (latency, value, deviation) in enumerate(points.values())
    ]
    add_legend(figure, marks, list(points), loc="outside right upper")
    axes.set_xlim(left=0)
    return figure


def save_plots(folder: Path, figures: Mapping[str, Figure]) -> dict[str, Path]:
    """Write each figure as `NAME.png`."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.png" for name in figures}
    for name, figure in figures.items():
        with replacing(paths[name], durable=False) as partial:
            figure.savefig(partial, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return paths
