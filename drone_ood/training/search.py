"""The LightningModule that searches for an architecture while it trains."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from drone_ood.files import write_json
from drone_ood.nas.strategy import SearchStrategy
from drone_ood.settings import plain
from drone_ood.training.detect import DetectionTask


class SearchTask(DetectionTask):
    """One backward pass updates the weights and the architecture. The genotype is written after each epoch."""

    keeps_latest = True

    def __init__(self, *arguments: Any, search: SearchStrategy, genotype_file: Path) -> None:
        super().__init__(*arguments)
        self.search, self.genotype_file, config = search, genotype_file, search.config
        self.adam = torch.optim.Adam(search.parameters(), config.lr, (0.5, 0.999), weight_decay=config.weight_decay)
        self._adam_state: dict[str, Any] | None = None

    def trained_parameters(self) -> list[nn.Parameter]:
        architecture = set(self.search.parameters())
        return [parameter for parameter in self.parameters() if parameter not in architecture]

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._adam_state:  # loaded only now, when the parameters are on their device
            self.adam.load_state_dict(self._adam_state)
        values = self.search.start()
        self.trainer.should_stop = not self.search.open_parameters()
        if self.global_step == 0:
            self.publish(values)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        scaler, learning = getattr(self.trainer.precision_plugin, "scaler", None), set(self.search.open_parameters())
        for parameter in self.search.parameters():
            if parameter not in learning:
                parameter.grad = None
            elif scaler and parameter.grad is not None:
                parameter.grad.div_(scaler.get_scale()).nan_to_num_(0, 0, 0)
        self.adam.param_groups[0]["lr"] = self.search.config.lr * self.lr_factor(self.global_step)
        self.adam.step()
        self.adam.zero_grad()

    def finish_epoch(self) -> None:
        super().finish_epoch()
        trainer, epoch = self.trainer, self.current_epoch
        is_last = trainer.should_stop or trainer.global_step == trainer.max_steps or epoch + 1 == trainer.max_epochs
        self.publish(self.search.finish_epoch(epoch, is_last, trainer.strategy.broadcast))
        trainer.should_stop |= not self.search.open_parameters()
        if trainer.is_global_zero:
            write_json(self.genotype_file, plain(self.search.genotype()))

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_save_checkpoint(content)
        content["architecture_optimizer"] = self.adam.state_dict()

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        self._adam_state = content["architecture_optimizer"]
