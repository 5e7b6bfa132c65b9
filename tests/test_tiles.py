"""Cutting photos into tiles, and merging what each tile finds."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from drone_ood.inference.tiles import merge_tiles, tile_windows
from drone_ood.structures import Detections


@given(st.integers(1, 900), st.integers(1, 900), st.integers(32, 400))
def test_windows_are_alike_and_cover_the_image(width, height, tile):
    windows, covered = tile_windows((width, height), tile), np.zeros((height, width), bool)
    for left, top, right, bottom in windows:
        covered[top:bottom, left:right] = True
        assert (right - left, bottom - top) == (min(tile, width), min(tile, height)) and right <= width
    assert covered.all()


def perfect_tiles(boxes, size, tile):
    """What a perfect detector merges to: each tile reports the part of every box that it sees."""
    windows, parts = tile_windows(size, tile), []
    for window in torch.tensor(windows):
        seen = boxes.clamp(window[:2].repeat(2), window[2:].repeat(2)) - window[:2].repeat(2)
        seen = seen[(seen[:, 2:] - seen[:, :2] > 1).all(1)]
        parts.append(Detections(seen, 0.6 + 0.3 * torch.rand(len(seen)), torch.zeros(len(seen), dtype=torch.long)))
    return sorted(merge_tiles(parts, windows, size, 0.6).boxes.tolist())


@pytest.mark.parametrize("seed", range(5))
def test_small_objects_are_found_once_wherever_they_lie(seed):
    torch.manual_seed(seed)
    corners = torch.cartesian_prod(torch.arange(0, 480, 30), torch.arange(0, 360, 30)) + torch.randint(12, (192, 2))
    boxes = torch.cat([corners, corners + 14], 1).float()
    assert perfect_tiles(boxes, (500, 380), 128) == sorted(boxes.tolist())


@pytest.mark.parametrize("box", [[60.0, 30, 170, 60], [20.0, 40, 440, 70], [60.0, 50, 170, 160]])
@pytest.mark.parametrize("seed", range(4))
def test_an_object_that_no_tile_holds_is_joined(box, seed):
    torch.manual_seed(seed)
    assert perfect_tiles(torch.tensor([box]), (500, 380), 128) == [box]


@pytest.mark.parametrize("by_class", [True, False])
def test_joined_objects_take_nothing_from_other_objects(by_class):
    windows, wanted = [(0, 0, 100, 100), (80, 0, 180, 100)], [[60, 10, 120, 20], [50, 40, 130, 50], [150, 70, 160, 80]]
    boxes = [[[60.0, 10, 100, 20], [50, 40, 100, 50]], [[0.0, 10, 40, 20], [0, 40, 50, 50], [70, 70, 80, 80]]]
    scores = [[0.9, 0.5], [0.8, 0.4, 0.125]]
    parts = [Detections(*map(torch.tensor, (*own, [0] * len(own[0])))) for own in zip(boxes, scores, strict=True)]
    merged = merge_tiles(parts, windows, (180, 100), 0.6, by_class)
    assert merged.boxes.tolist() == wanted and merged.scores.tolist() == pytest.approx([0.9, 0.5, 0.125])
