"""Starting one process for each device.

Lightning's own launcher runs the command line again in each rank. In a multirun that would start the whole sweep anew,
so the ranks are spawned here, each with its job.
"""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.multiprocessing as mp

from drone_ood.devices import choose_device
from drone_ood.errors import InputError
from drone_ood.settings import TrainerConfig


def is_first_rank() -> bool:
    """Whether this process is the one that writes the run's folder."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "SLURM_PROCID", "NODE_RANK"))


def device_count(trainer: TrainerConfig) -> int:
    """How many devices each machine uses."""
    devices = trainer.devices
    if devices in ("auto", -1):
        return max(1, torch.cuda.device_count() * (choose_device(trainer).type == "cuda"))
    return len(devices) if isinstance(devices, list) else int(devices)


def needs_spawning(trainer: TrainerConfig) -> bool:
    """False for a single device, and when torchrun or SLURM has already started a process for each."""
    started = "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_NTASKS", "1")) > 1
    return not started and device_count(trainer) * trainer.num_nodes > 1


def spawn(function: Callable[..., Any], trainer: TrainerConfig, *arguments: Any) -> Any:
    """Call `function` in each of this machine's ranks, and return the first one's result."""
    count, node = device_count(trainer), int(os.environ.get("NODE_RANK", "0"))
    if trainer.num_nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise InputError("trainer.num_nodes needs MASTER_ADDR, MASTER_PORT and NODE_RANK, or torchrun or SLURM.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared = {key: os.environ.get(key, value) for key, value in shared.items()}
    shared["WORLD_SIZE"] = str(count * trainer.num_nodes)
    results = mp.get_context("spawn").SimpleQueue()
    plan = shared, node * count, max(1, torch.get_num_threads() // count), results, function, arguments
    ranks = mp.start_processes(_rank, plan, count, join=False)

    def pass_on(*_: object) -> None:
        for pid in ranks.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        while not ranks.join(grace_period=10):
            pass
    except mp.ProcessRaisedException as error:
        if "InputError: " not in str(error):
            raise
        raise InputError(str(error)) from None
    except mp.ProcessExitedException as error:
        if error.exit_code != 128 + signal.SIGTERM:
            raise
        raise SystemExit(error.exit_code) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    return results.get()


def _rank(
    local: int, shared: dict[str, str], first: int, threads: int, results: Any, function: Any, arguments: Any
) -> None:
    os.environ.update(shared, LOCAL_RANK=str(local), RANK=str(first + local))
    torch.set_num_threads(threads)
    result = function(*arguments)
    if local == 0:
        results.put(result)
