"""Generated aerial scenes: fields, a road, trees and a few small objects, by day, at dusk and at night."""

from typing import Literal

import cv2
import numpy as np

from drone_ood.data.index import Index, IndexBuilder
from drone_ood.data.problems import Problems
from drone_ood.data.source import Source
from drone_ood.errors import InputError, choose
from drone_ood.settings import Count, Ratio
from drone_ood.structures import Record

SCENE_SIZE = (320, 256)

_SPLIT_SEEDS = {"train": 0, "val": 1}
_LIGHTS = {"day": (1.0, 1.0, 1.0), "dusk": (0.85, 0.66, 0.55), "night": (0.36, 0.4, 0.52)}
_EMPTY_RATIO = 0.08
_OBJECTS = {  # length, breadth, body colour
    "car": (21, 13, (205, 45, 45)),
    "truck": (34, 16, (235, 235, 228)),
    "boat": (27, 14, (45, 95, 225)),
    "tent": (16, 16, (245, 205, 40)),
}


class DemoScenes(Source):
    """The same scenes on every run. `scenes` says how many each split has.

    With a `bias`, colour no longer tells the classes apart, and in the train split the light does instead: that
    fraction of objects are cars or boats by day, and trucks or tents otherwise.
    """

    class_names = tuple(_OBJECTS)
    splits = tuple(_SPLIT_SEEDS)
    has_official_splits = True

    def __init__(self, root: str | None, scenes: dict[Literal["train", "val"], Count], bias: Ratio = 0.0) -> None:
        if root is not None:
            raise InputError(f"data.root={root} was given for the demo scenes. Name its format too, as in data=yolo.")
        self.scenes, self.bias = {str(split): count for split, count in scenes.items()}, bias

    def index(self, split: str, problems: Problems) -> Index:
        seed, builder = choose(_SPLIT_SEEDS, split, "data.split"), IndexBuilder()
        for at in range(self.scenes.get(split, 0)):
            scene = draw_scene(
                f"{split}_{at:04d}",
                np.random.default_rng([seed, at]),
                SCENE_SIZE,
                self.bias * (split == "train"),
                not self.bias,
            )
            rows = np.column_stack([scene.boxes, scene.labels, np.ones(len(scene.labels))])
            builder.add(scene.name, scene.image, scene.size, rows, scene.name, {"time": scene.domain})
        return builder.finish()


def draw_scene(
    name: str,
    random: np.random.Generator,
    size: tuple[int, int] = SCENE_SIZE,
    bias: float = 0.0,
    colour_coded: bool = True,
) -> Record:
    """One scene. A larger one has more in it, at the same scale."""
    area = max(1, round(size[0] * size[1] / (SCENE_SIZE[0] * SCENE_SIZE[1])))
    domain = list(_LIGHTS)[random.choice(len(_LIGHTS), p=(0.5, 0.25, 0.25))]
    pixels = _ground(random, size, area)
    boxes, labels = np.zeros((0, 4), np.float32), []
    for _ in range(0 if random.random() < _EMPTY_RATIO else area * random.integers(4, 13)):
        label = int(random.integers(len(_OBJECTS)))
        if random.random() < bias:
            label = label // 2 * 2 + (domain != "day")
        sprite = _sprite(random, DemoScenes.class_names[label], colour_coded)
        extent = np.array(sprite.shape[1::-1])
        corner = random.integers(0, np.maximum(size - extent, 1))
        box = np.concatenate([corner, corner + extent])
        crowded = ((boxes[:, :2] < box[2:] + 3) & (boxes[:, 2:] > box[:2] - 3)).all(1).any()
        if not crowded and (box[2:] <= size).all():
            np.copyto(pixels[box[1] : box[3], box[0] : box[2]], sprite, where=sprite.any(2, keepdims=True))
            boxes = np.vstack([boxes, box], dtype=np.float32)
            labels.append(label)
    pixels = cv2.transform(cv2.GaussianBlur(pixels, (3, 3), 0.6), np.diag(_LIGHTS[domain]))
    pixels = cv2.add(pixels, random.integers(0, 10, pixels.shape, np.uint8))
    return Record(name, pixels, size, boxes, np.array(labels, np.int64), domain=domain)


def _ground(random: np.random.Generator, size: tuple[int, int], area: int) -> np.ndarray:
    patches = random.uniform((70, 95, 55), (135, 135, 90), (size[1] // 64 + 2, size[0] // 64 + 2, 3))
    pixels = cv2.resize(patches.astype(np.uint8), size, interpolation=cv2.INTER_CUBIC)
    for _ in range(round(area**0.5)):
        start, end = (0, int(random.integers(size[1]))), (size[0], int(random.integers(size[1])))
        cv2.line(pixels, start, end, (98, 98, 104), 26, cv2.LINE_AA)
        cv2.line(pixels, start, end, (190, 190, 180), 1, cv2.LINE_AA)
    for _ in range(area * random.integers(3, 10)):
        shade = random.uniform((25, 60, 25), (50, 95, 50)).tolist()
        cv2.circle(pixels, random.integers(0, size).tolist(), int(random.integers(4, 12)), shade, -1, cv2.LINE_AA)
    return pixels


def _sprite(random: np.random.Generator, kind: str, colour_coded: bool) -> np.ndarray:
    """An object on black, which is transparent."""
    *sides, colour = _OBJECTS[kind]
    length, breadth = (np.array(sides) * random.uniform(0.85, 1.25)).round().astype(int)
    sprite = np.empty((breadth, length, 3), np.uint8)
    sprite[:] = np.clip((colour if colour_coded else (205, 205, 205)) + random.normal(0, 12, 3), 1, 255)
    y, x = np.mgrid[-1 : 1 : breadth * 1j, 0 : 1 : length * 1j]
    if kind == "boat":
        sprite[np.abs(y) > 3.2 - 3 * x] = 0
        sprite[(np.abs(y) < 0.4) & (np.abs(x - 0.35) < 0.15)] = 215
    elif kind == "tent":
        sprite[np.abs(y) > np.abs(2 * x - 1)] -= sprite[0, 0] // 4
    else:
        sprite[(np.abs(y) < 0.8) & (np.abs(x - (0.62 if kind == "car" else 0.8)) < 0.07)] = 35
    return np.rot90(sprite, int(random.integers(4)))
