"""Detections as datasets, to be corrected in a labelling tool and trained on."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import cv2
import yaml

from drone_ood.boxes import to_xywh
from drone_ood.files import replacing
from drone_ood.reporting.formats import spreadsheet
from drone_ood.reporting.result import Result

_LONGEST_STEM = 200
"""In bytes, which leaves room in a file's name for what is added to it."""


class _Dataset:
    """A folder of labels. With `images`, photos are copied into it as they are, and frames are saved as JPEG."""

    def __init__(self, folder: Path, class_names: Sequence[str], images: bool) -> None:
        self.folder, self.class_names, self.has_images = folder, class_names, images
        self._stems: dict[str, str] = {}
        self._taken = {"classes"}  # whose label file would pass for labelImg's list
        folder.mkdir(parents=True, exist_ok=True)
        self.start()

    def start(self) -> None:
        """Write what does not depend on the frames."""

    def add(self, image_id: int, result: Result) -> None:
        """Write one frame and its labels."""
        raise NotImplementedError

    def close(self) -> None:
        """Finish the files."""

    def _stem(self, name: str) -> str:
        """A name of its own, without folders. Readers give meaning to those, and to letter case only at times."""
        if name not in self._stems:
            plain = re.sub(r"[/\\]", "_", re.sub(r"\.[a-zA-Z]\w{1,3}$", "", name)).lstrip("._") or "image"
            stem = os.fsencode(plain)[-_LONGEST_STEM:].decode(errors="ignore")
            while stem.casefold() in self._taken:
                stem += "_"
            self._stems[name] = stem
            self._taken.add(stem.casefold())
        return self._stems[name]

    def _save_image(self, result: Result, place: str | None = None) -> str:
        """Returns its path below the folder, which is `place` with a suffix."""
        number = "" if result.frame is None else f"_frame{result.frame:06d}"
        file = result.source.path
        name = (place or f"images/{self._stem(result.file_name)}{number}") + (file.suffix.lower() if file else ".jpg")
        if self.has_images:
            with replacing(self.folder / name, durable=False) as partial:
                if file:
                    shutil.copyfile(file, partial)
                else:
                    partial.write_bytes(
                        cv2.imencode(".jpg", cv2.cvtColor(result.image, cv2.COLOR_RGB2BGR))[1].tobytes()
                    )
        return name

    def _append(self, name: str, text: str) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)


class YoloDataset(_Dataset):
    """Ultralytics' layout. Its `val` is its `train`, which stands for no validation split."""

    def start(self) -> None:
        description = {"train": "images", "val": "images", "names": dict(enumerate(self.class_names))}
        self._append("data.yaml", yaml.safe_dump(description, sort_keys=False, allow_unicode=True))

    def add(self, image_id: int, result: Result) -> None:
        boxes = to_xywh(result.boxes) / (result.size * 2)
        boxes[:, :2] += boxes[:, 2:] / 2
        rows = (
            f"{label} {x:.7f} {y:.7f} {w:.7f} {h:.7f}\n"
            for label, (x, y, w, h) in zip(result.labels, boxes, strict=True)
        )
        self._append(f"labels/{Path(self._save_image(result)).stem}.txt", "".join(rows))


class CocoDataset(_Dataset):
    """`annotations.json` has two long lists, so they wait on disk until the end."""

    def start(self) -> None:
        self._lists: dict[str, IO[str]] = {
            name: tempfile.TemporaryFile("w+", dir=self.folder)  # noqa: SIM115
            for name in ("images", "annotations")
        }
        self._counts = dict.fromkeys(self._lists, 0)

    def _extend(self, name: str, entry: dict[str, object]) -> None:
        self._counts[name] += 1
        self._lists[name].write("," * (self._counts[name] > 1) + "\n" + json.dumps({"id": self._counts[name]} | entry))

    def add(self, image_id: int, result: Result) -> None:
        self._extend(
            "images", {"file_name": self._save_image(result), "width": result.size[0], "height": result.size[1]}
        )
        for row in result.rows():
            entry = {"image_id": self._counts["images"], "category_id": row["category_id"] + 1, "iscrowd": 0}
            entry |= {key: row[key] for key in ("bbox", "score", "track_id") if key in row}
            self._extend("annotations", entry | {"area": round(row["bbox"][2] * row["bbox"][3], 3)})

    def close(self) -> None:
        categories = [{"id": at, "name": name} for at, name in enumerate(self.class_names, 1)]
        with replacing(self.folder / "annotations.json") as partial, partial.open("w", encoding="utf-8") as file:
            file.write(
                f'{{"info": {{"description": "Model-labelled by drone-ood"}}, "categories": {json.dumps(categories)}'
            )
            for name, rows in self._lists.items():
                with rows:
                    rows.seek(0)
                    file.write(f',\n"{name}": [')
                    shutil.copyfileobj(rows, file)
                    file.write("]")
            file.write("}\n")


class CsvDataset(_Dataset):
    """A row for each box, and a row without one for an image that has none."""

    _COLUMNS = (
        *("file_name", "category", "left", "top", "right", "bottom", "score", "track_id", "source", "frame", "time"),
        *("received", "longitude", "latitude", "camera_longitude", "camera_latitude", "camera_altitude", "camera_time"),
    )

    def start(self) -> None:
        self._append("classes.txt", "".join(f"{name}\n" for name in self.class_names))
        self._append("labels.csv", "\ufeff" + spreadsheet([self._COLUMNS]))  # without the mark, Excel misreads UTF-8

    def add(self, image_id: int, result: Result) -> None:
        files = {"file_name": self._save_image(result), "source": result.file_name}
        boxes = result.boxes.astype(float).round(3).tolist()
        rows = [
            row | dict(zip(self._COLUMNS[2:6], box, strict=True)) for row, box in zip(result.rows(), boxes, strict=True)
        ]
        cells = [[str((row | files).get(key, "")) for key in self._COLUMNS] for row in rows or [result.about()]]
        self._append("labels.csv", spreadsheet(cells))


class MotDataset(_Dataset):
    """MOTChallenge's layout with CVAT's `labels.txt`. Each video, and each folder of images, is a sequence."""

    def start(self) -> None:
        self._lengths: dict[str, int] = {}

    def add(self, image_id: int, result: Result) -> None:
        timing = result.source.timing
        sequence = self._stem(result.file_name if timing else os.path.dirname(result.file_name) + "/images")
        number = self._lengths[sequence] = self._lengths.get(sequence, 0) + 1
        suffix = Path(self._save_image(result, f"{sequence}/img1/{number:06d}")).suffix
        if number == 1:
            self._append(f"{sequence}/gt/labels.txt", "".join(f"{name}\n" for name in self.class_names))
            facts = {
                "name": sequence,
                "imDir": "img1",
                "imExt": suffix,
                "imWidth": result.size[0],
                "imHeight": result.size[1],
            }
            facts |= {"frameRate": round(timing.rate)} if timing else {}
            self._append(f"{sequence}/seqinfo.ini", "[Sequence]\n" + "".join(f"{k}={v}\n" for k, v in facts.items()))
        rows = ((number, row.get("track_id", -1), *row["bbox"], 1, row["category_id"] + 1, 1) for row in result.rows())
        self._append(f"{sequence}/gt/gt.txt", "".join(",".join(map(str, row)) + "\n" for row in rows))

    def close(self) -> None:
        for sequence, length in self._lengths.items():
            self._append(f"{sequence}/seqinfo.ini", f"seqLength={length}\n")


DATASETS = {"yolo": YoloDataset, "coco": CocoDataset, "csv": CsvDataset, "mot": MotDataset}
