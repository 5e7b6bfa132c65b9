"""The models and inputs that the comparisons run."""

import copy
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import Tensor
from torchvision.models.detection import FCOS, RetinaNet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from drone_ood.config.request import Request
from drone_ood.config.schema import TrainConfig
from drone_ood.data.images import Resize
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.samples import DetectionDataset, SampleKey
from drone_ood.inference.artifact import Metadata, write_weights
from drone_ood.models.build import build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.profiling import calibration
from drone_ood.structures import Batch, Targets

CLASSES = 10
PAPER_SIZE = (1344, 800)


def config(*overrides: str) -> TrainConfig:
    """The paper's config, with overrides."""
    return Request("train", ["data=visdrone", *overrides]).resolve()


def save(model: Detector, chosen: TrainConfig, path: Path) -> Path:
    """Store an untrained model as a checkpoint."""
    write_weights(path, model, Metadata.of(chosen, [str(label) for label in range(model.num_classes)]))
    return path


def scenes(count: int, size: tuple[int, int] = PAPER_SIZE, boxes: int = 53) -> Batch:
    """Generated scenes with `boxes` random small targets each. VisDrone's mean is 53."""
    records = [draw_scene("", np.random.default_rng(0), size)]
    batch = DetectionDataset(records, Resize(list(size)))[[SampleKey(0)] * count]
    random, total = torch.Generator().manual_seed(0), count * boxes
    corners = torch.rand(total, 2, generator=random) * (torch.tensor(size) - 60)
    rectangles = torch.cat([corners, corners + 10 + 50 * torch.rand(total, 2, generator=random)], 1)
    labels, batch_idx = torch.randint(CLASSES, (total,), generator=random), torch.arange(count).repeat_interleave(boxes)
    images = batch.images.pin_memory() if torch.cuda.is_available() else batch.images
    return batch._replace(images=images, targets=Targets(rectangles, labels, batch_idx, rectangles[:0], batch_idx[:0]))


def ceasc(
    batch: Batch,
    device: torch.device,
    active: float = 0.1,
    width: int = 512,
    training: bool = False,
    detector: str = "gfl",
    mask: str = "amm",
) -> Detector:
    """An untrained detector with CEASC, whose masks keep `active` of the positions of `batch`."""
    torch.manual_seed(0)
    model = build_model(config(f"width={width}", f"detector={detector}", f"mask={mask}"), CLASSES, download=False).to(
        device
    )
    calibration.align_masks(model)
    calibration.set_active(model, batch.images[:1].to(device), active, training)
    if not training:
        calibration.set_candidates(model, batch.images[:1].to(device))
    return model.train(training)


def dense(model: Detector, batch: Batch, device: torch.device) -> Detector:
    """The dense twin of `model`, with as many candidates for NMS."""
    twin = calibration.dense_twin(model)
    calibration.set_candidates(twin, batch.images[:1].to(device))
    return twin


def channels_first(model: Detector) -> Detector:
    """A copy in PyTorch's default memory format, which eager code uses."""
    return copy.deepcopy(model).to(memory_format=torch.contiguous_format)


@torch.no_grad()
def torchvision_detector(kind: type[RetinaNet | FCOS], batch: Batch, device: torch.device) -> Callable[[], object]:
    """A call that runs torchvision's detector on `batch`, with ResNet-18, width 512 and as many candidates for NMS."""
    stages = {"layer2": "0", "layer3": "1", "layer4": "2"}
    backbone = BackboneWithFPN(torchvision.models.resnet18(), stages, [128, 256, 512], 512, LastLevelP6P7(512, 512))
    model = kind(backbone, CLASSES, 800, 1344, score_thresh=0.05, detections_per_img=500).to(device).eval()

    def inputs(images: Tensor) -> list[Tensor]:
        return list(images.to(device).contiguous() / 255)

    outputs = model.head(list(backbone(model.transform(inputs(batch.images[:1]))[0].tensors).values()))
    logits = outputs["cls_logits"]
    threshold = torch.tensor(0.05).logit()
    if kind is FCOS:  # its score is the geometric mean of class and centredness
        logits = logits - (0.05**2 / outputs["bbox_ctrness"].sigmoid()).logit(1e-6) + threshold
    ratio = calibration.TYPICAL_CANDIDATES / logits.numel()
    calibration.shift_bias(model.head.classification_head.cls_logits, logits, ratio, float(threshold))
    return torch.no_grad()(lambda: [image["boxes"].cpu() for image in model(inputs(batch.images))])
