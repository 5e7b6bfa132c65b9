"""`drone-ood train`."""

import dataclasses
from pathlib import Path

from drone_ood.cli.fitting import fit
from drone_ood.cli.launch import Job
from drone_ood.cli.sweeps import effective, run_in_sweep
from drone_ood.errors import choose
from drone_ood.files import write_json
from drone_ood.reporting.runs import STATUS_FILE
from drone_ood.training.ranks import needs_spawning, spawn


def run(job: Job) -> float | None:
    """Train, and return the score that chose the best checkpoint."""
    tasks = {"detect": _fit, "search": _fit, "retrain": _fit, "search_retrain": _search_then_retrain}
    train = choose(tasks, job.settings["task"], "task")
    if job.sweep is not None:
        return run_in_sweep(job, train)
    best = train(job)
    if job.is_first_rank:
        write_json(job.folder / STATUS_FILE, {"settings": effective(job.settings), "state": "finished", "score": best})
    return best


def _fit(job: Job) -> float | None:
    return spawn(fit, job.settings["trainer"], job) if needs_spawning(job.settings["trainer"]) else fit(job)


def _search_then_retrain(job: Job) -> float | None:
    """Search in a subfolder, on the shifted split even for a no-shift twin, as the paper does. Then retrain."""
    folder, settings = job.folder / "search", job.settings
    if not (folder / "plots").is_dir():
        searching = {
            "task": "search",
            "run_dir": str(folder),
            "optimizer": settings["search"]["optimizer"],
            "average": 0,
        }
        searching["shift"] = settings["shift"] | {"name": settings["shift"]["name"].removesuffix("_iid")}
        folder.mkdir(exist_ok=True)
        _fit(
            dataclasses.replace(job, settings=settings | searching, folder=folder, label=f"{job.label} search".strip())
        )
    found = {"task": "retrain", "genotype": str(Path(folder, "genotype.json"))}
    return _fit(dataclasses.replace(job, settings=settings | found))
