"""BDD100K as it is downloaded: Yu et al., CVPR 2020. Any of its three label releases works, and the newest is used."""

import logging
import os
import re
from pathlib import Path

import numpy as np

from drone_ood.bdd100k_format import CLASSES, Frame
from drone_ood.data.images import IMAGE_SUFFIXES
from drone_ood.data.index import Index, IndexBuilder, cached
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, existing_root
from drone_ood.errors import InputError, choose
from drone_ood.files import read_json, walk_files

log = logging.getLogger(__name__)

_LAYOUT = (
    "BDD100K needs a manual download from http://bdd-data.berkeley.edu. Unpack '100K Images' and the detection labels "
    "anywhere in one folder, and pass that as data.root. Expected images/100k/{train,val} and "
    "labels/det_20/det_{train,val}.json, or an older label release."
)
_SIZE = (1280, 720)
_ATTRIBUTES = {"weather": "weather", "time": "timeofday", "scene": "scene"}
_RELEASES = (
    r"[/\\]det_(?:v2_)?{split}(?:_release)?\.json(\.gz)?$",
    r"[/\\]bdd100k_labels_images_{split}\.json(\.gz)?$",
    r"[/\\](labels|100k)[/\\]{split}[/\\][^/\\]+\.json$",
)


class BDD100K(Source):
    """Images are found by name wherever they lie under `root`. A ride is the frames that share a name's prefix."""

    class_names = CLASSES
    splits = ("train", "val")
    has_official_splits = True
    protocols = ("bdd100k",)
    results = "bdd100k"

    def __init__(self, root: str | Path | None) -> None:
        self.root = existing_root(root, _LAYOUT)
        self.label_files: list[str] = []
        self.images: dict[str, str] = {}
        for path in walk_files(self.root, (".json", ".json.gz", *IMAGE_SUFFIXES)):
            stem, _, suffix = path.rpartition(os.sep)[2].lower().rpartition(".")
            if suffix in ("json", "gz"):
                self.label_files.append(path)
            elif stem not in self.images or self._rank(path) > self._rank(self.images[stem]):
                self.images[stem] = path

    def _rank(self, path: str) -> tuple[bool, bool]:
        """Segmentation masks and the 10K set reuse the photos' names."""
        return path.lower().endswith(".jpg"), "100k" in os.path.relpath(path, self.root).lower().split(os.sep)

    def index(self, split: str, problems: Problems) -> Index:
        files = self._labels(choose({name: name for name in self.splits}, split, "data.split"))
        index = cached(files, None, lambda: _parse(files, problems), problems)
        return index.with_column(
            "image", [self.images.get(name.lower(), "") for name in index.columns["name"].tolist()]
        )

    def _labels(self, split: str) -> list[str]:
        for release in _RELEASES:
            pattern = re.compile(release.format(split=split), re.IGNORECASE)
            if files := [path for path in self.label_files if pattern.search(path)]:
                log.info("Labels: %s", os.path.dirname(files[0]) if release is _RELEASES[-1] else files[0])
                return files if release is _RELEASES[-1] else files[:1]
        raise InputError(f"data.root={self.root} has no {split} labels. {_LAYOUT}")


def _parse(files: list[str], problems: Problems) -> Index:
    builder = IndexBuilder()
    for path in map(Path, files):
        with problems.guard():
            content = read_json(path, list[Frame] | Frame)  # type: ignore[arg-type]
            for frame in content if isinstance(content, list) else [content]:
                with problems.guard():
                    attributes = {ours: (frame.attributes or {}).get(theirs) for ours, theirs in _ATTRIBUTES.items()}
                    builder.add(frame.stem, "", _SIZE, frame.rows(path), frame.stem.split("-")[0], attributes)
    index = builder.finish()
    names, counts = np.unique(index.columns["name"], return_counts=True)
    for name in names[counts > 1]:
        problems.error(f"{files[0]}: {name} is listed more than once.")
    return index
