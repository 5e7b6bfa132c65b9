"""Ultralytics' models in each runtime. Nothing is downloaded, and an untrained one takes as long as a trained one.

Ultralytics is AGPL, so it, SAHI and NNCF are installed apart and never become dependencies.
"""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

os.environ |= {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
    "NNCF_CI": "1",
}  # no telemetry

import numpy as np
import onnx
import onnxruntime
import torch

from drone_ood.imports import import_openvino

INPUT = 1344, 768
RUNTIMES = {
    "PyTorch fp32": ("weights", "fp32"),
    "ONNX Runtime fp32": ("onnx", "fp32"),
    "ONNX Runtime int8": ("onnx", "int8"),
    "OpenVINO fp32": ("openvino", "fp32"),
    "OpenVINO fp16": ("openvino", "fp16"),
    "OpenVINO int8": ("openvino", "int8"),
}
"""Our export's format and precision for each."""


def saved(name: str, folder: Path) -> Path:
    """A checkpoint with VisDrone's ten classes, and batch-norm statistics that keep its activations in range."""
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    model = YOLO(f"{name}.yaml")
    model.model = DetectionModel(f"{name}.yaml", nc=10, verbose=False)
    torch.optim.swa_utils.update_bn([torch.rand(2, 3, 320, 320)], model.model)
    model.save(path := folder / f"{name}.pt")
    return path


def train(data: Path, run: Path, seconds: float, workers: int) -> None:
    """Train YOLO26n from scratch at our input's scale, and otherwise with Ultralytics' defaults."""
    from ultralytics import YOLO

    budget = {"time": seconds / 3600, "workers": workers, "cache": "ram", "val": False, "plots": False}
    YOLO("yolo26n.yaml").train(data=data, imgsz=INPUT[0], deterministic=False, save_dir=run, **budget)


def detect_val(checkpoint: Path, data: Path, side: int, folder: Path) -> Path:
    """What Ultralytics' `val` finds at a long side of `side`, as a folder of VisDrone's result files."""
    from ultralytics import YOLO

    YOLO(checkpoint).val(data=data, imgsz=side, batch=1, max_det=500, save_json=True, plots=False, save_dir=folder)
    (results := folder / "results").mkdir()
    for row in json.loads((folder / "predictions.json").read_text()):
        with (results / Path(row["file_name"]).with_suffix(".txt")).open("a") as file:
            print(*row["bbox"], row["score"], row["category_id"], -1, -1, sep=",", file=file)
    return results


def networks(
    checkpoint: Path, runtimes: Sequence[str], size: tuple[int, int] = INPUT
) -> dict[str, Callable[[], object]]:
    """The network alone, without decoding a file or resizing. Each runtime's own tool quantises it."""
    from ultralytics import YOLO

    network, images = YOLO(checkpoint).model.float().eval().fuse(verbose=False), torch.rand(1, 3, *size[::-1])
    network.model[-1].export, network.model[-1].format = True, "onnx"
    torch.onnx.export(network, (images,), path := checkpoint.with_suffix(".onnx"), input_names=["images"], dynamo=False)
    last = {"memory_format": torch.channels_last}
    makers = {
        "weights": lambda *_: partial(torch.inference_mode()(network.to(**last)), images.to(**last)),
        "onnx": _onnx_runtime,
        "openvino": _openvino,
    }
    return {name: makers[RUNTIMES[name][0]](path, RUNTIMES[name][1], images.numpy()) for name in runtimes}


def _onnx_runtime(path: Path, precision: str, images: np.ndarray) -> Callable[[], object]:
    from drone_ood.inference.export.quantize import quantize

    model, options = onnx.load(path), onnxruntime.SessionOptions()
    if precision == "int8":
        nodes = [node for node in model.graph.node if node.op_type in ("Conv", "Sigmoid", "Mul", "Add", "Concat")]
        head = model.graph.node[-1].name.split("/")[1]
        nodes = [node for node in nodes if head not in node.name or "/cv" in node.name or "_cv" in node.name]
        model = quantize(model, nodes, [{"images": images}], symmetric=False)
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads slow whoever is next
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, {"images": images})


def _openvino(path: Path, precision: str, images: np.ndarray) -> Callable[[], object]:
    core, options = import_openvino().Core(), {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = core.read_model(path)
    if precision == "int8":
        import nncf

        model = nncf.quantize(model, nncf.Dataset([images]), preset=nncf.QuantizationPreset.MIXED, subset_size=1)
    options |= {"ENABLE_CPU_PINNING": False} | ({} if precision == "fp16" else {"INFERENCE_PRECISION_HINT": "f32"})
    return partial(core.compile_model(model, "CPU", options).create_infer_request().infer, [images], share_inputs=True)
