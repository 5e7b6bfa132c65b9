"""The interface of a dataset."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from drone_ood.data.index import Index
from drone_ood.data.problems import Problems
from drone_ood.errors import InputError

log = logging.getLogger(__name__)


class Source:
    """A dataset on disk or in memory. Reading one never writes to the user's folder."""

    class_names: tuple[str, ...]
    splits: tuple[str, ...]
    """The dataset's labelled splits."""
    protocols: tuple[str, ...] = ("coco",)
    """The scoring protocols, with the one that ranks checkpoints first."""
    results = "coco"
    """The format of the dataset's result files."""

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
    """A class's name, with any run of white space as one space."""
    return " ".join(text.split())


def split_named_in(path: str) -> str | None:
    """The split that a relative path names, judged by its last such word: `valid` and `val2017` are `val`."""
    words = re.findall(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])", path.lower())
    return words[-1] if words else None
