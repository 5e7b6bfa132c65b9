"""Replaying a function as a CUDA graph, which removes the cost of launching its kernels one by one."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from drone_ood.sparse.layout import Layout

log = logging.getLogger(__name__)


class Graph[T]:
    """`function` captured on `inputs`, which it must already have run on. A replay overwrites `outputs`."""

    def __init__(self, function: Callable[..., T], inputs: list[Any], pool: Any = None) -> None:
        self.inputs, self.graph = inputs, torch.cuda.CUDAGraph()
        with (
            Layout.recording() as self.layouts,
            torch.cuda.stream(torch.cuda.current_stream()),  # restores the stream even if the capture fails
            # Thread-local, because a loader's thread may be pinning memory meanwhile.
            torch.cuda.graph(self.graph, pool, capture_error_mode="thread_local"),
        ):
            self.outputs = function(*inputs)

    def replay(self) -> T:
        """Run the function again on whatever `inputs` now hold."""
        self.graph.replay()
        return self.outputs


class GraphCache[T]:
    """Runs `function` on `device`, with a graph for each of the last `capacity` input shapes.

    A shape is captured when it comes a second time, so a stream of unlike images does not pay for captures.
    """

    def __init__(self, function: Callable[..., T], device: torch.device, capacity: int = 8) -> None:
        self.function, self.device, self.capacity = function, device, capacity
        self.capturable = True
        self.entries: OrderedDict[Hashable, Graph[T] | None] = OrderedDict()

    def __call__(self, *inputs: Tensor, variant: Hashable = None) -> T:
        """The result is valid until the next call. `variant` names any state that changes what the function runs."""
        key = variant, *(x.shape for x in inputs)
        seen, entry = key in self.entries, self.entries.pop(key, None)
        while len(self.entries) >= self.capacity:
            self.entries.popitem(last=False)
        if not seen or not self.capturable:
            outputs = self.function(*(x.to(self.device) for x in inputs))
            self.entries[key] = None
            return outputs
        if entry is None:
            static = [x.to(self.device, copy=True) for x in inputs]
            self.function(*static)  # builds any table that has left its cache, which a capture cannot do
            # Graphs run one at a time, so they share their working memory.
            pool = next((other.graph.pool() for other in self.entries.values() if other), None)
            try:
                entry = Graph(self.function, static, pool)
            except RuntimeError as error:  # some timm backbones copy from the host as they run
                log.warning("This model cannot replay as a CUDA graph, so it runs as usual: %s", error)
                self.capturable = False
                return self.function(*static)
        self.entries[key] = entry
        for target, x in zip(entry.inputs, inputs, strict=True):
            target.copy_(x, non_blocking=True)
        return entry.replay()
