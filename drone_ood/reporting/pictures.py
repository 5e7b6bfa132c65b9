"""Detections and masks drawn on images. Pixels are `[height, width, 3]` RGB bytes."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from drone_ood.inference.placement import upsample_mask
from drone_ood.reporting.plots import add_legend
from drone_ood.structures import SHOWN_SCORE, Detections


def show(axes: Axes, pixels: np.ndarray, title: str) -> None:
    """A picture under a title that stays as it is written."""
    axes.imshow(pixels)
    axes.set_title(title.encode(errors="replace").decode(), fontsize=9, parse_math=False)
    axes.set_axis_off()


def draw_detections(
    images: Sequence[tuple[str, np.ndarray, Detections]],
    class_names: Sequence[str],
    caption: str = f"Score of {SHOWN_SCORE} or more",
) -> Figure:
    """A grid of named images with their confident detections, coloured by class."""
    columns = min(len(images), 2)
    rows = -(-len(images) // columns)
    figure = Figure((7 * columns, 5 * rows + 0.6), layout="constrained")
    colours = colormaps["tab10" if len(class_names) <= 10 else "tab20"]
    shown = set()
    for at, (name, pixels, detections) in enumerate(images, 1):
        axes = figure.add_subplot(rows, columns, at)
        show(axes, pixels, name)
        for (left, top, right, bottom), score, label in zip(*(part.tolist() for part in detections), strict=True):
            if score >= SHOWN_SCORE:
                corner, colour = (left - 0.5, top - 0.5), colours(label % colours.N)
                axes.add_patch(Rectangle(corner, right - left, bottom - top, fill=False, color=colour, linewidth=1.2))
                shown.add(label)
    handles = [Patch(color=colours(label % colours.N)) for label in sorted(shown)]
    add_legend(
        figure,
        handles,
        [class_names[label] for label in sorted(shown)],
        loc="outside lower center",
        ncols=10,
        title=caption,
    )
    return figure


def draw_masks(pixels: np.ndarray, masks: dict[str, list[np.ndarray]], strides: Sequence[int]) -> Figure:
    """Each branch's `[height, width]` mask on each level, lit over the network's input (the paper's Figure 4)."""
    height, width = pixels.shape[:2]
    figure = Figure((4 * len(strides), (4 * height / width + 0.4) * len(masks)), layout="constrained")
    grid = figure.subplots(len(masks), len(strides), squeeze=False)
    for row, (branch, levels) in zip(grid, masks.items(), strict=True):
        for axes, mask, stride in zip(row, levels, strides, strict=True):
            cover = upsample_mask(mask, stride)[:height, :width, None]
            lit = np.where(cover, pixels * 0.7 + np.array([76, 70, 0]), pixels * 0.4).astype(np.uint8)
            show(axes, lit, f"{branch}, stride {stride}: {mask.mean():.1%} active")
    return figure


def draw_similarity(cosines: np.ndarray) -> Figure:
    """`[layers, height, width]` cosines of sparse and dense features, NaN where inactive (the paper's Figure 3)."""
    layers, height, width = cosines.shape
    figure = Figure((4 * layers + 1, 4 * height / width + 0.6), layout="constrained")
    for at, (axes, layer) in enumerate(zip(figure.subplots(1, layers, squeeze=False)[0], cosines, strict=True), 1):
        shown = axes.imshow(layer, vmin=0, vmax=1)
        mean = f"mean {np.nanmean(layer):.2f}" if np.isfinite(layer).any() else "nothing active"
        axes.set(title=f"layer {at}: {mean}", xticks=[], yticks=[], facecolor="0.85")
    figure.colorbar(shown, ax=figure.axes, label="cosine of sparse and dense features")
    return figure
