"""Finding the files that labels name, when the paths are those of another machine or tool."""

import os
from collections import defaultdict
from collections.abc import Sequence


def _parts(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.replace("\\", "/").casefold().split("/") if part not in ("", "."))


def locate(stated: Sequence[str], files: Sequence[str]) -> list[list[str]]:
    """For each stated path, the `files` that end with it.

    Leading folders are dropped only if all stated paths share them and none is found with them. So a folder that tells
    images apart always counts, and a missing image never gets its namesake from another flight.
    """
    wanted, endings = [_parts(path) for path in stated], defaultdict(list)
    longest = max(map(len, wanted), default=0)
    for file in files:
        parts = _parts(file)
        for length in range(1, min(len(parts), longest) + 1):
            endings[parts[-length:]].append(file)
    shared = len(os.path.commonprefix([parts[:-1] for parts in wanted]))  # noqa: RUF071
    for dropped in range(shared + 1):
        if any(found := [endings.get(parts[dropped:], []) for parts in wanted]):
            return found
    # Label Studio and others flatten their folders on export, which is safe to follow if every name is unique.
    names, folders = [parts[-1:] for parts in wanted], {_parts(file)[:-1] for file in files}
    is_flat = len(set(names)) == len(names) and len(folders) == 1
    return [endings.get(name, []) if is_flat else [] for name in names]
