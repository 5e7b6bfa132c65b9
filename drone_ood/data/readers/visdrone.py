"""VisDrone2019-DET as it is downloaded: Zhu et al., "Detection and Tracking Meet Drones Challenge", TPAMI 2021.

A split is a folder of `images` and `annotations`. An annotation row is
`left,top,width,height,score,category,truncation,occlusion`. Categories 1 to 10 are the classes, 0 is an ignored region
and 11 is "others". A score of 0 marks a box that is not to be learnt.
"""

from pathlib import Path

import numpy as np

from drone_ood.boxes import to_xyxy
from drone_ood.data.download import cache_folder, fetch_archive
from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source
from drone_ood.errors import InputError, choose
from drone_ood.files import files_by_stem, is_visible, read_numbers
from drone_ood.structures import ANY_CLASS, NO_CLASS

_FOLDERS = {split: f"VisDrone2019-DET-{split}" for split in ("train", "val", "test-dev", "test-challenge")}
_LABELS = np.array([ANY_CLASS, *range(10), NO_CLASS])
_SEARCH_DEPTH = 3
_URL = "https://github.com/ultralytics/assets/releases/download/v0.0.0"


class VisDrone(Source):
    """The splits under `root`. With no root, each is downloaded from `url` when it is first read."""

    class_names = (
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
    splits = ("train", "val", "test-dev")
    has_official_splits = True
    protocols = ("visdrone", "coco")
    results = "visdrone"

    def __init__(self, root: str | Path | None, url: str = _URL) -> None:
        self.root, self.url = None if root is None else Path(root), url

    def index(self, split: str, problems: Problems) -> Index:
        folder = self._folder(split, download=not problems.collected or split != "test-dev")
        parts, labelled = _subfolders(folder), split in self.splits
        images = files_by_stem(parts["images"], IMAGE_SUFFIXES)
        if labelled and "annotations" not in parts:
            raise InputError(f"{folder} has no annotations folder.")
        annotations = files_by_stem(parts["annotations"], (".txt",)) if labelled else {}
        problems.note(
            "has no image, so it is left out", (path for stem, path in annotations.items() if stem not in images)
        )
        builder = IndexBuilder()
        for stem, image in images.items():
            with problems.guard():
                if labelled and stem not in annotations:
                    raise InputError(f"{image} has no annotation file {parts['annotations'] / image.stem}.txt.")
                rows = _read_rows(annotations[stem]) if labelled else np.zeros(0)
                builder.add(image.stem, image, image_size(image), rows, group=stem.split("_")[0])
        return builder.finish()

    def _folder(self, split: str, download: bool) -> Path:
        name, root = choose(_FOLDERS, split, "data.split"), self.root
        if root is None:
            root = cache_folder() / "visdrone" / name
            if download:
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
        return {p.name.lower(): p for p in sorted(folder.iterdir()) if p.is_dir() and is_visible(p.name)}
    except PermissionError:
        return {}


def _read_rows(path: Path) -> np.ndarray:
    table = read_numbers(path, 8)
    category = table.values[:, 5]
    table.refuse((category < 0) | (category > 11) | (category % 1 != 0), "the category must be 0 to 11")
    table.refuse(table.values[:, 2:4].min(1) < 0, "the width or height is negative")
    labels = _LABELS[category.astype(int)]
    return np.column_stack([to_xyxy(table.values[:, :4]), labels, (labels >= 0) & (table.values[:, 4] != 0)])
