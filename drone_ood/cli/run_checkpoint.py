"""Running a checkpoint over a split, for `drone-ood eval`."""

from statistics import fmean
from typing import NamedTuple

from tqdm import tqdm

from drone_ood.cli.examples import draw_examples
from drone_ood.cli.launch import Job
from drone_ood.cli.stored import settings_with, source_for
from drone_ood.data.images import Fit
from drone_ood.data.loading import make_loader, scoring_order
from drone_ood.data.samples import Batches
from drone_ood.data.source import Source
from drone_ood.devices import allows_half, choose_device
from drone_ood.errors import require_count
from drone_ood.inference.checkpoint import Checkpoint
from drone_ood.inference.predictor import Predictor
from drone_ood.metrics.results import write_results
from drone_ood.reporting.plots import save_plots
from drone_ood.structures import Detections, Record


class SplitResult(NamedTuple):
    """What a checkpoint found in a split."""

    source: Source
    records: list[Record]
    labelled: bool
    found: dict[int, Detections]
    active: float


def run_checkpoint(job: Job) -> SplitResult:
    """Detect objects in the split, and write result files and example pictures."""
    checkpoint = Checkpoint.read(job.settings["ckpt"])
    settings = settings_with(checkpoint, job)
    data, trainer = settings["data"], settings["trainer"]
    source, fit, device = source_for(checkpoint, settings), Fit(data["image_size"]), choose_device(trainer)
    records = source.read(data["split"])
    predictor = Predictor(checkpoint.build(settings), device, allows_half(trainer["precision"]))
    order = scoring_order(records, fit, require_count(data["batch_size"], "data.batch_size"))
    limit = trainer["limit_val_batches"]
    order = order[: max(1, limit if isinstance(limit, int) else int(len(order) * limit))]

    found, active = {}, []
    batches = make_loader(Batches(records, fit), order, data["workers"], device)
    for batch in tqdm(batches, "Detecting", unit="batch", disable=not trainer["enable_progress_bar"]):
        for image, result in zip(batch.ids, predictor(batch), strict=True):
            found[image] = result.detections
            active.append(result.active)
    write_results(job.folder / "results", {records[image].name: found[image] for image in sorted(found)})
    save_plots(job.folder / "plots", draw_examples(predictor, records, fit, source.classes))
    return SplitResult(source, records, source.is_labelled(data["split"]), found, fmean(active))
