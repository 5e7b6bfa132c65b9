"""All levels and all images of a feature pyramid as one `[rows, channels]` matrix."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property, lru_cache, wraps
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_ROWS = 128
"""Most rows in one entry of `Layout.chunks`."""

PADDED_TAPS = 16
"""A 3x3 kernel's nine taps, padded to a width that matrix units handle well."""

_recorded: "ContextVar[list[Layout] | None]" = ContextVar("recorded", default=None)


def _outside_inference_mode[T](build: Callable[["Layout"], T], layout: "Layout") -> T:
    # A table first built under inference mode must still be usable in a later training step.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        return build(layout)


def _table[T](build: Callable[["Layout"], T]) -> "cached_property[T]":
    return cached_property(wraps(build)(lambda layout: _outside_inference_mode(build, layout)))


class Layout:
    """Where each position of a pyramid sits in the packed matrix.

    Rows run in the order (level, image, y, x), so a level is a channels-last view of the matrix. A *segment* is the
    rows of one image on one level. The tables depend on shapes alone and are built on first use.
    """

    def __init__(self, batch: int, shapes: tuple[tuple[int, int], ...], device: torch.device) -> None:
        self.batch, self.shapes, self.device = batch, shapes, device
        self.areas = [height * width for height, width in shapes]
        self.level_rows = [batch * area for area in self.areas]
        self.rows = sum(self.level_rows)

    @staticmethod
    def of(levels: Sequence[Tensor]) -> "Layout":
        """The shared layout of `[batch, channels, height, width]` maps."""
        shape = levels[0].shape[0], tuple((x.shape[2], x.shape[3]) for x in levels), levels[0].device
        if torch.compiler.is_compiling():  # its shapes may be symbols
            return Layout(*shape)
        layout = _shared(*shape)
        if (recorded := _recorded.get()) is not None:
            recorded.append(layout)
        return layout

    @staticmethod
    @contextmanager
    def recording() -> Iterator[list["Layout"]]:
        """Collects the layouts used inside it. A CUDA graph holds these, because it reads their tables by address."""
        layouts: list[Layout] = []
        token = _recorded.set(layouts)
        try:
            yield layouts
        finally:
            _recorded.reset(token)

    def pack(self, levels: Sequence[Tensor]) -> Tensor:
        """Maps to `[rows, channels]`."""
        return torch.cat([x.permute(0, 2, 3, 1).flatten(0, 2) for x in levels])

    def split(self, rows: Tensor) -> list[Tensor]:
        """`[rows, ...]` to a `[batch, positions, ...]` view of each level."""
        parts = rows.split(self.level_rows)
        return [part.unflatten(0, (self.batch, area)) for part, area in zip(parts, self.areas, strict=True)]

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """`[rows, channels]` to a `[batch, channels, height, width]` view of each level."""
        levels = zip(self.split(rows), self.shapes, strict=True)
        return [level.unflatten(1, shape).permute(0, 3, 1, 2) for level, shape in levels]

    def by_image(self, rows: Tensor) -> Tensor:
        """`[rows, ...]` to `[batch, positions, ...]`, with positions in the order (level, y, x)."""
        return rows[None] if self.batch == 1 else torch.cat(self.split(rows), 1)

    def by_row(self, values: Tensor) -> Tensor:
        """The inverse of `by_image`."""
        return torch.cat([level.flatten(0, 1) for level in values.split(self.areas, 1)])

    def rows_of(self, images: Tensor, positions: Tensor) -> Tensor:
        """The rows of positions of images."""
        width, height, first = self.grids[self.cells[positions, 2]].T
        return first * self.batch + images * width * height + positions - first

    def positions_of(self, cells: Tensor) -> Tensor:
        """The positions of `[..., levels, n, 2]` x and y coordinates."""
        return self.grids[:, 2, None] + cells[..., 1] * self.grids[:, 0, None] + cells[..., 0]

    def neighbours_of(self, rows: Tensor) -> Tensor:
        """`[n, 9]`: the rows under a 3x3 kernel centred on each of `rows`, and -1 outside the map."""
        rows = rows[:, None]
        first, height, width = torch.zeros_like(rows), rows, rows
        for start, shape in zip(accumulate(self.level_rows, initial=0), self.shapes, strict=False):
            first, height, width = (
                torch.where(rows >= start, torch.zeros_like(rows) + own, earlier)
                for own, earlier in zip((start, *shape), (first, height, width), strict=True)
            )
        line = (rows - first) // width
        down, across = rows.new_tensor([-1] * 3 + [0] * 3 + [1] * 3), rows.new_tensor([-1, 0, 1] * 3)
        y, x = line % height + down, rows - first - line * width + across
        return torch.where((y >= 0) & (y < height) & (x >= 0) & (x < width), rows + down * width + across, -1)

    def level_means(self, values: Tensor) -> Tensor:
        """Average `[..., batch, positions]` over the batch and each level's positions, giving `[..., levels]`."""
        return torch.stack([level.mean((-2, -1)) for level in (values * 1.0).split(self.areas, -1)], -1)

    def members(self, segments: Tensor) -> Tensor:
        """`[segments, n]`: true where each of `n` rows, whose segments are given, lies."""
        return segments == torch.arange(len(self.segment_sizes), device=self.device)[:, None]

    @_table
    def cells(self) -> Tensor:
        """`[positions, 3]`: the x, y and level of each position of one image."""
        levels = []
        for level, (height, width) in enumerate(self.shapes):
            y, x = torch.meshgrid([torch.arange(side, device=self.device) for side in (height, width)], indexing="ij")
            levels.append(torch.stack([x, y, torch.full_like(x, level)], 2).flatten(0, 1))
        return torch.cat(levels)

    @_table
    def grids(self) -> Tensor:
        """`[levels, 3]`: each level's width, height and first position."""
        starts = accumulate(self.areas, initial=0)
        return torch.tensor([(w, h, at) for (h, w), at in zip(self.shapes, starts, strict=False)], device=self.device)

    @_table
    def neighbours(self) -> Tensor:
        """`neighbours_of` every row."""
        return self.neighbours_of(torch.arange(self.rows, dtype=torch.int32, device=self.device))

    @_table
    def tap_sources(self) -> Tensor:
        """`[rows * 9]`: where each row's nine terms lie among `[rows, PADDED_TAPS]` products with a kernel's taps.

        Terms outside the map point at a padding column, which holds zero.
        """
        near = self.neighbours.long()
        return torch.where(near >= 0, near * PADDED_TAPS + torch.arange(9, device=self.device), 9).flatten()

    @_table
    def upsampled_taps(self) -> tuple[Tensor, Tensor]:
        """For a 3x3 convolution of the first level after 2x nearest upsampling: the terms of each output row.

        Terms index `[rows * 9]` products with the kernel's taps. Returns them end to end, and each row's offset.
        """
        ids = torch.arange(self.batch * self.areas[0], dtype=torch.int32, device=self.device)
        near = _windows(ids.view(self.batch, *self.shapes[0]).repeat_interleave(2, 1).repeat_interleave(2, 2))
        counts = (near >= 0).sum(1)
        terms = near * 9 + torch.arange(9, dtype=torch.int32, device=self.device)
        return terms[near >= 0], (counts.cumsum(0) - counts).int()

    @_table
    def segment_sizes(self) -> Tensor:
        """`[segments]`: the rows in each segment."""
        return torch.cat([torch.full((self.batch,), area, device=self.device) for area in self.areas])

    @_table
    def segments(self) -> Tensor:
        """`[rows]`: each row's segment."""
        ids = torch.arange(len(self.areas) * self.batch, dtype=torch.int32, device=self.device).view(-1, self.batch, 1)
        return torch.cat([level.expand(-1, area).flatten() for level, area in zip(ids, self.areas, strict=True)])

    @_table
    def chunks(self) -> tuple[Tensor, Tensor]:
        """Segments cut into runs of rows: the boundaries of the runs, and each segment's first run."""
        bounds, firsts = [0], [0]
        for area in self.areas:
            for _ in range(self.batch):
                start = bounds[-1]
                bounds += [*range(start + CHUNK_ROWS, start + area, CHUNK_ROWS), start + area]
                firsts.append(len(bounds) - 1)
        return self._integers(bounds), self._integers(firsts)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _windows(ids: Tensor) -> Tensor:
    framed, (height, width) = F.pad(ids, (1, 1, 1, 1), value=-1), ids.shape[1:]
    return torch.stack([framed[:, y : y + height, x : x + width] for y in range(3) for x in range(3)], -1).view(-1, 9)


_shared = lru_cache(maxsize=32)(Layout)
