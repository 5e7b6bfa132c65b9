"""Finding the files that labels name, when the paths are those of another machine or tool."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from drone_ood.data.source import is_site


def folded(path: str) -> str:
    """A path in the one form that systems agree on, whatever their slashes, letter case and way of writing accents."""
    return unicodedata.normalize("NFC", path.replace("\\", "/").casefold())


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in folded(path).split("/") if part not in ("", "."))


def _shared(paths: list[tuple[str, ...]]) -> int:
    return len(os.path.commonprefix(paths))  # noqa: RUF071


def locate(stated: Sequence[str], files: Sequence[str], labels: Path) -> list[list[str]]:
    """For each path that `labels` states, the `files` that end with it.

    Leading folders are dropped only if all stated paths share them and none is found with them. The file must then lie
    in no site of its own, so a missing image never gets its namesake from another flight.
    """
    wanted, endings = [_parts(path) for path in stated], defaultdict(list)
    longest = max(map(len, wanted), default=0)
    for file in files:
        parts = _parts(file)
        for length in range(1, min(len(parts), longest) + 1):
            endings[parts[-length:]].append(file)
    shared = _shared([parts[:-1] for parts in wanted])
    home = _parts(os.path.abspath(labels.parent))

    def unsited(ending: tuple[str, ...]) -> list[str]:
        heads = {file: _parts(os.path.abspath(file))[: -len(ending)] for file in endings.get(ending, [])}
        return [file for file, head in heads.items() if not any(map(is_site, head[_shared([head, home]) :]))]

    for dropped in range(shared + 1):
        if any(found := [unsited(parts[dropped:]) if dropped else endings.get(parts, []) for parts in wanted]):
            return found
    # Label Studio and others flatten their folders on export, which is safe to follow if every name is unique.
    names, folders = [parts[-1:] for parts in wanted], {_parts(file)[:-1] for file in files}
    is_flat = len(set(names)) == len(names) and len(folders) == 1
    return [unsited(name) if is_flat else [] for name in names]
