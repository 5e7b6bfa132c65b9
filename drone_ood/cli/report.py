"""`drone-ood report SWEEP_DIR [run_dir=DIR]`."""

from pathlib import Path

from drone_ood.errors import InputError
from drone_ood.reporting import formats, plots
from drone_ood.reporting.runs import Row, group_rows, read_runs, shifts_as_columns

USAGE = """usage: drone-ood report SWEEP_DIR [run_dir=DIR]

Writes report.md, report.csv, report.tex and accuracy_latency.png, by default into SWEEP_DIR."""

_COSTS = {"mask/active": 3, "mask/recall": 3, "gmac": 1, "fps": 1, "million_parameters": 1}
"""Columns after the scores, with their decimals."""


def main(arguments: list[str]) -> None:
    """Tabulate and plot the jobs under a folder."""
    folders = [argument for argument in arguments if not argument.startswith("run_dir=")]
    if folders in (["-h"], ["--help"]):
        print(USAGE)
        return
    if len(folders) != 1:
        raise InputError(USAGE.splitlines()[0])
    targets = [argument.removeprefix("run_dir=") for argument in arguments if argument not in folders]
    out = Path([*folders, *targets][-1]).expanduser()
    rows = group_rows(shifts_as_columns(read_runs(Path(folders[0]).expanduser())))

    found = dict.fromkeys(name for row in rows for run in row.runs for name in run.values)
    scores = [name for name in found if name.endswith(("/AP", "/AP50")) and not name.startswith(("domain/", "val/"))]
    protocol = scores[0].split("/")[-2] if scores else ""
    scores = [name for name in scores if name.split("/")[-2] == protocol or name.count("/") == 1]
    columns = dict.fromkeys(scores, 2) | _COSTS
    readable = [[*rows[0].settings, *columns, "runs"], *(_readable(row, columns) for row in rows)]
    header = [*rows[0].settings, *(name + part for name in columns for part in ("", " std")), "runs"]
    numeric = [header, *(_numeric(row, list(columns)) for row in rows)]

    out.mkdir(parents=True, exist_ok=True)
    texts = {"md": formats.markdown(readable), "tex": formats.latex(readable), "csv": formats.spreadsheet(numeric)}
    for suffix, text in texts.items():
        (out / f"report.{suffix}").write_text(text, encoding="utf-8")
    points = {
        " ".join(filter(None, row.settings.values())): (latency[0], *score)
        for row in rows
        if scores and (latency := row.statistic("ms")) and (score := row.statistic(scores[0]))
    }
    plots.save_plots(out, {"accuracy_latency": plots.plot_accuracy_latency(points, "".join(scores[:1]))})
    print(f"{texts['md']}\nThe report is in {out}")


def _readable(row: Row, columns: dict[str, int]) -> list[str]:
    cells = [
        " ± ".join(f"{value:.{decimals}f}" for value in row.statistic(name) or () if value is not None)
        for name, decimals in columns.items()
    ]
    return [*row.settings.values(), *cells, row.outcome]


def _numeric(row: Row, columns: list[str]) -> list[str]:
    values = (value for name in columns for value in row.statistic(name) or (None, None))
    return [*row.settings.values(), *("" if value is None else f"{value:.6g}" for value in values), row.outcome]
