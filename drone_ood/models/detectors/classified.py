"""A detector's classifier at work, for training methods that need to see inside it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Classified(NamedTuple):
    """A linear classifier on n samples: a second stage's regions, or a one-stage detector's computed positives."""

    features: Tensor
    """`[n, inputs]`. For a 3x3 predictor these are the nine positions under it, one after another."""
    weight: Tensor
    """`[outputs, inputs]`."""
    rows: Tensor
    """`[n, classes]`: the outputs that are each sample's logits. They differ between the anchors of a position."""
    logits: Tensor
    """`[n, classes]`."""
    labels: Tensor
    images: Tensor
    """Each sample's position in the batch."""
    has_background: bool
    """Whether this is a softmax whose first class is the background. Otherwise each class has its own sigmoid."""
    importance: float = 1.0
    """The weight of this classifier's loss."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """This classifier's reading of `[n, classes]` logits."""
        return logits.softmax(1) if self.has_background else logits.sigmoid()

    def pooled(self, channels: int) -> Tensor:
        """`[n, channels]` features, averaged over the positions under the classifier."""
        return self.features.unflatten(1, (-1, channels)).mean(1)


Observer = Callable[[Classified], Tensor]
"""Is shown each classifier during `Detector.losses`, and returns the logits that its loss should use."""


class Watcher:
    """An observer that changes nothing and keeps what it is shown."""

    def __init__(self) -> None:
        self.seen: list[Classified] = []

    def __call__(self, seen: Classified) -> Tensor:
        self.seen.append(seen)
        return seen.logits
