"""torchvision's FCOS as a rival in accuracy: `python -m benchmarks.fcos run_dir=DIR trainer.max_steps=N KEY=VALUE...`.

It gets the backbone, width, levels, batches, optimizer and scoring that the same settings give this project's models.
"""

import sys
from collections import OrderedDict
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork

from benchmarks import subjects
from drone_ood.config.schema import TrainConfig
from drone_ood.data.images import Resize
from drone_ood.data.loading import TrainBatchSampler, make_loader
from drone_ood.data.module import DetectionData
from drone_ood.data.samples import DetectionDataset
from drone_ood.data.splits import Splits
from drone_ood.devices import choose_device, training_precision
from drone_ood.files import write_json
from drone_ood.inference.evaluation import detect_split, score_split
from drone_ood.inference.predictor import Prediction, Predictor
from drone_ood.models.backbones.features import Backbone
from drone_ood.reporting.tables import print_scores
from drone_ood.settings import plain
from drone_ood.structures import Batch, Detections
from drone_ood.training.optimizers import OPTIMIZERS, lr_factor

WEIGHTS_FILE = "fcos.pt"


class _Pyramid(nn.Module):
    def __init__(self, config: TrainConfig, download: bool) -> None:
        super().__init__()
        self.body = Backbone(config.backbone.name, config.neck.options["strides"], download, **config.backbone.options)
        self.out_channels = config.width
        self.fpn = FeaturePyramidNetwork(self.body.channels, self.out_channels)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.fpn(OrderedDict((str(at), x) for at, x in enumerate(self.body(images))))


class FCOSPredictor(Predictor):
    """An FCOS on levels of stride 32 or less. It takes batches as they are, and the backbone normalises them."""

    def __init__(self, config: TrainConfig, num_classes: int, download: bool = False) -> None:
        detector, strides = config.detector.options, config.neck.options["strides"]
        super().__init__(choose_device(config.trainer), Resize.of(config.data), None, detector["nms_iou"])
        self.model = FCOS(
            _Pyramid(config, download),
            num_classes,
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
    def run(self, batch: Batch) -> list[Prediction]:
        outputs = zip(self.model.eval()(self.inputs_of(batch)), batch.scales, strict=True)
        return [
            Prediction(Detections(x["boxes"].cpu() * scale.repeat(2), x["scores"].cpu(), x["labels"].cpu()), None, 1.0)
            for x, scale in outputs
        ]


def train(predictor: FCOSPredictor, data: DetectionData, config: TrainConfig) -> None:
    """`trainer.max_steps` steps."""
    model, device = predictor.model.train(), predictor.device
    steps = config.trainer.max_steps
    backbone = set(model.backbone.body.parameters())
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p in backbone) == inside]} for inside in (False, True)]
    optimizer = config.optimizer.build(OPTIMIZERS, groups, True)
    optimizer.param_groups[1]["lr"] *= config.backbone_rate
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(config.schedule, step, steps))
    mixed = "mixed" in str(training_precision(config.trainer.precision, device))

    order = TrainBatchSampler([(1, 1)] * len(data.train_records), config.data.batch_size, steps, config.seed)
    loader = make_loader(
        DetectionDataset(data.train_records, data.resize, data.augment), order, config.data.workers, device
    )
    for batch in islice(loader, steps):
        boxes, labels = batch.targets.boxes.to(device), batch.targets.labels.to(device)
        targets = [{"boxes": boxes[a:b], "labels": labels[a:b]} for a, b in batch.targets.spans(len(batch.ids))]
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = sum(model(predictor.inputs_of(batch), targets).values())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.trainer.gradient_clip_val)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def main(overrides: list[str]) -> None:
    config = subjects.config(*overrides)
    if config.trainer.max_steps < 1:
        sys.exit(__doc__)
    torch.manual_seed(config.seed)
    data, folder = DetectionData(Splits(config.data, config.shift), config.seed), Path(config.run_dir)
    predictor = FCOSPredictor(config, len(data.source.class_names), download=True)
    train(predictor, data, config)
    scores = score_split(data.splits, *detect_split(predictor, data.splits, config.trainer)).values
    write_json(folder / "metrics.json", scores)
    stored = {
        "settings": plain(config),
        "classes": len(data.source.class_names),
        "weights": predictor.model.state_dict(),
    }
    torch.save(stored, folder / WEIGHTS_FILE)
    print_scores(scores)


if __name__ == "__main__":
    main(sys.argv[1:])
