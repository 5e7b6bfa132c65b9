"""Training crops at a random scale, cut from the original pixels around objects of preferably rare classes."""

import cv2
import numpy as np

from drone_ood.data.augment import Augment
from drone_ood.data.images import Resize, resized
from drone_ood.data.samples import Sample
from drone_ood.structures import ANY_CLASS, PADDING

_ZOOM = 0.73, 1.65
"""The range of scales, against the one that prediction uses."""
_ANYWHERE = 0.15
"""The fraction of crops that are placed without regard to objects, so that empty ground is learnt too."""
_MIN_VISIBLE = 0.4
"""An object with less of itself left in the crop becomes an ignored region."""


class ZoomCrop(Augment):
    """`data.augment=zoom`. An object is chosen in inverse proportion to the root of its class's count."""

    def __init__(self, crop: int | None, class_counts: np.ndarray) -> None:
        super().__init__("zoom", crop)
        self.class_weights = class_counts.clip(1) ** -0.5

    def cut(self, sample: Sample, resize: Resize, random: np.random.Generator) -> Sample:
        pixels, boxes, labels = sample
        size, resized_size = np.array(pixels.shape[1::-1]), resize.size(pixels.shape[1::-1])
        extent = np.array([self.crop] * 2 if self.crop else resized_size)
        scale = resized_size[0] / size[0] * np.exp(random.uniform(*np.log(_ZOOM)))
        span = np.clip(np.round(extent / scale), 1, size).astype(int)
        focus, is_gt = random.uniform(0, size), labels >= 0
        if is_gt.any() and random.random() > _ANYWHERE:
            weights = self.class_weights[labels[is_gt]]
            focus = random.choice(boxes[is_gt], p=weights / weights.sum()).reshape(2, 2).mean(0)
        left, top = np.clip(focus - random.uniform(0.1, 0.9, 2) * span, 0, size - span).astype(int)
        width, height = np.clip(np.round(span * scale), 1, extent).astype(int)
        crop = resized(pixels[top : top + span[1], left : left + span[0]], (width, height))
        canvas = cv2.copyMakeBorder(
            crop, 0, extent[1] - height, 0, extent[0] - width, cv2.BORDER_CONSTANT, value=PADDING
        )

        boxes = (boxes - [left, top] * 2) * np.tile([width, height] / span, 2)
        clipped = np.clip(boxes, 0, [width, height] * 2)
        sides = clipped[:, 2:] - clipped[:, :2]
        labels = np.where(sides.prod(1) >= _MIN_VISIBLE * (boxes[:, 2:] - boxes[:, :2]).prod(1), labels, ANY_CLASS)
        return Sample(canvas, clipped[(sides >= 1).all(1)], labels[(sides >= 1).all(1)])
