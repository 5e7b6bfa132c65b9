"""Which images share content: copies, flipped or re-encoded, and neighbouring frames and overlapping slices.

Hashes propose pairs, and pixels confirm them. Each image is compared with a fixed number of others, so the time grows
about linearly.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from drone_ood.data.images import read_image
from drone_ood.errors import InputError
from drone_ood.structures import Record

_THUMBNAIL, _WORKING_SIDE, _CELL = 32, 512, 24
_KEYPOINT_GRID = 8
_VIEWS = {(1.0, False): 4, (1.0, True): 2, (0.8, False): 2, (0.8, True): 1, (0.64, False): 1}
"""Keypoints for each cell of the grid, by scale and mirroring, which ORB's descriptors do not survive."""
_NO_KEYPOINTS = np.zeros((0, 2), np.float32), np.zeros((0, 8), np.uint32)
_MIN_MATCHES, _CANDIDATES_AN_IMAGE = 4, 8
_MOST_BITS_APART, _MIN_AGREEING_CELLS = 50, 12


class _Features(NamedTuple):
    thumbnail: np.ndarray
    points: np.ndarray
    """`[n, 2]` keypoints."""
    words: np.ndarray
    """`[n, 8]`: each keypoint's ORB descriptor, as 32-bit words."""


def _reduced(record: Record) -> np.ndarray:
    pixels = (
        read_image(record.image, record.decoding, _WORKING_SIDE) if isinstance(record.image, Path) else record.image
    )
    scale = min(_WORKING_SIDE / max(pixels.shape[:2]), 1)
    size = [max(1, round(side * scale)) for side in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _features(record: Record, local: bool) -> _Features:
    try:
        pixels = _reduced(record)
    except InputError:  # it is reported where it is used
        return _Features(np.zeros((_THUMBNAIL, _THUMBNAIL, 3), np.uint8), *_NO_KEYPOINTS)
    thumbnail = cv2.resize(pixels, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA)
    if not local or min(pixels.shape[:2]) < 2 * _CELL:
        return _Features(thumbnail, *_NO_KEYPOINTS)
    grey, found = _grey(pixels), []
    for (zoom, mirrored), count in _VIEWS.items():
        view = cv2.resize(grey[:, ::-1] if mirrored else grey, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        points, words = _keypoints(view, count)
        points = points * [-1, 1] + [view.shape[1] - 1, 0] if mirrored else points
        found.append((((points + 0.5) / zoom - 0.5).astype(np.float32), words))
    return _Features(thumbnail, *map(np.vstack, zip(*found, strict=True)))


def _keypoints(grey: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The best `count` of each cell, so that an overlap at the edge has some too, and their descriptors."""
    orb = cv2.ORB.create(3000, nlevels=1, edgeThreshold=12, patchSize=21, fastThreshold=7)
    if not (keypoints := sorted(orb.detect(grey), key=lambda keypoint: -keypoint.response)):
        return _NO_KEYPOINTS
    cells = (np.array(cv2.KeyPoint.convert(keypoints)) * _KEYPOINT_GRID // grey.shape[::-1]) @ [1, _KEYPOINT_GRID]
    order = cells.argsort(kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    kept, descriptors = orb.compute(grey, [keypoints[at] for at in order[ranks < count]])
    return np.array(cv2.KeyPoint.convert(kept)), descriptors.view(np.uint32)


def _grey(pixels: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def _standardised(thumbnail: np.ndarray) -> np.ndarray:
    centred = thumbnail - thumbnail.mean((0, 1), dtype=np.float32)
    return centred / max(float(centred.std()), 1e-3)


def _signature(thumbnail: np.ndarray) -> np.ndarray:
    """The magnitudes of the lowest frequencies, which flips and quarter turns leave alone."""
    spectra = np.abs([cv2.dct(np.ascontiguousarray(band))[:6, :6] for band in _standardised(thumbnail).T])
    vector = (spectra + spectra.transpose(0, 2, 1)).ravel()
    return vector / max(float(np.linalg.norm(vector)), 1e-3)


def _neighbours_in_order(keys: np.ndarray, reach: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    order = keys.argsort(kind="stable")
    return ((order[:-step], order[step:]) for step in range(1, reach + 1))


class Similarity:
    """The pairs among `records` that may share content. Without `overlaps`, only copies are looked for."""

    def __init__(self, records: Sequence[Record], overlaps: bool = True) -> None:
        with ThreadPoolExecutor() as pool:
            self._features = list(pool.map(lambda at: _features(records[at], overlaps), range(len(records))))
        self._grey = lru_cache(256)(lambda at: _grey(_reduced(records[at])))
        self.pairs = list(dict.fromkeys([*self._alike(), *self._matched()]))
        """Candidate pairs of positions."""

    def _alike(self) -> list[tuple[int, int]]:
        signatures, pairs = np.array([_signature(each.thumbnail) for each in self._features], np.float32), []
        centred = signatures - signatures.mean(0)
        for planes in np.random.default_rng(0).normal(size=(10, signatures.shape[1], 48)).astype(np.float32):
            for first, second in _neighbours_in_order((centred @ planes > 0) @ (1 << np.arange(48)), 3):
                close = (signatures[first] * signatures[second]).sum(1) > 0.98
                pairs.append(np.sort(np.column_stack([first, second])[close]))
        return [(first, second) for first, second in np.unique(np.vstack(pairs), axis=0).tolist()]

    def _matched(self) -> Iterator[tuple[int, int]]:
        from scipy.sparse import csr_array

        count = len(self._features)
        images = np.repeat(np.arange(count, dtype=np.int32), [len(each.points) for each in self._features])
        tally = csr_array((count, count), dtype=np.int32)
        for at in range(8):
            words = np.concatenate([each.words[:, at] for each in self._features])
            checks = np.concatenate([each.words[:, at - 1] for each in self._features])
            for first, second in _neighbours_in_order(words, 3):
                same = (words[first] == words[second]) & (images[first] != images[second])
                first, second = first[same], second[same]
                close = np.bitwise_count(checks[first] ^ checks[second]) <= _MOST_BITS_APART / 8
                ends = images[first[close]], images[second[close]]
                tally += csr_array((np.ones_like(ends[0]), ends), tally.shape)
        pairs, votes = np.column_stack(tally.nonzero()), tally.data
        tried = np.zeros(count, int)
        for at in (-votes).argsort(kind="stable")[: int((votes >= _MIN_MATCHES).sum())]:
            if tried[pair := pairs[at].tolist()].min() < _CANDIDATES_AN_IMAGE:
                tried[pair] += 1
                yield pair[0], pair[1]

    def are_copies(self, first: int, second: int) -> bool:
        """Whether two images show the same picture, in any flip or quarter turn."""
        one, other = (_standardised(self._features[at].thumbnail) for at in (first, second))
        turns = (np.rot90(side, turn) for side in (other, other[::-1]) for turn in range(4))
        return any((one * turned).mean() > 0.97 and np.abs(one - turned).max() < 1.5 for turned in turns)

    def share_content(self, first: int, second: int) -> bool:
        """Whether one of the `pairs` are copies, or agree in most of their detail where matching points align them."""
        if self.are_copies(first, second):
            return True
        if (motion := _motion(self._features[first], self._features[second])) is None:
            return False
        one, other = self._grey(first), self._grey(second)
        # Optical flow takes up the parallax and perspective that the motion leaves.
        warped = cv2.warpAffine(other, motion, one.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
        flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST).calc(one, warped, None)  # type: ignore[call-overload]
        flow += np.dstack(np.meshgrid(*map(np.arange, one.shape[::-1])))
        places = cv2.transform(flow, cv2.invertAffineTransform(motion))
        one, other = _detail(one), cv2.remap(_detail(other), places, None, cv2.INTER_LINEAR, borderValue=(np.nan,))
        rows, columns = (side // _CELL for side in one.shape)
        power, other_power, product = (
            x[: rows * _CELL, : columns * _CELL].reshape(rows, _CELL, columns, _CELL).mean((1, 3))
            for x in (one * one, other * other, one * other)
        )
        textured = np.maximum(power, other_power) > 0.25
        agreeing = int((textured & (product > 0.6 * np.sqrt(power * other_power))).sum())
        # A watermark agrees, but the picture around it does not. Parallax leaves some of a true overlap unaligned.
        return bool(agreeing >= max(_MIN_AGREEING_CELLS, 0.25 * textured.sum()))

    def groups(self) -> np.ndarray:
        """A number for each image, which it shares with all that a chain of shared content leads to."""
        from scipy.cluster.hierarchy import DisjointSet

        sets = DisjointSet(range(len(self._features)))
        for pair in self.pairs:
            if not sets.connected(*pair) and self.share_content(*pair):
                sets.merge(*pair)
        return np.array([sets[at] for at in range(len(self._features))])

    def crossing(self, side: np.ndarray) -> list[tuple[int, int]]:
        """The `pairs` with one image where the mask `side` is true and one outside it."""
        return [pair for pair in self.pairs if side[pair[0]] != side[pair[1]]]


def _motion(one: _Features, other: _Features) -> np.ndarray | None:
    """The shift, turn, scale and mirroring from `other` to `one` that most matching keypoints agree on, if any."""
    if min(len(one.points), len(other.points)) < _MIN_MATCHES:
        return None
    found = cv2.BFMatcher(cv2.NORM_HAMMING, True).match(other.words.view(np.uint8), one.words.view(np.uint8))
    if len(ends := np.array([(m.queryIdx, m.trainIdx) for m in found if m.distance <= _MOST_BITS_APART])) < 2:
        return None
    theirs, ours = other.points[ends[:, 0]], one.points[ends[:, 1]]
    fits = [
        (*cv2.estimateAffinePartial2D(theirs * side, ours, ransacReprojThreshold=6, maxIters=1000), side)
        for side in np.array([[1, 1], [-1, 1]], np.float32)
    ]
    motion, inliers, side = max(fits, key=lambda fit: 0 if fit[0] is None else fit[1].sum())
    if motion is None or inliers.sum() < _MIN_MATCHES or not 1 / 3 < np.linalg.det(motion[:, :2]) < 3:
        return None
    return motion * [*side, 1]


def _detail(grey: np.ndarray) -> np.ndarray:
    values = grey.astype(np.float32)
    return cv2.GaussianBlur(values, (0, 0), 1) - cv2.GaussianBlur(values, (0, 0), 4)


def same_labels(first: Record, second: Record) -> bool:
    """Whether two images have their boxes at the same distances from their centres, as a flipped copy does."""
    radii = [np.sort(np.hypot(*((r.boxes[:, :2] + r.boxes[:, 2:]) / 2 / r.size - 0.5).T)) for r in (first, second)]
    return len(radii[0]) == len(radii[1]) and bool(np.allclose(radii[0], radii[1], atol=0.02))
