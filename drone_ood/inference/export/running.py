"""Running an exported file in ONNX Runtime, where a checkpoint would run in PyTorch."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from drone_ood.errors import InputError
from drone_ood.inference.predictor import BasePredictor, Found
from drone_ood.structures import Batch, Detections

log = logging.getLogger(__name__)


def open_session(path: Path) -> tuple[onnxruntime.InferenceSession, dict[str, Any]]:
    """The session, and the file's metadata. It is loaded from memory, so it cannot name other files to read."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    providers = [name for name in onnxruntime.get_available_providers() if name.startswith(("CUDA", "CPU"))]
    try:
        session = onnxruntime.InferenceSession(path.read_bytes(), options, providers)
        return session, {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    except Exception as error:  # its errors share no narrower base class
        raise InputError(f"{path} is not a drone-ood export, or it is damaged.") from error


class OnnxPredictor(BasePredictor):
    """Detections under `min_score` are dropped. The threshold inside the file cannot be lowered."""

    def __init__(
        self, session: onnxruntime.InferenceSession, min_score: float, tile: int | None, nms_iou: float
    ) -> None:
        super().__init__(torch.device("cpu"), tile, nms_iou)
        self.session, self.min_score = session, min_score

    def run(self, batch: Batch) -> list[Found]:
        found, wanted = [], self.session.get_inputs()[0].shape
        for image, (width, height), scale in zip(batch.images, batch.sizes.int().tolist(), batch.scales, strict=True):
            pixels = np.ascontiguousarray(image.permute(1, 2, 0)[:height, :width].numpy())
            if isinstance(wanted[0], int) and list(pixels.shape) != wanted:
                given = "x".join(str(round(side)) for side in (scale * torch.tensor([width, height])).tolist())
                raise InputError(f"This export takes only {wanted[1]}x{wanted[0]} images, not {given}.")
            *parts, active, overflow = self.session.run(
                ["boxes", "scores", "labels", "active", "overflow"], {"image": pixels}
            )
            if overflow:
                log.warning(
                    "%d active positions did not fit this export's budget, so objects may be missing.", overflow
                )
            boxes, scores, labels = (torch.from_numpy(part[parts[1] > self.min_score]) for part in parts)
            found.append(Found(Detections(boxes * scale.repeat(2), scores, labels), None, float(active)))
        return found
