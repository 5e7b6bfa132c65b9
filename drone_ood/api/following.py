"""Giving results their track ids."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, groupby, islice

import numpy as np

from drone_ood.inference.tracking import Tracked, Tracker
from drone_ood.reporting.result import Result

log = logging.getLogger(__name__)

_LIVE_DELAY = 2

IsSure = Callable[[Result], np.ndarray]
"""Which boxes pass their class's threshold. The others can only continue a track."""


def tracked(results: Iterable[Result], is_sure: IsSure, stride: int, is_live: bool) -> Iterator[Result]:
    """The boxes that belong to objects, for every `stride`th frame. Ids run on from one sequence to the next."""
    ids = count(1)
    for _, group in groupby(results, _sequence_of):
        start = list(islice(group, 2))
        if len(start) > 1:
            tracker = Tracker(ids, _LIVE_DELAY) if is_live else Tracker(ids)
            yield from _follow(chain(start, group), tracker, is_sure, stride)  # noqa: B031
        else:  # one picture has nothing to follow, so each of its boxes is an object
            alone = start[0].take(is_sure(start[0]))
            yield replace(alone, track_ids=np.fromiter(ids, np.int64, len(alone)))


def _follow(sequence: Iterable[Result], tracker: Tracker, is_sure: IsSure, stride: int) -> Iterator[Result]:
    waiting, last, balance = deque[tuple[Result, np.ndarray]](), None, 0

    def settled(done: list[Tracked]) -> Iterator[Result]:
        nonlocal balance
        for kept, track_ids, labels, boxes in done:
            result, sure = waiting.popleft()
            balance += 2 * sure[kept].sum() - sure.sum()
            boxes = boxes.clip(0, np.array(result.size * 2, boxes.dtype))
            yield replace(result.take(kept), boxes=boxes, labels=labels, track_ids=track_ids)

    for result in sequence:
        gap = 1 if last is None or result.frame is None else (result.frame - last) / stride
        last, sure = result.frame, is_sure(result)
        waiting.append((result, sure))
        yield from settled(tracker.update(result.boxes, result.scores, result.labels, sure, result.image, gap))
    yield from settled(tracker.finish())
    if balance < 0:
        log.warning(
            "Most boxes up to %s joined no track. Tracking needs frames that are close in time.", result.file_name
        )


def _sequence_of(result: Result) -> object:
    """A video is a sequence, and so are the like-sized images of a folder."""
    is_alone = result.frame is not None or result.corners is not None
    return result.file_name if is_alone else (os.path.dirname(result.file_name), result.size)
