"""`drone_ood.train`."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from lightning import Callback
from msgspec.structs import replace

from drone_ood.api.fitting import fit
from drone_ood.api.run_folder import Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure
from drone_ood.api.sweeps import run_in_sweep
from drone_ood.config.request import from_stored
from drone_ood.config.schema import TrainConfig
from drone_ood.errors import InputError
from drone_ood.inference.artifact import Artifact
from drone_ood.nas.genotype import read_genotype
from drone_ood.reporting.runs import SHUT_RECALL
from drone_ood.settings import plain
from drone_ood.training.ranks import is_first_rank, needs_spawning, spawn


def train(*settings: Settings, callbacks: Sequence[Callback] = ()) -> Run:
    """Train a detector, score it and draw what it does. The settings are the command's.

    The Lightning `callbacks` can monitor any score or loss, such as `coco/AP`.
    """
    request = as_request("train", settings)
    config, start = configure(request)
    if request.sweep:
        return run_in_sweep(config, request.label, partial(_train, start=start, callbacks=callbacks))
    folder = RunFolder(config.run_dir)
    if is_new := config.resume is None and is_first_rank():
        folder.refuse_used()
    with folder.occupied() if is_first_rank() else nullcontext():
        if is_new:
            folder.write_config(config)
        try:
            return _train(config, start, callbacks)
        except InputError:
            if is_new and set(folder.dir.iterdir()) <= {folder.config, folder.lock}:
                folder.config.unlink()
            raise


def _train(config: TrainConfig, start: Artifact | None, callbacks: Sequence[Callback]) -> Run:
    folder, stage = RunFolder(config.run_dir), config
    if config.task == "search_retrain":
        if not folder.search.plots.is_dir():
            _fit(search := _search_stage(config, folder.search), search, start, callbacks)
        stage = _retraining_stage(config, folder.search)
        if config.search and config.search.inherit and not config.shift.name.endswith("_iid"):
            start = folder.read_model(folder.search.last)
    score = _fit(stage, config, start, callbacks)
    if not is_first_rank():
        return Run(folder.dir)
    is_shut = folder.read_results().get("mask/recall", 1) < SHUT_RECALL
    folder.write_status(config, "finished", score=score, **({"failure": "the masks are shut"} if is_shut else {}))
    return folder.read_run()


def _search_stage(config: TrainConfig, folder: RunFolder) -> TrainConfig:
    """The search runs on the shifted split even for a no-shift twin, as the paper's does."""
    assert config.search is not None
    name = config.logger.run_name and f"{config.logger.run_name} search"
    return replace(
        config,
        task="search",
        run_dir=str(folder.dir),
        optimizer=config.search.optimizer or config.optimizer,
        average=0.0,
        shift=replace(config.shift, name=config.shift.name.removesuffix("_iid")),
        logger=replace(config.logger, run_name=name),
    )


def _retraining_stage(config: TrainConfig, search: RunFolder) -> TrainConfig:
    """A no-shift twin takes the architecture alone from the search, which saw other domains."""
    genotype, settings = read_genotype(search.genotype), plain(config)
    settings |= {
        "task": "retrain",
        "genotype": str(search.genotype),
        genotype.part: {"name": "genotype", "cells": plain(genotype)},
    }
    if config.ood.name == "novel_domain":
        settings["ood"] = {"name": "erm"} if config.shift.name.endswith("_iid") else settings["ood"] | {"learns": False}
    return from_stored(TrainConfig, settings)


def _fit(
    config: TrainConfig, saved: TrainConfig, start: Artifact | None, callbacks: Sequence[Callback]
) -> float | None:
    arguments = config, saved, start, callbacks
    return spawn(fit, config.trainer, *arguments) if needs_spawning(config.trainer) else fit(*arguments)
