"""The LightningModule that searches for an architecture while it trains."""

from pathlib import Path
from typing import Any

from drone_ood.files import write_json
from drone_ood.nas.strategy import SearchStrategy
from drone_ood.settings import plain
from drone_ood.training.detect import DetectionTask
from drone_ood.training.optimizers import SideAdam


class SearchTask(DetectionTask):
    """One backward pass updates the weights and the architecture. The genotype is written after each epoch."""

    keeps_latest = True

    def __init__(self, *arguments: Any, search: SearchStrategy, genotype_file: Path) -> None:
        super().__init__(*arguments)
        self.search, self.genotype_file, config = search, genotype_file, search.config
        self.side_optimizers["architecture_optimizer"] = SideAdam(search.parameters(), config.lr, config.weight_decay)

    def on_train_start(self) -> None:
        super().on_train_start()
        values = self.search.start()
        self.trainer.should_stop = not self.search.open_parameters()
        if self.global_step == 0:
            self.publish(values)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        for parameter in set(self.search.parameters()) - set(self.search.open_parameters()):
            parameter.grad = None
        super().on_before_optimizer_step(optimizer)

    def finish_epoch(self) -> None:
        super().finish_epoch()
        trainer, epoch = self.trainer, self.current_epoch
        is_last = trainer.should_stop or trainer.global_step == trainer.max_steps or epoch + 1 == trainer.max_epochs
        self.publish(self.search.finish_epoch(epoch, is_last, trainer.strategy.broadcast))
        trainer.should_stop |= not self.search.open_parameters()
        if trainer.is_global_zero:
            write_json(self.genotype_file, plain(self.search.genotype()))
