"""Holding images out of training, so that shared content never lands on both sides."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from drone_ood.data.similarity import Similarity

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


def hold_out_groups(groups: Sequence[str] | np.ndarray, ratio: float, barred: np.ndarray | None = None) -> np.ndarray:
    """A mask of whole groups near `ratio` of the images, the same for any seed. It is empty if there is one group.

    No group is taken that has an image where the mask `barred` is true.
    """
    names, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    wanted, taken, chosen = ratio * len(groups), 0, []
    free = np.setdiff1d(members, [] if barred is None else members[barred]).tolist()
    order = sorted(free, key=lambda at: hashlib.sha256(str(names[at]).encode(errors="replace")).digest())
    for group in order:
        if abs(taken + sizes[group] - wanted) < abs(taken - wanted) and taken + sizes[group] < len(groups):
            chosen.append(group)
            taken += sizes[group]
    if not chosen and ratio and order and len(names) > 1:
        chosen = [min(order, key=lambda group: sizes[group])]
    return np.isin(members, chosen)


def hold_out_ending(names: Sequence[str], ratio: float) -> np.ndarray:
    """A mask of the last frames of a single flight, which are the least like the rest."""
    photos = [_photo(name) for name in names]
    ordered = sorted(set(photos), key=lambda photo: (re.sub(r"\d+", lambda number: number[0].zfill(20), photo), photo))
    return np.isin(photos, ordered[-max(1, round(ratio * len(ordered))) :])


def joined(names: Sequence[str], *groupings: Sequence[object] | np.ndarray) -> np.ndarray:
    """Groups that part no group of any of the `groupings`. Each is called after its first image."""
    from scipy.cluster.hierarchy import DisjointSet

    sets = DisjointSet(range(len(names)))
    for grouping in groupings:
        firsts: dict[object, int] = {}
        for at, group in enumerate(grouping):
            sets.merge(firsts.setdefault(group, at), at)
    titles: dict[int, str] = {}
    return np.array([titles.setdefault(sets[at], name) for at, name in enumerate(names)])


def touching(similarity: Similarity, held: np.ndarray) -> np.ndarray:
    """A mask of the images outside `held` that share content with one inside."""
    found = np.zeros_like(held)
    for pair in similarity.crossing(held):
        if not found[outside := pair[int(held[pair[0]])]]:
            found[outside] = similarity.share_content(*pair)
    return found


def hold_out(
    names: list[str], flights: np.ndarray, similarity: Similarity, ratio: float, barred: np.ndarray
) -> tuple[np.ndarray, np.ndarray, str]:
    """Masks of the images to hold out and of those to use on neither side, and what is true of the former."""
    content, unused = joined(names, similarity.groups(), list(map(_photo, names))), np.zeros(len(names), bool)
    for groups, claim in (
        (joined(names, content, flights), "with no name pattern or content found in common with the rest"),
        (content, "with no content found in common with the rest, though they may be from the same flight"),
    ):
        held = hold_out_groups(groups, ratio, barred)
        if ratio / 4 <= held.mean() <= max(0.5, 2 * ratio):
            return held, unused, claim
    held = hold_out_ending(names, ratio) & ~barred
    if (near := touching(similarity, held)).sum() < (~held).sum() / 2:
        return held, near, f"the last frames of one scene, with the {near.sum()} that overlap them left unused"
    return held, unused, "the last frames of one scene, which look like the rest, so the scores will be too high"
