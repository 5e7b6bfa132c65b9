"""The files of a run folder, and what a command returns."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from msgspec import structs

import drone_ood
from drone_ood.config.migrations import migrate_entries, migrate_settings
from drone_ood.config.request import from_stored
from drone_ood.config.schema import DATASET_FORMATS, SHIPPED, TrainConfig
from drone_ood.errors import InputError
from drone_ood.files import read_json, read_yaml, replacing, write_json
from drone_ood.inference.artifact import FORMAT, Artifact
from drone_ood.settings import plain

EXPORTS = {"weights": "model.ckpt", "onnx": "model.onnx", "onnx_fixed": "model_fixed.onnx", "openvino": "model.xml"}

SCORE_PLOTS = ("precision_recall", "thresholds", "confusion", "worst")
MODEL_PLOTS = ("predictions", "masks", "similarity")
_PLOTS = (*SCORE_PLOTS, *MODEL_PLOTS, "losses", "ap", "active", "features", "cells", "search")
_INCIDENTAL = ("run_dir", "logger", "stretch", "resume", "checkpoint_minutes")


@dataclass(frozen=True)
class Run:
    """What a command did. It stands for its `path`, or else its `dir`, wherever a path is wanted."""

    dir: Path
    metrics: dict[str, Any] = field(default_factory=dict)
    """The scores, counts or timings, as in the command's JSON file."""
    path: Path | None = None
    """The main file that it wrote, such as an export."""
    errors: list[str] = field(default_factory=list)
    """The inputs that it could not use and went past."""
    score: float | None = None
    """The AP that chose a training run's checkpoint."""
    classes: list[dict[str, Any]] = field(default_factory=list)
    """The table by class of `train` and `eval`, as in `classes.json`."""

    def __fspath__(self) -> str:
        return str(self.path or self.dir)


def effective(config: TrainConfig) -> dict[str, Any]:
    """The settings that can change a run's result, which tell jobs apart and label a report."""
    kept = {key: value for key, value in plain(config).items() if key not in _INCIDENTAL}
    del kept["trainer"]["enable_progress_bar"], kept["data"]["cache_gb"]
    kept["data"].pop("url", None)
    kept["loss"] = {key: value for key, value in kept["loss"].items() if value is not None or key == "name"}
    return {key: value for key, value in kept.items() if value is not None or key not in ("mask", "nas", "search")}


def as_yaml(settings: dict[str, Any]) -> str:
    """Settings as `config.yaml` has them."""
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


class RunFolder:
    """Names every file that a command writes."""

    def __init__(self, folder: str | Path) -> None:
        self.dir = Path(folder)
        self.config, self.status, self.lock = self.dir / "config.yaml", self.dir / "status.json", self.dir / ".lock"
        self.metrics, self.history, self.cost = (
            self.dir / "metrics.json",
            self.dir / "metrics.csv",
            self.dir / "cost.json",
        )
        self.last, self.best = self.dir / "checkpoints/last.ckpt", self.dir / "checkpoints/best.ckpt"
        self.plots, self.genotype, self.results = self.dir / "plots", self.dir / "genotype.json", self.dir / "results"
        self.predictions, self.annotated = self.dir / "predictions.json", self.dir / "annotated"
        self.dataset, self.problems = self.dir / "dataset.json", self.dir / "problems.txt"
        self.benchmark, self.split = self.dir / "benchmark.json", self.dir / "split.json"
        self.classes, self.counts = self.dir / "classes.json", self.dir / "counts.json"
        self.geojson = self.dir / "predictions.geojson"
        self.agreement, self.manifest = self.dir / "agreement.json", self.dir / ".written.json"

    @property
    def search(self) -> "RunFolder":
        """The search that comes before retraining."""
        return RunFolder(self.dir / "search")

    @staticmethod
    def read_model(path: str | Path) -> Artifact:
        """A stored model of any format so far. A folder stands for its best checkpoint, or its export."""
        if path == SHIPPED:
            shipped = RunFolder.read_model(Path(drone_ood.__file__).parent / f"weights/{SHIPPED}.ckpt")
            by_name = read_json(shipped.path.with_suffix(".json"), dict[str, float])
            thresholds = tuple(by_name[name] for name in shipped.metadata.class_names)
            return replace(shipped, metadata=structs.replace(shipped.metadata, thresholds=thresholds))
        places = [RunFolder(path).best, *(Path(path, name) for name in EXPORTS.values())]
        found = next(filter(Path.is_file, places), places[0]) if Path(path).is_dir() else Path(path)
        return Artifact.read(found, migrate_entries)

    def holds_run(self) -> bool:
        """Whether any training has been saved here."""
        return any(path for run in (self, self.search) for path in run.last.parent.glob("*.ckpt"))

    def is_pictures(self, folder: Path) -> bool:
        """Whether `folder` is where this run draws its pictures, or where any earlier one drew or copied some."""
        other = RunFolder(folder.parent)
        if folder.name in DATASET_FORMATS and other.manifest.exists():
            return any(json.loads(name).startswith(f"{folder.name}/") for name in read_json(other.manifest, dict))
        is_recorded = other.manifest.exists() or other.holds_run()
        return folder == self.annotated or (folder in (other.annotated, other.plots) and is_recorded)

    def refuse_used(self) -> None:
        """A new run never overwrites an old one, nor files of the user's that have the names of its own."""
        if self.holds_run() or (self.dir / "multirun.yaml").exists():
            raise InputError(
                f"run_dir={self.dir} already holds a run. Choose another folder, or carry on with resume=."
            )
        own = self.config, self.metrics, self.history, self.status, self.cost, self.split, self.genotype, self.classes
        for path in filter(Path.exists, (*own, *(self.plots / f"{name}.png" for name in _PLOTS))):
            try:
                self.read_settings()
            except InputError:
                raise InputError(f"run_dir={self.dir} has a {path.name} that would be lost. Choose another.") from None

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Keep other runs out. The lock goes when the process does, however it ends, and so does an empty folder."""
        self.dir.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.lock, blocking=False).acquire()
        except Timeout:
            raise InputError(f"Another run is at work in {self.dir}.") from None
        try:
            with lock:
                yield
        finally:
            self.lock.unlink(missing_ok=True)
            with suppress(OSError):
                self.dir.rmdir()

    @contextmanager
    def writing(
        self, outputs: Sequence[Path], inputs: Iterable[str | Path | None] = ()
    ) -> Iterator[Callable[[], None]]:
        """Hold the folder for a command that writes `outputs`, which are files, folders or globs below it.

        It is refused if any of them is an input, or is not just as a command left it. Those earlier results go when the
        function that this yields is called.
        """
        with self.occupied():
            known = read_json(self.manifest, dict[str, list[int]]) if self.manifest.exists() else {}
            earlier, sources = self._files(outputs), {os.path.realpath(path) for path in inputs if path}
            for name, state in earlier.items():
                path = Path(os.path.realpath(self.dir / name))
                is_input = not sources.isdisjoint(map(str, (path, *path.parents[: name.count("/")])))
                if is_input or known.get(json.dumps(name)) != state:
                    what = "is an input" if is_input else "would be lost"
                    raise InputError(f"{path} {what}, as run_dir={self.dir} needs that place. Choose another folder.")

            def clear() -> None:
                for name in earlier:
                    (self.dir / name).unlink()

            try:
                yield clear
            finally:
                written = {json.dumps(name): state for name, state in self._files(outputs).items()}
                kept = {name: state for name, state in known.items() if (self.dir / json.loads(name)).exists()}
                with suppress(OSError):  # without the record, the files count as the user's
                    if kept | written != known:
                        write_json(self.manifest, kept | written)

    def _files(self, outputs: Sequence[Path]) -> dict[str, list[int]]:
        """The size and time of each file that is one of `outputs` or lies in one."""
        places = [path for output in outputs for path in self.dir.glob(output.relative_to(self.dir).as_posix())]
        files = (
            file for place in places for file in (place.rglob("*") if place.is_dir() else [place]) if not file.is_dir()
        )
        return {
            file.relative_to(self.dir).as_posix(): [(stat := file.lstat()).st_size, stat.st_mtime_ns] for file in files
        }

    def read_settings(self) -> dict[str, Any]:
        """The run's settings, as plain values of today's format."""
        if not self.config.is_file():
            raise InputError(f"resume={self.dir} is not a run folder: it has no {self.config.name}.")
        try:
            settings = read_yaml(self.config)
            return migrate_settings(settings, self._format(settings, self.config))
        except (AttributeError, LookupError, TypeError) as error:
            raise InputError(f"{self.config} does not hold a run's settings.") from error

    def write_config(self, config: TrainConfig) -> None:
        """Write every setting."""
        with replacing(self.config) as partial:
            partial.write_text(as_yaml({"format": FORMAT} | plain(config)), encoding="utf-8")

    def read_status(self) -> dict[str, Any]:
        """The job's `state`, and its `effective` settings as they would be written today."""
        status = read_json(self.status, dict[str, Any])
        if not {"state", "settings"} <= status.keys():
            raise InputError(f"{self.status} is not a job's status file.")
        found = self._format(status, self.status)
        if "detector" in status["settings"]:
            with suppress(InputError):  # the job's plug-in need not be installed where it is reported
                status["settings"] = effective(from_stored(TrainConfig, migrate_settings(status["settings"], found)))
        return status

    def write_status(self, config: TrainConfig, state: str, **details: Any) -> None:
        """Record how far the job has come."""
        write_json(self.status, {"format": FORMAT, "settings": effective(config), "state": state} | details)

    def read_run(self) -> Run:
        """A finished training run."""
        classes = read_json(self.classes, list[dict[str, Any]]) if self.classes.exists() else []
        score = read_json(self.status, dict)["score"]
        return Run(self.dir, read_json(self.metrics, dict[str, Any]), score=score, classes=classes)

    def read_results(self) -> dict[str, float]:
        """A finished run's scores and costs."""
        return read_json(self.metrics, dict[str, Any]) | read_json(self.cost, dict[str, Any])

    def jobs(self, pattern: str = "**") -> list["RunFolder"]:
        """The folders below that have a status, in the order of their numbers."""
        paths = sorted(self.dir.glob(f"{pattern}/{self.status.name}"), key=lambda p: [(len(x), x) for x in p.parts])
        return [RunFolder(path.parent) for path in paths]

    @staticmethod
    def _format(content: dict[str, Any], path: Path) -> int:
        if (found := content.pop("format", 1)) > FORMAT:
            raise InputError(f"{path} has format {found}, and this drone-ood reads up to {FORMAT}. Upgrade.")
        return int(found)
