"""`drone_ood.inspect`: what a dataset holds, and everything that is wrong with it."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.api.session import Settings, as_request, chosen_for, configure
from drone_ood.config.schema import Config
from drone_ood.data.images import Resize, padded, read_pixels
from drone_ood.data.index import Index
from drone_ood.data.problems import Problems
from drone_ood.data.splits import Splits
from drone_ood.errors import InputError
from drone_ood.files import write_json
from drone_ood.models.assigners.atss import ATSS
from drone_ood.models.assigners.base import Priors
from drone_ood.models.detectors.anchors import Anchors
from drone_ood.reporting import plots
from drone_ood.reporting.pictures import draw_detections
from drone_ood.sparse.layout import Layout
from drone_ood.structures import Detections, Record, Targets

_SAMPLED_IMAGES = 200
_TOO_SMALL = "most objects are under 6 pixels at this data.image_size. Raise that, or set data.tile"
_SIZES = {"tiny": 0, "small": 16, "medium": 32, "large": 96}
"""Where each band of box sides starts, in pixels."""


def inspect(*settings: Settings) -> Run:
    """Write `dataset.json`, `problems.txt` and pictures. The data can be used if the result has no `errors`."""
    config = configure(as_request("inspect", settings))[0]
    folder = RunFolder(config.run_dir)
    pictures = folder.plots / "*_samples.png", folder.plots / "box_sizes.png"
    if folder.config.exists():
        raise InputError(f"run_dir={folder.dir} holds a training run. Choose another folder.")
    with folder.writing([folder.dataset, folder.problems, folder.split, *pictures]) as clear:
        return _inspect(config, folder, clear)


def _inspect(config: Config, folder: RunFolder, clear: Callable[[], None]) -> Run:
    problems = Problems(collected=True)
    splits = Splits(config.data, config.shift, need_images=False, problems=problems)
    indexes, absent = {}, []
    for name in dict.fromkeys([*splits.source.splits, *(["val"] if splits.makes_val else [])]):
        try:
            indexes[name] = splits.whole(name)
        except InputError as error:
            absent.append(error)
            (problems.errors if name in ("train", config.data.split) else problems.notes).append(str(error))
    if not indexes:
        raise absent[0]
    if len(first := next(iter(indexes.values()))):
        config = chosen_for(config, splits, first)
        problems.note(_TOO_SMALL, [config.data.root] * _is_too_small(first, Resize.of(config.data)))

    summary: dict[str, Any] = {}
    figures = {}
    for name, index in indexes.items():
        readable = _check(index, name, problems, config.trainer.enable_progress_bar)
        summary[name] = _describe(index, splits, config.neck.options["strides"])
        if shown := [index[at] for at in readable[:: -(-len(readable) // 4) or 1]]:
            figures[f"{name}_samples"] = draw_detections(
                list(map(_labelled, shown)), splits.source.class_names, "Labels"
            )
    figures["box_sizes"] = plots.plot_box_sizes({name: _sides(index) for name, index in indexes.items()})
    _check_leaks(splits, indexes, problems)
    with problems.guard():
        for name, counts in summary.items():
            counts |= _shift_sizes(indexes[name], splits)

    found = [f"error: {text}" for text in dict.fromkeys(problems.errors)] + [f"note: {text}" for text in problems.notes]
    clear()
    if splits.makes_val and {"train", "val"} <= indexes.keys():
        write_json(folder.split, {name: indexes[name].columns["name"].tolist() for name in ("train", "val")})
    write_json(folder.dataset, summary := summary | {"problems": found})
    folder.problems.write_text("".join(f"{line}\n" for line in found), "utf-8", "backslashreplace")
    plots.save_plots(folder.plots, figures)
    return Run(folder.dir, summary, folder.dataset, problems.errors)


def _labelled(record: Record) -> tuple[str, np.ndarray, Detections]:
    labels = torch.from_numpy(record.labels)
    return record.name, read_pixels(record), Detections(torch.from_numpy(record.boxes), torch.ones(len(labels)), labels)


def _check(index: Index, split: str, problems: Problems, progress: bool) -> list[int]:
    """Decode every image and look over its boxes. Returns the positions of the images that can be read."""

    def is_readable(at: int) -> bool:
        record = index[at]
        outside = ((record.boxes[:, :2] >= record.size) | (record.boxes[:, 2:] <= 0)).any(1)
        problems.note("has a box outside the image", [record.name] * int(outside.any()))
        rows = np.column_stack([record.boxes, record.labels]).tolist()
        problems.note("has the same box twice", [record.name] * (len(set(map(tuple, rows))) < len(rows)))
        if isinstance(index.columns["image"][at], str) and not index.columns["image"][at]:
            problems.note("has no image file", [record.name])
            return False
        with problems.guard():
            return bool(read_pixels(record).size)
        return False

    with ThreadPoolExecutor() as pool:
        results = tqdm(pool.map(is_readable, range(len(index))), split, len(index), unit="image", disable=not progress)
        return [at for at, readable in enumerate(results) if readable]


def _check_leaks(splits: Splits, indexes: dict[str, Index], problems: Problems) -> None:
    """Note the twins across the splits that the user made."""
    for name in (name for name in splits.source.splits if name != "train" and {name, "train"} <= indexes.keys()):
        train, other = splits.own("train"), splits.own(name)
        for at, (twin, is_copy) in splits.twins(name, overlaps=True).items():
            what = f"is a copy of {other[twin].image} in {name}, so training leaves it out"
            overlap = f"shares content with {other[twin].image} in {name}, so scores on that will be too high"
            problems.note(what if is_copy else overlap, [train[at].image])


def _is_too_small(index: Index, resize: Resize) -> bool:
    records = [record for record in index[:: len(index) // _SAMPLED_IMAGES + 1] if min(record.size) > 0]
    sides = [
        side for r in records for side in (r.boxes[:, 2:] - r.boxes[:, :2]).prod(1) ** 0.5 / resize.scale(r.size)[0]
    ]
    return bool(sides) and bool(np.median(sides) < 6)


def _sides(index: Index) -> np.ndarray:
    boxes = np.vstack([np.zeros((0, 4)), *(record.boxes for record in index)])
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))


def _describe(index: Index, splits: Splits, strides: list[int]) -> dict[str, Any]:
    class_names = splits.source.class_names
    labels = Counter(label for record in index for label in record.labels.tolist())
    bands = np.histogram(_sides(index), [*_SIZES.values(), np.inf])[0]
    return {
        "images": len(index),
        "boxes": index.object_count(),
        "empty_images": sum(len(record.boxes) == 0 for record in index),
        "ignored_regions": sum(len(record.ignored) for record in index),
        "classes": {name: labels[label] for label, name in enumerate(class_names)},
        "domains": {name: dict(Counter(values.tolist()).most_common()) for name, values in index.attributes.items()},
        "box_sizes": dict(zip(_SIZES, bands.tolist(), strict=True)),
        "foreground": _foreground(index, Resize.of(splits.data), strides),
    }


def _foreground(index: Index, resize: Resize, strides: list[int]) -> dict[str, float]:
    """The ratio of each level's positions that are positive, which is where adaptive masks settle."""
    positives, positions = np.zeros(len(strides)), np.full(len(strides), 1e-9)
    for record in (record for record in index[:: len(index) // _SAMPLED_IMAGES + 1] if min(record.size) > 0):
        size = resize.size(record.size)
        boxes = torch.from_numpy(record.boxes * size[0] / record.size[0]).float()
        zeros, (width, height) = torch.zeros(len(boxes), dtype=torch.long), padded(size)
        layout = Layout.of([torch.empty(1, 0, -(-height // stride), -(-width // stride)) for stride in strides])
        priors = Priors(layout, torch.tensor(strides).float(), Anchors([1.0], [1.0]))
        assigned = ATSS()(Targets(boxes, zeros, zeros, boxes[:0], zeros[:0]), priors)
        positives += [int((level >= 0).sum()) for level in assigned[0].split(layout.areas)]
        positions += layout.areas
    ratios = dict(zip((f"stride {stride}" for stride in strides), (positives / positions).tolist(), strict=True))
    return ratios | {"all": float(positives.sum() / positions.sum())}


def _shift_sizes(index: Index, splits: Splits) -> dict[str, int]:
    if (shift := splits.shift) is None:
        return {}
    values = index.attributes[shift.attribute]
    return {"source": int(np.isin(values, shift.source).sum()), "target": int(np.isin(values, shift.target).sum())}
