"""What every command begins with: its messages, its config, and the stored model that it starts from."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from drone_ood.api.run_folder import RunFolder, as_yaml
from drone_ood.config.overrides import Overrides
from drone_ood.config.request import Request, from_stored, with_chosen
from drone_ood.config.schema import IMAGENET, MODEL_KEYS, STORED_KEYS, Config, TrainConfig
from drone_ood.config.validation import UnknownKey
from drone_ood.data.index import Index
from drone_ood.data.source import match_classes
from drone_ood.data.splits import Splits
from drone_ood.devices import choose_device
from drone_ood.errors import InputError, without_secrets
from drone_ood.inference.artifact import Artifact
from drone_ood.settings import flatten, plain
from drone_ood.training.auto import suitable_settings
from drone_ood.training.ranks import is_first_rank

log = logging.getLogger(__name__)

_SEEING = ("tile", "bands", "contrast")


Settings = Overrides | Request
"""A mapping, a `key=value` string, or several such strings."""


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_rank() or record.levelno >= logging.ERROR:
            print(self.format(record).encode(errors="backslashreplace").decode(), flush=True)


def show_messages() -> None:
    """Print this package's messages, from one rank only, unless the program has given its logger a handler."""
    if not (log := logging.getLogger("drone_ood")).handlers:
        log.handlers, log.propagate = [_Printer()], False
        log.setLevel(log.level or logging.INFO)


def as_request(command: str, settings: tuple[Settings, ...]) -> Request:
    """The arguments of one of the library's functions."""
    show_messages()
    return settings[0] if settings and isinstance(settings[0], Request) else Request(command, settings)  # type: ignore[arg-type]


def configure(request: Request) -> tuple[Any, Artifact | None]:
    """The config, and the model that `ckpt` or `init` names."""
    if place := request.path("resume"):
        folder = RunFolder(Path(place).parents[1] if place.endswith(".ckpt") else place)
        if request.sweep or request.path("run_dir") not in (None, str(folder.dir)):
            raise InputError("resume= carries on in the run's own folder, one run at a time. For a new run, use init=.")
        config = request.resolve(
            _checked(TrainConfig, folder.read_settings(), folder.config) | {"run_dir": str(folder.dir)}
        )
        if config.init in (None, IMAGENET) or folder.holds_run():
            return config, None
        return config, RunFolder.read_model(config.init)
    if (path := request.path("ckpt") or request.path("init") or IMAGENET) == IMAGENET:
        return request.resolve(), None
    artifact, keys = RunFolder.read_model(path), MODEL_KEYS if request.name == "train" else STORED_KEYS
    stored = _checked(Config, artifact.metadata.settings, artifact.path)
    artifact = replace(artifact, metadata=structs.replace(artifact.metadata, settings=stored))
    # Fine-tuning also keeps how the model sees an image, if it was given that.
    seeing = {"data": {key: stored["data"][key] for key in _SEEING if stored["data"][key] not in (None, "auto")}}
    return request.resolve((seeing if seeing["data"] else {}) | {key: stored[key] for key in keys}), artifact


def _checked(schema: type[Config], settings: dict[str, Any], origin: Path) -> dict[str, Any]:
    """Stored settings in full, so that no default of another model can fill a gap in them."""
    try:
        return plain(from_stored(schema, settings))
    except UnknownKey as error:
        raise InputError(f"{origin} has the setting {error}, which is not known.") from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def describe(request: Request) -> str:
    """The config that a request would run with, as YAML."""
    settings = plain(configure(request)[0])
    return as_yaml(settings | ({"source": without_secrets(settings["source"])} if settings.get("source") else {}))


def splits_for(artifact: Artifact, config: Config) -> tuple[Splits, torch.Tensor]:
    """The config's dataset as `artifact` is to be scored on it, and each of the model's labels in it, or -1."""
    names, stored, split = artifact.metadata.class_names, artifact.metadata.settings["data"], artifact.metadata.split
    # A model without a record of its split gets the hold-out of its own data again, even if that has moved.
    has_moved = split is None and not os.path.exists(stored["root"] or "")
    is_own_data = stored["name"] == config.data.name and (stored["root"] == config.data.root or has_moved)
    splits = Splits(config.data, config.shift, stored=split, scoring_only=not is_own_data)
    labels = match_classes(names, theirs := splits.source.class_names)
    if len(set(labels.values())) < len(theirs):
        raise InputError(
            f"{artifact.path} detects {', '.join(names)}, but data={config.data.name} has {', '.join(theirs)}."
        )
    return splits, torch.tensor([labels.get(label, -1) for label in range(len(names))])


def chosen_for[C: Config](config: C, splits: Splits, train: Index) -> C:
    """`config` with its `auto` settings chosen for these training images. `splits` takes them too."""
    if config.auto:
        config = with_chosen(
            config, chosen := suitable_settings(config.auto, train, config.data, choose_device(config.trainer))
        )
        flat, splits.data = flatten(plain(config)), config.data
        keys = [key for key in chosen if not (config.data.tile and key in ("data.image_size", "data.crop"))]
        if keys:
            log.info("For this data and device: %s", " ".join(f"{key}={flat[key]}" for key in keys))
    return config
