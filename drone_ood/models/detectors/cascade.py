"""Cascade R-CNN: Cai and Vasconcelos, CVPR 2018. Three second stages, each trained on the one before's boxes."""

from drone_ood.models.detectors.rcnn import FasterRCNN
from drone_ood.models.detectors.roi import StageConfig
from drone_ood.models.heads.base import Branch


class CascadeRCNN(FasterRCNN):
    """Boxes are refined without regard to class. A detection has the last stage's box and all stages' mean logits."""

    stage_configs = (
        StageConfig(0.5, (0.1, 0.2), loss_weight=1.0, per_class=False, beta=1.0),
        StageConfig(0.6, (0.05, 0.1), loss_weight=0.5, per_class=False, beta=1.0),
        StageConfig(0.7, (0.033, 0.067), loss_weight=0.25, per_class=False, beta=1.0),
    )

    @staticmethod
    def branches(num_classes: int) -> list[Branch]:
        return [branch._replace(norm="none") for branch in FasterRCNN.branches(num_classes)]
