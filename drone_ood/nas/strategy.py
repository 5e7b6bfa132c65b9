"""Search strategies: how an architecture learns beside the weights, and when it is final."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from drone_ood.errors import InputError
from drone_ood.models.detectors.base import Detector
from drone_ood.nas.genotype import Genotype
from drone_ood.nas.networks import SuperNet
from drone_ood.settings import SearchConfig


class SearchStrategy:
    """Owns the architecture's parameters within a detector. The training loop gives them gradients and Adam steps."""

    def __init__(self, model: Detector, config: SearchConfig) -> None:
        self.model, self.config = model, config

    def parameters(self) -> list[nn.Parameter]:
        """The architecture's parameters, which the weights' optimizer leaves alone."""
        raise NotImplementedError

    def open_parameters(self) -> list[nn.Parameter]:
        """The architecture's parameters that still learn. The search ends when there are none."""
        raise NotImplementedError

    def start(self) -> dict[str, float]:
        """Take up the model's present state, which may be a checkpoint's or another rank's. Returns values to log."""
        raise NotImplementedError

    def finish_epoch(self, epoch: int, is_last: bool, broadcast: Callable[[Any], Any]) -> dict[str, float]:
        """Revise the architecture, using `broadcast` to make the ranks agree. Returns values to log."""
        raise NotImplementedError

    def genotype(self) -> Genotype:
        """The present architecture."""
        raise NotImplementedError


class NASDO(SearchStrategy):
    """NAS-DO's Algorithm 1. After each epoch z is recovered afresh, and a node settles once it hardly moves."""

    def __init__(self, model: Detector, config: SearchConfig) -> None:
        super().__init__(model, config)
        if not isinstance(network := model.backbone.body, SuperNet):
            raise InputError("task=search needs backbone=supernet.")
        self.network, self.codes = network, dict(network.named_codes())

    def parameters(self) -> list[nn.Parameter]:
        return [code.b for code in self.codes.values()]

    def open_parameters(self) -> list[nn.Parameter]:
        return self._open

    def start(self) -> dict[str, float]:
        self._open = [code.b for code in self.codes.values() if not code.settled]
        values: dict[str, float] = {}
        for name, code in self.codes.items():
            code.read_support()
            values |= {f"search_z/{name}_{at}": z for at, z in enumerate(code.z.tolist())}
            values |= {f"search_choice/{name}_{side}": chosen for side, chosen in zip("ab", code.support, strict=True)}
        parts = self.network.extract(), self.model, self.model.backbone
        chosen, whole, backbone = (sum(parameter.numel() for parameter in part.parameters()) for part in parts)
        return values | {"search/open_nodes": len(self._open), "search/parameters": whole - backbone + chosen}

    def finish_epoch(self, epoch: int, is_last: bool, broadcast: Callable[[Any], Any]) -> dict[str, float]:
        changes = {}
        for name, code in self.codes.items():
            before = copy.deepcopy(code.state_dict())
            change = changes[f"search_change/{name}"] = 0.0 if code.settled else code.recover()
            settles = change <= self.config.tolerance and epoch + 1 >= (self.config.min_epochs or 0)
            # Nothing trains after the last epoch, so its choice stays the one that the weights were trained for.
            state = {key: value.cpu() for key, value in (before if is_last or settles else code.state_dict()).items()}
            code.load_state_dict(broadcast(state | {"settled": torch.tensor(settles)}))
        return changes | self.start()

    def genotype(self) -> Genotype:
        return self.network.genotype()


STRATEGIES: dict[str, type[SearchStrategy]] = {"nas_do": NASDO}
