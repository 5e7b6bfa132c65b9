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
from drone_ood.inference.runtimes import open_predictor
from drone_ood.reporting.annotated import MediaWriter
from drone_ood.reporting.predictions import PredictionWriter
from drone_ood.structures import Batch

log = logging.getLogger(__name__)


def predict(*settings: Settings) -> Run:
    """Detect objects in every frame of `source`. Unreadable files are skipped, and are the result's `errors`."""
    config, artifact = configure(as_request("predict", settings))
    if artifact is None or config.source is None:
        raise InputError("predict needs source=IMAGE, FOLDER, GLOB or VIDEO.")
    folder, errors, computed = RunFolder(config.run_dir), [], 0.0
    stream = Stream(config.source, folder.is_pictures, config.data.decoding)
    if folder.predictions.exists():  # earlier results do not give way to nothing
        stream.check()
    predictor = open_predictor(artifact, config, config.data, config.trainer)

    def prepare(frame: Frame) -> tuple[Frame, np.ndarray, Batch]:
        pixels = frame.read()
        return frame, pixels, single_batch(pixels, predictor.resize)

    media = MediaWriter(folder.annotated) if config.annotate else None
    with folder.writing([folder.predictions, folder.annotated], stream.files) as clear:
        clear()
        with (
            closing(PredictionWriter(folder.predictions, media, artifact.metadata.class_names)) as outputs,
            closing(ahead(prepare, stream, depth=2 if predictor.device.type == "cpu" else 6)) as prepared,
            ThreadPoolExecutor(1) as writer,
        ):
            written, quiet = writer.submit(lambda: None), not config.trainer.enable_progress_bar
            for image_id, future in enumerate(tqdm(prepared, "Detecting", len(stream), unit="frame", disable=quiet)):
                try:
                    frame, pixels, batch = future.result()
                except InputError as error:
                    log.error("error: %s", error)
                    errors.append(str(error))
                    continue
                found = predictor.objects(batch)
                mask, computed = predictor.coverage(batch, found) if config.masks else None, computed + found.active
                written.result()
                written = writer.submit(outputs.add, image_id, frame, pixels, found.detections, mask)
            written.result()
    if not outputs.count and len(errors) < len(stream):
        hint = f"nothing scores {config.detector.options['min_score']}. Lower min_score"
        log.warning(
            "Nothing was found: %s.", hint if computed else "the model's masks stayed shut. Lower head.threshold"
        )
    return Run(folder.dir, {"detections": outputs.count}, folder.predictions, errors)
