"""`drone-ood predict`."""

import json
import logging
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TextIO

import numpy as np
from tqdm import tqdm

from drone_ood.cli.launch import Job
from drone_ood.cli.stored import settings_with
from drone_ood.data.images import Fit
from drone_ood.data.samples import single_batch
from drone_ood.data.streams import Frame, Stream, ahead
from drone_ood.errors import InputError, require_number
from drone_ood.files import replacing
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.predictor import Found
from drone_ood.reporting.annotated import MediaWriter, annotate
from drone_ood.reporting.pictures import SHOWN_SCORE
from drone_ood.structures import Batch

log = logging.getLogger(__name__)


class _Outputs:
    """Streams results into `predictions.json` and the annotated files."""

    def __init__(self, job: Job, classes: tuple[str, ...], file: TextIO) -> None:
        self.classes, self.file, self.count = classes, file, 0
        self.media = MediaWriter(job.folder / "annotated") if job.settings["annotate"] else None
        self.shown = SHOWN_SCORE if job.settings["min_score"] is None else job.settings["min_score"]
        file.write("[")

    def add(self, image_id: int, frame: Frame, pixels: np.ndarray, found: Found, mask: np.ndarray | None) -> None:
        where: dict[str, Any] = {"image_id": image_id, "file_name": frame.name}
        where |= {} if frame.number is None else {"frame": frame.number}
        for (x, y, right, bottom), score, label in zip(*(part.tolist() for part in found.detections), strict=True):
            box = [round(value, 3) for value in (x, y, right - x, bottom - y)]
            row = {"category_id": label, "category": self.classes[label], "bbox": box, "score": round(score, 6)}
            self.file.write(("," if self.count else "") + "\n" + json.dumps(where | row))
            self.count += 1
        if self.media:
            canvas = annotate(pixels, found.detections, self.classes, self.shown, mask)
            self.media.write(frame.name, canvas, None if frame.number is None else frame.rate)

    def close(self) -> None:
        self.file.write("\n]\n")
        if self.media:
            self.media.close()


def run(job: Job) -> None:
    """Detect objects in every frame of `source`. Unreadable files are reported and skipped, and the exit code is 1."""
    if job.settings["ckpt"] is None or job.settings["source"] is None:
        raise InputError("predict needs ckpt=FILE and source=IMAGE, FOLDER, GLOB or VIDEO.")
    stream, checkpoint = Stream(job.settings["source"], job.folder / "annotated"), Checkpoint.read(job.settings["ckpt"])
    settings = settings_with(checkpoint, job)
    if settings["min_score"] is not None:
        settings["detector"]["min_score"] = require_number(settings["min_score"], "min_score", 0, 1)
    predictor = checkpoint.predictor(settings)
    fit, failures, stopped = Fit.of(settings["data"]), 0, False

    def prepare(frame: Frame) -> tuple[Frame, np.ndarray, Batch]:
        pixels = frame.read()
        return frame, pixels, single_batch(pixels, fit)

    prepared: Iterator[Future[Any]] = ahead(prepare, stream, depth=2 if predictor.device.type == "cpu" else 6)
    bar = tqdm(prepared, "Detecting", len(stream), unit="frame", disable=not settings["trainer"]["enable_progress_bar"])
    with (
        replacing(job.folder / "predictions.json") as partial,
        partial.open("w", encoding="utf-8") as file,
        closing(_Outputs(job, checkpoint.classes, file)) as outputs,
        ThreadPoolExecutor(1) as writer,
    ):
        written = writer.submit(lambda: None)
        try:
            for image_id, future in enumerate(bar):
                try:
                    frame, pixels, batch = future.result()
                except InputError as error:
                    log.error("error: %s", error)
                    failures += 1
                    continue
                found = predictor(batch)[0]
                mask = predictor.coverage(batch, found) if settings["masks"] else None
                written.result()
                written = writer.submit(outputs.add, image_id, frame, pixels, found, mask)
        except KeyboardInterrupt:  # what has been found so far is kept
            stopped = True
        written.result()
    print(f"{outputs.count} detections. The results are in {job.folder}")
    if stopped:
        raise KeyboardInterrupt
    if failures:
        sys.exit(f"error: {failures} of the files could not be read. The rest are done.")
