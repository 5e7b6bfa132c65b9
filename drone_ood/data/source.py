"""The interface of a dataset."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from drone_ood.data.index import Index
from drone_ood.data.problems import Problems
from drone_ood.errors import InputError
from drone_ood.files import read_text

log = logging.getLogger(__name__)

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_KIND_WORD = re.compile(
    r"(?<![a-z])(annot[a-z]*|label|xml|pascal|(pascal)?voc|(jpeg|png)?image|img|photo|frame|data(set)?|set|split|obj)"
    r"s?(?![a-z])"
)
"""Words in a folder's name that say what kind of files it holds, and not which."""


class Source:
    """A dataset on disk or in memory. Reading one never writes to the user's folder."""

    class_names: tuple[str, ...]
    splits: tuple[str, ...]
    """The dataset's labelled splits."""
    protocols: tuple[str, ...] = ("coco",)
    """The scoring protocols, with the one that ranks checkpoints first."""
    has_official_splits = False
    """Whether published scores depend on its splits, which are then taken as they are."""
    results = "coco"
    """The format of the dataset's result files."""

    @property
    def has_protocol(self) -> bool:
        """Whether it is a benchmark with scoring rules of its own, and so with a cap on detections."""
        return self.protocols != ("coco",)

    @property
    def class_ids(self) -> Sequence[int]:
        """The id of each class in the dataset's result files."""
        return range(len(self.class_names))

    def read(self, split: str, problems: Problems | None = None) -> Index:
        """A split, in a fixed order. An image whose file is missing has the path ""."""
        problems = problems or Problems()
        index = self.index(split, problems).without_flat_boxes(problems)
        if not problems.collected:
            log.info("%s: %d images, %d boxes.", split, len(index), index.object_count())
        return index

    def index(self, split: str, problems: Problems) -> Index:
        """Parse a split."""
        raise NotImplementedError


def existing_root(root: str | Path | None, layout: str) -> Path:
    """`root`, which must exist. `layout` tells the user what belongs there."""
    if root is None or not Path(root).exists():
        raise InputError(
            f"{'data.root=DIR is needed' if root is None else f'data.root={root} does not exist'}. {layout}"
        )
    return Path(root)


def class_name(text: str) -> str:
    """A class's name, with any run of white space as one space, and accents in one form."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def listed_names(path: Path) -> list[str]:
    """The classes in a file that has one on each line."""
    return [class_name(line) for line in read_text(path).splitlines() if line.strip()]


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[int, int]:
    """For each label of `names` that `known` has too, in any letter case, its label there."""
    labels = {name.casefold(): at for at, name in enumerate(known)} | {name: at for at, name in enumerate(known)}
    return {at: labels[key] for at, name in enumerate(names) for key in (name.casefold(), name) if key in labels}


def split_named_in(text: str) -> str | None:
    """The split that a name mentions, judged by its last such word: `valid` and `val2017` are `val`."""
    words = _SPLIT_WORD.findall(text.lower())
    return words[-1] if words else None


def own_name(folder: str) -> str:
    """What tells a folder from others: `north_images` and `North (labels)` are both `north`."""
    return " ".join(re.findall(r"[^\W_]+", _KIND_WORD.sub(" ", folder.casefold())))


@lru_cache(4096)
def is_site(folder: str) -> bool:
    """Whether a folder's name says more than the kind of its files, their split and a number."""
    return bool(re.search(r"[^\d ]", own_name(_SPLIT_WORD.sub(" ", folder.casefold()))))


def _is_split_folder(folder: Path) -> bool:
    """Whether it says nothing but the split, or has a sibling for another one. `test_flight` alone is a site."""
    pattern = _SPLIT_WORD.sub("*", folder.name.lower())
    others = [path.name.lower() for path in folder.parent.iterdir() if path.is_dir() and path != folder]
    if any(_SPLIT_WORD.sub("*", other) == pattern for other in others):
        return True
    is_among_sites = is_site(folder.name) or any(own_name(other) for other in others if not split_named_in(other))
    return not (own_name(pattern) and is_among_sites)


def split_of_folder(folder: Path, root: Path) -> str | None:
    """The split that the innermost such folder below `root` stands for."""
    below = [each for each in (folder, *folder.parents) if root in each.parents]
    return next((split for each in below if (split := split_named_in(each.name)) and _is_split_folder(each)), None)
