"""UAVDT as it is downloaded: Du et al., "The Unmanned Aerial Vehicle Benchmark", ECCV 2018.

A sequence runs from its first frame to its last annotated one. A frame without boxes within that range is empty, and
later frames are left out, because they do hold vehicles. The folder of a sequence's attribute file gives its split.
"""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from drone_ood.boxes import to_xyxy
from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, existing_root
from drone_ood.errors import InputError, choose
from drone_ood.files import read_numbers, walk_files
from drone_ood.settings import Count
from drone_ood.structures import ANY_CLASS

_LAYOUT = (
    "UAVDT needs a manual download from https://sites.google.com/view/grli-uavdt. Unpack UAV-benchmark-M, "
    "UAV-benchmark-MOTD_v1.0 and M_attr side by side in one folder, and pass that as data.root."
)
_USUAL_SIZE = (1024, 540)
_LONGEST_SEQUENCE = 100_000
_FLAGS = {
    "weather": ("daylight", "night", "fog"),
    "altitude": ("low", "medium", "high"),
    "view": ("front", "side", "bird"),
}


class UAVDT(Source):
    """The official 30 training and 20 test sequences. Training takes every `frame_stride`th frame."""

    class_names = ("car", "truck", "bus")
    splits = ("train", "test")
    has_official_splits = True
    protocols = ("coco", "uavdt")
    results = "uavdt"

    def __init__(self, root: str | Path | None, frame_stride: Count = 1) -> None:
        self.root, self.frame_stride = existing_root(root, _LAYOUT), frame_stride
        self.texts: dict[tuple[str, str], Path] = {}
        self.frames: dict[str, dict[int, str]] = defaultdict(dict)
        for path in walk_files(self.root, (".txt", *IMAGE_SUFFIXES)):
            if text := re.search(r"(M\d{4}) ?_(attr|gt_whole|gt_ignore)\.txt$", path, re.IGNORECASE):
                self.texts[text[1].upper(), text[2].lower()] = Path(path)
            elif frame := re.search(r"(M\d{4})[/\\](?:img1[/\\])?img(\d+)\.(?!txt)\w+$", path, re.IGNORECASE):
                self.frames[frame[1].upper()][int(frame[2])] = path

    def index(self, split: str, problems: Problems) -> Index:
        stride = choose({"train": self.frame_stride, "test": 1}, split, "data.split")
        listed = sorted(
            s for (s, kind), path in self.texts.items() if kind == "attr" and path.parent.name.lower() == split
        )
        if not listed:
            raise InputError(f"data.root={self.root} has no M_attr/{split} files. {_LAYOUT}")
        unlisted = [
            path for (s, kind), path in self.texts.items() if kind == "gt_whole" and (s, "attr") not in self.texts
        ]
        problems.note("left out, because no file in M_attr gives its split", unlisted)
        builder = IndexBuilder()
        for sequence in listed:
            with problems.guard():
                self._add(builder, sequence, stride, problems)
        return builder.finish()

    def _add(self, builder: IndexBuilder, sequence: str, stride: int, problems: Problems) -> None:
        objects, regions = (self._rows(sequence, kind) for kind in ("gt_whole", "gt_ignore"))
        rows = np.vstack([objects, regions])
        rows = rows[rows[:, 0].argsort(kind="stable")]
        last, images = int(objects[:, 0].max(initial=0)), self.frames[sequence]
        problems.note("left out, because it follows the last annotated frame", (images[f] for f in images if f > last))
        size = image_size(Path(next(iter(images.values())))) if images else _USUAL_SIZE
        attributes, starts = _attributes(self.texts[sequence, "attr"]), np.searchsorted(rows[:, 0], range(last + 2))
        for frame in range(1, last + 1, stride):
            own = rows[starts[frame] : starts[frame + 1], 1:]
            builder.add(f"{sequence}/img{frame:06d}", images.get(frame, ""), size, own, sequence, attributes, frame)

    def _rows(self, sequence: str, kind: str) -> np.ndarray:
        """Frame, box, label and whether it is ground truth rather than an ignored region."""
        if (sequence, kind) not in self.texts:
            raise InputError(f"data.root={self.root} has no GT/{sequence}_{kind}.txt. {_LAYOUT}")
        table = read_numbers(self.texts[sequence, kind], 9)
        values, is_gt = table.values, kind == "gt_whole"
        table.refuse(
            (values[:, 0] < 1) | (values[:, 0] > _LONGEST_SEQUENCE), f"the frame must be 1 to {_LONGEST_SEQUENCE}"
        )
        table.refuse(values[:, 4:6].min(1) < 0, "the width or height is negative")
        table.refuse(~np.isin(values[:, 8], (1, 2, 3)) & is_gt, "the class must be 1, 2 or 3")
        labels = values[:, 8] - 1 if is_gt else np.full(len(values), ANY_CLASS)
        return np.column_stack([values[:, 0], to_xyxy(values[:, 2:6]), labels, np.full(len(values), is_gt)])


def _attributes(path: Path) -> dict[str, str]:
    """A sequence seen from the front and the side has the view `front_side`."""
    table = read_numbers(path, 10)
    if len(table.values) != 1:
        raise InputError(f"{path}: expected one row of ten flags, found {len(table.values)} rows.")
    flags = table.values[0, :9].reshape(3, 3) > 0
    return {name: "_".join(np.compress(on, values)) for (name, values), on in zip(_FLAGS.items(), flags, strict=True)}
