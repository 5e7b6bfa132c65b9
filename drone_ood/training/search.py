"""The LightningModules of NAS-DO: searching for a backbone (its Algorithm 1), and retraining what was found."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from drone_ood.data.module import DetectionData
from drone_ood.errors import InputError, require_count, require_number
from drone_ood.files import write_json
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.models.backbones.features import Backbone
from drone_ood.models.build import Settings, build_model
from drone_ood.models.detectors.base import Detector
from drone_ood.nas.genotype import Genotype
from drone_ood.nas.networks import SuperNet
from drone_ood.training.detect import DetectionTask


def _supernet(model: Detector) -> SuperNet | None:
    body = getattr(model.backbone, "body", None)
    return body if isinstance(body, SuperNet) else None


class SearchTask(DetectionTask):
    """One backward pass updates the weights and the architecture. After each epoch, z is recovered afresh.

    A node settles for good once its z moves by `search.tolerance` or less, and the search ends when all have.
    """

    keeps_latest = True

    def __init__(self, model: Detector, data: DetectionData, settings: Settings) -> None:
        super().__init__(model, data, settings)
        if (network := _supernet(model)) is None or self.decay:
            raise InputError("task=search needs backbone=supernet, and cannot average weights across architectures.")
        search = settings["search"]
        self.codes, self.genotype, self.extract = dict(network.named_codes()), network.genotype, network.extract
        self.tolerance = require_number(search["tolerance"], "search.tolerance")
        self.min_epochs = require_count(search["min_epochs"], "search.min_epochs", 0)
        self.rate = require_number(search["lr"], "search.lr")
        decay = require_number(search["weight_decay"], "search.weight_decay")
        self.adam = torch.optim.Adam(
            [code.b for code in self.codes.values()], self.rate, (0.5, 0.999), weight_decay=decay
        )
        self._open = set(self.codes)
        self._adam_state: dict[str, Any] | None = None

    def trained_parameters(self) -> list[nn.Parameter]:
        architecture = {code.b for code in self.codes.values()}
        return [parameter for parameter in self.parameters() if parameter not in architecture]

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._adam_state:  # loaded only now, when the parameters are on their device
            self.adam.load_state_dict(self._adam_state)
        self._open = {name for name, code in self.codes.items() if not code.settled}
        self.trainer.should_stop = not self._open
        for code in self.codes.values():  # the ranks have just taken the first one's buffers
            code.read_support()
        if self.global_step == 0:
            self._publish_choice({})

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        for name, code in self.codes.items():
            if name not in self._open:
                code.b.grad = None
            elif scaler and code.b.grad is not None:
                code.b.grad.div_(scaler.get_scale()).nan_to_num_(0, 0, 0)
        self.adam.param_groups[0]["lr"] = self.rate * self.rate_factor(self.global_step)
        self.adam.step()
        self.adam.zero_grad()

    def finish_epoch(self) -> None:
        super().finish_epoch()
        values = {}
        # Nothing trains after the last epoch, so its choice stays the one that the weights were trained for.
        trainer = self.trainer
        is_last = (
            trainer.should_stop
            or trainer.global_step == trainer.max_steps
            or self.current_epoch + 1 == trainer.max_epochs
        )
        for name, code in self.codes.items():
            before = copy.deepcopy(code.state_dict())
            change = code.recover() if name in self._open else 0.0
            settles = change <= self.tolerance and self.current_epoch + 1 >= self.min_epochs
            state = before if is_last or settles else code.state_dict()
            code.load_state_dict(
                trainer.strategy.broadcast(
                    {key: value.cpu() for key, value in state.items()} | {"settled": torch.tensor(settles)}
                )
            )
            values[f"search_change/{name}"] = change
        self._open = {name for name, code in self.codes.items() if not code.settled}
        self._publish_choice(values)
        trainer.should_stop |= not self._open
        if trainer.is_global_zero:
            write_json(Path(self.settings["run_dir"], "genotype.json"), self.genotype().plain())

    def _publish_choice(self, values: dict[str, float]) -> None:
        for name, code in self.codes.items():
            values |= {f"search_z/{name}_{at}": z for at, z in enumerate(code.z.tolist())}
            values |= {f"search_choice/{name}_{side}": chosen for side, chosen in zip("ab", code.support, strict=True)}
        self.publish(values | {"search/open_nodes": len(self._open), "search/parameters": self.chosen_parameters()})

    def chosen_parameters(self) -> int:
        """The size of the detector that the present choice would give."""
        parts = self.extract(), self.model, self.model.backbone
        chosen, whole, backbone = (sum(parameter.numel() for parameter in part.parameters()) for part in parts)
        return whole - backbone + chosen

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_save_checkpoint(content)
        content["architecture_optimizer"] = self.adam.state_dict()

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        self._adam_state = content["architecture_optimizer"]


class RetrainTask(DetectionTask):
    """Trains a detector whose backbone is a genotype."""

    @staticmethod
    def settings_for(settings: Settings) -> dict[str, Any]:
        """`settings` with the genotype file's content as the backbone, so that checkpoints need no other file."""
        if settings["genotype"] is None:
            raise InputError("task=retrain needs genotype=RUN/genotype.json, which task=search writes.")
        return {**settings, "backbone": {"name": "genotype", "cells": Genotype.read(settings["genotype"]).plain()}}

    @staticmethod
    def inherit(searched: Checkpoint, settings: Settings, classes: tuple[str, ...]) -> Detector:
        """A detector with the searched backbone's weights, and with all the others that fit it."""
        source, model = searched.build(), build_model(settings, len(classes), download=False)
        network = _supernet(source)
        if network is None or network.genotype().plain() != settings["backbone"]["cells"]:
            raise InputError(f"init={searched.path} is not the end of the search that found this genotype.")
        assert isinstance(source.backbone, Backbone)
        source.backbone.body = network.extract()
        own, alike = (
            model.state_dict(),
            all(searched.settings[key]["name"] == settings[key]["name"] for key in ("detector", "head")),
        )
        fresh = (() if classes == searched.classes else model.class_layers) + (() if alike else ("head.", "stages."))
        inherited = {
            name: value
            for name, value in source.state_dict().items()
            if name in own and value.shape == own[name].shape and not name.startswith(fresh)
        }
        model.load_state_dict(own | inherited)
        return model
