"""Runtimes turn a stored model into a predictor."""

from drone_ood.inference.artifact import Artifact
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.settings import DataConfig, ModelConfig, TrainerConfig


def open_predictor(artifact: Artifact, model: ModelConfig, data: DataConfig, trainer: TrainerConfig) -> Predictor:
    """The fastest way to run `artifact` under these settings."""
    if not artifact.is_export:
        return TorchPredictor.of(artifact.build(model), data, trainer)
    from drone_ood.inference.runtimes.onnx import OnnxPredictor

    return OnnxPredictor(artifact, model, data, trainer)
