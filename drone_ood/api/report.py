"""`drone_ood.report`."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path

from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.errors import InputError
from drone_ood.reporting import formats, plots
from drone_ood.reporting.runs import Job, Row, group_rows, shifts_as_columns

_COSTS = {"mask/active": 3, "mask/recall": 3, "gmac": 1, "fps": 1, "million_parameters": 1}
"""Columns after the scores, with their decimals."""


def report(
    sweep_dir: str | PathLike[str], run_dir: str | PathLike[str] | None = None, columns: Sequence[str] = ()
) -> Run:
    """Tabulate and plot the jobs under a folder, by default into that folder. The result's `path` is `report.md`.

    `columns` are the names of scores and costs to show, or shell patterns for them.
    """
    out, jobs = Path(run_dir or sweep_dir).expanduser(), []
    for folder in RunFolder(Path(sweep_dir).expanduser()).jobs():
        if (status := folder.read_status())["state"] != "duplicate":
            jobs.append(Job.of(status, folder.read_results() if status["state"] == "finished" else {}))
    if not jobs:
        raise InputError(f"{sweep_dir} holds no runs. Give the run_dir of a sweep, or a folder of runs.")
    rows = group_rows(shifts_as_columns(jobs))

    found = dict.fromkeys(name for row in rows for run in row.runs for name in run.values)
    scores = [name for name in found if name.endswith(("/AP", "/AP50")) and not name.startswith(("domain/", "val/"))]
    protocol = scores[0].split("/")[-2] if scores else ""
    scores = [name for name in scores if name.split("/")[-2] == protocol or name.count("/") == 1]
    shown = dict.fromkeys(scores, 2) | _COSTS
    if columns:
        shown = {name: _COSTS.get(name, 2) for pattern in columns for name in _matching(pattern, list(found))}
        scores = [name for name in shown if "AP" in name] or scores
    readable = [[*rows[0].settings, *shown, "runs"], *(_readable(row, shown) for row in rows)]
    header = [*rows[0].settings, *(name + part for name in shown for part in ("", " std")), "runs"]
    numeric = [header, *(_numeric(row, list(shown)) for row in rows)]

    texts = {"md": formats.markdown(readable), "tex": formats.latex(readable), "csv": formats.spreadsheet(numeric)}
    points = {
        " ".join(filter(None, row.settings.values())): (latency[0], *score)
        for row in rows
        if scores and (latency := row.statistic("ms")) and (score := row.statistic(scores[0]))
    }
    with RunFolder(out).writing([*(out / f"report.{suffix}" for suffix in texts), out / "accuracy_latency.png"]):
        for suffix, text in texts.items():
            (out / f"report.{suffix}").write_text(text, encoding="utf-8")
        plots.save_plots(out, {"accuracy_latency": plots.plot_accuracy_latency(points, "".join(scores[:1]))})
    return Run(out, path=out / "report.md")


def _matching(pattern: str, names: list[str]) -> list[str]:
    if found := [name for name in names if name == pattern or fnmatchcase(name, pattern)]:
        return found
    close = get_close_matches(pattern, names)
    raise InputError(f"No run has a column {pattern}." + f" Close: {', '.join(close)}." * bool(close))


def _readable(row: Row, columns: dict[str, int]) -> list[str]:
    return [*row.settings.values(), *(row.text(*column) for column in columns.items()), row.outcome]


def _numeric(row: Row, columns: list[str]) -> list[str]:
    values = (value for name in columns for value in row.statistic(name) or (None, None))
    return [*row.settings.values(), *("" if value is None else f"{value:.6g}" for value in values), row.outcome]
