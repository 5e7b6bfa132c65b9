"""`drone_ood.predict`."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from tqdm import tqdm

from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure
from drone_ood.data.samples import single_batch
from drone_ood.data.streams import Frame, Stream, ahead
from drone_ood.errors import InputError
from drone_ood.files import replacing
from drone_ood.inference.runtimes import open_predictor
from drone_ood.reporting.annotated import SHOWN_SCORE, MediaWriter
from drone_ood.reporting.predictions import PredictionWriter
from drone_ood.structures import Batch

log = logging.getLogger(__name__)


def predict(*settings: Settings) -> Run:
    """Detect objects in every frame of `source`. Unreadable files are skipped, and are the result's `errors`."""
    config, artifact = configure(as_request("predict", settings))
    if artifact is None or config.source is None:
        raise InputError("predict needs source=IMAGE, FOLDER, GLOB or VIDEO.")
    folder, errors, stopped = RunFolder(config.run_dir), [], False
    stream, predictor = (
        Stream(config.source, folder.annotated),
        open_predictor(artifact, config, config.data, config.trainer),
    )

    def prepare(frame: Frame) -> tuple[Frame, np.ndarray, Batch]:
        pixels = frame.read()
        return frame, pixels, single_batch(pixels, predictor.resize)

    prepared = ahead(prepare, stream, depth=2 if predictor.device.type == "cpu" else 6)
    bar = tqdm(prepared, "Detecting", len(stream), unit="frame", disable=not config.trainer.enable_progress_bar)
    media = MediaWriter(folder.annotated) if config.annotate else None
    shown = SHOWN_SCORE if config.min_score is None else config.min_score
    with (
        replacing(folder.predictions) as partial,
        partial.open("w", encoding="utf-8") as file,
        closing(PredictionWriter(file, media, artifact.metadata.class_names, shown)) as outputs,
        ThreadPoolExecutor(1) as writer,
    ):
        written = writer.submit(lambda: None)
        try:
            for image_id, future in enumerate(bar):
                try:
                    frame, pixels, batch = future.result()
                except InputError as error:
                    log.error("error: %s", error)
                    errors.append(str(error))
                    continue
                found = predictor(batch)[0]
                mask = predictor.coverage(batch, found) if config.masks else None
                written.result()
                written = writer.submit(outputs.add, image_id, frame, pixels, found.detections, mask)
        except KeyboardInterrupt:  # what has been found so far is kept
            stopped = True
        written.result()
    if stopped:
        log.info("Stopped after %d detections, which are in %s", outputs.count, folder.dir)
        raise KeyboardInterrupt
    return Run(folder.dir, {"detections": outputs.count}, folder.predictions, errors)
