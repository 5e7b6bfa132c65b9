"""`metrics.csv`."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from drone_ood.files import replacing


class HistoryLogger(Logger):
    """A row for each call. Unlike Lightning's CSV logger, it keeps a resumed run's rows up to `last_step`."""

    name = "history"
    version = 0

    def __init__(self, path: Path, last_step: int = -1) -> None:
        self.path, self.columns = path, ["step"]
        self._rewrite([row for row in self._read() if None not in row.values() and int(row["step"]) <= last_step])

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The settings are in `config.yaml`."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        if row.keys() - self.columns:
            self._rewrite([*self._read(), row])
        else:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(row)

    def _read(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        with self.path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(name for row in rows for name in row)]))
        with replacing(self.path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(rows)
