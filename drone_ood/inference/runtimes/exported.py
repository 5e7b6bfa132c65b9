"""Running an export where a checkpoint would run in PyTorch."""

import logging
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
import torch

from drone_ood.boxes import nms
from drone_ood.data.images import Resize, padded
from drone_ood.errors import InputError
from drone_ood.inference.artifact import Artifact, Metadata
from drone_ood.inference.predictor import Prediction, Predictor
from drone_ood.settings import DataConfig, ModelConfig, TrainerConfig, flatten, plain
from drone_ood.structures import MAX_DETECTIONS, PADDING, TAIL_SCORE, Batch, Detections

log = logging.getLogger(__name__)

JOINTS = "pixels", "sizes", "scales"
"""What an export's first part gives the rest. A predictor has these already, so its runtime leaves that part out."""


class Session(Protocol):
    """An export, open in a runtime."""

    takes_min_score: bool

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Each output by its name."""


def network_size(metadata: Metadata, resize: Resize) -> tuple[int, int] | None:
    """The one size that a fixed export's network takes."""
    is_resized = metadata.export is None or metadata.export.resize
    return metadata.shape and padded(resize.size(metadata.shape) if is_resized else metadata.shape)


def network_inputs(batch: Batch, metadata: Metadata, resize: Resize) -> Iterator[dict[str, np.ndarray]]:
    """The `JOINTS` for each call that `batch` needs. Copies of the last image fill a call that would be short."""
    assert metadata.export is not None
    pixels, count = batch.images.permute(0, 2, 3, 1).numpy(), metadata.export.batch or 1
    if size := network_size(metadata, resize):
        if pixels.shape[2] > size[0] or pixels.shape[1] > size[1]:
            raise _wrong_size(metadata, batch)
        canvas = np.empty((len(pixels), size[1], size[0], 3), np.float32)
        canvas[:, pixels.shape[1] :], canvas[:, :, pixels.shape[2] :] = PADDING, PADDING
        canvas[:, : pixels.shape[1], : pixels.shape[2]] = pixels
        pixels = canvas
    for start in range(0, len(pixels), count):
        is_whole = start + count <= len(pixels)
        chosen = slice(start, start + count) if is_whole else np.arange(start, start + count).clip(max=len(pixels) - 1)
        parts = pixels, batch.sizes.numpy(), batch.scales.numpy()
        yield {name: np.ascontiguousarray(part[chosen]) for name, part in zip(JOINTS, parts, strict=True)}


def _wrong_size(metadata: Metadata, batch: Batch) -> InputError:
    given = (batch.scales[0] * batch.sizes[0]).round().int().tolist()
    wanted, found = ("x".join(map(str, size)) for size in (metadata.shape or (), given))
    return InputError(
        f"This export takes only {wanted} images and others of that aspect, not {found}. Export with another shape=."
    )


class ExportPredictor(Predictor):
    """Of the model's settings, only `detector.min_score` can change after an export."""

    def __init__(
        self,
        artifact: Artifact,
        session: Session,
        model: ModelConfig,
        data: DataConfig,
        trainer: TrainerConfig,
        under_protocol: bool = False,
    ) -> None:
        self.path, self.metadata, self.session = artifact.path, artifact.metadata, session
        stored, detector = self.metadata.settings, model.detector.options
        asked = flatten({name: plain(getattr(model, name)) for name in ModelConfig.__struct_fields__ if name != "loss"})
        asked |= {"data.image_size": plain(data.image_size), "data.tile": data.tile and stored["data"]["tile"]}
        self.min_score, inside = asked.pop("detector.min_score"), flatten(stored)
        changed = [key for key, value in asked.items() if value != inside.get(key)]
        changed += ["data.tile"] * bool(data.tile and not inside["data.tile"])
        is_lower = self.min_score < inside["detector.min_score"]
        changed += ["detector.min_score"] * (is_lower and not session.takes_min_score)
        changed += ["trainer.precision"] * (not str(trainer.precision).startswith(("auto", "32")))
        if changed:
            raise InputError(f"{artifact.path} has another {changed[0]} built in. Export again with this setting.")
        self.limit = detector["max_detections"] or (None if session.takes_min_score else MAX_DETECTIONS)
        resizes_itself = self.metadata.export is None and self.metadata.shape and not data.tile
        resize = Resize(self.metadata.shape) if resizes_itself else Resize.of(data)
        super().__init__(torch.device("cpu"), resize, data.tile, detector["nms_iou"], under_protocol)
        self.window = min(self.window, *network_size(self.metadata, resize) or [self.window])

    def run(self, batch: Batch) -> list[Prediction]:
        threshold = {"min_score": np.array([self.min_score], np.float32)} if self.session.takes_min_score else {}
        if self.metadata.export is None:
            return [self._run_whole(batch, at, threshold) for at in range(len(batch.images))]
        found = []
        for inputs in network_inputs(batch, self.metadata, self.resize):
            outputs = self._outputs(inputs | threshold)
            rows = [outputs[name] if self.metadata.export.batch else outputs[name][None] for name in Detections._fields]
            for *parts, cutoff in zip(*rows, outputs["cutoff"], strict=True):
                found.append(Prediction(self._detections(parts, cutoff), None, float(outputs["active"])))
        return found[: len(batch.images)]

    def _run_whole(self, batch: Batch, at: int, threshold: Mapping[str, np.ndarray]) -> Prediction:
        """An export that does not name its `JOINTS` takes one image, and pads it itself."""
        width, height = batch.sizes[at].int().tolist()
        if self.metadata.shape not in (None, (width, height)):
            raise _wrong_size(self.metadata, batch)
        image = np.ascontiguousarray(batch.images[at].permute(1, 2, 0)[:height, :width].numpy())
        outputs = self._outputs({"image": image, **threshold})
        boxes, scores = outputs["boxes"] * batch.scales[at].repeat(2).numpy(), outputs["scores"]
        cutoff = scores[-1] if len(scores) == self.limit else 0
        return Prediction(self._detections([boxes, scores, outputs["labels"]], cutoff), None, float(outputs["active"]))

    def _outputs(self, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        if (outputs := self.session(inputs))["overflow"]:
            text = "%d active positions did not fit this export's budget, so objects may be missing."
            log.warning(text, outputs["overflow"])
        return outputs

    def _detections(self, parts: list[np.ndarray], cutoff: float) -> Detections:
        boxes, scores, labels = (torch.from_numpy(part[parts[1] > self.min_score]) for part in parts)
        if len(labels) and labels.max() >= len(self.metadata.class_names):
            raise InputError(f"{self.path} is damaged: it detects more classes than it names.")
        if cutoff > max(self.min_score, TAIL_SCORE):
            advice = "Export again with a higher detector.max_detections or detector.candidates"
            self.warn_of_cap("this export's limit on boxes", advice)
        limit = self.limit or (MAX_DETECTIONS if self.under_protocol else None)
        has_nms = self.metadata.export is None or self.metadata.export.nms
        kept = slice(limit) if has_nms else nms(boxes, scores, labels, self.nms_iou)[:limit]
        if not has_nms and len(scores[kept]) == self.limit and scores[kept][-1] > TAIL_SCORE:
            self.warn_of_cap(f"detector.max_detections={limit}", "Export again with a higher one")
        return Detections(boxes, scores, labels).take(kept)
