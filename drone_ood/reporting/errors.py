"""A model's errors as a table by class and as pictures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from drone_ood.data.images import read_pixels, resized
from drone_ood.metrics.errors import SCORES, ErrorAnalysis, Judged
from drone_ood.reporting.pictures import show
from drone_ood.reporting.plots import add_legend

_MOST_CLASSES = 20
"""Plots show the commonest ones."""
_PICTURE_SIDE = 1280


def class_table(errors: ErrorAnalysis, names: Sequence[str], scores: Mapping[str, float]) -> list[dict[str, Any]]:
    """A row for each class with objects or detections. AP is the first protocol's that has one for each class."""
    prefix = next((name.partition("/")[0] for name in scores if name.partition("/")[0].endswith("_class_AP")), "")
    rows = []
    for at, name in enumerate(names):
        hits, objects, detected = (
            int(part.sum()) for part in (errors.confusion[at, at], errors.confusion[at], errors.confusion[:, at])
        )
        if objects or detected:
            counts = {"class": name, "objects": objects, "found": hits, "false_alarms": detected - hits}
            shares = {"precision": (hits, detected), "recall": (hits, objects), "f1": (2 * hits, objects + detected)}
            rows.append(
                counts
                | {key: 100 * part / whole if whole else None for key, (part, whole) in shares.items()}
                | {"AP": scores.get(f"{prefix}/{name}"), "threshold": float(errors.thresholds[at])}
                | {"best_threshold": float(errors.best_thresholds[at])}
            )
    return rows


def worst_images(errors: ErrorAnalysis) -> list[tuple[Judged, np.ndarray]]:
    """The worst images whose files are at hand, with their pixels at a size for viewing."""
    found = []
    for image in errors.worst:
        if not isinstance(file := image.record.image, Path) or file.is_file():
            scale = min(1, _PICTURE_SIDE / max(image.record.size))
            width, height = (max(1, round(side * scale)) for side in image.record.size)
            found.append((image, resized(read_pixels(image.record), (width, height))))
    return found


def draw_errors(errors: ErrorAnalysis, names: Sequence[str]) -> dict[str, Figure]:
    """Scores against the threshold, the confusion matrix, and the worst images."""
    totals = errors.confusion[:-1].sum(1)
    labels = sorted(np.argsort(-totals, kind="stable")[:_MOST_CLASSES].tolist())
    figures = {
        "thresholds": _plot_thresholds(errors, [label for label in labels if totals[label]], names),
        "confusion": _plot_confusion(errors.confusion, labels, names),
    }
    return figures | ({"worst": _draw_worst(worst)} if (worst := worst_images(errors)) else {})


def _plot_thresholds(errors: ErrorAnalysis, labels: list[int], names: Sequence[str]) -> Figure:
    figure = Figure((13, 4))
    panels = figure.subplots(
        1, 3, sharey=True, gridspec_kw={"left": 0.04, "right": 0.84, "wspace": 0.08, "bottom": 0.13}
    )
    tables = {"precision": errors.precision, "recall": errors.recall, "F1": errors.f1}
    for axes, (title, table) in zip(panels, tables.items(), strict=True):
        axes.set(title=f"{title} at IoU 0.5", xlabel="lowest score kept", xlim=(0, 1), ylim=(0, 1.02))
        marks = np.searchsorted(SCORES, errors.thresholds).clip(max=len(SCORES) - 1)
        styles = ["o-"] * 10 + ["o--"] * 10
        lines = [
            axes.plot(SCORES, table[at], style, markevery=[marks[at]])[0]
            for at, style in zip(labels, styles, strict=False)
        ]
    add_legend(figure, lines, [names[at] for at in labels], loc="center right", fontsize=8, title="dots: thresholds")
    return figure


def _plot_confusion(confusion: np.ndarray, labels: list[int], names: Sequence[str]) -> Figure:
    counts = confusion[np.ix_([*labels, -1], [*labels, -1])]
    shares = counts / confusion[[*labels, -1]].sum(1, keepdims=True).clip(1)
    figure = Figure((3.5 + 0.45 * len(counts),) * 2, layout="constrained")
    axes = figure.add_subplot(xlabel="detected as", ylabel="truth", title="Shaded by share of the row")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    shown = [names[at][:30] for at in labels]
    axes.set_xticks(range(len(counts)), [*shown, "(missed)"], rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(counts)), [*shown, "(nothing)"], parse_math=False)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    return figure


def _draw_worst(images: Sequence[tuple[Judged, np.ndarray]]) -> Figure:
    columns, rows = min(len(images), 2), -(-len(images) // 2)
    figure = Figure((8 * columns, 5.2 * rows + 0.5))
    figure.subplots_adjust(0.01, 0.07, 0.99, 0.95, 0.02, 0.08)
    for at, (image, pixels) in enumerate(images, 1):
        truth, false = image.record.boxes, image.rows[image.objects < 0, :4]
        title = f"{image.record.name}: {len(image.missed)} of {len(truth)} missed, {len(false)} false"
        show(axes := figure.add_subplot(rows, columns, at), pixels, title)
        kinds = {"lime": truth[image.objects[image.objects >= 0]], "yellow": truth[image.missed], "red": false}
        scale = pixels.shape[1] / image.record.size[0]
        for colour, boxes in kinds.items():
            corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] * scale - 0.5
            axes.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors=colour), autolim=False)
    add_legend(figure, axes.collections, ["truth, found", "truth, missed", "false alarm"], loc="lower center", ncols=3)
    return figure
