"""An ONNX export in ONNX Runtime."""

import logging
from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
import torch

from drone_ood.inference.artifact import FITTING, Artifact
from drone_ood.inference.runtimes.exported import JOINTS
from drone_ood.settings import TrainerConfig

log = logging.getLogger(__name__)


def _from_joints(content: bytes) -> bytes:
    model = onnx.load_from_string(content)
    graph = model.graph
    nodes = [node for node in graph.node if not node.name.startswith(FITTING)]
    del graph.node[:], graph.input[0]
    graph.node.extend(nodes)
    graph.input.extend(value for value in graph.value_info if value.name in JOINTS)
    return bytes(model.SerializeToString())


class OnnxSession:
    """Runs on a GPU if the installed ONNX Runtime can."""

    def __init__(self, artifact: Artifact, trainer: TrainerConfig) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # between frames, the cores decode and draw
        if artifact.metadata.shape:  # its int8 weights have all eight bits, and overflow on a CPU without VNNI
            options.add_session_config_entry("session.x64quantprecision", "1")
        kinds = ("CPU",) if trainer.accelerator == "cpu" else ("CUDA", "CPU")
        providers = [name for name in onnxruntime.get_available_providers() if name.startswith(kinds)]
        onnxruntime.disable_telemetry_events()
        graph = _from_joints(artifact.entries["graph"]) if artifact.metadata.export else artifact.entries["graph"]
        self._session = onnxruntime.InferenceSession(graph, options, providers)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.takes_min_score = bool(self._session.get_overridable_initializers())
        unused = " The GPU needs the onnxruntime-gpu package." * (
            len(providers) < len(kinds) and torch.cuda.is_available()
        )
        device = self._session.get_providers()[0].removesuffix("ExecutionProvider")
        log.info("Running on %s, in ONNX Runtime.%s", device, unused)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))
