"""torchvision's FCOS as a rival in accuracy: `python -m benchmarks.fcos run_dir=DIR trainer.max_steps=N KEY=VALUE...`.

It gets the backbone, width, levels, batches, optimizer and scoring that the same settings give this project's models.
"""

import sys
from collections import OrderedDict
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork

from benchmarks import subjects
from drone_ood.cli.eval import score
from drone_ood.data.loading import TrainingOrder, make_loader
from drone_ood.data.module import DetectionData
from drone_ood.data.samples import Batches
from drone_ood.devices import choose_device, training_precision
from drone_ood.errors import require_count
from drone_ood.files import write_json
from drone_ood.inference.evaluation import detect_split
from drone_ood.inference.predictor import BasePredictor, Found
from drone_ood.models.backbones.features import Backbone
from drone_ood.reporting.tables import print_scores
from drone_ood.structures import Batch, Detections
from drone_ood.training.optimizers import build_optimizer, rate_factor

WEIGHTS_FILE = "fcos.pt"


class _Pyramid(nn.Module):
    def __init__(self, settings: Any, download: bool) -> None:
        super().__init__()
        self.body = Backbone(strides=settings["neck"]["strides"], download=download, **settings["backbone"])
        self.out_channels = settings["width"]
        self.fpn = FeaturePyramidNetwork(self.body.channels, self.out_channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict((str(at), x) for at, x in enumerate(self.body(images))))


class FCOSPredictor(BasePredictor):
    """An FCOS on levels of stride 32 or less. It takes batches as they are, and the backbone normalises them."""

    def __init__(self, settings: Any, classes: int, download: bool = False) -> None:
        detector, strides = settings["detector"], settings["neck"]["strides"]
        super().__init__(choose_device(settings["trainer"]), None, detector["nms_iou"])
        self.model = FCOS(
            _Pyramid(settings, download),
            classes,
            image_mean=[0] * 3,
            image_std=[1] * 3,
            anchor_generator=AnchorGenerator([(stride,) for stride in strides], [(1.0,)] * len(strides)),
            nms_thresh=detector["nms_iou"],
            detections_per_img=detector["max_detections"],
            score_thresh=detector["min_score"] ** 0.5,  # its score is the root of a product
        ).to(self.device, memory_format=torch.channels_last)
        self.model.transform.resize = lambda image, target=None: (image, target)

    def inputs_of(self, batch: Batch) -> list[Tensor]:
        return list(batch.images.to(self.device).float())

    @torch.no_grad()
    def run(self, batch: Batch) -> list[Found]:
        outputs = zip(self.model.eval()(self.inputs_of(batch)), batch.scales, strict=True)
        return [
            Found(Detections(x["boxes"].cpu() * scale.repeat(2), x["scores"].cpu(), x["labels"].cpu()), None, 1.0)
            for x, scale in outputs
        ]


def train(predictor: FCOSPredictor, data: DetectionData, settings: Any) -> None:
    """`trainer.max_steps` steps."""
    model, device = predictor.model.train(), predictor.device
    steps = require_count(settings["trainer"]["max_steps"], "trainer.max_steps")
    backbone = set(model.backbone.body.parameters())
    groups = ([p for p in model.parameters() if (p in backbone) == inside] for inside in (False, True))
    optimizer = build_optimizer(groups, settings["optimizer"], fused=True)
    optimizer.param_groups[1]["lr"] *= settings["backbone_rate"] if settings["backbone"]["pretrained"] else 1
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor(settings["schedule"], steps))
    mixed = "mixed" in str(training_precision(settings["trainer"]["precision"], device))

    order = TrainingOrder([(1, 1)] * len(data.train_records), data.batch_size, steps, settings["seed"])
    loader = make_loader(Batches(data.train_records, data.fit, data.augment), order, data.workers, device)
    for batch in islice(loader, steps):
        boxes, labels = batch.targets.boxes.to(device), batch.targets.labels.to(device)
        targets = [{"boxes": boxes[a:b], "labels": labels[a:b]} for a, b in batch.targets.spans(len(batch.ids))]
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = sum(model(predictor.inputs_of(batch), targets).values())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings["trainer"]["gradient_clip_val"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def main(overrides: list[str]) -> None:
    settings = subjects.settings(*overrides)
    torch.manual_seed(settings["seed"])
    data, folder = DetectionData(settings), Path(settings["run_dir"])
    predictor = FCOSPredictor(settings, len(data.source.classes), download=True)
    train(predictor, data, settings)
    scores = score(data.splits, *detect_split(predictor, data.splits.scored, settings)).values
    write_json(folder / "metrics.json", scores)
    stored = {"settings": settings, "classes": len(data.source.classes), "weights": predictor.model.state_dict()}
    torch.save(stored, folder / WEIGHTS_FILE)
    print_scores(scores)


if __name__ == "__main__":
    main(sys.argv[1:])
