"""What each command prints of its result."""

import sys
from collections.abc import Callable
from typing import Any

from drone_ood.api.run_folder import Run
from drone_ood.errors import InputError
from drone_ood.reporting.tables import print_classes, print_scores, print_table
from drone_ood.training.ranks import is_first_rank

_SHOWN_PROBLEMS = 20
_TIMINGS = {
    "ms": "latency, median (ms)",
    "p95_ms": "latency, 95th percentile (ms)",
    **{f"{stage}_ms": f"  {stage} (ms)" for stage in ("backbone", "neck", "head", "decode", "nms")},
    "step_ms": "step (ms)",
    "images_per_second": "images per second",
    "active": "active ratio",
    "gmac": "multiply-accumulates (G)",
    "peak_mb": "peak memory (MB)",
}


def _scores(run: Run) -> None:
    if is_first_rank():
        print_classes(run.classes)
        print_scores(run.metrics)
        print(f"The results are in {run.dir}")


def _predict(run: Run) -> None:
    if counts := {name: count for name, count in run.metrics.get("counts", {}).items() if count}:
        print_table(["class", "objects"], ([name, f"{count:,}"] for name, count in counts.items()))
    hint = "" if "counts" in run.metrics or not run.metrics["detections"] else " track=true counts each object once."
    print(f"{run.metrics['detections']} detections.{hint} The results are in {run.dir}")
    if run.errors:
        raise InputError(f"{len(run.errors)} of the files could not be read. The rest are done.")


def _export(run: Run) -> None:
    assert run.path is not None
    parts = [run.path, *[run.path.with_suffix(".bin")] * (run.path.suffix == ".xml")]
    size = sum(file.stat().st_size for file in parts)
    print(f"Wrote {run.path} ({size / 1e6:.1f} MB)")
    if shares := run.metrics:
        print(
            f"On {shares['images']} other images it has {shares.get('recall', 1):.1%} of the fp32 model's "
            f"{shares['boxes']:,} confident boxes, and that model has {shares.get('precision', 1):.1%} of its own."
        )


def _benchmark(run: Run) -> None:
    results = run.metrics
    kinds = [kind for kind in ("dense", "sparse", "export") if f"{kind}/images_per_second" in results]
    rows = [[label, *(results.get(f"{kind}/{key}") for kind in kinds)] for key, label in _TIMINGS.items()]
    if "export" not in kinds:
        rows.append(["parameters (M)", *(results[f"{kind}/parameters"] / 1e6 for kind in kinds)])
    print_table([results["device"], *kinds], [row for row in rows if row[1] is not None])
    if "load_ms" in results:
        print(f"Input {results['input']}. Loading takes {results['load_ms']:.1f} ms more on a core, unless overlapped.")
    if "speedup" in results:
        print(f"Sparse is {results['speedup']:.2f}x as fast as dense.")
    print(f"The results are in {run.path}")


def _cells(counts: dict[str, Any], prefix: str = "") -> dict[str, str]:
    cells: dict[str, str] = {}
    for key, value in counts.items():
        name = prefix + key if prefix else key.replace("_", " ")
        if isinstance(value, dict):
            cells |= _cells(value, f"{key.replace('_', ' ')}: ")
        else:
            cells[name] = f"{value:.2%}" if isinstance(value, float) else f"{value:,}"
    return cells


def _inspect(run: Run) -> None:
    problems = run.metrics["problems"]
    columns = {split: _cells(counts) for split, counts in run.metrics.items() if split != "problems"}
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    print_table(["", *columns], ([row, *(column.get(row) for column in columns.values())] for row in rows))
    print(
        *(text.encode(errors="backslashreplace").decode() for text in problems[:_SHOWN_PROBLEMS]),
        f"{len(problems)} problems. The results are in {run.dir}",
        sep="\n",
    )
    if run.errors:
        sys.exit(1)


PRINTERS: dict[str, Callable[[Run], None]] = {
    "train": _scores,
    "eval": _scores,
    "predict": _predict,
    "export": _export,
    "benchmark": _benchmark,
    "inspect": _inspect,
}
