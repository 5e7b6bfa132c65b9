"""A folder with YOLO labels: Ultralytics' layout or Roboflow's, with a `data.yaml` or a `classes.txt`."""

import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from drone_ood.data.images import IMAGE_SUFFIXES, image_size
from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.locate import locate
from drone_ood.data.problems import Problems
from drone_ood.data.source import (
    Source,
    class_name,
    existing_root,
    is_site,
    listed_names,
    match_classes,
    split_of_folder,
)
from drone_ood.errors import InputError, choose
from drone_ood.files import files_by_stem, read_text, read_yaml, walk_files
from drone_ood.yolo_format import read_rows

log = logging.getLogger(__name__)

_LAYOUT = "Expected images and labels folders, and a data.yaml or classes.txt. For JSON labels, pass data=coco."
_SPLITS = ("train", "val", "test")
_YAML = (".yaml", ".yml")


class YoloFolder(Source):
    """An image without a label file is background, as in YOLO itself."""

    results = "yolo"

    def __init__(self, root: str | Path | None) -> None:
        given = existing_root(root, _LAYOUT).absolute()
        self.root = given if given.is_dir() else given.parent
        path, description = _describe(given)
        self.keypoints = "kpt_shape" in description
        description["val"] = description.get("val") or description.get("valid") or description.get("validation")
        self.images = {
            split: [image for entry in _listed(path, entries) for image in _images(path, description, entry, split)]
            for split in _SPLITS
            if (entries := description.get(split)) and entries not in ("null", "~")
        }
        if not self.images:
            found = {
                image: os.path.dirname(os.path.relpath(image, self.root))
                for image in walk_files(self.root, IMAGE_SUFFIXES)
            }
            filed = [image for image, folder in found.items() if "images" in folder.lower().split(os.sep)]
            split_of = cache(lambda folder: split_of_folder(self.root / folder, self.root) or "train")
            for image in filed or [image for image, folder in found.items() if folder.split(os.sep)[0] != "runs"]:
                self.images.setdefault(split_of(found[image]), []).append(image)
        folders = dict.fromkeys(os.path.dirname(image) for split in _SPLITS for image in self.images.get(split, ()))
        self._texts = {folder: _texts(Path(folder)) for folder in folders}
        # labelImg leaves a list of the classes in each folder, in the order in which it met them there.
        own = {folder: listed_names(texts["classes"]) for folder, texts in self._texts.items() if "classes" in texts}
        self.class_names = _class_names(path, description["names"])
        if path.suffix.lower() not in _YAML:
            for names in own.values():
                known = match_classes(names, self.class_names)
                self.class_names += tuple(name for at, name in enumerate(names) if at not in known)
        self._own_names = own
        # A description that validates on its training images has no validation split.
        if self.images.get("val") == self.images.get("train"):
            self.images.pop("val", None)
        self.splits = tuple(split for split in _SPLITS if self.images.get(split))
        if not self.splits:
            raise InputError(f"data.root={root} holds no images. {_LAYOUT}")

    def index(self, split: str, problems: Problems) -> Index:
        images = choose({name: self.images[name] for name in self.splits}, split, "data.split")
        problems.note("is listed but missing, so it is left out", [x for x in images if not os.path.exists(x)])
        images, bare, used = list(filter(os.path.exists, images)), [], set()
        listing = (f for f in dict.fromkeys(map(os.path.dirname, images)) if f in self._own_names)
        moved = [
            f for f in listing if any(a != b for a, b in match_classes(self._own_names[f], self.class_names).items())
        ]
        problems.note(
            "lists the classes in another order, which its labels follow", (self._texts[f]["classes"] for f in moved)
        )
        base, builder = os.path.commonpath([os.path.dirname(image) for image in images]), IndexBuilder()
        for image in map(Path, images):
            with problems.guard():
                size, name = image_size(image), image.relative_to(base).with_suffix("").as_posix()
                label = self._texts[str(image.parent)].get(image.stem.lower())
                if label in used:
                    raise InputError(f"{image}: another image has the same name, so {label} fits both.")
                used.update([label] if label else [])
                bare += [] if label else [image]
                builder.add(name, image, size, self._rows(label, size, str(image.parent)) if label else [])
        if len(bare) == len(images):
            problems.error(f"{images[0]}: no image of the {split} split has a label file. {_LAYOUT}")
        problems.note("has no label file, so it counts as background", bare)
        stems = {(image.parent, image.stem.lower()) for image in map(Path, walk_files(base, IMAGE_SUFFIXES))}
        folders = sorted({Path(image).parent for image in images})
        orphans = (
            path
            for f in folders
            for stem, path in self._texts[str(f)].items()
            if (f, stem) not in stems and stem != "classes"
        )
        problems.note("has no image, so it is left out", orphans)
        return builder.finish()

    def _rows(self, path: Path, size: tuple[int, int], folder: str) -> np.ndarray:
        names = self._own_names.get(folder)
        labels = match_classes(names or (), self.class_names)
        if not names or not labels:  # a data.yaml that shares no name with the folder's list has renamed its classes
            return read_rows(path, size, len(self.class_names), keypoints=self.keypoints)
        rows = read_rows(path, size, len(names), keypoints=self.keypoints)
        for label in set(rows[:, 4].astype(int).tolist()) - labels.keys():
            raise InputError(
                f"{path}: its folder's classes.txt calls class {label} {names[label]}, which data.yaml lacks."
            )
        rows[:, 4] = [labels[label] for label in rows[:, 4].astype(int).tolist()]
        return rows


def _texts(images: Path) -> dict[str, Path]:
    """The label files for a folder of images: under `labels` in place of the last `images`, or else beside them."""
    around = re.fullmatch(r"(.*)[/\\]images((?:[/\\].*)?)", str(images), re.IGNORECASE)
    siblings = (
        [path for path in Path(around[1] or os.sep).iterdir() if path.name.lower() == "labels"]
        if around and os.path.isdir(around[1] or os.sep)
        else []
    )
    folder = Path(f"{siblings[0]}{around[2]}") if around and siblings else images
    return files_by_stem(folder, (".txt",)) if folder.is_dir() else {}


def _describe(given: Path) -> tuple[Path, dict[str, Any]]:
    """The file that describes the dataset, and its content as a `data.yaml` with `names` would have it."""
    suffixes = (*_YAML, "classes.txt", ".names", ".labels")
    paths = [given] if given.is_file() else [Path(path) for path in walk_files(given, suffixes)]
    paths.sort(
        key=lambda p: (
            p.suffix.lower() not in _YAML,
            len(p.parts),
            p.stem.lower() != "data",
            "train" not in str(p.parent),
        )
    )
    lists = (path for path in paths if path.suffix.lower() not in _YAML)
    for path in paths:
        if path.suffix.lower() not in _YAML:
            return path, {"names": listed_names(path)}
        # Every value is text, so a class called "no" or "007" keeps its name.
        if isinstance(content := read_yaml(path, yaml.BaseLoader), dict) and content.keys() & {"names", "nc"}:
            if "names" not in content and re.fullmatch(r"\d{1,5}", str(content["nc"])):
                numbered = [f"class_{at}" for at in range(int(content["nc"]))]
                content["names"] = next(map(listed_names, lists), numbered)
            return path, {"names": None} | content
    raise InputError(f"data.root={given} does not name its classes. {_LAYOUT}")


def _class_names(path: Path, names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):
        names = [names.get(str(at)) for at in range(len(names))]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path}: names must be a list of classes, or a mapping from 0, 1, 2 and so on.")
    if len(set(class_names := tuple(map(class_name, names))) - {""}) != len(names):
        raise InputError(f"{path}: each class needs a name of its own.")
    return class_names


def _listed(description: Path, entries: Any) -> list[str]:
    listed = entries if isinstance(entries, list) else [entries]
    if not all(isinstance(entry, str) for entry in listed):
        raise InputError(f"{description}: a split must be a path, or a list of paths.")
    return listed


def _images(path: Path, description: dict[str, Any], entry: str, split: str) -> list[str]:
    """The images of an entry, which is a folder or a text file that lists them.

    Exports keep paths from the machine that made them. So if the entry is not under `path:`, taken from the
    description's folder or the working one, its longest ending that exists beside the description counts.
    """
    parts, here, base = Path(entry.replace("\\", "/")).parts, path.parent, str(description.get("path") or ".")
    inside = [here.joinpath(*parts[at:]) for at in range(len(parts)) if ".." not in parts[at:]]
    stated = [folder / os.path.expanduser(base) / entry for folder in (here, Path.cwd()) if Path(base).parts]
    endings = (
        inside[1:-1]
        if re.match(r"[/\\~]|\.\.|\w:", entry) or here.name in parts or not any(map(is_site, parts[:1]))
        else []
    )
    found = next((place for place in (*stated, *inside[:1], here / entry, *endings) if place.exists()), None)
    if found in endings or (found is None and split == "test"):
        log.warning("%s: the %s images are not at %s, so %s is read.", path, split, entry, found or "none")
    elif found is None:
        hint = " Correct that line, or delete it to hold images out of train." * (split == "val")
        raise InputError(f"{path}: the {split} images are not at {entry}.{hint}")
    if found is None or found.is_dir():
        return walk_files(os.path.abspath(found), IMAGE_SUFFIXES) if found else []
    lines = [line.strip().replace("\\", "/") for line in read_text(found).splitlines() if line.strip()]
    listed = [os.path.abspath(found.parent / line) for line in lines]
    if any(map(os.path.exists, listed)):
        return listed
    below = os.path.abspath(here if here in found.parents else found.parent)
    located = locate(lines, walk_files(below, IMAGE_SUFFIXES), found)
    is_any_found = any(located)
    for line, files in zip(lines, located, strict=True):
        if len(files) > 1 or not is_any_found:
            raise InputError(f"{found}: {line} {f'could be {files[0]} or {files[1]}' if files else 'does not exist'}.")
    return [files[0] if files else missing for files, missing in zip(located, listed, strict=True)]
