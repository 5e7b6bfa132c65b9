"""A folder with Pascal VOC XML files, as VOC itself, labelImg, CVAT, Label Studio and Roboflow write them."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from drone_ood.boxes import upright_box
from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, class_name, existing_root, own_name, split_of_folder
from drone_ood.errors import InputError, choose
from drone_ood.files import read_text, walk_files

_LAYOUT = "Expected one XML file for each image, beside it or in an Annotations folder."
_SUFFIX = "|".join(re.escape(suffix) + "$" for suffix in IMAGE_SUFFIXES)
_LARGEST_FILE = 2**26


class _Annotation(NamedTuple):
    path: Path
    file_name: str
    size: tuple[int, int]
    objects: list[tuple[str, tuple[float, ...], bool]]
    """Each object's class, box, and whether it is `difficult`."""


class VocFolder(Source):
    """Classes are in alphabetical order. A `difficult` object is ignored, and an image without XML is left out."""

    def __init__(self, root: str | Path | None) -> None:
        self.root, self._errors = existing_root(root, _LAYOUT), Problems(collected=True)
        annotations: list[_Annotation] = []
        for path in walk_files(self.root, (".xml",)):
            with self._errors.guard():
                annotations += filter(None, [_parse(Path(path))])
        names = {name.casefold(): name for each in annotations[::-1] for name, _, _ in each.objects}
        if not names:
            raise InputError(*self._errors.errors, f"data.root={root} has no VOC objects. {_LAYOUT}")
        self.class_names = tuple(names[key] for key in sorted(names))
        self._images = walk_files(self.root, IMAGE_SUFFIXES)
        self._pairs: dict[str, list[tuple[_Annotation, list[str]]]] = defaultdict(list)
        listed = self._image_sets()
        for annotation, images in zip(annotations, self._pair(annotations), strict=True):
            parts = annotation.path.relative_to(self.root).with_suffix("").as_posix().casefold().split("/")
            split = next((listed[key] for at in range(len(parts)) if (key := "/".join(parts[at:])) in listed), None)
            filed = (split_of_folder(file.parent, self.root) for file in (annotation.path, *map(Path, images)))
            split = split or ("unlisted" if listed else next(filter(None, filed), "train"))
            self._pairs[split].append((annotation, images))
        self.splits = tuple(split for split in ("train", "val", "test") if split in self._pairs)

    def _image_sets(self) -> dict[str, str]:
        """Each name's split according to `ImageSets/Main`. The scored splits win over `trainval`."""
        lists = [
            Path(path) for path in walk_files(self.root, (".txt",)) if "imagesets/main" in Path(path).as_posix().lower()
        ]
        splits = {"trainval": "train", "default": "train", "train": "train", "test": "test"}
        splits |= dict.fromkeys(("val", "valid", "validation"), "val")
        files = ((path, split) for stem, split in splits.items() for path in lists if path.stem.lower() == stem)
        return {
            re.sub(_SUFFIX, "", line.strip().casefold()): split
            for path, split in files
            for line in read_text(path).splitlines()
            if line.strip()
        }

    def _place(self, path: str | Path) -> tuple[str, ...]:
        folders = os.path.relpath(os.path.dirname(path), self.root).casefold().split(os.sep)
        return tuple(dict.fromkeys(filter(None, map(own_name, folders))))

    def _pair(self, annotations: list[_Annotation]) -> list[list[str]]:
        """The images of each file's own name, or else of the name in it, that lie in the corresponding folder."""
        by_place, by_name = defaultdict(list), defaultdict(list)
        for image in self._images:
            if "segmentation" not in os.path.relpath(image, self.root).lower():  # VOC's masks have the photos' names
                by_place[self._place(image), Path(image).stem.casefold()].append(image)
                by_name[Path(image).stem.casefold()].append(image)
        stems = [(each.path.stem.casefold(), Path(each.file_name).stem.casefold()) for each in annotations]
        places = [self._place(each.path) for each in annotations]
        keys = [[(place, stem) for stem in both] for place, both in zip(places, stems, strict=True)]
        claimed = {own for own, _ in keys}
        found = [by_place[own] or (by_place[stated] if stated not in claimed else []) for own, stated in keys]
        if not any(found):  # the two trees are laid out differently, so only a name that is unique can pair files
            counts = Counter(own for own, _ in stems)
            found = [by_name[own] if counts[own] == 1 else [] for own, _ in stems]
        for at, (annotation, images) in enumerate(zip(annotations, found, strict=True)):
            beside = [image for image in images if Path(image).parent == annotation.path.parent] or images
            found[at] = [image for image in beside if Path(image).name == annotation.file_name] or beside
        return found

    def index(self, split: str, problems: Problems) -> Index:
        pairs, builder = choose({name: self._pairs[name] for name in self.splits}, split, "data.split"), IndexBuilder()
        labels = {name.casefold(): label for label, name in enumerate(self.class_names)}
        for message in self._errors.errors:
            problems.error(message)
        if split == self.splits[0]:
            paired = {image for own in self._pairs.values() for _, images in own for image in images}
            problems.note(
                "has no XML file, so it is left out", (image for image in self._images if image not in paired)
            )
            problems.note(
                "is in no list of ImageSets/Main, so it is left out", (a.path for a, _ in self._pairs["unlisted"])
            )
        places = [Path(images[0]) if images else annotation.path for annotation, images in pairs]
        base = os.path.commonpath([path.parent for path in places])
        for (annotation, images), place in zip(pairs, places, strict=True):
            with problems.guard():
                if len(images) > 1:
                    raise InputError(f"{annotation.path}: its image could be {images[0]} or {images[1]}.")
                size = annotation.size if min(annotation.size) > 0 or not images else image_size(place)
                rows = [(*box, labels[name.casefold()], not difficult) for name, box, difficult in annotation.objects]
                builder.add(place.relative_to(base).with_suffix("").as_posix(), "".join(images), size, rows)
        return builder.finish()


def _parse(path: Path) -> _Annotation | None:
    """None for XML of another kind."""
    if path.stat().st_size > _LARGEST_FILE or b"<!ENTITY" in (content := path.read_bytes()):
        raise InputError(f"{path}: it declares entities, or is past the limit of 64 MiB.")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path}: is not valid XML: {error}.") from error
    for element in root.iter():
        element.tag = element.tag.lower()
    if root.tag != "annotation":
        return None

    def number(element: ElementTree.Element, key: str, what: str, default: str | None = None) -> float:
        text = (element.findtext(key) or "").strip() or default
        if text is None or not re.fullmatch(r"[-+]?(\d{1,9}(\.\d*)?|\.\d+)([eE]-\d+)?", text):
            raise InputError(
                f"{path}: {what} has {f'{text[:40]!r} for' if text else 'no'} {key}, which must be a number."
            )
        return float(text)

    objects = []
    for at, element in enumerate(root.findall("object"), 1):
        what, name = f"object {at}", class_name(element.findtext("name") or "")
        box = [number(element, f"bndbox/{key}", what) for key in ("xmin", "ymin", "xmax", "ymax")]
        if not name or box[2] < box[0] or box[3] < box[1]:
            raise InputError(f"{path}: {what} has {f'a negative size: {box}' if name else 'no name'}.")
        angle = number(element, "attributes/attribute[name='rotation']/value", what, "0")
        difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
        objects.append((name, upright_box(box, angle), difficult))
    width, height = (round(number(root, f"size/{side}", "the image", "0")) for side in ("width", "height"))
    return _Annotation(
        path, re.split(r"[/\\]", (root.findtext("filename") or "").strip())[-1], (width, height), objects
    )
