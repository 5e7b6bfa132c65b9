"""Running an exported file in ONNX Runtime, where a checkpoint would run in PyTorch."""

import logging

import numpy as np
import onnxruntime
import torch

from drone_ood.data.images import Resize
from drone_ood.errors import InputError
from drone_ood.inference.artifact import Artifact
from drone_ood.inference.predictor import TAIL_SCORE, Prediction, Predictor
from drone_ood.settings import DataConfig, ModelConfig, TrainerConfig, flatten, plain
from drone_ood.structures import Batch, Detections

log = logging.getLogger(__name__)


def _open_session(artifact: Artifact, trainer: TrainerConfig) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between frames, the cores decode and draw
    kinds = ("CPU",) if trainer.accelerator == "cpu" else ("CUDA", "CPU")
    providers = [name for name in onnxruntime.get_available_providers() if name.startswith(kinds)]
    onnxruntime.disable_telemetry_events()
    try:
        session = onnxruntime.InferenceSession(artifact.entries["graph"], options, providers)
    except Exception as error:  # its errors share no narrower base class
        raise InputError(f"{artifact.path} is not a drone-ood export, or it is damaged.") from error
    unused = " The GPU needs the onnxruntime-gpu package." * (len(providers) < len(kinds) and torch.cuda.is_available())
    log.info("Running on %s, in ONNX Runtime.%s", session.get_providers()[0].removesuffix("ExecutionProvider"), unused)
    return session


class OnnxPredictor(Predictor):
    """Of the model's settings, only `detector.min_score` can change after an export."""

    def __init__(self, artifact: Artifact, model: ModelConfig, data: DataConfig, trainer: TrainerConfig) -> None:
        stored, shape, detector = artifact.metadata.settings, artifact.metadata.shape, model.detector.options
        asked = flatten({name: plain(getattr(model, name)) for name in ModelConfig.__struct_fields__})
        asked |= {"data.image_size": plain(data.image_size), "data.tile": data.tile and stored["data"]["tile"]}
        self.min_score, inside = asked.pop("detector.min_score"), flatten(stored)
        changed = [key for key, value in asked.items() if value != inside.get(key)]
        changed += ["data.tile"] * bool(data.tile and not inside["data.tile"])
        self.session = _open_session(artifact, trainer)
        self.options = {x.name: np.array([self.min_score], "f") for x in self.session.get_overridable_initializers()}
        changed += ["detector.min_score"] * (not self.options and self.min_score < inside["detector.min_score"])
        changed += ["trainer.precision"] * (not str(trainer.precision).startswith(("auto", "32")))
        self.path, self.num_classes = artifact.path, len(artifact.metadata.class_names)
        self.limit = detector["max_detections"] or (500 if not self.options else None)
        if changed:
            raise InputError(f"{artifact.path} has {changed[0]} built in. Export again with this setting.")
        resize = Resize(shape) if shape and not data.tile else Resize.of(data)  # it resizes its one shape itself
        super().__init__(torch.device("cpu"), resize, data.tile, detector["nms_iou"])

    def run(self, batch: Batch) -> list[Prediction]:
        found, wanted = [], self.session.get_inputs()[0].shape
        for image, (width, height), scale in zip(batch.images, batch.sizes.int().tolist(), batch.scales, strict=True):
            pixels = np.ascontiguousarray(image.permute(1, 2, 0)[:height, :width].numpy())
            if isinstance(wanted[0], int) and list(pixels.shape) != wanted:
                given = "x".join(str(round(side)) for side in (scale * torch.tensor([width, height])).tolist())
                raise InputError(f"This export takes only {wanted[1]}x{wanted[0]} images, not {given}.")
            *parts, active, overflow = self.session.run(
                ["boxes", "scores", "labels", "active", "overflow"], {"image": pixels} | self.options
            )
            if overflow:
                log.warning(
                    "%d active positions did not fit this export's budget, so objects may be missing.", overflow
                )
            boxes, scores, labels = (torch.from_numpy(part[parts[1] > self.min_score]) for part in parts)
            if len(labels) and labels.max() >= self.num_classes:
                raise InputError(f"{self.path} is damaged: it detects more classes than it names.")
            if len(scores) == self.limit and scores[-1] > TAIL_SCORE:
                self.warn_of_cap(
                    f"this export's limit of {self.limit} boxes", "Export again with a higher detector.max_detections"
                )
            kept = slice(500 if self.under_protocol else None)
            found.append(
                Prediction(Detections(boxes[kept] * scale.repeat(2), scores[kept], labels[kept]), None, float(active))
            )
        return found
