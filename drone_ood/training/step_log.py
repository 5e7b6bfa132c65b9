"""The values of recent training steps, kept on the device until they are logged."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from drone_ood.errors import InputError
from drone_ood.structures import Record


class StepLog:
    """Reading a value waits for the device, so steps are read in bunches, and always before a checkpoint is written."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self._names: list[str] = []
        self._steps: list[tuple[Tensor, list[int]]] = []

    def __len__(self) -> int:
        return len(self._steps)

    @torch.no_grad()
    def add(self, values: Mapping[str, Tensor], images: list[int]) -> None:
        """Note one step's values, of which the first is the loss, and the images that it saw."""
        self._names = list(values)
        self._steps.append((torch.stack(list(values.values())), images))

    def means(self, reduce: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """The means since the last call, after `reduce` has averaged over ranks. A loss that is not finite raises."""
        if not self._steps:
            return {}
        steps, self._steps = self._steps, []
        table = reduce(torch.stack([values for values, _ in steps])).cpu()
        if len(broken := (~table[:, 0].isfinite()).nonzero()):
            batches = [steps[int(broken[0])][1]] * (dist.get_world_size() if dist.is_initialized() else 1)
            if len(batches) > 1:
                dist.all_gather_object(batches, batches[0])
            records = [self.records[image] for batch in batches for image in batch]
            names = ", ".join(
                record.name if hasattr(record.image, "shape") else str(record.image) for record in records
            )
            raise InputError(
                f"The loss is not finite on the batch of {names}. The last good checkpoint is untouched. "
                "Check those images and their labels, or lower optimizer.lr."
            )
        return dict(zip(self._names, table.mean(0).tolist(), strict=True))
