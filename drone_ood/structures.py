"""Types shared by every package. Boxes are float `xyxy` in pixels, and sizes are `(width, height)`."""

from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from drone_ood.settings import Decoding

ANY_CLASS = -1
"""Label of an ignored region that may hold objects of every class."""

NO_CLASS = -2
"""Label of an ignored object that belongs to none of the dataset's classes."""

PADDING = (124, 116, 104)
"""ImageNet's mean colour, which is zero after normalisation."""

SHOWN_SCORE = 0.3
"""The score from which detections are given to a user, for a class that has no threshold of its own."""

TAIL_SCORE = 0.05
"""No default limit drops a box with a higher score, and no class's threshold is lower."""

MAX_DETECTIONS = 500
"""The boxes of an image that the benchmarks score."""

SIZE_MULTIPLE = 32
"""Network inputs are padded to a multiple of this."""


@dataclass(frozen=True, eq=False)
class Record:
    """One image and its annotations, in the image's own pixels."""

    name: str
    image: Path | np.ndarray
    """A file, or `[height, width, 3]` RGB bytes."""
    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray = field(default_factory=partial(np.zeros, (0, 4), np.float32))
    """Regions that are neither object nor background."""
    ignored_labels: np.ndarray = field(default_factory=partial(np.zeros, 0, np.int64))
    """For each ignored region: a class, `ANY_CLASS` or `NO_CLASS`."""
    domain: str = ""
    key: str = ""
    """The dataset's own id of the image, where it has one."""
    decoding: Decoding = field(default_factory=Decoding)


class Targets(NamedTuple):
    """The boxes of a whole batch, end to end. `batch_idx` gives each box's image."""

    boxes: Tensor
    labels: Tensor
    batch_idx: Tensor
    ignored: Tensor
    ignored_batch_idx: Tensor

    def of_images(self, chosen: Tensor) -> "Targets":
        """The targets of the images where the `[batch]` mask is true."""
        boxes, regions, places = chosen[self.batch_idx], chosen[self.ignored_batch_idx], chosen.cumsum(0) - 1
        own = self.boxes[boxes], self.labels[boxes], places[self.batch_idx[boxes]]
        return Targets(*own, self.ignored[regions], places[self.ignored_batch_idx[regions]])

    def spans(self, batch: int) -> list[tuple[int, int]]:
        """Where each image's boxes start and end."""
        return list(pairwise(accumulate(self.batch_idx.bincount(minlength=batch).tolist(), initial=0)))


class Batch(NamedTuple):
    """Images resized and padded to one shape, with their targets in those pixels."""

    images: Tensor
    """`[batch, 3, height, width]` RGB bytes."""
    sizes: Tensor
    """`[batch, 2]`: each image's size before padding."""
    scales: Tensor
    """`[batch, 2]`: original size over resized size."""
    targets: Targets
    ids: list[int]
    """Each image's position in its split."""
    domains: Tensor | None = None
    """`[batch]`: each image's domain, counted within its split."""


class Detections(NamedTuple):
    """The boxes detected in one image."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def take(self, which: Tensor | np.ndarray | slice) -> "Detections":
        """Those at the given positions, or where a mask is true."""
        return Detections(self.boxes[which], self.scores[which], self.labels[which])


class MaskStats(NamedTuple):
    """Statistics of a head's masks on one image."""

    active: float
    """The ratio of positions that were computed."""
    recalled: np.ndarray | None = None
    """For each of the image's objects, whether a computed position lies in it. None without masks."""
