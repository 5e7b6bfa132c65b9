"""Detecting in a mosaic, in memory that grows with its objects and not with its pixels."""

from contextlib import closing
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from drone_ood.data.images import Resize, resized
from drone_ood.data.mosaic import Mosaic
from drone_ood.data.samples import single_batch
from drone_ood.data.streams import ahead
from drone_ood.inference.predictor import Prediction, Predictor
from drone_ood.inference.tiles import merge_tiles, tile_windows
from drone_ood.structures import Detections

_OVERVIEW_SIDE = 4096


def detect_mosaic(predictor: Predictor, mosaic: Mosaic, quiet: bool = True) -> tuple[Prediction, np.ndarray]:
    """One box for each object, in the file's pixels, and a picture of the whole at a size for viewing.

    One that is no larger than the model's input is enlarged as a photo would be.
    """
    size, resize = mosaic.size, Resize(None)
    windows = tile_windows(size, predictor.window)
    if predictor.tile is None and size == mosaic.file_size and predictor.resize.size(size) >= size:
        windows, resize = [(0, 0, *size)], predictor.resize
    shrink = min(1, _OVERVIEW_SIDE / max(size))
    overview = np.zeros((max(1, round(size[1] * shrink)), max(1, round(size[0] * shrink)), 3), np.uint8)

    def prepare(window: tuple[int, int, int, int]) -> Any:
        if (read := mosaic.read(window)) is None:
            return None
        left, top, right, bottom = (round(side * shrink) for side in window)
        if (part := overview[top:bottom, left:right]).size:
            part[:] = resized(read[0], part.shape[1::-1])
        return window, single_batch(read[0], resize), read[1]

    # Rows go in one list, as thousands of small tensors between large ones would keep freed memory from being reused.
    seen, counts, rows, active = [], [], [], 0.0
    with closing(ahead(prepare, windows, depth=1)) as prepared:
        for future in tqdm(prepared, mosaic.path.name, len(windows), leave=False, unit="window", disable=quiet):
            if (ready := future.result()) is not None:
                window, batch, valid = ready
                found = predictor.one_box_each(predictor.run(batch)[0])
                own = torch.column_stack(found.detections).numpy()
                x, y = np.minimum((own[:, :2] + own[:, 2:4]) / 2, np.subtract(valid.shape[::-1], 1)).astype(int).T
                rows += own[valid[y, x]].tolist()
                seen.append(window)
                counts.append(int(valid[y, x].sum()))
                active = max(active, found.active)
    tables = torch.tensor(rows).view(-1, 6).split(counts or [0])
    parts = [Detections(table[:, :4], table[:, 4], table[:, 5].long()) for table in tables]
    boxes, scores, labels = merge_tiles(parts, seen or windows[:1], size, predictor.nms_iou, by_class=False)
    return Prediction(
        Detections(boxes * torch.tensor(mosaic.scale).float().repeat(2), scores, labels), None, active
    ), overview
