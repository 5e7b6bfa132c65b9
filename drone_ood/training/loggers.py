"""Where a run's numbers and pictures go. `metrics.csv` is always written."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image

from drone_ood.files import replacing
from drone_ood.metrics.errors import Judged
from drone_ood.settings import LoggerConfig
from drone_ood.training.history import HistoryLogger

log = logging.getLogger(__name__)


def wandb_mode() -> Any:
    """The user's own mode if it is to stay local. Otherwise online only with a login that works, so nothing prompts."""
    import wandb

    settings = wandb.Settings()
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    if settings.mode not in ("online", "shared"):
        return settings.mode
    try:
        return settings.mode if wandb.login(prompt=False, verify=True) else "offline"
    except wandb.Error as error:
        log.warning("W&B cannot be reached, so this run is offline: %s", error)
        return "offline"


def _wandb(config: LoggerConfig, folder: Path, settings: Mapping[str, Any]) -> Logger:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    place: dict[str, Any] = {"project": config.project, "entity": config.entity, "group": config.group}
    # The id stays in the folder, so a resumed run continues the same W&B run.
    if not (id_file := folder / "wandb" / "run-id").exists():
        with replacing(id_file) as partial:
            partial.write_text(secrets.token_hex(6))
    place |= {
        "id": id_file.read_text(),
        "mode": (mode := wandb_mode()),
        "resume": "allow" if mode == "online" else None,
    }
    run = wandb.init(dir=folder, name=config.run_name, config=dict(settings), **place)
    return WandbLogger(experiment=run)


@contextmanager
def open_loggers(
    config: LoggerConfig, folder: Path, history: HistoryLogger | None, settings: Mapping[str, Any]
) -> Iterator[list[Logger]]:
    """The run's loggers. W&B is shown the run's `settings`, and is closed with the job's true exit code.

    Only the first rank has a `history`, and the others log nothing.
    """
    if history is None:
        yield []
        return
    chosen: list[Logger] = [_wandb(config, folder, settings)] if config.name == "wandb" else []
    if config.name == "tensorboard":
        chosen = [TensorBoardLogger(folder, "tensorboard", "", default_hp_metric=False)]
    exit_code = 1
    try:
        yield [history, *chosen]
        exit_code = 0
    finally:
        for logger in chosen:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code)


def log_errors(
    loggers: list[Logger],
    table: list[dict[str, Any]],
    read_worst: Callable[[], list[tuple[Judged, np.ndarray]]],
    class_names: Sequence[str],
    step: int,
) -> None:
    """Send W&B the table by class, and the worst images with boxes that can be filtered by kind, class and score."""
    for logger in loggers:
        if isinstance(logger, WandbLogger) and table:
            logger.log_table("classes", list(table[0]), [list(row.values()) for row in table], step=step)
            if worst := read_worst():
                boxes = [_overlays(image, class_names) for image, _ in worst]
                captions = [image.record.name for image, _ in worst]
                logger.log_image("worst", [pixels for _, pixels in worst], step, boxes=boxes, caption=captions)


def _overlays(image: Judged, class_names: Sequence[str]) -> dict[str, Any]:
    truth = np.column_stack([image.record.boxes, np.ones(len(image.record.boxes)), image.record.labels])
    is_hit = image.objects >= 0
    kinds = {"truth": truth, "missed": truth[image.missed], "found": image.rows[is_hit], "false": image.rows[~is_hit]}

    def described(row: np.ndarray) -> dict[str, Any]:
        position = dict(
            zip(("minX", "minY", "maxX", "maxY"), (row[:4] / (image.record.size * 2)).tolist(), strict=True)
        )
        label = int(row[5])
        return {
            "position": position,
            "class_id": label,
            "box_caption": class_names[label],
            "scores": {"score": float(row[4])},
        }

    names = dict(enumerate(class_names))
    return {kind: {"box_data": list(map(described, rows)), "class_labels": names} for kind, rows in kinds.items()}


def log_results(loggers: list[Logger], scores: Mapping[str, float], pictures: Mapping[str, Path], step: int) -> None:
    """Send the plots, and make the best checkpoint's scores the run's summary."""
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            for name, path in pictures.items():
                logger.log_image(f"plots/{name}", [str(path)], step)
            logger.experiment.summary.update(dict(scores))
        elif isinstance(logger, TensorBoardLogger):
            for name, path in pictures.items():
                with Image.open(path) as image:
                    logger.experiment.add_image(name, np.array(image.convert("RGB")), step, dataformats="HWC")
            logger.finalize("success")
