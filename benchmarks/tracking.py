"""The tracker on UAVDT's real tracks, with jittered, dropped and false boxes, and on a real video.

`DRONE_OOD_UAVDT` names the dataset's folder, and `DRONE_OOD_VIDEO` one of UAV123's videos, with its boxes in a
text file beside it. `trackers` is installed apart.
"""

import os
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

import drone_ood
from drone_ood.boxes import to_xyxy
from drone_ood.inference.tracking import Tracker
from drone_ood.profiling.timing import time_interleaved

Frames = list[np.ndarray]
"""For each frame, rows of a box and then an id, or a score."""

SURE = 0.3
CONDITIONS = {"30 a second": (1, 0.04, 0.1), "harder": (1, 0.08, 0.25), "6 a second": (5, 0.05, 0.15)}
"""The stride, the deviation of a box's edges in its sides, and the share of boxes that are dropped."""


def real_tracks(root: str | Path) -> Iterator[Frames]:
    """Each sequence's true boxes."""
    for path in sorted(Path(root).rglob("*_gt_whole.txt")):
        rows = np.loadtxt(path, delimiter=",")
        table = np.column_stack([to_xyxy(rows[:, 2:6]), rows[:, 1]])
        yield [table[rows[:, 0] == frame] for frame in range(1, int(rows[:, 0].max()) + 1)]


def spoiled(truth: Frames, jitter: float, dropped: float, seed: int = 0) -> Frames:
    """As a detector might give them, with about one false box in a frame."""
    random, frames = np.random.default_rng(seed), []
    for rows in truth:
        boxes = rows[random.random(len(rows)) > dropped, :4]
        boxes = boxes + random.normal(0, jitter, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        false = to_xyxy(random.uniform([0, 0, 15, 15], [1000, 500, 50, 50], (random.poisson(1), 4)))
        scores = np.append(random.uniform(0.2, 1, len(boxes)), random.uniform(0.15, 0.5, len(false)))
        frames.append(np.column_stack([np.vstack([boxes, false]), scores]))
    return frames


def ours(frames: Frames) -> Frames:
    """Tracked without pictures, so the camera's motion is not known."""
    tracker, done = Tracker(count(1)), []
    for rows in frames:
        done += tracker.update(rows[:, :4], rows[:, 4], np.zeros(len(rows), int), rows[:, 4] >= SURE)
    done += tracker.finish()
    return [np.column_stack([each.boxes, each.ids]) for each in done]


def bytetrack(frames: Frames, **settings: float) -> Frames:
    """The ByteTrack of the `trackers` package."""
    from supervision import Detections
    from trackers import ByteTrackTracker

    tracker = ByteTrackTracker(**settings)
    found = (tracker.update(Detections(rows[:, :4], confidence=rows[:, 4])) for rows in frames)
    return [np.column_stack([each.xyxy, each.tracker_id])[each.tracker_id >= 0] for each in found]


def identity_counts(truth: Frames, found: Frames) -> np.ndarray:
    """Twice IDF1's true positives, all boxes, and the numbers of tracks found and true (Ristani et al., 2016)."""
    shared: Counter[tuple[float, float]] = Counter()
    for true, own in zip(truth, found, strict=True):
        overlaps = box_iou(torch.from_numpy(true[:, :4]), torch.from_numpy(own[:, :4]).double()).numpy()
        shared.update((true[row, 4], own[column, 4]) for row, column in np.argwhere(overlaps >= 0.5))
    true_ids, own_ids = (np.unique(np.vstack(frames)[:, 4]) for frames in (truth, found))
    table = np.array([[shared[true, own] for own in own_ids] for true in true_ids])
    hits = table[linear_sum_assignment(table, maximize=True)].sum()
    return np.array([2 * hits, sum(map(len, truth + found)), len(own_ids), len(true_ids)])


def followed(model: drone_ood.Model, video: Path) -> dict[str, float]:
    """The most frames, in percent, in which one id is on the object that the text file beside `video` has."""
    truth, overlaps = torch.from_numpy(to_xyxy(np.loadtxt(video.with_suffix(".txt"), delimiter=","))).float(), []
    for result, box in zip(model.stream(video, track=True), truth, strict=True):
        overlaps += zip(
            result.track_ids, box_iou(torch.from_numpy(result.boxes), box[None])[:, 0].tolist(), strict=True
        )
    counts = {least: Counter(track for track, iou in overlaps if iou >= least) for least in (0.5, 0.3)}
    return {
        f"one id % at IoU {least}": 100 * max(own.values(), default=0) / len(truth) for least, own in counts.items()
    }


def tracking(device: torch.device, folder: Path) -> dict[str, float]:
    """IDF1, the count as a percentage of the true one, and the share of the frame rate that tracking costs."""
    trackers, results = {"ours": ours}, {}
    if find_spec("trackers"):
        tuned = {"track_activation_threshold": SURE, "high_conf_det_threshold": SURE, "minimum_consecutive_frames": 3}
        trackers |= {"ByteTrack": bytetrack, "ByteTrack at our thresholds": lambda frames: bytetrack(frames, **tuned)}
    sequences = list(real_tracks(root)) if (root := os.environ.get("DRONE_OOD_UAVDT")) else []
    for condition, (stride, *noise) in CONDITIONS.items() if sequences else ():
        for name, track in trackers.items():
            totals = sum(identity_counts(each[::stride], track(spoiled(each[::stride], *noise))) for each in sequences)
            row = f"{condition}, {name}"
            results |= {f"{row}/IDF1": 100 * totals[0] / totals[1], f"{row}/count %": 100 * totals[2] / totals[3]}
    if video := os.environ.get("DRONE_OOD_VIDEO"):
        model = drone_ood.load(device=device.type)
        calls = {track: lambda track=track: sum(map(len, islice(model.stream(video, track), 100))) for track in (0, 1)}
        plain, tracked = (each.mean() for each in time_interleaved(calls, device, 0, 0).values())
        results["video/cost %"] = 100 * (1 - plain / tracked)
        results |= {f"video/{name}": share for name, share in followed(model, Path(video)).items()}
    return results
