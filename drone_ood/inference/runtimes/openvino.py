"""An OpenVINO export on the CPU."""

import logging
from collections.abc import Mapping

import numpy as np
import torch

from drone_ood.errors import InputError
from drone_ood.imports import import_openvino
from drone_ood.inference.artifact import Artifact
from drone_ood.inference.runtimes.exported import JOINTS
from drone_ood.settings import TrainerConfig

log = logging.getLogger(__name__)


class OpenVinoSession:
    """An fp16 export runs in whichever half precision the CPU has. The others' floats stay single."""

    def __init__(self, artifact: Artifact, trainer: TrainerConfig) -> None:
        if trainer.accelerator not in ("auto", "cpu"):
            raise InputError(
                f"trainer.accelerator={trainer.accelerator} has no effect: OpenVINO exports run on the CPU."
            )
        openvino, self.takes_min_score = import_openvino(), artifact.metadata.shape is None
        core, inputs = openvino.Core(), []
        model = core.read_model(artifact.entries["graph"], artifact.entries["binary"])
        tensors = {name: each for node in model.get_ops() for each in node.outputs() for name in each.get_names()}
        self._inputs = [*JOINTS, *["min_score"] * self.takes_min_score]
        for tensor in map(tensors.__getitem__, self._inputs):
            inputs.append(openvino.opset13.parameter(tensor.get_partial_shape(), tensor.get_element_type()))
            tensor.replace(inputs[-1].output(0))
        is_half = artifact.metadata.export and artifact.metadata.export.precision == "fp16"
        options: dict[str, object] = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        options |= {} if is_half else {"INFERENCE_PRECISION_HINT": "f32"}
        self._request = core.compile_model(
            openvino.Model(model.get_results(), inputs), "CPU", options
        ).create_infer_request()
        log.info("Running on CPU, in OpenVINO.")

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        outputs = self._request.infer([inputs[name] for name in self._inputs], share_inputs=True)
        return {name: value for port, value in outputs.items() for name in port.get_names()}
