"""One training step, against plain dense masked training."""

import copy
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from benchmarks import plain, subjects
from drone_ood.models.build import build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.ood.base import Step
from drone_ood.profiling.timing import peak_megabytes, time_interleaved
from drone_ood.structures import Batch, Targets


def training_losses(model: Detector, images: Tensor, targets: Targets) -> dict[str, Tensor]:
    """Every loss term under ERM."""
    return Step.of(model, model.forward_train(images, targets)).losses


def training_step(model: Detector, batch: Batch, mixed: bool, ours: bool = True) -> Callable[[], None]:
    """Forward, backward, clipping and SGD. The rate is zero, which holds the masks where they are."""
    device = model.stride_table.device
    images, targets = batch.images.to(device), Targets(*(part.to(device) for part in batch.targets))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=0.0, momentum=0.9, weight_decay=1e-4)

    def terms() -> dict[str, Tensor]:
        return training_losses(model, images, targets) if ours else plain.losses(model, images.contiguous(), targets)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = torch.stack(list(terms().values())).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 10)
        optimizer.step()
        optimizer.zero_grad()

    return step


def against_plain(device: torch.device, folder: Path) -> dict[str, float]:
    """Milliseconds and peak megabytes at 10% active: batch 4 on a GPU, and batch 1 on a CPU."""
    on_gpu = device.type == "cuda"
    batch = subjects.scenes(4 if on_gpu else 1)
    model = subjects.ceasc(batch, device, training=True)
    guided = subjects.ceasc(batch, device, training=True, mask="guided")
    steps = {"ceasc": training_step(model, batch, on_gpu), "guided": training_step(guided, batch, on_gpu)}
    for name, mixed in {"plain fp32": False, **({"plain mixed": True} if on_gpu else {})}.items():
        steps[name] = training_step(subjects.channels_first(model), batch, mixed, ours=False)
    times = time_interleaved(steps, device, 4, 3 if on_gpu else 1)
    results = {}
    for name, step in steps.items():
        results[f"{name}/ms"] = float(np.median(times[name]))
        for ours in ("ceasc", "guided"):
            results[f"{name}/x {ours}"] = float(np.median(times[name]) / np.median(times[ours]))
        results[f"{name}/peak MB"] = peak_megabytes(step, device)
    return results


def _torchvision_step(batch: Batch, device: torch.device, extra_stages: int) -> Callable[[], None]:
    """A step of torchvision's Faster R-CNN, with more copies of its second stage run on the same proposals."""
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=FrozenBatchNorm2d)
    for layer in (backbone.body.conv1, backbone.body.layer1):
        layer.requires_grad_(False)
    model = FasterRCNN(backbone, subjects.CLASSES + 1, *sorted(batch.images.shape[2:]), rpn_post_nms_top_n_train=2000)
    stages = torch.nn.ModuleList(copy.deepcopy(model.roi_heads) for _ in range(extra_stages)).to(device)
    optimizer = torch.optim.SGD(
        [p for p in (*model.to(device).parameters(), *stages.parameters()) if p.requires_grad], 0.0, 0.9
    )
    boxes, labels = batch.targets.boxes.to(device), batch.targets.labels.to(device) + 1
    targets = [{"boxes": boxes[a:b], "labels": labels[a:b]} for a, b in batch.targets.spans(len(batch.ids))]
    extras: list[Tensor] = []
    model.roi_heads.register_forward_pre_hook(lambda _, x: extras.extend(v for s in stages for v in s(*x)[1].values()))

    def step() -> None:
        extras.clear()
        (sum(model(list(batch.images.to(device) / 255), targets).values()) + sum(extras)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def nas_steps(device: torch.device, folder: Path) -> dict[str, float]:
    """Milliseconds for a step in single precision: the super-net beside its sub-net, and Cascade R-CNN's."""
    torch.manual_seed(0)
    batch = subjects.scenes(1, (640, 384))
    supernet = build_model(subjects.config("task=search", "data=bdd100k"), subjects.CLASSES).to(device)
    subnet = copy.deepcopy(supernet)
    subnet.backbone.body = supernet.backbone.body.extract().to(device).to(memory_format=torch.channels_last)
    cascade = build_model(subjects.config("detector=cascade_rcnn", "head=dense"), subjects.CLASSES, download=False)
    steps = {
        name: training_step(model, batch, False) for name, model in {"super-net": supernet, "sub-net": subnet}.items()
    }
    steps["Cascade R-CNN"] = training_step(cascade.to(device), batch, False)
    steps["torchvision Faster R-CNN and two more stages"] = _torchvision_step(batch, device, 2)
    return {f"{name}/ms": float(np.median(times)) for name, times in time_interleaved(steps, device, 4).items()}
