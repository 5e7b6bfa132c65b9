"""Runtimes turn a stored model into a predictor."""

import logging

from drone_ood.devices import device_report
from drone_ood.inference.artifact import Artifact
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.settings import DataConfig, ModelConfig, TrainerConfig

log = logging.getLogger(__name__)


def open_predictor(artifact: Artifact, model: ModelConfig, data: DataConfig, trainer: TrainerConfig) -> Predictor:
    """The fastest way to run `artifact` under these settings."""
    if not artifact.is_export:
        predictor = TorchPredictor.of(artifact.build(model), data, trainer)
        log.info("Running on %s.", device_report(predictor.device, trainer))
        return predictor
    from drone_ood.inference.runtimes.onnx import OnnxPredictor

    return OnnxPredictor(artifact, model, data, trainer)
