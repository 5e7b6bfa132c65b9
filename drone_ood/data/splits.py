"""Which images train a model, which choose its checkpoint, and which give its scores.

A checkpoint is chosen on the dataset's own validation split only when there is no shift. Under a shift it is chosen on
groups held out of the source domains' training images, so no target image takes part in either.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from msgspec import Struct

from drone_ood.data.catalog import SOURCES
from drone_ood.data.domains import CSV_ATTRIBUTE, Shift, choose_shift, with_domains
from drone_ood.data.holdout import guess_flights, hold_out, hold_out_ending, hold_out_groups, joined, touching
from drone_ood.data.images import image_digest
from drone_ood.data.index import Index
from drone_ood.data.problems import Problems
from drone_ood.data.similarity import Similarity, same_labels
from drone_ood.errors import InputError
from drone_ood.settings import DataConfig, ShiftConfig

log = logging.getLogger(__name__)


class StoredSplit(Struct, frozen=True):
    """Digests of the files that a model trained on and of those held out, separated by spaces.

    Content identifies an image, so the record holds when a dataset moves or grows, and it tells nothing of the names.
    """

    train: str = ""
    val: str = ""


class Splits:
    """The parts of a dataset, each read when it is first needed. With `need_images`, missing files are left out.

    Nothing that a `stored` split trained on is scored, and what it held out stays so. With `scoring_only`, a dataset
    that has no val split and none of those is scored whole.
    """

    def __init__(
        self,
        data: DataConfig,
        shift: ShiftConfig,
        need_images: bool = True,
        problems: Problems | None = None,
        stored: StoredSplit | None = None,
        scoring_only: bool = False,
    ) -> None:
        self.data, self.shift_config, self.source = data, shift, data.build(SOURCES, data.root)
        self.need_images, self.problems = need_images, problems or Problems()
        self.stored, self.scoring_only = stored or StoredSplit(), scoring_only
        self._read: dict[str, Index] = {}
        self._digest = cache(lambda file: file and image_digest(Path(file)))
        self.by_content = data.grouping == "content" and not self.source.has_official_splits
        wants_val = data.split == "val" or (self.by_content and data.holdout > 0)
        self.makes_val = wants_val and "val" not in self.source.splits
        self.is_labelled = data.split in self.source.splits or (self.makes_val and data.split == "val")

    def whole(self, split: str) -> Index:
        """A split before any shift. A dataset without `val` gives part of its `train` for it."""
        if not self.makes_val or split not in ("train", "val"):
            return self.own(split)
        return self.own("train").take(self._holdout[split == "val"])

    def _digests(self, index: Index) -> list[str]:
        files = index.columns["image"].tolist() if not self.source.has_official_splits else []
        return [self._digest(file) if isinstance(file, str) else "" for file in files] or [""] * len(index)

    def _among(self, index: Index, digests: str) -> np.ndarray:
        known = set(digests.split())
        return np.array([each in known for each in self._digests(index)] if known else [False] * len(index), bool)

    @cached_property
    def _holdout(self) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the images of the train split that stay in it, and of those that stand in for val."""
        index, ratio = self.own("train"), self.data.holdout
        names, trained = index.columns["name"].tolist(), self._among(index, self.stored.train)
        if (held := self._among(index, self.stored.val)).any() and (trained.any() or not self.scoring_only):
            log.info("The run's own %d held-out images stand in for val.", held.sum())
            is_known = self.scoring_only or (held | trained).all()
            return ~held if is_known else ~held & (trained | ~touching(Similarity(index), held)), held
        if self.scoring_only:
            return np.ones_like(held), np.ones_like(held)
        if self.by_content:
            held, unused, claim = hold_out(names, index.columns["group"], Similarity(index), ratio, trained)
        else:
            held, unused, claim = hold_out_groups(index.columns["group"], ratio), held, "that differ in name pattern"
            if not held.any():
                held, claim = hold_out_ending(names, ratio), "the last frames"
        if held.all() or not held.any() or not ratio:
            cause = "images that the model has not trained on" if trained.any() else "two photos or more"
            raise InputError(f"There is no val split. Making one needs {cause}, and data.holdout above 0.")
        log.info("There is no val split, so %d images of train are held out for it: %s.", held.sum(), claim)
        return ~held & ~unused, held

    def own(self, split: str) -> Index:
        """A split as the dataset has it."""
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
            self._read[split] = replace(index, decoding=self.data.decoding)
        return self._read[split]

    def _unseen(self, split: str) -> Index:
        """A split without the images that the stored model trained on."""
        index = self.whole(split)
        if split == "train" or not (seen := self._among(index, self.stored.train)).any():
            return index
        if seen.all():
            raise InputError(f"The model trained on every image of the {split} split. data.split=train scores those.")
        self.problems.note("was trained on, so it is not scored", index.columns["name"][seen])
        return index.take(~seen)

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

    @staticmethod
    def _within(index: Index, split: str, domains: tuple[str, ...]) -> Index:
        kept = index.take(np.isin(index.columns["domain"], domains))
        if not len(kept):
            raise InputError(f"No image of the {split} split is in {', '.join(domains)}.")
        return kept

    @cached_property
    def scored(self) -> Index:
        """The images that the reported scores come from."""
        index = self._with_domain(self._unseen(self.data.split))
        if self.shift is None:
            return index
        self._within(index, self.data.split, self.shift.target)
        return self._within(index, self.data.split, (*self.shift.source, *self.shift.target))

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

    def twins(self, split: str, overlaps: bool) -> dict[int, tuple[int, bool]]:
        """For each train image with a twin in the dataset's own `split`: the twin, and whether it is a mere copy."""
        train, other = self.own("train"), self.own(split)
        digests = {digest: at for at, digest in enumerate(self._digests(other)) if digest}
        found = {at: (digests[digest], True) for at, digest in enumerate(self._digests(train)) if digest in digests}
        if self.by_content and len(train) and len(other):
            similarity = Similarity(records := [*train, *other], overlaps)
            for first, second in similarity.crossing(np.arange(len(records)) < len(train)):
                is_copy = same_labels(records[first], records[second]) and similarity.are_copies(first, second)
                if is_copy or (overlaps and first not in found and similarity.share_content(first, second)):
                    found[first] = second - len(train), is_copy
        return found

    def _drop_copies(self, split: str) -> None:
        """Leave the copies of a split's images out of train. If val is a copy of all of it, make a val instead."""
        train, copies = self.own("train"), self.twins(split, overlaps=False)
        if len(copies) < len(train):
            self.problems.note(
                f"has a copy in {split}, so it is left out of training", train.columns["image"][[*copies]]
            )
            self._read["train"] = train.take(np.setdiff1d(range(len(train)), [*copies]))
        elif split == "val":
            log.warning("Every training image is also in val, such as %s, so that split is not used.", train[0].image)
            self.makes_val = True
        else:
            raise InputError(f"Every training image is also in the {split} split, such as {train[0].image}.")

    @cached_property
    def for_training(self) -> tuple[Index, Index | None]:
        """The images to train on, and those that choose the checkpoint. With none of those, the last one is kept."""
        if self.data.split == "train":
            raise InputError("data.split=train would score the model on its own training images.")
        for split in (split for split in self.source.splits if split != "train"):
            if split in ("val", self.data.split):
                self._drop_copies(split)
            elif self.by_content:
                with suppress(InputError):  # a split that cannot be read cannot be scored either
                    self._drop_copies(split)
        train = self._with_domain(self.whole("train"))
        if self.shift is None and (self.makes_val or "val" in self.source.splits):
            val = self.scored if self.data.split == "val" else self._unseen("val")
            if not val.object_count():
                raise InputError(f"The val split has no boxes to score. Its first image is {val[0].name}.")
            return train, val
        train = self._within(train, "train", self.shift.source) if self.shift else train
        groups, ratio = train.columns["group"], self.data.holdout if self.shift else 0
        if self.by_content and ratio:
            groups = joined(train.columns["name"].tolist(), groups, Similarity(train).groups())
        held = hold_out_groups(groups, ratio, self._among(train, self.stored.train))
        choice = f"{held.sum()} held-out ones choose the checkpoint" if held.any() else "the last checkpoint is kept"
        log.info("Training on %d images; %s.", len(train) - held.sum(), choice)
        return train.take(~held), train.take(held) if held.any() else None

    def held_out_names(self) -> dict[str, list[str]] | None:
        """The names of the training images and of the held-out ones, if any are held out."""
        train, val = self.for_training
        val = self.whole("val") if self.makes_val else val if self.shift else None
        return None if val is None else {"train": train.columns["name"].tolist(), "val": val.columns["name"].tolist()}

    def to_store(self) -> StoredSplit:
        """The record of this run's split, with all that earlier runs of the model trained on."""
        train = {*self.stored.train.split(), *self._digests(self.for_training[0])} - {""}
        return StoredSplit(
            " ".join(sorted(train)), " ".join(self._digests(self.whole("val")) if self.makes_val else ())
        )
