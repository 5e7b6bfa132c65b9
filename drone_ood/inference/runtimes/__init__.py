"""Runtimes turn a stored model into a predictor."""

import logging

from drone_ood.devices import device_report
from drone_ood.errors import InputError
from drone_ood.inference.artifact import Artifact
from drone_ood.inference.predictor import Predictor
from drone_ood.inference.runtimes.exported import ExportPredictor, Session
from drone_ood.inference.runtimes.pytorch import TorchPredictor
from drone_ood.settings import DataConfig, ModelConfig, TrainerConfig

log = logging.getLogger(__name__)


def open_predictor(
    artifact: Artifact, model: ModelConfig, data: DataConfig, trainer: TrainerConfig, under_protocol: bool = False
) -> Predictor:
    """The fastest way to run `artifact` under these settings."""
    if not artifact.is_export:
        predictor = TorchPredictor.of(artifact.build(model), data, trainer, under_protocol=under_protocol)
        log.info("Running on %s.", device_report(predictor.device, trainer))
        return predictor
    try:
        session = _open_session(artifact, trainer)
    except InputError:
        raise
    except Exception as error:  # the runtimes' errors share no narrower base class
        raise InputError(f"{artifact.path} is not a drone-ood export, or it is damaged.") from error
    return ExportPredictor(artifact, session, model, data, trainer, under_protocol)


def _open_session(artifact: Artifact, trainer: TrainerConfig) -> Session:
    if "binary" in artifact.entries:
        from drone_ood.inference.runtimes.openvino import OpenVinoSession

        return OpenVinoSession(artifact, trainer)
    from drone_ood.inference.runtimes.onnx import OnnxSession

    return OnnxSession(artifact, trainer)
