"""VisDrone2019-DET as it is downloaded: Zhu et al., "Detection and Tracking Meet Drones Challenge", TPAMI 2021.

A split is a folder of `images` and `annotations`. An annotation row is
`left,top,width,height,score,category,truncation,occlusion`. Categories 1 to 10 are the classes, 0 is an ignored region
and 11 is "others". A score of 0 marks a box that is not to be learnt.
"""

import logging
from pathlib import Path

import numpy as np

from drone_ood.boxes import to_xyxy
from drone_ood.data.download import cache_folder, fetch_archive
from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.errors import InputError, choose
from drone_ood.files import files_by_stem, read_numbers
from drone_ood.structures import ANY_CLASS, NO_CLASS, Record

log = logging.getLogger(__name__)

_FOLDERS = {split: f"VisDrone2019-DET-{split}" for split in ("train", "val", "test-dev", "test-challenge")}
_LABELS = np.array([ANY_CLASS, *range(10), NO_CLASS])
_SEARCH_DEPTH = 3


class VisDrone:
    """The splits under `root`. With no root, each is downloaded from `url` when it is first read."""

    classes: tuple[str, ...] = (
        "pedestrian",
        "people",
        "bicycle",
        "car",
        "van",
        "truck",
        "tricycle",
        "awning-tricycle",
        "bus",
        "motor",
    )
    protocols: tuple[str, ...] = ("visdrone", "coco")

    def __init__(self, root: str | Path | None, url: str = "") -> None:
        self.root, self.url = None if root is None else Path(root), url

    def is_labelled(self, split: str) -> bool:
        return split != "test-challenge"

    def read(self, split: str) -> list[Record]:
        folder = self._folder(split)
        parts = _subfolders(folder)
        images = files_by_stem(parts["images"], IMAGE_SUFFIXES)
        if not images:
            raise InputError(f"{parts['images']} holds no images.")
        if not self.is_labelled(split):
            return [_record(image, np.zeros((0, 8))) for image in images.values()]
        if "annotations" not in parts:
            raise InputError(f"{folder} has no annotations folder.")

        annotations = files_by_stem(parts["annotations"], (".txt",))
        records, flat = [], 0
        for stem, image in images.items():
            if stem not in annotations:
                raise InputError(f"{image} has no annotation file {parts['annotations'] / image.stem}.txt.")
            rows = _read_rows(annotations[stem])
            solid = (rows[:, 2:4] > 0).all(1)
            flat += len(rows) - solid.sum()
            records.append(_record(image, rows[solid]))
        boxes = sum(len(record.boxes) for record in records)
        dropped = f" Dropped {flat} with no width or height." if flat else ""
        log.info("VisDrone %s: %d images, %d boxes.%s", split, len(records), boxes, dropped)
        if unused := [path for stem, path in annotations.items() if stem not in images]:
            log.warning("%d annotation files have no image and are left out, such as %s.", len(unused), unused[0])
        return records

    def _folder(self, split: str) -> Path:
        name, root = choose(_FOLDERS, split, "data.split"), self.root
        if root is None:
            root = cache_folder() / "visdrone" / name
            fetch_archive(f"{self.url}/{name}.zip", root)
        if not root.is_dir():
            raise InputError(f"data.root={root} is not a folder.")
        # Archives get unpacked inside folders of their own name, and `root` may be the split itself.
        level = [root]
        for _ in range(_SEARCH_DEPTH + 1):
            deeper = []
            for folder in level:
                children, title = _subfolders(folder), folder.name.lower()
                if "images" in children and (title == split or title.endswith(f"det-{split}")):
                    return folder
                deeper += [child for key, child in children.items() if key not in ("images", "annotations")]
            level = deeper
        raise InputError(f"data.root={root} has no {split} split. Expected {name}/images and {name}/annotations in it.")


def _subfolders(folder: Path) -> dict[str, Path]:
    try:
        return {
            p.name.lower(): p for p in sorted(folder.iterdir()) if p.is_dir() and not p.name.startswith((".", "__"))
        }
    except PermissionError:
        return {}


def _read_rows(path: Path) -> np.ndarray:
    table = read_numbers(path, 8)
    category = table.values[:, 5]
    table.refuse((category < 0) | (category > 11) | (category % 1 != 0), "the category must be 0 to 11")
    table.refuse(table.values[:, 2:4].min(1) < 0, "the width or height is negative")
    return table.values


def _record(image: Path, rows: np.ndarray) -> Record:
    boxes, labels = to_xyxy(rows[:, :4]).astype(np.float32), _LABELS[rows[:, 5].astype(int)]
    learnt = (labels >= 0) & (rows[:, 4] != 0)
    return Record(image.stem, image, image_size(image), boxes[learnt], labels[learnt], boxes[~learnt], labels[~learnt])
