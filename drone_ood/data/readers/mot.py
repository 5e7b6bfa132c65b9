"""Sequences in MOTChallenge's layout, as CVAT also writes them."""

from pathlib import Path

import numpy as np

from drone_ood.boxes import to_xyxy
from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, existing_root, listed_names, match_classes, split_of_folder
from drone_ood.errors import InputError, choose
from drone_ood.files import files_by_stem, natural_order, read_numbers, walk_files

_LAYOUT = "Expected SEQUENCE/gt/gt.txt, the classes in SEQUENCE/gt/labels.txt, and the frames in SEQUENCE/img1."


class MotFolder(Source):
    """Track ids are not used. A box whose seventh column is 0 is an ignored region."""

    def __init__(self, root: str | Path | None) -> None:
        self.root, names = existing_root(root, _LAYOUT), list[str]()
        self.sequences: dict[str, dict[Path, list[str]]] = {}
        for path in map(Path, walk_files(self.root, ("gt.txt",))):
            if path.name.lower() == "gt.txt":
                if not (listed := files_by_stem(path.parent, (".txt",)).get("labels")) or not listed_names(listed):
                    raise InputError(f"{path} needs a labels.txt beside it that names its classes, one on each line.")
                own = self.sequences.setdefault(split_of_folder(path.parents[2], self.root) or "train", {})
                own[path] = listed_names(listed)
                for name in own[path]:
                    names += [] if match_classes([name], names) else [name]
        if not names:
            raise InputError(f"data.root={root} holds no sequences. {_LAYOUT}")
        self.class_names, self.splits = tuple(names), tuple(s for s in ("train", "val", "test") if s in self.sequences)

    def index(self, split: str, problems: Problems) -> Index:
        builder = IndexBuilder()
        for path, names in choose(self.sequences, split, "data.split").items():
            with problems.guard():
                self._add(builder, path, names, problems)
        return builder.finish()

    def _add(self, builder: IndexBuilder, path: Path, names: list[str], problems: Problems) -> None:
        table = read_numbers(path, 8, rewrite=lambda row: ",".join(row.split(",")[:8]))
        frames, boxes, flags, classes = table.values[:, 0], table.values[:, 2:6], *table.values[:, 6:].T
        table.refuse(~np.isin(classes, range(1, len(names) + 1)), f"the class must be 1 to {len(names)}")
        table.refuse(boxes[:, 2:].min(1) < 0, "the width or height is negative")
        table.refuse((frames < 1) | (frames % 1 != 0), "the frame must be a whole number from 1")
        labels = np.array(list(match_classes(names, self.class_names).values()))[classes.astype(int) - 1]
        rows = np.column_stack([to_xyxy(boxes), labels, flags != 0])[order := frames.argsort(kind="stable")]
        if not (folder := path.parents[1] / "img1").is_dir():
            raise InputError(f"{folder} does not exist. {_LAYOUT}")
        images = files_by_stem(folder, IMAGE_SUFFIXES)
        by_frame = {at: images[stem] for at, stem in enumerate(sorted(images, key=natural_order), 1)}
        if all(map(str.isdecimal, images)):  # their numbers hold even if some are missing, and may count from 0
            offset = 0 in map(int, images)
            by_frame = {int(stem) + offset: file for stem, file in images.items()}
        lacking = (f"{path}, frame {frame:.0f}" for frame in np.unique(frames) if frame not in by_frame)
        problems.note("has no image, so it is left out", lacking)
        for frame, file in sorted(by_frame.items()):
            own = rows[slice(*np.searchsorted(frames, [frame, frame + 1], sorter=order))]
            builder.add(f"{folder.parent.name}/{file.stem}", file, image_size(file), own)
