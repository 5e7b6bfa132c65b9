"""One config, resolved once: defaults, then stored settings, then what was typed."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

from drone_ood.config.commands import COMMANDS, THRESHOLDS, matches
from drone_ood.config.composition import GROUPS, PRESETS, Layer, compose, search_path
from drone_ood.config.effects import REMOVED, inert
from drone_ood.config.overrides import Overrides, parse_overrides
from drone_ood.config.registry import INJECTED, load_plugins, signature
from drone_ood.config.schema import MODEL_KEYS, PATH_KEYS, Config, TrainConfig
from drone_ood.config.validation import UnknownKey, all_keys, nearest_key, validate
from drone_ood.errors import InputError
from drone_ood.nas.genotype import Genotype
from drone_ood.settings import flatten, plain, unflatten

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Config)


def new_run_dir() -> str:
    """The default `run_dir`."""
    return f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"


def from_stored(schema: type[C], settings: Mapping[str, Any]) -> C:
    """The typed form of plain or dotted settings, less the sections that `schema` lacks or that have no effect."""
    load_plugins()
    flat = {key: value for key, value in flatten(settings).items() if key.partition(".")[0] in schema.__struct_fields__}
    for kind in ("head", "ood"):  # a weight that no file gives is the part's own default
        arguments = signature(kind, flat.get(f"{kind}.name"))
        flat |= {
            f"loss.{key}": arguments[key][1]
            for key in arguments.keys() & INJECTED[1:]
            if flat.get(f"loss.{key}") is None
        }
    unused = " ".join(patterns for patterns, _ in inert(flat))
    flat = {key: value for key, value in flat.items() if not (matches(key, unused) and matches(key, REMOVED))}
    if "search" in flat.get("task", ""):
        flat["nas"] = flat.get("nas") or "nas_do"
        if flat.get("search.min_epochs") is None:
            flat["search.min_epochs"] = max(1, round(flat.get("trainer.max_epochs", 15) / 4))
    return validate(schema, unflatten(flat))


class Request:
    """What the user asked of a command. In a job of a `sweep`, a setting with no effect is dropped and not refused."""

    def __init__(self, command: str, given: Iterable[Overrides], sweep: bool = False, config_dirs: Sequence[str] = ()):
        self.name, self.command, self.sweep = command, COMMANDS[command], sweep
        self.typed, self.folders = parse_overrides(given), search_path(config_dirs)
        self.choices = {group: self.typed.pop(group) for group in GROUPS if group in self.typed}
        if command != "train" and self.choices.get("logger") == "csv":  # files are all that the other commands write
            del self.choices["logger"]
        self.swept_values: dict[str, str] = {}
        """The `key=value` texts that set a job apart from the others of its sweep."""
        self.ignored: set[str] = set()

    @property
    def label(self) -> str:
        """The `swept_values` that have an effect."""
        return " ".join(text for key, text in self.swept_values.items() if key not in self.ignored)

    @cached_property
    def layers(self) -> list[Layer]:
        """The YAML files that the choices select."""
        choices = {"data": "visdrone"} | self.choices if self.name == "benchmark" else self.choices
        return compose(choices, self.folders, {"init": self.typed.get("init")})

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
        return None if value is None or not self.command.takes(key) else os.path.abspath(os.path.expanduser(str(value)))

    def resolve(self, stored: Mapping[str, Any] | None = None) -> Any:
        """The command's config. `stored` are the settings that it takes from a run or a model."""
        try:
            kept = {k: v for k, v in flatten(stored or {}).items() if v is not None or not matches(k, REMOVED)}
            for key in [*self.choices, *self.typed]:
                self._check(key, kept)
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

    def _check(self, key: str, kept: Mapping[str, Any]) -> None:
        section = key.partition(".")[0]
        if section not in (*GROUPS, *self.command.schema.__struct_fields__, *TrainConfig.__struct_fields__):
            raise UnknownKey(key)
        if not self.command.takes(key) and self.choices.get(key, key) != kept.get(f"{key}.name"):
            self._no_effect(key, f"on {self.name}")

    def _no_effect(self, key: str, reason: str) -> None:
        value = self.choices[key] if key in self.choices else self.typed[key]
        if not self.sweep:
            raise InputError(f"{key}={value} has no effect {reason}.")
        log.info("%s=%s has no effect %s, so this job leaves it out.", key, value, reason)
        self.ignored.add(key)
        self.typed.pop(key, None)

    def _merge(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        """Dotted settings. Only a command that trains, or a typed choice, needs the defaults under a stored model."""
        schema = self.command.schema
        own = {"mode": "inference"} if self.name == "benchmark" else {}
        defaults = self.composed if not kept or self.choices or issubclass(schema, TrainConfig) else {}
        kept = dict(kept)
        if self.choices.get("data", kept.get("data.name")) != kept.get("data.name"):  # the model's input size stays
            kept = {
                k: v for k, v in kept.items() if not matches(k, "data.* shift.*") or matches(k, "*.image_size *.tile")
            }
        replaced = self._replaced(kept) if kept and self.choices else ()
        flat = own | defaults | {key: value for key, value in kept.items() if key not in replaced}
        if "data.image_size" in self.typed:
            flat["data.tile"] = None
        return flat | self.typed

    def _replaced(self, kept: Mapping[str, Any]) -> set[str]:
        """The stored keys that give way to a typed choice: those that its file sets, or a file that it picks."""
        replaced: set[str] = set()
        for group, name in self.choices.items():
            if group == "data" or (group != "shift" and name == kept.get(f"{group}.name")):
                continue
            asked = {group}
            for layer in reversed(self.layers * 2):
                asked |= set(layer.picks) if layer.group in asked else set()
            keys = {key for layer in self.layers if layer.group in asked for key in layer.values}
            if group == "size" and "seed" not in kept:  # under init=, a size is a schedule for the stored network
                keys = {key for key in keys if key.partition(".")[0] not in MODEL_KEYS}
            keys -= {"width"} if group == "detector" else set()
            if group in PRESETS and not issubclass(self.command.schema, TrainConfig):
                keys = self._thresholds(group, {key for key in keys & kept.keys() if self.composed[key] != kept[key]})
            replaced |= keys
        return replaced

    def _thresholds(self, group: str, changed: set[str]) -> set[str]:
        """A trained model can take only a preset's thresholds."""
        thresholds = {key for key in changed if matches(key, THRESHOLDS)}
        if structural := sorted(filter(self.command.takes, changed - thresholds)):
            raise InputError(f"{group}={self.choices[group]} describes a different network: see {structural[0]}.")
        if changed and not thresholds and group not in self.ignored:
            self._no_effect(group, f"on {self.name}, as it changes only training")
        return thresholds

    def _derive(self, flat: dict[str, Any], kept: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that follow from others."""
        flat = flat | {"run_dir": flat.get("run_dir") or new_run_dir()}
        flat |= {
            key: os.path.abspath(os.path.expanduser(str(flat[key]))) for key in PATH_KEYS if flat.get(key) is not None
        }
        if flat.get("min_score") is not None:
            flat["detector.min_score"] = flat["min_score"]
        if flat.get("task") == "retrain":
            if flat.get("genotype") is None:
                raise InputError("task=retrain needs genotype=RUN/genotype.json, which task=search writes.")
            if kept.get("genotype") != flat["genotype"] or flat["backbone.name"] != "genotype":
                flat = {key: value for key, value in flat.items() if not key.startswith("backbone.")}
                flat |= {"backbone.name": "genotype", "backbone.cells": plain(Genotype.read(flat["genotype"]))}
        if not flat.get("backbone.pretrained") and "backbone_rate" not in {**self.typed, **kept}:
            flat.pop("backbone_rate", None)  # a recipe slows only a backbone that has something to lose
        if "stretch" in flat:
            config = from_stored(TrainConfig, flat)
            applied = 1 if "trainer.max_epochs" in self.typed else kept.get("stretch", 1)
            if "stretch" not in self.typed and "stretch" in kept:
                applied = config.stretch
            if config.trainer.max_epochs > 0:
                flat["trainer.max_epochs"] = max(1, round(config.trainer.max_epochs * config.stretch / applied))
        return flat
