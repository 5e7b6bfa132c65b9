"""A folder with COCO annotations: COCO's own layout, Roboflow's, or a single JSON file beside its images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from msgspec import Struct

from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, class_name, existing_root, split_named_in
from drone_ood.errors import InputError, choose
from drone_ood.files import read_json, walk_files

_LAYOUT = (
    "Expected annotations/instances_{train,val}.json, {train,valid}/_annotations.coco.json or one COCO JSON file, "
    "with the images anywhere in the same folder. For text labels, pass data=yolo."
)


class _Image(Struct, gc=False):
    id: int | float | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(Struct, gc=False):
    image_id: int | float | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None


class _Category(Struct):
    id: int
    name: str
    supercategory: str | None = None

    def __post_init__(self) -> None:
        self.name = class_name(self.name)


class _File(Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []


class _Outline(Struct):
    """Enough of any JSON object to tell whether it is COCO's."""

    categories: object = None


class CocoFolder(Source):
    """Classes are those of the train split in the order of their ids. Other splits are matched to them by name."""

    def __init__(self, root: str | Path | None) -> None:
        given = existing_root(root, _LAYOUT)
        in_annotations = given.parent.name.lower() == "annotations"
        self.root = given if given.is_dir() else given.parents[int(in_annotations)]
        self.files = _find_splits(self.root) if given.is_dir() else {"train": given}
        self.splits = tuple(self.files)
        self._first = read_json(next(iter(self.files.values())), _File)
        used = {annotation.category_id for annotation in self._first.annotations}
        parents = {category.supercategory for category in self._first.categories}
        # Roboflow lists the project's name as an unused category above the others.
        kept = [c for c in self._first.categories if c.id in used or c.name not in parents or c.supercategory == c.name]
        self._ids = {category.name: category.id for category in sorted(kept, key=lambda category: category.id)}
        if len(self._ids) != len(kept) or not kept or "" in self._ids:
            raise InputError(f"{self.files[self.splits[0]]}: there must be categories, each with a name of its own.")
        self.class_names = tuple(self._ids)
        self._by_name = defaultdict(list)
        for path in walk_files(self.root, IMAGE_SUFFIXES):
            self._by_name[os.path.basename(path).lower()].append(path)

    @property
    def class_ids(self) -> Sequence[int]:
        content = read_json(self.files.get("val") or self.files[self.splits[0]], _File)
        own = {category.name: category.id for category in content.categories}
        return [own.get(name, -1 - label) for label, name in enumerate(self.class_names)]

    def index(self, split: str, problems: Problems) -> Index:
        path = choose(self.files, split, "data.split")
        content = self._first if split == self.splits[0] else read_json(path, _File)
        names = {category.id: category.name for category in content.categories}
        labels = {key: self.class_names.index(name) for key, name in names.items() if name in self.class_names}
        rows: dict[str, list[tuple[float, ...]]] = {_key(image.id): [] for image in content.images}
        if len(rows) != len(content.images):
            problems.error(f"{path}: several images have the same id.")
        for at, annotation in enumerate(content.annotations):
            (x, y, width, height), category = annotation.bbox, annotation.category_id
            if _key(annotation.image_id) not in rows:
                problems.error(
                    f"{path}: annotations[{at}] is for the image id {annotation.image_id}, which is not listed."
                )
            elif category not in labels:
                problems.error(f"{path}: annotations[{at}] has the unknown category {names.get(category, category)!r}.")
            elif not (0 <= width < 1e9 and 0 <= height < 1e9 and abs(x) + abs(y) < 1e9):
                problems.error(f"{path}: annotations[{at}] has a negative or infinite size: {list(annotation.bbox)}.")
            else:
                rows[_key(annotation.image_id)].append(
                    (x, y, x + width, y + height, labels[category], not annotation.iscrowd)
                )

        builder = IndexBuilder()
        for image in content.images:
            with problems.guard():
                relative = image.file_name.replace("\\", "/")
                file, name = self._locate(relative, path, split), os.path.splitext(relative)[0]
                stated = (image.width, image.height) if image.width and image.height else None
                size = stated or (image_size(Path(file)) if file else (0, 0))
                builder.add(name, file, size, rows[_key(image.id)], key=_key(image.id))
        return builder.finish()

    def _locate(self, relative: str, labels: Path, split: str) -> str:
        """The file that shares most of `relative`'s path, and then one beside the labels or in the split's folder."""
        wanted = relative.lower().split("/")[::-1]

        def fitness(path: str) -> tuple[int, bool, bool]:
            shared = sum(takewhile(bool, map(str.__eq__, wanted, path.lower().split(os.sep)[::-1])))
            beside = path.lower() == os.path.join(labels.parent, relative).lower()
            return shared, beside, split_named_in(path[len(str(self.root)) : -len(wanted[0])]) == split

        found = self._by_name.get(wanted[0], [])
        if len(found) > 1:
            found = sorted(found, key=fitness, reverse=True)
            if fitness(found[0]) == fitness(found[1]):
                raise InputError(f"{labels}: {relative} could be {found[0]} or {found[1]}.")
        return found[0] if found else ""


def _key(image_id: float | str) -> str:
    return str(image_id).removesuffix(".0") if isinstance(image_id, float) else str(image_id)


def _find_splits(root: Path) -> dict[str, Path]:
    found = defaultdict(list)
    for path in map(Path, walk_files(root, (".json",))):
        split = split_named_in(str(path.relative_to(root)))
        if not path.name.lower().startswith(("captions", "person_keypoints", "image_info", "stuff", "panoptic")):
            found[split].append(path)
    if None in found and "train" not in found:
        found["train"] = found[None]
    files = {}
    for split in ("train", "val", "test"):
        paths = found[split] if len(found[split]) < 2 else [path for path in found[split] if _is_coco(path)]
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} could both be the {split} split. Keep one under data.root.")
        if paths:
            files[split] = paths[0]
    if not files:
        raise InputError(f"data.root={root} has no COCO annotations. {_LAYOUT}")
    return files


def _is_coco(path: Path) -> bool:
    content = read_json(path, _Outline | list)  # type: ignore[arg-type]
    return isinstance(content, _Outline) and content.categories is not None
