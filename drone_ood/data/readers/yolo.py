"""A folder with YOLO labels: Ultralytics' layout or Roboflow's, with a `data.yaml` or a `classes.txt`."""

import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source, class_name, existing_root, split_named_in
from drone_ood.errors import InputError, choose
from drone_ood.files import files_by_stem, read_text, walk_files
from drone_ood.yolo_format import read_rows

log = logging.getLogger(__name__)

_LAYOUT = "Expected images and labels folders, and a data.yaml or classes.txt. For JSON labels, pass data=coco."
_SPLITS = ("train", "val", "test")


class YoloFolder(Source):
    """An image without a label file is background, as in YOLO itself."""

    results = "yolo"

    def __init__(self, root: str | Path | None) -> None:
        given = existing_root(root, _LAYOUT)
        self.root = given if given.is_dir() else given.parent
        path, description = _describe(given)
        self.class_names = _class_names(path, description["names"])
        self.keypoints = "kpt_shape" in description
        description["val"] = description.get("val") or description.get("valid") or description.get("validation")
        self.images = {
            split: [
                image for entry in _listed(entries) for image in _images(path, description.get("path"), entry, split)
            ]
            for split in _SPLITS
            if (entries := description.get(split)) and entries not in ("null", "~")
        }
        if not self.images:
            found = {
                image: os.path.dirname(os.path.relpath(image, self.root))
                for image in walk_files(self.root, IMAGE_SUFFIXES)
            }
            filed = [image for image, folder in found.items() if "images" in folder.lower().split(os.sep)]
            for image in filed or [image for image, folder in found.items() if folder.split(os.sep)[0] != "runs"]:
                self.images.setdefault(split_named_in(found[image]) or "train", []).append(image)
        # A description that validates on its training images has no validation split.
        if self.images.get("val") == self.images.get("train"):
            self.images.pop("val", None)
        self.splits = tuple(split for split in _SPLITS if self.images.get(split))
        if not self.splits:
            raise InputError(f"data.root={root} holds no images. {_LAYOUT}")

    def index(self, split: str, problems: Problems) -> Index:
        images = choose({name: self.images[name] for name in self.splits}, split, "data.split")
        base, builder, texts = (
            os.path.commonpath([os.path.dirname(image) for image in images]),
            IndexBuilder(),
            cache(_texts),
        )
        bare, used = [], set()
        for image in map(Path, images):
            with problems.guard():
                size, name = image_size(image), image.relative_to(base).with_suffix("").as_posix()
                label = texts(image.parent).get(image.stem.lower())
                if label in used:
                    raise InputError(f"{image}: another image has the same name, so {label} fits both.")
                used.update([label] if label else [])
                bare += [] if label else [image]
                builder.add(
                    name,
                    image,
                    size,
                    read_rows(label, size, len(self.class_names), keypoints=self.keypoints) if label else [],
                )
        if len(bare) == len(images):
            problems.error(f"{images[0]}: no image of the {split} split has a label file. {_LAYOUT}")
        problems.note("has no label file, so it counts as background", bare)
        stems = {(image.parent, image.stem.lower()) for image in map(Path, walk_files(base, IMAGE_SUFFIXES))}
        folders = sorted({Path(image).parent for image in images})
        orphans = (
            path for f in folders for stem, path in texts(f).items() if (f, stem) not in stems and stem != "classes"
        )
        problems.note("has no image, so it is left out", orphans)
        return builder.finish()


def _texts(images: Path) -> dict[str, Path]:
    """The label files for a folder of images: under `labels` in place of the last `images`, or else beside them."""
    around = re.fullmatch(r"(.*)[/\\]images((?:[/\\].*)?)", str(images), re.IGNORECASE)
    siblings = [path for path in Path(around[1] or os.sep).iterdir() if path.name.lower() == "labels"] if around else []
    folder = Path(f"{siblings[0]}{around[2]}") if around and siblings else images
    return files_by_stem(folder, (".txt",)) if folder.is_dir() else {}


def _describe(given: Path) -> tuple[Path, dict[str, Any]]:
    """The file that names the classes, and its content as a `data.yaml` would have it."""
    suffixes = (".yaml", ".yml", "classes.txt", ".names")
    paths = [given] if given.is_file() else [Path(path) for path in walk_files(given, suffixes)]
    for path in sorted(paths, key=lambda p: (p.suffix.lower() not in suffixes, len(p.parts), p.stem.lower() != "data")):
        if path.suffix.lower() not in (".yaml", ".yml"):
            return path, {"names": [line for line in read_text(path).splitlines() if line.strip()]}
        try:
            # Every value is text, so a class called "no" or "007" keeps its name.
            content = yaml.load(read_text(path), yaml.BaseLoader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{path}, line {mark.line + 1}" if mark else path
            raise InputError(f"{where}: is not valid YAML: {getattr(error, 'problem', error)}.") from error
        if isinstance(content, dict) and "names" in content:
            return path, content
    raise InputError(f"data.root={given} does not name its classes. {_LAYOUT}")


def _class_names(path: Path, names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names.get(str(at)) for at in range(len(names))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path}: names must be a list of classes, or a mapping from 0, 1, 2 and so on.")
    if len(set(class_names := tuple(map(class_name, names))) - {""}) != len(names):
        raise InputError(f"{path}: each class needs a name of its own.")
    return class_names


def _listed(entries: Any) -> list[str]:
    return [str(entry) for entry in (entries if isinstance(entries, list) else [entries])]


def _images(description: Path, base: str | None, entry: str, split: str) -> list[str]:
    """The images of an entry, which is a folder or a text file that lists them.

    Exports keep paths from the machine that made them, so the longest ending that exists beside the description counts.
    """
    parts, here = Path(entry.replace("\\", "/")).parts, description.parent
    inside = [here.joinpath(*parts[at:]) for at in range(len(parts)) if ".." not in parts[at:]]
    options = [here / base / entry] if base else []
    found = next((path for path in (*inside[:1], *options, here / entry, *inside[1:-1]) if path.exists()), None)
    if found is None and split == "train":
        raise InputError(f"{description}: the train images are not at {entry}.")
    if found is None and split == "val":
        log.warning("%s: the val images are not at %s.", description, entry)
    if found is None or found.is_dir():
        return walk_files(os.path.abspath(found), IMAGE_SUFFIXES) if found else []
    lines = (line.strip() for line in read_text(found).splitlines())
    return [os.path.abspath(found.parent / line) for line in lines if line]
