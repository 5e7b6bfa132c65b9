"""Measuring time and memory."""

import gc
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import accumulate, cycle
from time import perf_counter

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

_MIN_ROUNDS = 3


def wait_for(device: torch.device) -> None:
    """Return once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def in_turn[T](call: Callable[[T], object], inputs: Iterable[T]) -> Callable[[], object]:
    """A function that calls `call` on the next of `inputs` each time, round and round."""
    return partial(next, map(call, cycle(inputs)))


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], device: torch.device, seconds: float, warmup: int = 1
) -> dict[str, np.ndarray]:
    """Milliseconds for each run of each call. They take turns, so a busy machine slows them all alike."""
    for call in calls.values():
        for _ in range(warmup):
            call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    rounds, deadline = 0, perf_counter() + seconds
    while rounds < _MIN_ROUNDS or perf_counter() < deadline:
        rounds += 1
        for name, call in calls.items():
            wait_for(device)
            start = perf_counter()
            call()
            wait_for(device)
            times[name].append(1000 * (perf_counter() - start))
    return {name: np.array(values) for name, values in times.items()}


def peak_megabytes(call: Callable[[], object], device: torch.device) -> float:
    """The most tensor memory that `call` holds at once, beyond what was held before it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        call()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return float(max(accumulate(changes, initial=0)) / 1e6)
