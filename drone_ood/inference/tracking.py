"""Following objects through a sequence of frames.

A constant-velocity Kalman filter predicts each box, after the camera's own motion (Aharon et al., BoT-SORT, 2022).
Confident detections are matched first, then with widened boxes (Yang et al., C-BIoU, 2023), and doubtful ones only keep
tracks alive (Zhang et al., ByteTrack, 2022). So do echoes, the further boxes that a detector puts on one object.
Where objects cross, their colours decide.

A frame is given out a few frames late, so that a track has its id from its first box, a flicker has none,
and its class is the vote of several frames and then never changes.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torchvision.ops import box_convert

from drone_ood.inference.camera_motion import CameraMotion

_HITS = 3
"""The confident detections that make a track an object."""
_PATIENCE, _NEW_PATIENCE, _ECHO_PATIENCE = 30, 3, 5
"""For how many frames an object may go unseen or live on doubtful boxes, a new track go unseen, and echoes serve."""
_MEASUREMENT_NOISE, _PLACE_NOISE, _SPEED_NOISE = 0.07, 0.03, 0.012
"""Standard deviations, in box sides."""
_FIRST_SPEED_NOISE = np.array([0.15, 0.15, 0.02, 0.02])
_OTHER_CLASS = 0.7
_FUSED_IOU = 0.45
_BANDS = 4
_COLOUR_SPREAD, _COLOUR_RATE = 25, 0.1
"""The mean difference of colour that makes a match e times less likely, and how fast a track's colours follow."""


class Tracked(NamedTuple):
    """Which of a frame's detections belong to objects, with each one's id, class and filtered box."""

    kept: np.ndarray
    ids: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray


@dataclass
class _Track:
    votes: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    hits: int = 0
    unseen: int = 0
    doubted: int = 0
    label: int = 0
    id: int | None = None

    def see(self, label: int, score: float, is_sure: bool) -> None:
        self.unseen, self.hits, self.doubted = 0, self.hits + is_sure, 0 if is_sure else self.doubted
        if self.id is None:
            self.votes[label] += score
            self.label = max(self.votes, key=self.votes.__getitem__)

    @property
    def is_lost(self) -> bool:
        return self.unseen > (_PATIENCE if self.hits >= _HITS else _NEW_PATIENCE)


class Tracker:
    """Tracks one sequence, taking new `ids` as it needs them. Results come `delay` frames after their detections."""

    def __init__(self, ids: Iterator[int], delay: int = 8) -> None:
        self._ids, self._delay, self._frames = ids, delay, 0
        self._tracks: list[_Track] = []
        self._state = np.zeros((0, 5, 4))
        """For the centre and sides of each track: the value, its speed, and their variance, covariance and variance."""
        self._colours, self._camera = np.zeros((0, _BANDS * 3)), CameraMotion()
        self._pending: deque[tuple[dict[int, _Track], np.ndarray]] = deque()

    def update(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        is_sure: np.ndarray,
        pixels: np.ndarray | None = None,
        gap: float = 1,
    ) -> list[Tracked]:
        """Add a frame, `gap` frames after the last. Returns the frame that is now settled, if any."""
        self._predict(np.eye(2, 3) if pixels is None else self._camera(pixels), gap)
        measured = _converted(boxes.astype(np.float64), "xyxy", "cxcywh")
        is_echo = _is_echo(measured, scores, labels)
        is_sure = is_sure & ~is_echo
        colours = np.zeros((len(boxes), _BANDS * 3)) if pixels is None else _colours(pixels, measured)
        owners = self._associate(measured, colours, scores, labels, is_sure, is_echo)
        # A track is measured by its own box together with the unclaimed ones on it.
        own = np.flatnonzero(owners >= 0)
        weights = (_iou(measured[own], measured, 1) > _FUSED_IOU) * (owners < 0) * scores**2
        weights[np.arange(len(own)), own] = scores[own] ** 2 + 1e-9
        self._correct(owners[own], weights @ measured / weights.sum(1, keepdims=True))
        measured[own] = self._state[owners[own], 0]
        self._colours[owners[own]] += _COLOUR_RATE * is_sure[own, None] * (colours[own] - self._colours[owners[own]])

        new = np.flatnonzero(is_sure & (owners < 0))
        owners[new] = len(self._tracks) + np.arange(len(new))
        self._start(measured[new], colours[new])
        seen = {at: self._tracks[owner] for at, owner in enumerate(owners.tolist()) if owner >= 0}
        for track in self._tracks:
            track.unseen, track.doubted = track.unseen + 1, track.doubted + 1
        for at, track in seen.items():
            track.see(int(labels[at]), float(scores[at]), bool(is_sure[at]))
        self._drop_lost()
        self._pending.append((seen, _converted(measured, "cxcywh", "xyxy")))
        self._frames += 1
        return [self._settle(_HITS)] if len(self._pending) > self._delay else []

    def finish(self) -> list[Tracked]:
        """The frames that are still held. In a very short sequence, an object needs only to be in every frame."""
        return [self._settle(min(_HITS, self._frames)) for _ in range(len(self._pending))]

    def _start(self, measured: np.ndarray, colours: np.ndarray) -> None:
        spread, zeros = _sides(measured) ** 2, np.zeros_like(measured)
        start = measured, zeros, _MEASUREMENT_NOISE**2 * spread, zeros, _FIRST_SPEED_NOISE**2 * spread
        self._tracks += [_Track() for _ in measured]
        self._state = np.concatenate([self._state, np.stack(start, 1)])
        self._colours = np.vstack([self._colours, colours])

    def _drop_lost(self) -> None:
        alive = [at for at, track in enumerate(self._tracks) if not track.is_lost]
        self._tracks = [self._tracks[at] for at in alive]
        self._state, self._colours = self._state[alive], self._colours[alive]

    def _settle(self, hits: int) -> Tracked:
        seen, boxes = self._pending.popleft()
        objects = {at: track for at, track in seen.items() if track.hits >= hits}
        for track in objects.values():
            track.id = next(self._ids) if track.id is None else track.id
        kept, ids, labels = np.array([(at, t.id, t.label) for at, t in objects.items()], np.int64).reshape(-1, 3).T
        return Tracked(kept, ids, labels, boxes[kept].astype(np.float32))

    def _predict(self, motion: np.ndarray, gap: float) -> None:
        value, speed, variance, covariance, speed_variance = self._state.swapaxes(0, 1)
        speed[[track.unseen > 0 for track in self._tracks], 2:] = 0  # a hidden box would shrink to nothing
        value += gap * speed
        value[:, :2], speed[:, :2] = value[:, :2] @ motion[:, :2].T + motion[:, 2], speed[:, :2] @ motion[:, :2].T
        value[:, 2:] = (value[:, 2:] * np.hypot(*motion[:, 0])).clip(1)
        spread = gap * _sides(value) ** 2
        variance += gap * (2 * covariance + gap * speed_variance) + _PLACE_NOISE**2 * spread
        covariance += gap * speed_variance
        speed_variance += _SPEED_NOISE**2 * spread

    def _correct(self, tracks: np.ndarray, measured: np.ndarray) -> None:
        value, speed, variance, covariance, speed_variance = self._state[tracks].swapaxes(0, 1)
        total = variance + (_MEASUREMENT_NOISE * _sides(value)) ** 2
        gain, speed_gain, error = variance / total, covariance / total, measured - value
        spreads = (1 - gain) * variance, (1 - gain) * covariance, speed_variance - speed_gain * covariance
        self._state[tracks] = np.stack([value + gain * error, speed + speed_gain * error, *spreads], 1)

    def _associate(
        self,
        measured: np.ndarray,
        colours: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        is_sure: np.ndarray,
        is_echo: np.ndarray,
    ) -> np.ndarray:
        """Each detection's track, or -1."""
        hits, doubted, classes = np.array([(t.hits, t.doubted, t.label) for t in self._tracks], int).reshape(-1, 3).T
        owners, is_free = np.full(len(measured), -1), np.ones(len(hits), bool)
        for tracks, detections, widening, least in [
            (hits >= _HITS, is_sure, 1, 0.25),
            (is_free, is_sure, 2, 0.25),
            (doubted <= _PATIENCE, ~is_sure & ~is_echo, 1, 0.35),
            (doubted <= _ECHO_PATIENCE, is_echo, 1, 0.5),
        ]:
            rows, columns = np.flatnonzero(tracks & is_free), np.flatnonzero(detections & (owners < 0))
            likeness = _iou(self._state[rows, 0], measured[columns], widening)
            likeness *= np.where(classes[rows, None] == labels[columns], 1, _OTHER_CLASS)
            likeness[likeness < least] = 0
            unlike = cdist(self._colours[rows], colours[columns], "cityblock") / colours.shape[1]
            preference = likeness * scores[columns] * np.exp(-unlike / _COLOUR_SPREAD)
            pairs = np.array(linear_sum_assignment(preference, maximize=True))
            row, column = pairs[:, likeness[tuple(pairs)] > 0]
            owners[columns[column]], is_free[rows[row]] = rows[row], False
        return owners


def _converted(boxes: np.ndarray, given: str, wanted: str) -> np.ndarray:
    return np.asarray(box_convert(torch.from_numpy(boxes), given, wanted))


def _sides(boxes: np.ndarray) -> np.ndarray:
    return np.tile(boxes[:, 2:].clip(1), 2)


def _colours(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The mean colour of each of a box's bands from top to bottom, near its middle, where the object is likeliest."""
    x = (boxes[:, :1] + boxes[:, 2:3] * np.linspace(-0.2, 0.2, 4)).clip(0, pixels.shape[1] - 1).astype(int)
    y = (boxes[:, 1:2] + boxes[:, 3:] * np.linspace(-0.4, 0.4, 3 * _BANDS)).clip(0, pixels.shape[0] - 1).astype(int)
    return pixels[y[:, :, None], x[:, None]].reshape(-1, _BANDS, 12, 3).mean(2).reshape(-1, _BANDS * 3)


def _is_echo(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which boxes share half the smaller one with a better box of their class, or most with any like-sized one."""
    areas = boxes[:, 2:].prod(1)
    smaller, shared = np.minimum(areas[:, None], areas), _intersection(boxes, boxes, 1)
    is_part = (shared > 0.8 * smaller) & (3 * smaller > np.maximum(areas[:, None], areas))
    return ((is_part | ((labels[:, None] == labels) & (shared > smaller / 2))) & (scores[:, None] < scores)).any(1)


def _intersection(first: np.ndarray, second: np.ndarray, widening: float) -> np.ndarray:
    """Of every pair of boxes, given by centre and sides, after the sides are multiplied by `widening`."""
    shared = np.ones((len(first), len(second)))
    for axis in (0, 1):
        one, other = widening * first[:, axis + 2, None], widening * second[:, axis + 2]
        shared *= ((one + other) / 2 - np.abs(first[:, axis, None] - second[:, axis])).clip(0, np.minimum(one, other))
    return shared


def _iou(first: np.ndarray, second: np.ndarray, widening: float) -> np.ndarray:
    shared = _intersection(first, second, widening)
    return shared / (widening**2 * (first[:, 2:].prod(1)[:, None] + second[:, 2:].prod(1)) - shared).clip(1e-9)
