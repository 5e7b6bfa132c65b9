"""Where a run's numbers and pictures go. `metrics.csv` is always written."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from PIL import Image
from requests.utils import get_netrc_auth

from drone_ood.errors import choose
from drone_ood.files import replacing
from drone_ood.training.history import HistoryLogger

Settings = Mapping[str, Any]


def wandb_mode() -> Any:
    """`WANDB_MODE` if it is set to stay local. Otherwise online only with a key at hand, so that nothing prompts."""
    asked = os.environ.get("WANDB_MODE", "online")
    if asked in ("offline", "dryrun", "disabled"):
        return asked
    keys = os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
    return asked if keys or get_netrc_auth(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")) else "offline"


def _wandb(folder: Path, settings: Settings) -> list[Logger]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    options = settings["logger"]
    place = {key: options[key] for key in ("project", "entity", "group")}
    # The id stays in the folder, so a resumed run continues the same W&B run.
    if not (id_file := folder / "wandb" / "run-id").exists():
        with replacing(id_file) as partial:
            partial.write_text(secrets.token_hex(6))
    place |= {"id": id_file.read_text(), "resume": "allow" if wandb_mode() == "online" else None}
    run = wandb.init(dir=folder, name=options["run_name"], mode=wandb_mode(), config=dict(settings), **place)
    return [WandbLogger(experiment=run)]


def _tensorboard(folder: Path, settings: Settings) -> list[Logger]:
    return [TensorBoardLogger(folder, "tensorboard", "", default_hp_metric=False)]


LOGGERS = {"wandb": _wandb, "tensorboard": _tensorboard, "csv": lambda folder, settings: []}


@contextmanager
def open_loggers(
    folder: Path, settings: Settings, sweep: str | None, label: str, last_step: int, is_first_rank: bool
) -> Iterator[list[Logger]]:
    """The run's loggers. W&B groups by `sweep`, names the run `label`, and closes it with the job's true exit code."""
    if not is_first_rank:
        yield []
        return
    defaults = {"group": sweep, "run_name": label or None}
    options = settings["logger"] | {key: settings["logger"].get(key) or value for key, value in defaults.items()}
    chosen = choose(LOGGERS, options["name"], "logger")(folder, {**settings, "logger": options})
    exit_code = 1
    try:
        yield [HistoryLogger(folder / "metrics.csv", last_step), *chosen]
        exit_code = 0
    finally:
        for logger in chosen:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code)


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
