"""What `drone_ood.load` returns."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from msgspec import structs

from drone_ood.api.run_folder import RunFolder
from drone_ood.config.schema import PredictConfig
from drone_ood.data.frames import Frame, camera_facts
from drone_ood.data.images import read_image, to_rgb
from drone_ood.data.live import LiveSource
from drone_ood.data.mosaic import Mosaic, is_geotiff
from drone_ood.data.samples import single_batch
from drone_ood.data.source import match_classes
from drone_ood.data.streams import Stream, ahead, open_source
from drone_ood.errors import InputError
from drone_ood.inference.artifact import Artifact
from drone_ood.inference.mosaics import detect_mosaic
from drone_ood.inference.runtimes import open_predictor
from drone_ood.reporting.result import Result
from drone_ood.settings import Decoding
from drone_ood.structures import SHOWN_SCORE, Batch

Image = str | Path | np.ndarray | torch.Tensor

_DOUBTFUL = 0.15
"""A box with this score can still continue a track."""


class Model:
    """A trained detector. Call it on a path, an `[h, w, 3]` RGB array, a `[3, h, w]` tensor, or a list of them.

    RGB is bytes, or floats from 0 to 1. A sensor's values are stretched as they are from a file.
    """

    def __init__(self, artifact: Artifact, config: PredictConfig) -> None:
        self._config, self.classes = config, artifact.metadata.class_names
        floor, own = config.detector.options["min_score"], artifact.metadata.thresholds
        usual = np.maximum(own or [SHOWN_SCORE] * len(self.classes), floor) * bool(floor)
        self._thresholds = usual if config.min_score is None else np.full(len(self.classes), config.min_score)
        lowest = min(usual.min(), max(_DOUBTFUL, floor)) if config.min_score is None else config.min_score
        detector = structs.replace(config.detector, options=config.detector.options | {"min_score": float(lowest)})
        self._predictor = open_predictor(
            artifact, structs.replace(config, detector=detector), config.data, config.trainer
        )
        self.has_computed = False
        """Whether any image so far has opened the head's masks."""

    @property
    def thresholds(self) -> dict[str, float]:
        """The lowest score that is given for each class."""
        return dict(zip(self.classes, self._thresholds.tolist(), strict=True))

    @overload
    def __call__(self, images: Image) -> Result: ...

    @overload
    def __call__(self, images: list[Image]) -> list[Result]: ...

    def __call__(self, images: Image | list[Image]) -> Result | list[Result]:
        if isinstance(images, list | tuple):
            return [self(image) for image in images]
        if isinstance(images, str | Path):
            path = Path(images).absolute()
            frame = Frame(path.name, None, partial(read_image, path, self._config.data.decoding), path)
        else:
            frame = Frame("", None, partial(_pixels, images, self._config.data.decoding))
        prepared, batch = self._prepare(frame)
        result = self._confident(self._detect(prepared, batch))
        # A long list of results should not hold every photo's pixels.
        return result if batch is None else replace(result, source=frame)

    def stream(
        self,
        source: str | os.PathLike[str] | int,
        track: bool = False,
        stride: int = 1,
        classes: Sequence[str] | str | None = None,
        timeout: float = 10.0,
    ) -> Generator[Result, None, None]:
        """A result for each frame of whatever `predict` takes as its `source`.

        Files that cannot be read are passed over, and raise `InputError` once the rest are done.
        """
        if not isinstance(stride, int) or stride < 1 or not timeout > 0:
            raise InputError("stride must be a whole number of 1 or more, and timeout a number of seconds above 0.")
        place = os.path.expanduser(str(source) if isinstance(source, int) else source)
        frames = open_source(
            place, RunFolder(self._config.run_dir).is_pictures, self._config.data.decoding, stride, timeout
        )
        errors: list[InputError] = []
        yield from self.results(frames, track, self.chosen(classes), errors.append)
        if errors:
            raise InputError(str(errors[0]) + f" {len(errors) - 1} more files cannot be read." * (len(errors) > 1))

    def chosen(self, classes: Sequence[str | int] | str | None) -> list[int]:
        """The labels of the named classes, or of all."""
        names = [classes] if isinstance(classes, str) else list(map(str, self.classes if classes is None else classes))
        labels = match_classes(names, self.classes)
        if not names or len(labels) < len(names):
            unknown = [name for at, name in enumerate(names) if at not in labels]
            raise InputError(f"classes=[{','.join(unknown)}] is not known. Choose from: {', '.join(self.classes)}.")
        return sorted(set(labels.values()))

    def results(
        self, frames: Stream | LiveSource, track: bool, labels: list[int], on_error: Callable[[InputError], None]
    ) -> Generator[Result, None, None]:
        """`stream` for a source that is open."""
        with closing(frames), closing(self._detect_all(frames, on_error)) as found:
            kept: Iterator[Result] = map(self._confident, found)
            if track:
                from drone_ood.api.following import tracked  # SciPy is slow to load

                kept = tracked(found, self._is_sure, frames.stride, frames.is_live)
            for result in kept:
                yield result.take(np.isin(result.labels, labels))

    def _detect_all(
        self, frames: Stream | LiveSource, on_error: Callable[[InputError], None]
    ) -> Generator[Result, None, None]:
        jobs: Generator[Callable[[], tuple[Frame, Batch | None]], None, None]
        if isinstance(frames, LiveSource):  # whose frames would go stale while they waited
            jobs = (partial(self._prepare, frame) for frame in frames)
        else:
            jobs = (
                job.result for job in ahead(self._prepare, frames, 2 if self._predictor.device.type == "cpu" else 6)
            )
        with closing(jobs):
            for job in jobs:
                try:
                    frame, batch = job()
                    result = None if batch else self._detect(frame, batch)  # a mosaic is read as it goes
                except InputError as error:
                    on_error(error)
                else:
                    yield result or self._detect(frame, batch)

    def _prepare(self, frame: Frame) -> tuple[Frame, Batch | None]:
        if frame.path and is_geotiff(frame.path):
            return frame, None
        if self._config.gsd:
            raise InputError(f"gsd={self._config.gsd:g} is for GeoTIFF files, and {frame.name or 'an array'} is none.")
        pixels = frame.read()
        return frame._replace(read=partial(np.asarray, pixels)), single_batch(pixels, self._predictor.resize)

    def _detect(self, frame: Frame, batch: Batch | None) -> Result:
        """Every box that could matter, doubtful ones too."""
        extras: dict[str, Any] = {}
        if batch is None:
            assert frame.path is not None
            with closing(Mosaic(frame.path, self._config.data.decoding, self._config.gsd)) as mosaic:
                found, overview = detect_mosaic(self._predictor, mosaic, not self._config.trainer.enable_progress_bar)
                corners = found.detections.boxes.numpy()[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
                extras["corners"] = mosaic.degrees(corners) if mosaic.is_placed else None
            frame, size = frame._replace(read=partial(np.asarray, overview)), mosaic.file_size
        else:
            found, size = self._predictor.objects(batch), frame.read().shape[1::-1]
            extras["mask"] = self._predictor.coverage(batch, found) if self._config.masks else None
            extras["camera"] = camera_facts(frame.path) if frame.path else {}
        self.has_computed |= found.active > 0
        boxes, scores, labels = (part.numpy() for part in found.detections)
        return Result(boxes, scores, labels, self.classes, size, frame, **extras)

    def _is_sure(self, result: Result) -> np.ndarray:
        return np.asarray(result.scores >= self._thresholds[result.labels])

    def _confident(self, result: Result) -> Result:
        return result.take(self._is_sure(result))


def _pixels(image: np.ndarray | torch.Tensor, decoding: Decoding) -> np.ndarray:
    pixels = (
        (image.float() if image.dtype == torch.bfloat16 else image).detach().cpu().movedim(0, -1).numpy()
        if isinstance(image, torch.Tensor) and image.ndim == 3
        else np.asarray(image)
    )
    if (
        pixels.ndim not in (2, 3)
        or not pixels.size
        or pixels.dtype.kind not in "uif"
        or np.atleast_3d(pixels).shape[2] > 255
    ):
        raise InputError(f"An image must be an [h, w, 3] array or a [3, h, w] tensor, not {list(np.shape(image))}.")
    if pixels.shape[2:] == (3,) and (pixels.dtype.kind == "f" or pixels.itemsize > 2):  # a photo in another type
        if pixels.dtype.kind != "f" or not 0 <= pixels.min() <= pixels.max() <= 1:
            raise InputError(
                f"RGB must be bytes, 16-bit or floats from 0 to 1, not {pixels.dtype} up to {pixels.max():g}."
            )
        pixels = (pixels * 255).round().astype(np.uint8)
    return to_rgb(pixels, decoding, "The array")
