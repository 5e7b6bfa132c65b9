"""Holding images out of training, so that near copies never land on both sides."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

_PHOTOS_A_FLIGHT = 3


def _photo(name: str) -> str:
    """Roboflow's augmented copies of a photo differ only in a hash."""
    return re.sub(r"_(jpe?g|png)\.rf\.\w+$", "", name, flags=re.IGNORECASE)


def guess_flights(names: Sequence[str]) -> list[str]:
    """Each image's folder and name, less as many of its last numbers as it takes for names to fall into groups."""
    flights = [_photo(name) for name in names]
    photos = len(set(flights))
    while len(set(flights)) * _PHOTOS_A_FLIGHT > photos:
        shorter = [re.sub(r"\d+[^\d/]*$", "", flight) for flight in flights]
        if shorter == flights:
            break
        flights = shorter
    return flights


def hold_out_groups(groups: Sequence[str] | np.ndarray, ratio: float) -> np.ndarray:
    """A mask of whole groups near `ratio` of the images, the same for any seed. It is empty if there is one group."""
    names, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    wanted, taken, chosen = ratio * len(groups), 0, []
    order = sorted(range(len(names)), key=lambda at: hashlib.sha256(str(names[at]).encode()).digest())
    for group in order:
        if abs(taken + sizes[group] - wanted) < abs(taken - wanted) and taken + sizes[group] < len(groups):
            chosen.append(group)
            taken += sizes[group]
    if not chosen and ratio and len(names) > 1:
        chosen = [min(order, key=lambda group: sizes[group])]
    return np.isin(members, chosen)


def hold_out_ending(names: Sequence[str], ratio: float) -> np.ndarray:
    """A mask of the last frames of a single flight, which are the least like the rest."""
    photos = [_photo(name) for name in names]
    ordered = sorted(set(photos), key=lambda photo: (re.sub(r"\d+", lambda number: number[0].zfill(20), photo), photo))
    return np.isin(photos, ordered[-max(1, round(ratio * len(ordered))) :])
