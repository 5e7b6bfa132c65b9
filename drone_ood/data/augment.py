"""Training augmentation, applied to bytes."""

from collections.abc import Callable

import albumentations as A
import numpy as np

from drone_ood.data.images import Resize
from drone_ood.data.samples import Sample
from drone_ood.errors import choose
from drone_ood.structures import PADDING

_MIN_VISIBLE = 0.25
"""An object with less of itself left in the picture becomes background."""


def _paper() -> list[A.BasicTransform | A.BaseCompose]:
    """The recipe of CEASC's released code."""
    return [
        A.HorizontalFlip(p=0.5),
        A.Affine((0.9, 1.1), (-0.0625, 0.0625), rotate=(-45, 45), keep_ratio=True, fill=PADDING, p=0.5),
        A.RandomBrightnessContrast((0.1, 0.3), (0.1, 0.3), p=0.2),
        A.OneOf([A.RGBShift(10, 10, 10, p=1), A.HueSaturationValue(20, 30, 20, p=1)], p=0.1),
        A.ImageCompression(quality_range=(85, 95), p=0.2),
        A.ChannelShuffle(p=0.1),
        A.OneOf([A.Blur((3, 3), p=1), A.MedianBlur((3, 3), p=1)], p=0.1),
    ]


def _gentle() -> list[A.BasicTransform | A.BaseCompose]:
    """No rotation, which loosens boxes and suits only views from straight above."""
    return [
        A.HorizontalFlip(p=0.5),
        A.Affine((0.7, 1.4), (-0.1, 0.1), keep_ratio=True, balanced_scale=True, fill=PADDING, p=0.7),
        A.RandomBrightnessContrast(0.2, 0.2, p=0.5),
        A.HueSaturationValue(5, 25, 0, p=0.2),
    ]


RECIPES: dict[str, Callable[[], list[A.BasicTransform | A.BaseCompose]]] = {
    "paper": _paper,
    "gentle": _gentle,
    "zoom": lambda: [
        A.HorizontalFlip(p=0.5),
        A.HueSaturationValue(4, 30, 0, p=1),
        A.RandomBrightnessContrast(0, 0.35, p=1),
    ],
    "flip": lambda: [A.HorizontalFlip(p=0.5)],
    "none": lambda: [A.NoOp()],
}


class Augment:
    """An optional square crop around a random object, then a named recipe. The seed alone decides the result."""

    def __init__(self, recipe: str, crop: int | None = None) -> None:
        self.crop = crop
        boxes = A.BboxParams("pascal_voc", clip=True, filter_invalid_bboxes=True)
        self.transform = A.Compose(choose(RECIPES, recipe, "data.augment")(), boxes)

    def __call__(self, sample: Sample, resize: Resize, seed: int) -> Sample:
        pixels, boxes, labels = self.cut(sample, resize, np.random.default_rng([seed, 1]))
        self.transform.set_random_seed(seed)
        result = self.transform(image=pixels, bboxes=np.column_stack([boxes, labels]).astype(np.float32))
        rows = np.reshape(result["bboxes"], (-1, 5))
        return Sample(result["image"], rows[:, :4], rows[:, 4].astype(np.int64))

    def cut(self, sample: Sample, resize: Resize, random: np.random.Generator) -> Sample:
        """Resize and crop an original sample."""
        pixels, boxes, labels = sample = sample.resized(resize)
        left, top, right, bottom = self._window(sample, random)
        clipped = np.clip(boxes, [left, top] * 2, [right, bottom] * 2) - [left, top] * 2
        sides = clipped[:, 2:] - clipped[:, :2]
        visible = (labels < 0) | (sides.prod(1) >= _MIN_VISIBLE * (boxes[:, 2:] - boxes[:, :2]).prod(1))
        kept = visible & (sides >= 1).all(1)
        return Sample(np.ascontiguousarray(pixels[top:bottom, left:right]), clipped[kept], labels[kept])

    def _window(self, sample: Sample, random: np.random.Generator) -> list[int]:
        size = np.array(sample.pixels.shape[1::-1])
        extent = np.minimum(size, self.crop or size)
        objects = sample.boxes[sample.labels >= 0]
        focus = random.choice(objects).reshape(2, 2).mean(0) if len(objects) else random.uniform(0, size)
        corner = np.clip(focus - random.uniform(0.1, 0.9, 2) * extent, 0, size - extent).astype(int)
        return [*corner, *(corner + extent)]
