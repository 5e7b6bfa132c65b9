"""Gathering the jobs of a sweep into one table, with a row for each setting and statistics over seeds."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from drone_ood.settings import flatten

SHUT_RECALL = 0.1
"""A run whose masks reach less than this fraction of the objects has failed, whatever else it did."""

_CHOICES = ("data", "detector", "backbone", "neck", "head", "mask", "assigner", "ood", "shift", "task")


@dataclass(frozen=True)
class Job:
    """One job's flat settings and results. `problem` says why it has none."""

    settings: dict[str, str]
    values: dict[str, float]
    problem: str | None

    @staticmethod
    def of(status: Mapping[str, Any], values: dict[str, float]) -> "Job":
        """From a status file's content. A section's name stands under the section's own key."""
        settings = {key.removesuffix(".name"): _text(value) for key, value in flatten(status["settings"]).items()}
        if values.get("mask/recall", 1) < SHUT_RECALL:
            return Job(settings, {}, "failed, with a shut mask")
        return Job(settings, values, None if status["state"] == "finished" else status["state"])


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


@dataclass(frozen=True)
class Row:
    """The jobs that differ only in their seed."""

    settings: dict[str, str]
    runs: list[Job]

    def statistic(self, name: str) -> tuple[float, float | None] | None:
        """The mean over finished jobs, and the sample standard deviation if there are several."""
        values = [run.values[name] for run in self.runs if name in run.values]
        if not values:
            return None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None

    def text(self, name: str, decimals: int) -> str:
        """The `statistic`, for a table."""
        return " ± ".join(f"{value:.{decimals}f}" for value in self.statistic(name) or () if value is not None)

    @property
    def outcome(self) -> str:
        """How many jobs finished, and what became of the others."""
        problems = [run.problem for run in self.runs if run.problem]
        finished = [str(len(self.runs) - len(problems))] if len(problems) < len(self.runs) else []
        return "; ".join(finished + [f"{problems.count(problem)} {problem}" for problem in dict.fromkeys(problems)])


def shifts_as_columns(runs: list[Job]) -> list[Job]:
    """If the runs are under several shifts, turn the shift from a row into columns, as NAS-DO's tables have it.

    Both columns of a shift score the same target images: `iid` after training on their domains, and `ood` without.
    """
    if len({run.settings.get("shift") for run in runs}) < 2 or any(run.settings["shift"] == "none" for run in runs):
        return runs
    paired = []
    for run in runs:
        shift = run.settings["shift"]
        column = shift if shift.endswith("_iid") else f"{shift}_ood"
        values = {name: value for name, value in run.values.items() if "/" not in name or name.startswith("mask/")}
        values |= {column + name[3:]: value for name, value in run.values.items() if name.startswith("ood/")}
        paired.append(Job(run.settings | {"shift": ""}, values, run.problem))
    return paired


def group_rows(runs: list[Job]) -> list[Row]:
    """Group by the settings that differ, leaving out those that merely follow from a choice such as `detector`."""
    keys = list(dict.fromkeys(key for run in runs for key in run.settings if key != "seed"))
    choices = [key for key in _CHOICES if key in keys and not _follows(runs, key, [])]
    shown = choices + [key for key in keys if key not in _CHOICES and not _follows(runs, key, _causes(key, choices))]
    groups: dict[tuple[tuple[str, str | None], ...], list[Job]] = {}
    for run in runs:
        groups.setdefault(tuple((key, run.settings.get(key)) for key in keys), []).append(run)
    return [Row({key: group[0].settings.get(key, "") for key in shown}, group) for group in groups.values()]


def _causes(key: str, choices: list[str]) -> list[str]:
    """The choices that may set `key`: its own group, the dataset and the detector."""
    return [choice for choice in choices if choice in (key.split(".")[0], "data", "detector")]


def _follows(runs: Iterable[Job], key: str, given: list[str]) -> bool:
    """Whether runs that agree on the `given` keys agree on `key` too, wherever they have it."""
    seen: dict[tuple[str | None, ...], str] = {}
    return all(
        seen.setdefault(tuple(map(run.settings.get, given)), run.settings[key]) == run.settings[key]
        for run in runs
        if key in run.settings
    )
