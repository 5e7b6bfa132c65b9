"""`drone_ood.report`."""

from os import PathLike
from pathlib import Path

from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.errors import InputError
from drone_ood.reporting import formats, plots
from drone_ood.reporting.runs import Job, Row, group_rows, shifts_as_columns

_COSTS = {"mask/active": 3, "mask/recall": 3, "gmac": 1, "fps": 1, "million_parameters": 1}
"""Columns after the scores, with their decimals."""


def report(sweep_dir: str | PathLike[str], run_dir: str | PathLike[str] | None = None) -> Run:
    """Tabulate and plot the jobs under a folder, by default into that folder. The result's `path` is `report.md`."""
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
    columns = dict.fromkeys(scores, 2) | _COSTS
    readable = [[*rows[0].settings, *columns, "runs"], *(_readable(row, columns) for row in rows)]
    header = [*rows[0].settings, *(name + part for name in columns for part in ("", " std")), "runs"]
    numeric = [header, *(_numeric(row, list(columns)) for row in rows)]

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


def _readable(row: Row, columns: dict[str, int]) -> list[str]:
    cells = [
        " ± ".join(f"{value:.{decimals}f}" for value in row.statistic(name) or () if value is not None)
        for name, decimals in columns.items()
    ]
    return [*row.settings.values(), *cells, row.outcome]


def _numeric(row: Row, columns: list[str]) -> list[str]:
    values = (value for name in columns for value in row.statistic(name) or (None, None))
    return [*row.settings.values(), *("" if value is None else f"{value:.6g}" for value in values), row.outcome]
