"""What a job in a multirun records, so that its siblings and `report` can tell how it went."""

import gc
import logging
from collections.abc import Callable
from itertools import count
from traceback import format_exc

import torch
from msgspec.structs import replace

from drone_ood.api.run_folder import Run, RunFolder, effective
from drone_ood.config.schema import TrainConfig
from drone_ood.errors import InputError, explain

log = logging.getLogger(__name__)


def run_in_sweep(config: TrainConfig, label: str, train: Callable[[TrainConfig], Run]) -> Run:
    """Train unless a finished sibling had the same effective settings. A failure frees its memory, then raises."""
    own = RunFolder(config.run_dir)
    siblings = {job.dir: job.read_status() for job in RunFolder(own.dir.parent).jobs("*")}
    same = [place for place, status in siblings.items() if status["settings"] == effective(config)]
    for place in (place for place in same if siblings[place]["state"] == "finished"):
        log.info("Job %s has the same settings as job %s, so it is not run again.", own.dir.name, place.name)
        if own.dir not in siblings:
            own.write_status(config, "duplicate", of=place.name)
        return RunFolder(place).read_run()
    # A sweep that is run again carries on with its unfinished jobs, and may number its jobs differently.
    numbered = (RunFolder(f"{own.dir}_{at}") if at else own for at in count())
    free = (each for each in numbered if each.dir not in siblings and not any(each.dir.glob("*")))
    folder = next((job for job in map(RunFolder, same) if job.last.exists() or not job.best.exists()), None) or next(
        free
    )
    names = {"group": config.logger.group or own.dir.parent.name, "run_name": config.logger.run_name or label or None}
    config = replace(config, run_dir=str(folder.dir), logger=replace(config.logger, **names))

    log.info("Job %s: %s", folder.dir.name, label)
    folder.write_config(config)
    folder.write_status(config, "unfinished")
    try:
        return train(config)
    except Exception as error:
        cause = explain(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        log.error("Job %s failed: %s", folder.dir.name, cause if isinstance(error, InputError) else format_exc())
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    folder.write_status(config, "failed", error=cause)
    # Hydra keeps this error until the sweep ends. The original's traceback would keep the whole model with it.
    raise InputError(f"Job {folder.dir.name} ({label}) failed: {cause}")
