"""What a job in a multirun records, so that its siblings and `drone-ood report` can tell how it went."""

import gc
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from drone_ood.cli.launch import Job, explain
from drone_ood.cli.run_folder import holds_run
from drone_ood.errors import InputError
from drone_ood.files import write_json
from drone_ood.models.build import uses_masks
from drone_ood.reporting.runs import STATUS_FILE

log = logging.getLogger(__name__)

_INCIDENTAL = ("run_dir", "logger", "size", "usual", "stretch", "resume", "checkpoint_minutes")


def effective(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can change a run's result."""
    kept = {key: value for key, value in settings.items() if key not in _INCIDENTAL}
    kept["trainer"] = {key: value for key, value in kept["trainer"].items() if key != "enable_progress_bar"}
    masked, orthogonal = uses_masks(settings), settings["ood"]["name"] == "feat_orth"
    unused = (() if masked else ("alpha", "beta")) + (() if orthogonal else ("lambda_ctx", "lambda_p"))
    unused += ("alpha",) if settings["mask"]["name"] == "guided" else ()
    kept["loss"] = {key: value for key, value in kept["loss"].items() if key not in unused}
    if not masked:
        del kept["mask"]
    if "search" not in settings["task"]:
        del kept["search"]
    return kept


def run_in_sweep(job: Job, run: Callable[[Job], float | None]) -> float | None:
    """Run `job` unless a finished sibling had the same effective settings. A failure frees its memory, then raises."""
    status = {"settings": effective(job.settings)}
    paths = sorted(job.folder.parent.glob(f"*/{STATUS_FILE}"))
    siblings = {path.parent: json.loads(path.read_text(encoding="utf-8")) for path in paths}
    same = {place: other for place, other in siblings.items() if other["settings"] == status["settings"]}
    for place, other in same.items():
        if other["state"] == "finished":
            log.info("Job %s has the same settings as job %s, so it is not run again.", job.folder.name, place.name)
            if job.folder not in siblings:
                write_json(job.folder / STATUS_FILE, status | {"state": "duplicate", "of": place.name})
            return other["score"]
    # A sweep that is run again carries on with its unfinished jobs, and may number its jobs differently.
    free = (job.folder.with_name(f"{job.folder.name}_{at}") if at else job.folder for at in count())
    folder = next(iter(same), None) or next(place for place in free if place not in siblings and not holds_run(place))
    job = replace(job, folder=folder, settings=job.settings | {"run_dir": str(folder)})

    log.info("Job %s: %s", job.folder.name, job.label)
    job.save_settings(job.settings)
    write_json(job.folder / STATUS_FILE, status | {"state": "unfinished"})
    try:
        score = run(job)
    except Exception as error:
        cause = explain(error, "train") if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        log.error("Job %s failed: %s", job.folder.name, cause, exc_info=not isinstance(error, InputError))
    else:
        write_json(job.folder / STATUS_FILE, status | {"state": "finished", "score": score})
        return score
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    write_json(job.folder / STATUS_FILE, status | {"state": "failed", "error": cause})
    # Hydra keeps this error until the sweep ends. The original's traceback would keep the whole model with it.
    raise InputError(f"Job {job.folder.name} ({job.label}) failed: {cause}")
