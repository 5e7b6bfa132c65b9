"""`drone_ood.predict`."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from pathlib import Path

from tqdm import tqdm

from drone_ood.api.model import Model
from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure
from drone_ood.config.schema import PredictConfig
from drone_ood.data.images import image_size
from drone_ood.data.live import LiveSource
from drone_ood.data.mosaic import is_geotiff
from drone_ood.data.streams import open_source
from drone_ood.errors import InputError
from drone_ood.reporting.datasets import DATASETS
from drone_ood.reporting.predictions import CountWriter, GeoJsonWriter, JsonWriter, PictureWriter, Writer
from drone_ood.reporting.result import Result

log = logging.getLogger(__name__)


def predict(*settings: Settings) -> Run:
    """Detect objects in every frame of `source`. Unreadable files are skipped, and are the result's `errors`."""
    config, artifact = configure(as_request("predict", settings))
    if artifact is None or config.source is None:
        raise InputError("predict needs source=IMAGE, FOLDER, GLOB, VIDEO, URL or CAMERA_NUMBER.")
    folder, errors, boxes, done = RunFolder(config.run_dir), [], 0, 0
    frames = open_source(config.source, folder.is_pictures, config.data.decoding, config.stride, config.timeout)
    model, is_remote = Model(artifact, config), isinstance(frames, LiveSource)
    labels = model.chosen(config.classes)
    outputs = [folder.predictions, folder.annotated, folder.counts, folder.geojson]
    outputs += [folder.dir / name for name in DATASETS if name in config.saved]

    def note(error: InputError) -> None:
        errors.append(str(error))
        if not is_remote:
            log.error("error: %s", error)

    def write(image_id: int, result: Result) -> None:
        for writer in writers:
            writer.add(image_id, result)

    if config.save_images and set(config.saved) & set(DATASETS):
        _refuse_large_mosaics(frames.files)
    with closing(frames), folder.writing(outputs, frames.files) as clear, ExitStack() as stack:
        found = stack.enter_context(closing(model.results(frames, config.track, labels, note)))
        results = islice(found, config.max_frames)
        first = list(islice(results, 1))
        if errors and not first and (is_remote or folder.manifest.exists()):
            raise InputError(errors[0])  # earlier results do not give way to nothing
        clear()
        counter = CountWriter(folder.counts, [model.classes[label] for label in labels])
        writers = _open_writers(config, folder, model, counter, stack)
        background, quiet = stack.enter_context(ThreadPoolExecutor(1)), not config.trainer.enable_progress_bar
        total = min(filter(None, (frames.length, config.max_frames)), default=None)
        written = background.submit(lambda: None)
        try:
            for result in tqdm(chain(first, results), "Detecting", total, unit="frame", disable=quiet):
                written.result()
                written = background.submit(write, done + len(errors), result)
                boxes, done = boxes + len(result), done + 1
        except KeyboardInterrupt:
            log.info("Stopped after %d frames. The results so far are in %s", done, folder.dir)
            raise
        written.result()
    if frames.dropped:
        log.info("%d frames were dropped to keep up with the source.", frames.dropped)
    if is_remote and errors:
        raise InputError(f"{errors[0]} The results so far are in {folder.dir}")
    if "geojson" in config.saved and not folder.geojson.exists():
        log.warning("There is no GeoJSON, as the source has no mosaic and no photo with a GPS position.")
    if done and not boxes:
        log.warning("Nothing was found: %s.", _advice(config, model))
    metrics = {"detections": boxes} | ({"counts": counter.counts} if counter.counts and done else {})
    return Run(folder.dir, metrics, folder.predictions if "json" in config.saved else None, errors)


def _refuse_large_mosaics(files: Sequence[str]) -> None:
    for path in filter(is_geotiff, map(Path, files)):
        try:
            image_size(path)
        except InputError as error:
            raise InputError(
                f"{error} It cannot be trained on. For its labels alone, pass save_images=false."
            ) from None


def _open_writers(
    config: PredictConfig, folder: RunFolder, model: Model, counter: Writer, stack: ExitStack
) -> list[Writer]:
    makers: dict[str, Callable[[], Writer]] = {
        "json": partial(JsonWriter, folder.predictions),
        **{
            name: partial(kind, folder.dir / name, model.classes, config.save_images) for name, kind in DATASETS.items()
        },
    }
    writers = [stack.enter_context(closing(make())) for name, make in makers.items() if name in config.saved]
    if config.save is None or "geojson" in config.saved:
        writers.append(stack.enter_context(closing(GeoJsonWriter(folder.geojson, cameras="geojson" in config.saved))))
    if config.annotate:
        writers.append(stack.enter_context(closing(PictureWriter(folder.annotated))))
    return [counter, *writers]


def _advice(config: PredictConfig, model: Model) -> str:
    if not model.has_computed:
        return "the model's masks stayed shut. Lower head.threshold"
    lowest = min(model.thresholds.values())
    return (
        f"nothing scores {lowest:g} or its class's threshold{' in three nearby frames' * config.track}. Lower min_score"
    )
