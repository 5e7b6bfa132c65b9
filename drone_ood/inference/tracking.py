"""Following objects through a sequence of frames.

A constant-velocity Kalman filter predicts each box, after the camera's own motion (Aharon et al., BoT-SORT, 2022).
Confident detections are matched first, then with widened boxes (Yang et al., C-BIoU, 2023), and doubtful ones only keep
tracks alive (Zhang et al., ByteTrack, 2022). A frame is given out a few frames late, so that a track has its id from
its first box, a flicker has none, and its class is the vote of several frames and then never changes.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

_HITS = 3
"""The confident detections that make a track an object."""
_PATIENCE, _NEW_PATIENCE, _RECENT = 30, 3, 3
"""The frames for which an object, and a new track, may go unseen, and for which a doubtful box may continue one."""
_MEASUREMENT_NOISE, _PLACE_NOISE, _SPEED_NOISE = 0.07, 0.03, 0.006
"""Standard deviations, in box sides."""
_OTHER_CLASS = 0.7


class Tracked(NamedTuple):
    """Which of a frame's detections belong to objects, with each one's id and class."""

    kept: np.ndarray
    ids: np.ndarray
    labels: np.ndarray


@dataclass
class _Track:
    votes: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    hits: int = 0
    unseen: int = 0
    label: int = 0
    id: int | None = None


class Tracker:
    """Tracks one sequence, taking new `ids` as it needs them. Results come `delay` frames after their detections."""

    def __init__(self, ids: Iterator[int], delay: int = 8) -> None:
        self._ids, self._delay, self._frames = ids, delay, 0
        self._tracks: list[_Track] = []
        self._state = np.zeros((0, 5, 4))
        """For the centre and sides of each track: the value, its speed, and their variance, covariance and variance."""
        self._pending: deque[dict[int, _Track]] = deque()

    def update(
        self,
        boxes: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        is_sure: np.ndarray,
        motion: np.ndarray | None = None,
        gap: float = 1,
    ) -> list[Tracked]:
        """Add a frame, `gap` frames and a `[2, 3]` `motion` after the last. Returns the frame that is now settled."""
        self._predict(np.eye(2, 3) if motion is None else motion, gap)
        measured = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]).astype(np.float64)
        owners = self._associate(measured, labels, is_sure)
        self._correct(owners[owners >= 0], measured[owners >= 0])

        new = np.flatnonzero(is_sure & (owners < 0))
        owners[new] = len(self._tracks) + np.arange(len(new))
        self._tracks += [_Track() for _ in new]
        spread, zeros = _sides(measured[new]) ** 2, np.zeros((len(new), 4))
        start = (
            measured[new],
            zeros,
            _MEASUREMENT_NOISE**2 * spread,
            zeros,
            spread * np.array([0.15, 0.15, 0.02, 0.02]) ** 2,
        )
        self._state = np.concatenate([self._state, np.stack(start, 1)])

        for track in self._tracks:
            track.unseen += 1
        seen = {at: self._tracks[owner] for at, owner in enumerate(owners.tolist()) if owner >= 0}
        for at, track in seen.items():
            track.unseen, track.hits = 0, track.hits + bool(is_sure[at])
            if track.id is None:
                track.votes[int(labels[at])] += float(scores[at])
                track.label = max(track.votes, key=track.votes.__getitem__)
        alive = [
            at for at, t in enumerate(self._tracks) if t.unseen <= (_PATIENCE if t.hits >= _HITS else _NEW_PATIENCE)
        ]
        self._tracks, self._state = [self._tracks[at] for at in alive], self._state[alive]
        self._pending.append(seen)
        self._frames += 1
        return [self._settle(_HITS)] if len(self._pending) > self._delay else []

    def finish(self) -> list[Tracked]:
        """The frames that are still held. In a very short sequence, an object needs only to be in every frame."""
        return [self._settle(min(_HITS, self._frames)) for _ in range(len(self._pending))]

    def _settle(self, hits: int) -> Tracked:
        objects = {at: track for at, track in self._pending.popleft().items() if track.hits >= hits}
        for track in objects.values():
            track.id = next(self._ids) if track.id is None else track.id
        return Tracked(*np.array([(at, t.id, t.label) for at, t in objects.items()], np.int64).reshape(-1, 3).T)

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

    def _associate(self, measured: np.ndarray, labels: np.ndarray, is_sure: np.ndarray) -> np.ndarray:
        """Each detection's track, or -1."""
        hits, unseen, classes = np.array([(t.hits, t.unseen, t.label) for t in self._tracks], int).reshape(-1, 3).T
        owners, is_free = np.full(len(measured), -1), np.ones(len(hits), bool)
        for tracks, detections, widening, least in [
            (hits >= _HITS, is_sure, 1, 0.25),
            (is_free, is_sure, 2, 0.25),
            (unseen <= _RECENT, ~is_sure, 1, 0.35),
        ]:
            rows, columns = np.flatnonzero(tracks & is_free), np.flatnonzero(detections & (owners < 0))
            likeness = _iou(self._state[rows, 0], measured[columns], widening)
            likeness *= np.where(classes[rows, None] == labels[columns], 1, _OTHER_CLASS)
            likeness[likeness < least] = 0
            pairs = np.array(linear_sum_assignment(likeness, maximize=True))
            row, column = pairs[:, likeness[tuple(pairs)] > 0]
            owners[columns[column]], is_free[rows[row]] = rows[row], False
        return owners


def _sides(boxes: np.ndarray) -> np.ndarray:
    return np.tile(boxes[:, 2:].clip(1), 2)


def _iou(first: np.ndarray, second: np.ndarray, widening: float) -> np.ndarray:
    """Of every pair of boxes, given by centre and sides, after the sides are multiplied by `widening`."""
    shared = np.ones((len(first), len(second)))
    for axis in (0, 1):
        one, other = widening * first[:, axis + 2, None], widening * second[:, axis + 2]
        shared *= ((one + other) / 2 - np.abs(first[:, axis, None] - second[:, axis])).clip(0, np.minimum(one, other))
    return shared / (widening**2 * (first[:, 2:].prod(1)[:, None] + second[:, 2:].prod(1)) - shared).clip(1e-9)
