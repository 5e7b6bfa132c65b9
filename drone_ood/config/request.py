"""One config, resolved once: defaults, then stored settings, then what was typed."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from drone_ood.config.commands import COMMANDS, matches
from drone_ood.config.composition import GROUPS, PARTS, PRESETS, Layer, compose, options, search_path
from drone_ood.config.effects import REMOVED, inert
from drone_ood.config.overrides import Overrides, parse_overrides
from drone_ood.config.registry import LOSS_WEIGHTS, load_plugins, signature
from drone_ood.config.schema import IMAGENET, MODEL_KEYS, PATH_KEYS, SHIPPED, Config, TrainConfig
from drone_ood.config.validation import UnknownKey, all_keys, nearest_key, validate
from drone_ood.errors import InputError
from drone_ood.nas.genotype import read_genotype
from drone_ood.settings import ADDRESS, CAMERA, WEIGHTLESS, flatten, plain, unflatten

log = logging.getLogger(__name__)


_VALIDATION_PERIOD = "trainer.check_val_every_n_epoch"
_AUTO_KEYS = "data.image_size", "data.crop", "trainer.max_epochs", _VALIDATION_PERIOD
"""The settings that may be `auto`."""
_SIZES = "width head.depth neck.depth"
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "benchmark": {"mode": "inference"},
    "export": {"format": "onnx"},
    "eval": {"corruptions": None},
}
"""Those of a command's schema that decide which other settings have an effect."""


def new_run_dir() -> str:
    """The default `run_dir`."""
    return f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"


def _absolute(key: str, path: object) -> str:
    is_name = (key, path) in (("ckpt", SHIPPED), ("init", SHIPPED), ("init", IMAGENET))
    is_name |= key == "source" and bool(ADDRESS.fullmatch(str(path)) or CAMERA.fullmatch(str(path)))
    return str(path) if is_name else os.path.abspath(os.path.expanduser(str(path)))


def from_stored[C: Config](schema: type[C], settings: Mapping[str, Any]) -> C:
    """The typed form of plain or dotted settings, less the sections that `schema` lacks or that have no effect."""
    load_plugins()
    flat = flatten(settings)
    if auto := [key for key in _AUTO_KEYS if flat.get(key) == "auto"]:
        flat = {key: value for key, value in flat.items() if key not in auto} | {"auto": [*flat.get("auto", ()), *auto]}
    flat = {key: value for key, value in flat.items() if key.partition(".")[0] in schema.__struct_fields__}
    for kind in ("head", "ood"):  # a weight that no file gives is the part's own default
        arguments = signature(kind, flat.get(f"{kind}.name"))
        flat |= {
            f"loss.{key}": arguments[key][1]
            for key in arguments.keys() & LOSS_WEIGHTS
            if flat.get(f"loss.{key}") is None
        }
    unused = " ".join(patterns for patterns, _ in inert(flat))
    flat = {key: value for key, value in flat.items() if not (matches(key, unused) and matches(key, REMOVED))}
    if "search" in flat.get("task", ""):
        flat["nas"] = flat.get("nas") or "nas_do"
        if flat.get("search.min_epochs") is None:
            flat["search.min_epochs"] = max(1, round(flat.get("trainer.max_epochs", 15) / 4))
    return validate(schema, unflatten(flat))


def with_chosen[C: Config](config: C, chosen: Mapping[str, Any]) -> C:
    """`config` with values for its `auto` keys. A run whose length is chosen is validated about eight times."""
    flat = flatten(plain(config)) | {"auto": ()} | dict(chosen)
    if "trainer.max_epochs" in chosen:
        epochs = flat["trainer.max_epochs"] = max(1, round(chosen["trainer.max_epochs"] * flat.get("stretch", 1)))
        flat |= {_VALIDATION_PERIOD: max(1, epochs // 8)} if _VALIDATION_PERIOD in config.auto else {}
    return from_stored(type(config), flat)


class Request:
    """What the user asked of a command. In a job of a `sweep`, a setting with no effect is dropped and not refused."""

    def __init__(self, command: str, given: Iterable[Overrides], sweep: bool = False, config_dirs: Sequence[str] = ()):
        self.name, self.command, self.sweep = command, COMMANDS[command], sweep
        self.typed, self.folders = parse_overrides(given), search_path(config_dirs)
        for part in PARTS:  # `mask.name=guided` is `mask=guided`, with all that its file sets
            if (
                part not in self.typed
                and str(self.typed.get(f"{part}.name")) in options(part, self.folders)
                and part != "backbone"
            ):
                self.typed[part] = self.typed.pop(f"{part}.name")
        self.choices = {group: self.typed.pop(group) for group in GROUPS if group in self.typed}
        if self.choices.get("task") == "retrain" and "nas" not in self.choices and self.typed.get("genotype"):
            method = read_genotype(_absolute("genotype", self.typed["genotype"])).method
            self.choices |= {} if method == "nas_do" else {"nas": method}
        if command != "train" and self.choices.get("logger") == "csv":  # files are all that the other commands write
            del self.choices["logger"]
        self.swept_values: dict[str, str] = {}
        """The `key=value` texts that set a job apart from the others of its sweep."""
        self.ignored: set[str] = set()
        self._kept: dict[str, Any] = {}

    @property
    def label(self) -> str:
        """The `swept_values` that have an effect."""
        return " ".join(text for key, text in self.swept_values.items() if key not in self.ignored)

    @cached_property
    def layers(self) -> list[Layer]:
        """The YAML files that the choices select."""
        choices = {"data": "visdrone"} | self.choices if self.name == "benchmark" else self.choices
        return compose(choices, self.folders, self.typed)

    @property
    def composed(self) -> dict[str, Any]:
        """The values of all `layers`."""
        return {key: value for layer in self.layers for key, value in layer.values.items()}

    @property
    def swept(self) -> list[str]:
        """The keys that the chosen experiment sweeps over."""
        keys = self.composed if self.choices.get("experiment") else ()
        return [
            key.removeprefix(prefix).lstrip("+") for key in keys if key.startswith(prefix := "hydra.sweeper.params.")
        ]

    def path(self, key: str) -> str | None:
        """A path that was typed, or that an experiment gives."""
        value = self.typed[key] if key in self.typed else self.composed.get(key) if self.choices else None
        value = SHIPPED if value is None and key == "ckpt" and self.name in ("predict", "export") else value
        return None if value is None or not self.command.takes(key) else _absolute(key, value)

    def resolve(self, stored: Mapping[str, Any] | None = None) -> Any:
        """The command's config. `stored` are the settings that it takes from a run or a model."""
        try:
            kept = {k: v for k, v in flatten(stored or {}).items() if v is not None or not matches(k, REMOVED)}
            self._kept = kept
            for key in [*self.choices, *self.typed]:
                self._check(key)
            if missing := [key for key in self.swept if key not in self.choices | self.typed]:
                raise InputError(
                    f"experiment={self.choices['experiment']} is a sweep. For one job, give {missing[0]}=."
                )
            for patterns, reason in list(inert(self._merge(kept))):
                for key in [key for key in self.choices | self.typed if matches(key, patterns)]:
                    self._no_effect(key, reason)
            return from_stored(self.command.schema, self._derive(self._merge(kept), kept))
        except UnknownKey as error:
            near = nearest_key(str(error), filter(self.command.takes, [*GROUPS, *all_keys(self.command.schema)]))
            hint = f"Did you mean {near}?" if near else "--help lists the settings."
            raise InputError(f"{error} is not a setting of {self.name}. {hint}") from None

    def _check(self, key: str) -> None:
        section = key.partition(".")[0]
        if section not in (*GROUPS, *self.command.schema.__struct_fields__, *TrainConfig.__struct_fields__):
            raise UnknownKey(key)
        if key in self.typed and key in ("trainer", "search", "data.scenes", "data.shifts", "backbone.cells"):
            raise InputError(f"{key} is a section. Set its keys, as in {key}.KEY=VALUE.")
        if not self.command.takes(key):
            self._no_effect(key, f"on {self.name}")

    def _no_effect(self, key: str, reason: str) -> None:
        value = self.choices[key] if key in self.choices else self.typed[key]
        if value is None or plain(value) == self._kept.get(f"{key}.name" if key in self.choices else key):
            return  # it says what holds anyway
        if not self.sweep:
            raise InputError(f"{key}={value} has no effect {reason}.")
        log.info("%s=%s has no effect %s, so this job leaves it out.", key, value, reason)
        self.ignored.add(key)
        self.typed.pop(key, None)

    def _merge(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        """Dotted settings. Only a command that trains, or a typed choice, needs the defaults under a stored model."""
        schema = self.command.schema
        own = _OWN_DEFAULTS.get(self.name, {})
        defaults = self.composed if not kept or self.choices or issubclass(schema, TrainConfig) else {}
        kept = dict(kept)
        if (
            "data.name" in kept and self.choices.get("data", kept["data.name"]) != kept["data.name"]
        ):  # the model's input size stays
            kept = {
                k: v
                for k, v in kept.items()
                if not matches(k, "data.* shift.*") or matches(k, "*.image_size *.tile *.bands *.contrast")
            }
        if "data.name" in kept:  # a stored dataset brings its own shifts, even if it has none
            defaults = {key: value for key, value in defaults.items() if not matches(key, "data.shifts.*")}
        replaced = self._replaced(kept) if kept and self.choices else ()
        flat = own | defaults | {key: value for key, value in kept.items() if key not in replaced}
        flat |= {"auto": [key for key in kept["auto"] if key not in self.typed]} if kept.get("auto") else {}
        if "data.image_size" in self.typed:
            flat["data.tile"] = None
        return flat | self.typed

    def _replaced(self, kept: Mapping[str, Any]) -> set[str]:
        """The stored keys that give way to a typed choice: those that its file sets, or a file that it picks."""
        replaced: set[str] = set()
        wanted = self.composed | self.typed
        for group, name in self.choices.items():
            if group == "data" or (group != "shift" and name == kept.get(f"{group}.name")):
                continue
            asked = [group]
            for picker in asked:  # it grows as the files pick further groups
                asked += {pick for layer in self.layers if layer.group == picker for pick in layer.picks} - {*asked}
            keys = {key for layer in self.layers if layer.group in asked for key in layer.values}
            if group == "recipe":  # it describes the whole network, also where it keeps a default
                keys |= {key for key in kept if key.partition(".")[0] in MODEL_KEYS}
            if (
                group == "size" and "resume" not in self.typed
            ):  # under init=, a size is a schedule for the stored network
                keys = {key for key in keys if key.partition(".")[0] not in MODEL_KEYS}
            keys -= {"width"} if group == "detector" else set()
            if group in PRESETS and not issubclass(self.command.schema, TrainConfig):
                keys = self._weightless(
                    group, {key for key in keys & kept.keys() & wanted.keys() if wanted[key] != kept[key]}
                )
            replaced |= keys
        return replaced

    def _weightless(self, group: str, changed: set[str]) -> set[str]:
        """A trained model can take only those of a preset's settings that change no weight. It keeps its own size."""
        changed = {key for key in changed if not matches(key, _SIZES)}
        taken = {key for key in changed if matches(key, WEIGHTLESS)}
        if structural := sorted(filter(self.command.takes, changed - taken)):
            raise InputError(f"{group}={self.choices[group]} describes a different network: see {structural[0]}.")
        if changed and not taken and group not in self.ignored:
            self._no_effect(group, f"on {self.name}, as it changes only training")
        return taken

    def _derive(self, flat: dict[str, Any], kept: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that follow from others."""
        flat = flat | {"run_dir": flat.get("run_dir") or new_run_dir()}
        flat |= {key: _absolute(key, flat[key]) for key in PATH_KEYS if flat.get(key) is not None}
        if self.name == "predict" and "detector.min_score" in self.typed:
            flat["min_score"] = flat["detector.min_score"]
        if flat.get("task") == "retrain":
            if flat.get("genotype") is None:
                raise InputError("task=retrain needs genotype=RUN/genotype.json, which task=search writes.")
            if kept.get("genotype") != flat["genotype"] or "genotype" not in (flat["backbone.name"], flat["head.name"]):
                genotype = read_genotype(flat["genotype"])
                if (flat.get("nas") or genotype.method) != genotype.method:
                    raise InputError(f"{flat['genotype']} was found by nas={genotype.method}, not nas={flat['nas']}.")
                flat = {key: value for key, value in flat.items() if not key.startswith(f"{genotype.part}.")}
                flat |= {f"{genotype.part}.name": "genotype", f"{genotype.part}.cells": plain(genotype)}
        if not flat.get("backbone.pretrained") and "backbone_rate" not in {**self.typed, **kept}:
            flat.pop("backbone_rate", None)  # a recipe slows only a backbone that has something to lose
        if "stretch" in flat:
            config = from_stored(TrainConfig, flat)
            applied = 1 if "trainer.max_epochs" in self.typed else kept.get("stretch", 1)
            if "stretch" not in self.typed and "stretch" in kept:
                applied = config.stretch
            if config.trainer.max_epochs > 0 and "trainer.max_epochs" not in config.auto:
                flat["trainer.max_epochs"] = max(1, round(config.trainer.max_epochs * config.stretch / applied))
        return flat
