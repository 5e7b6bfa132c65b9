"""Running a detector in PyTorch."""

import copy
import platform

import torch
from torch import Tensor

from drone_ood.data.images import Resize
from drone_ood.devices import allows_half, choose_device, make_current
from drone_ood.inference.fusion import fuse_detector, to_half
from drone_ood.inference.graphs import GraphCache
from drone_ood.inference.placement import LevelMasks, place
from drone_ood.inference.predictor import Prediction, Predictor
from drone_ood.models.detectors.base import Detector
from drone_ood.models.necks.folded_fpn import FoldedFPN
from drone_ood.models.necks.fpn import FPN
from drone_ood.settings import DataConfig, TrainerConfig
from drone_ood.sparse import backend
from drone_ood.sparse.conv import break_even
from drone_ood.structures import SHOWN_SCORE, TAIL_SCORE, Batch, Detections

_X86 = "x86_64", "AMD64"


@torch.no_grad()
def optimise(model: Detector, device: torch.device, half: bool) -> Detector:
    """A copy of `model` for inference alone, with its norms and neck folded."""
    model = copy.deepcopy(model).to(device).eval()
    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available() and platform.machine() in _X86
    fuse_detector(model, "cudnn" if half and backend.has_kernels(device) else "onednn" if has_onednn else None, half)
    if isinstance(model.neck, FPN) and FoldedFPN.saves_work(model.neck):
        model.neck = FoldedFPN(model.neck)
    if half:
        to_half(model)
    model.to(memory_format=torch.channels_last)
    return model.requires_grad_(False)


class TorchPredictor(Predictor):
    """Runs a snapshot of `model` on `device`. On CUDA it uses graphs, and half precision unless `half=False`."""

    def __init__(
        self,
        model: Detector,
        device: torch.device,
        half: bool = True,
        resize: Resize | None = None,
        tile: int | None = None,
        under_protocol: bool = False,
    ) -> None:
        super().__init__(device, resize or Resize(None), tile, model.nms_iou, under_protocol)
        make_current(device)
        with torch.autocast(device.type, enabled=False):  # or validation would fold the weights in half precision
            self.model = optimise(model, device, half and device.type == "cuda")
        self.graphs = GraphCache(self.model, device) if backend.has_kernels(device) and model.fixed_shapes else None

    @staticmethod
    def of(
        model: Detector,
        data: DataConfig,
        trainer: TrainerConfig,
        device: torch.device | None = None,
        under_protocol: bool = False,
    ) -> "TorchPredictor":
        """The predictor that these sections of a config ask for."""
        device = device or choose_device(trainer)
        return TorchPredictor(model, device, allows_half(trainer.precision), Resize.of(data), data.tile, under_protocol)

    def level_masks(self, batch: Batch, image: int, found: Prediction) -> list[LevelMasks]:
        if found.masks is None:
            return []
        width, height = batch.images.shape[:1:-1] if self.tile is None else batch.sizes[image].int().tolist()
        return list(place(found.masks, (width, height), self.model.strides, self.tile))

    def _detect(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The model's outputs have a fixed size, so it runs again with a larger one if an image has filled it."""
        model = self.model
        make_current(self.device)
        with torch.autocast(self.device.type, enabled=False):
            if self.graphs:
                variant = model.head.crowded, model.candidates, model.max_detections
                rows, masks, cutoffs = self.graphs(batch.images, batch.sizes, variant=variant)
            else:
                rows, masks, cutoffs = model(batch.images.to(self.device), batch.sizes.to(self.device))
        floor = max(model.min_score, TAIL_SCORE)
        reached = [key for key, cutoff in zip(model.caps, cutoffs.amax(0).tolist(), strict=True) if cutoff > floor]
        if (raised := [key for key in reached if not model.caps[key]]) and not self.under_protocol:
            for key in raised:
                setattr(model, key, 4 * getattr(model, key))
            return self._detect(batch)
        if (proposals := getattr(model, "proposals", 0)) and (rows[..., 4] > SHOWN_SCORE).sum(1).max() > proposals / 2:
            reached.append("proposals")
        for key in reached:
            self.warn_of_cap(f"detector.{key}={getattr(model, key)}")
        return rows, masks

    @torch.no_grad()
    def run(self, batch: Batch) -> list[Prediction]:
        head = self.model.head
        rows, masks = self._detect(batch)
        rows, masks = rows.cpu(), None if masks is None else masks.cpu()
        boxes, counts = rows[..., :4] * batch.scales.cpu().repeat(1, 2)[:, None], rows[..., 4].count_nonzero(1).tolist()
        found = [
            Prediction(
                Detections(boxes[at, :count], rows[at, :count, 4], rows[at, :count, 5].long()),
                None if masks is None else masks[:, at],
                1.0 if masks is None else int(masks[:, at].count_nonzero()) / masks[:, at].numel(),
            )
            for at, count in enumerate(counts)
        ]
        active = sum(result.active for result in found) / len(found)
        head.crowded = masks is not None and active > break_even(head.width, self.device)
        return found
