"""Which images train a model, which choose its checkpoint, and which give its scores.

A checkpoint is chosen on the dataset's own validation split only when there is no shift. Under a shift it is chosen on
groups held out of the source domains' training images, so no target image takes part in either.
"""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from drone_ood.data.catalog import SOURCES
from drone_ood.data.domains import CSV_ATTRIBUTE, Shift, choose_shift, with_domains
from drone_ood.data.holdout import guess_flights, hold_out_ending, hold_out_groups
from drone_ood.data.index import Index
from drone_ood.data.problems import Problems
from drone_ood.errors import InputError
from drone_ood.settings import DataConfig, ShiftConfig

log = logging.getLogger(__name__)


class Splits:
    """The parts of a dataset, each read when it is first needed. With `need_images`, missing files are left out."""

    def __init__(
        self, data: DataConfig, shift: ShiftConfig, need_images: bool = True, problems: Problems | None = None
    ) -> None:
        self.data, self.shift_config, self.source = data, shift, data.build(SOURCES, data.root)
        self.need_images, self.problems = need_images, problems or Problems()
        self._read: dict[str, Index] = {}
        self.makes_val = self.data.split == "val" and "val" not in self.source.splits
        self.is_labelled = self.makes_val or self.data.split in self.source.splits

    def whole(self, split: str) -> Index:
        """A split before any shift. A dataset without `val` gives part of its `train` for it."""
        if not self.makes_val or split not in ("train", "val"):
            return self._own(split)
        return self._own("train").take(self._made_val if split == "val" else ~self._made_val)

    @cached_property
    def _made_val(self) -> np.ndarray:
        index = self._own("train")
        held, kind = hold_out_groups(index.columns["group"], self.data.holdout), "whole flights"
        if not held.any():
            held, kind = hold_out_ending(index.columns["name"].tolist(), self.data.holdout), "the last frames"
        if held.all() or not self.data.holdout:
            raise InputError("There is no val split. Making one needs two photos or more, and data.holdout above 0.")
        log.info("There is no val split, so %d images of train are held out for it: %s.", held.sum(), kind)
        return held

    def _own(self, split: str) -> Index:
        if split not in self._read:
            index = self.source.read(split, self.problems)
            if not len(index) and not self.problems.collected:
                raise InputError(f"The {split} split of data.root={self.data.root} lists no images.")
            if self.need_images and index.columns["image"].dtype != object:
                missing = index.columns["image"] == ""
                if missing.all():
                    raise InputError(f"data.root={self.data.root} has no {split} images, such as {index[0].name}.")
                self.problems.note("has no image file, so it is left out", index.columns["name"][missing])
                index = index.take(~missing)
            if not any(index.columns["group"]):
                index = index.with_column("group", guess_flights(index.columns["name"].tolist()))
            if self.data.domains is not None and len(index):
                index = with_domains(index, Path(self.data.domains), self.problems)
            self._read[split] = index
        return self._read[split]

    @cached_property
    def shift(self) -> Shift | None:
        """The shift in force. The train split is read for it only if the scored one lacks a domain that it names."""
        try:
            return choose_shift(self.shift_config, self.data, [self.whole(self.data.split)])
        except InputError:
            if "train" not in self.source.splits:
                raise
        return choose_shift(self.shift_config, self.data, [self.whole(self.data.split), self.whole("train")])

    def _with_domain(self, index: Index) -> Index:
        """Set each image's domain, from the shift's attribute, the user's file or the dataset's first attribute."""
        attributes = index.attributes
        attribute = self.shift.attribute if self.shift else CSV_ATTRIBUTE if CSV_ATTRIBUTE in attributes else None
        return index.with_column(
            "domain", attributes.get(attribute or next(iter(attributes), ""), index.columns["domain"])
        )

    def _within(self, split: str, domains: tuple[str, ...]) -> Index:
        index = self._with_domain(self.whole(split))
        kept = index.take(np.isin(index.columns["domain"], domains))
        if not len(kept):
            raise InputError(f"No image of the {split} split is in {', '.join(domains)}.")
        return kept

    @cached_property
    def scored(self) -> Index:
        """The images that the reported scores come from."""
        if self.shift is None:
            return self._with_domain(self.whole(self.data.split))
        self._within(self.data.split, self.shift.target)
        return self._within(self.data.split, (*self.shift.source, *self.shift.target))

    @cached_property
    def subsets(self) -> dict[str, np.ndarray]:
        """The positions in `scored` whose scores repeat under each prefix."""
        if self.shift is None and self.data.domains is None:
            return {}
        domains = self.scored.columns["domain"]
        sides = {"iid": self.shift.source, "ood": self.shift.target} if self.shift else {}
        parts = sides | {f"domain/{name}": (name,) for name in np.unique(domains)}
        return {
            prefix: found for prefix, names in parts.items() if len(found := np.flatnonzero(np.isin(domains, names)))
        }

    @cached_property
    def for_training(self) -> tuple[Index, Index | None]:
        """The images to train on, and those that choose the checkpoint. With none of those, the last one is kept."""
        if self.data.split == "train":
            raise InputError("data.split=train would score the model on its own training images.")
        train = self._within("train", self.shift.source) if self.shift else self._with_domain(self.whole("train"))
        train = self._apart(train, self.whole(self.data.split))
        if self.shift is None and (self.makes_val or "val" in self.source.splits):
            chooser = self.scored if self.data.split == "val" else self.whole("val")
            if not chooser.object_count():
                raise InputError(f"The val split has no boxes to score. Its first image is {chooser[0].name}.")
            return self._apart(train, chooser), chooser
        held = hold_out_groups(train.columns["group"], self.data.holdout if self.shift else 0)
        choice = f"{held.sum()} held-out ones choose the checkpoint" if held.any() else "the last checkpoint is kept"
        log.info("Training on %d images; %s.", len(train) - held.sum(), choice)
        return train.take(~held), train.take(held) if held.any() else None

    def _apart(self, train: Index, other: Index) -> Index:
        """`train` without the files that `other` has too."""
        files = train.columns["image"]
        if files.dtype == object:
            return train
        shared = np.isin(files, other.columns["image"]) & (files != "")
        if shared.all():
            raise InputError(f"Every training image is also one that gets scored, such as {files[0]}.")
        self.problems.note("is also in a scored split, so it is left out of training", files[shared])
        return train.take(~shared)
