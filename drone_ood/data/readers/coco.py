"""A folder with COCO annotations: COCO's own layout, Roboflow's, or a single JSON file beside its images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from msgspec import Raw, Struct

from drone_ood.boxes import upright_box
from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.locate import folded, locate
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, class_name, existing_root, match_classes, split_named_in, split_of_folder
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
    attributes: dict[str, object] | list[object] | None = None

    @property
    def rotation(self) -> float:
        """CVAT's angle in degrees, by which the box is turned about its centre."""
        angle = self.attributes.get("rotation") if isinstance(self.attributes, dict) else 0
        return angle if isinstance(angle, int | float) else 0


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
        self._images = walk_files(self.root, IMAGE_SUFFIXES)

    @property
    def class_ids(self) -> Sequence[int]:
        content = read_json(self.files.get("val") or self.files[self.splits[0]], _File)
        own = {category.name.casefold(): category.id for category in content.categories}
        return [own.get(name.casefold(), -1 - label) for label, name in enumerate(self.class_names)]

    def index(self, split: str, problems: Problems) -> Index:
        path = choose(self.files, split, "data.split")
        content = self._first if split == self.splits[0] else read_json(path, _File)
        names = {category.id: category.name for category in content.categories}
        matches = match_classes(list(names.values()), self.class_names)
        labels = {key: matches[at] for at, key in enumerate(names) if at in matches}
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
                box = upright_box((x, y, x + width, y + height), annotation.rotation)
                rows[_key(annotation.image_id)].append((*box, labels[category], not annotation.iscrowd))

        builder = IndexBuilder()
        for image, files in zip(content.images, self._locate(content.images, path, split), strict=True):
            with problems.guard():
                if len(files) > 1:
                    raise InputError(f"{path}: {image.file_name} could be {files[0]} or {files[1]}.")
                stated = (image.width, image.height) if image.width and image.height else None
                size = stated or (image_size(Path(files[0])) if files else (0, 0))
                name = os.path.splitext(image.file_name.replace("\\", "/"))[0]
                builder.add(name, "".join(files), size, rows[_key(image.id)], key=_key(image.id))
        return builder.finish()

    def _locate(self, images: list[_Image], labels: Path, split: str) -> list[list[str]]:
        """The files that each image may be. The first place where any is found is the only one that counts."""
        stated, files = [image.file_name for image in images], {folded(file): file for file in self._images}
        paths = (os.path.normpath(labels.parent / name.replace("\\", "/")) for name in stated)
        if any(beside := [[files[path]] if path in files else [] for path in map(folded, paths)]):
            return beside
        split_of = cache(lambda folder: split_of_folder(Path(folder), self.root))
        others = set(self.splits) - {split}
        own = [file for file in self._images if split_of(os.path.dirname(file)) not in others]
        if any(found := locate(stated, own, labels)):
            return found
        # One split's folder may hold another's images too, but those that it lists itself are its own.
        listed = ([image.file_name for image in read_json(self.files[other], _File).images] for other in others)
        taken = {file for names in listed for files in locate(names, self._images, labels) for file in files}
        return locate(stated, [file for file in self._images if file not in taken], labels)


def _key(image_id: float | str) -> str:
    return str(image_id).removesuffix(".0") if isinstance(image_id, float) else str(image_id)


def _find_splits(root: Path) -> dict[str, Path]:
    found: dict[str | None, list[Path]] = defaultdict(list)
    for path in map(Path, walk_files(root, (".json",))):
        if not path.name.lower().startswith(("captions", "person_keypoints", "image_info", "stuff", "panoptic")):
            split = split_named_in(path.stem) or split_of_folder(path.parent, root)
            found[split] += [path] if _is_coco(path) else []
    found["train"] = found["train"] or found[None]
    for split in ("train", "val", "test"):
        if len(paths := found[split]) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} could both be the {split} split. Keep one under data.root.")
    if not (files := {split: found[split][0] for split in ("train", "val", "test") if found[split]}):
        raise InputError(f"data.root={root} has no COCO annotations. {_LAYOUT}")
    return files


def _is_coco(path: Path) -> bool:
    with path.open("rb") as file:
        if path.stat().st_size < 2**26 and b"categories" not in file.read().replace(b"\0", b""):
            return False  # a log beside the labels need not even be valid JSON
    content = read_json(path, _Outline | list[Raw] | str | float | None)  # type: ignore[arg-type]
    return isinstance(content, _Outline) and content.categories is not None
