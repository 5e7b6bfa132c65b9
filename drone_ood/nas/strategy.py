"""Search strategies: how an architecture learns beside the weights, and when it is final."""

import copy
from collections.abc import Callable
from itertools import product
from typing import Any, cast

import torch
from torch import Tensor, nn

from drone_ood.errors import InputError
from drone_ood.models.detectors.base import Detector
from drone_ood.nas.genotype import TOWER_OPERATIONS, Genotype, Towers
from drone_ood.nas.networks import SuperNet
from drone_ood.nas.towers import FoundHead, MixedEdge, SuperHead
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

    def genotype(self) -> Genotype | Towers:
        """The present architecture."""
        raise NotImplementedError

    def size(self, searched: nn.Module, chosen: nn.Module) -> dict[str, float]:
        """The parameters of the detector that has the `chosen` part in place of the `searched` one."""
        whole, old, new = (sum(each.numel() for each in part.parameters()) for part in (self.model, searched, chosen))
        return {"search/parameters": whole - old + new}


class SparseCoding(SearchStrategy):
    """NAS-DO's Algorithm 1, which NAS-OoD shares. After each epoch z is recovered, and a node settles once it rests."""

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
        return values | {"search/open_nodes": len(self._open)} | self.size(self.network, self.network.extract())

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


class Darts(SearchStrategy):
    """NAS-FAD's first-order DARTS. Every operation runs until the end, when the strongest ones are kept."""

    def __init__(self, model: Detector, config: SearchConfig) -> None:
        super().__init__(model, config)
        if not isinstance(head := model.head, SuperHead):
            raise InputError("nas=nas_fad searches the head, so it takes no head= of yours.")
        self.head, self._before = head, dict[str, Tensor]()

    def parameters(self) -> list[nn.Parameter]:
        return [edge.logits for edge in self.head.modules() if isinstance(edge, MixedEdge)]

    def open_parameters(self) -> list[nn.Parameter]:
        return self.parameters()

    def _weights(self) -> dict[str, Tensor]:
        """Each node's `[edges, operations]` mixing weights."""
        nodes = {
            f"{tower}{at}": edges
            for tower in ("box", "class")
            for at, edges in enumerate(self.head.cells_of(tower)[0].nodes)
        }
        return {
            name: torch.stack([edge.logits.detach().softmax(0) for edge in cast("list[MixedEdge]", edges)])
            for name, edges in nodes.items()
        }

    def start(self) -> dict[str, float]:
        self._before, genotype = self._weights(), self.genotype()
        with torch.device("meta"):
            values = self.size(self.head, FoundHead(self.head.width, self.head.branches, cells=genotype))
        for tower, nodes in genotype.cells.items():
            for (node, edges), side in product(enumerate(nodes), (0, 1)):
                number = edges[side].input * len(TOWER_OPERATIONS) + TOWER_OPERATIONS.index(edges[side].operation)
                values[f"search_choice/{tower}{node}_{'ab'[side]}"] = number
        return values

    def finish_epoch(self, epoch: int, is_last: bool, broadcast: Callable[[Any], Any]) -> dict[str, float]:
        changes = {
            f"search_change/{name}": float((now - self._before[name]).norm()) for name, now in self._weights().items()
        }
        return changes | self.start()

    def genotype(self) -> Towers:
        return self.head.genotype()


STRATEGIES: dict[str, type[SearchStrategy]] = {"nas_do": SparseCoding, "nas_ood": SparseCoding, "nas_fad": Darts}
