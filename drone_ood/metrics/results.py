"""VisDrone result files: one `IMAGE.txt` an image, with rows of `left,top,width,height,score,category,-1,-1`."""

import logging
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from drone_ood.boxes import to_xywh, to_xyxy
from drone_ood.errors import InputError
from drone_ood.files import files_by_stem, read_numbers, replacing
from drone_ood.structures import Detections, Record

log = logging.getLogger(__name__)

_LARGEST_ARCHIVE = 2**31


def no_detections() -> Detections:
    """The detections of an image in which nothing was found."""
    return Detections(torch.zeros(0, 4), torch.zeros(0), torch.zeros(0, dtype=torch.int64))


def write_results(folder: Path, found: Mapping[str, Detections]) -> None:
    """Write a file for each named image in `folder`, and all of them in a zip archive beside it for the server."""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        replacing(folder.with_suffix(".zip")) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, (boxes, scores, labels) in found.items():
            rows = zip(to_xywh(boxes.numpy()).tolist(), scores.tolist(), labels.tolist(), strict=True)
            text = "".join(f"{x:.5f},{y:.5f},{w:.5f},{h:.5f},{s:.9g},{c + 1},-1,-1\n" for (x, y, w, h), s, c in rows)
            (folder / f"{name}.txt").write_text(text, encoding="ascii")
            archive.writestr(f"{name}.txt", text)


def read_results(path: Path, records: Sequence[Record], classes: int) -> dict[int, Detections]:
    """Read a folder or zip archive of result files, or one such file. Keys are positions in `records`."""
    if path.is_file() and path.suffix.lower() == ".zip":
        return _read_archive(path, records, classes)
    if not path.exists():
        raise InputError(f"predictions={path} does not exist.")
    files = {path.stem.lower(): path} if path.is_file() else _result_files(path)
    positions = {record.name.lower(): position for position, record in enumerate(records)}
    strays = [file for stem, file in files.items() if stem not in positions]
    if not files:
        raise InputError(f"predictions={path} holds no .txt result files.")
    if len(strays) == len(files):
        raise InputError(f"{strays[0]}: no result file is named after an image of this split. Check data.split.")
    if strays:
        log.warning(
            "%d result files match no image of this split and are left out, such as %s.", len(strays), strays[0]
        )
    return {positions[stem]: _read_file(file, classes) for stem, file in files.items() if stem in positions}


def _result_files(folder: Path) -> dict[str, Path]:
    inner = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))]
    return files_by_stem(folder, (".txt",)) or (_result_files(inner[0]) if len(inner) == 1 else {})


def _read_archive(path: Path, records: Sequence[Record], classes: int) -> dict[int, Detections]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _LARGEST_ARCHIVE:
                    raise InputError(f"predictions={path} unpacks to more than the limit of 2 GiB.")
                archive.extractall(folder)
            return read_results(Path(folder), records, classes)
        except zipfile.BadZipFile as error:
            raise InputError(f"predictions={path} is not a whole zip archive.") from error
        except InputError as error:
            raise InputError(str(error).replace(folder, str(path))) from error


def _read_file(path: Path, classes: int) -> Detections:
    table = read_numbers(path, 8)
    rows = table.values
    # Categories 0 and 11 are never matched, but they take up places under the toolkit's cap.
    table.refuse(~np.isin(rows[:, 5], range(classes + 2)), f"the category must be 1 to {classes}")
    table.refuse(rows[:, 2:4].min(1) < 0, "the width or height is negative")
    return Detections(*map(torch.from_numpy, (to_xyxy(rows[:, :4]), rows[:, 4], rows[:, 5].astype(np.int64) - 1)))
