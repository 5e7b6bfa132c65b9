"""Domains, and a shift between them."""

import csv
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from drone_ood.data.images import IMAGE_SUFFIXES
from drone_ood.data.index import UNDEFINED, Index, domain_name
from drone_ood.data.problems import Problems
from drone_ood.errors import InputError
from drone_ood.files import read_text, with_commas
from drone_ood.settings import DataConfig, ShiftConfig

CSV_ATTRIBUTE = "domain"


def _image_key(text: str) -> str:
    path = " ".join(text.split()).lower().replace("\\", "/").removeprefix("./")
    return os.path.splitext(path)[0] if path.endswith(IMAGE_SUFFIXES) else path


def read_domains(path: Path) -> dict[str, str]:
    """An `image,domain` file. A header is optional, and with one the columns may come in any order."""
    reader = csv.reader(io.StringIO(with_commas(read_text(path))), skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from error
    headers = [[cell.strip().lower() for cell in row] for _, row in rows[:2]]
    skip = next((at + 1 for at, header in enumerate(headers) if {"image", "domain"} <= set(header)), 0)
    image, domain = (headers[skip - 1].index(name) for name in ("image", "domain")) if skip else (0, 1)
    domains: dict[str, str] = {}
    for line, row in rows[skip:]:
        if len(row) <= max(image, domain):
            raise InputError(f"{path}, line {line}: expected image,domain: {','.join(row)[:80]!r}")
        if domains.setdefault(_image_key(row[image]), domain_name(row[domain])) != domain_name(row[domain]):
            raise InputError(f"{path}, line {line}: {row[image]} was given another domain earlier.")
    return domains


def with_domains(index: Index, path: Path, problems: Problems) -> Index:
    """Add the file's domains as an attribute. An image is listed by its name, or by any ending of its path."""
    domains = read_domains(path)
    values = []
    for name, image in zip(index.columns["name"].tolist(), index.columns["image"].tolist(), strict=True):
        parts = _image_key(image if isinstance(image, str) and image else name).split("/")
        keys = [*("/".join(parts[at:]) for at in range(len(parts))), _image_key(name)]
        values.append(next((domains[key] for key in keys if key in domains), ""))
    if not any(values):
        raise InputError(f"{path} lists none of the images, such as {index.columns['name'][0]}.")
    problems.note(f"is not in {path}, so its domain is {UNDEFINED}", index.columns["name"][np.array(values) == ""])
    return index.with_attribute(CSV_ATTRIBUTE, [value or UNDEFINED for value in values])


@dataclass(frozen=True)
class Shift:
    """Train on the `source` values of an attribute, and test on its `target` values too."""

    attribute: str
    source: tuple[str, ...]
    target: tuple[str, ...]


def choose_shift(shift: ShiftConfig, data: DataConfig, indexes: list[Index]) -> Shift | None:
    """The shift that the settings name, or None. A preset's twin, `NAME_iid`, trains on its target domains."""
    name, presets = shift.name.removesuffix("_iid"), data.shifts
    if name != "none" and name not in presets:
        offered = ", ".join(presets) or "no presets"
        raise InputError(
            f"data={data.name} has no shift={name}. It has {offered}; or give shift.source and shift.target."
        )
    preset = presets.get(name, {})
    typed = {side: _names(getattr(shift, side)) for side in ("source", "target")}
    target = typed["target"] or _names(preset.get("target"))
    source = target if shift.name.endswith("_iid") else typed["source"] or _names(preset.get("source"))
    if not source and not target:
        return None
    if not source or not target:
        raise InputError("A shift needs both shift.source and shift.target.")
    if set(source) != set(target) and (shared := set(source) & set(target)):
        raise InputError(f"{', '.join(sorted(shared))} cannot be both a source and a target domain.")

    found: dict[str, set[str]] = {}
    for index in indexes:
        for attribute, values in index.attributes.items():
            found.setdefault(attribute, set()).update(np.unique(values).tolist())
    for attribute, known in presets.items():  # a small sample may lack a domain that the dataset has
        found.get(attribute, set()).update(_names(known["source"]), _names(known["target"]))
    for attribute in sorted(found, key=lambda attribute: (attribute != name, attribute != CSV_ATTRIBUTE)):
        if found[attribute] >= {*source, *target}:
            return Shift(attribute, source, target)
    offered = "; ".join(f"{attribute}: {', '.join(sorted(values))}" for attribute, values in found.items())
    raise InputError(
        f"No attribute has all of {', '.join((*source, *target))}. "
        + (f"The data has {offered}." if found else "Name each image's domain with data.domains=CSV.")
    )


def _names(value: Any) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(map(domain_name, value if isinstance(value, list) else [] if value is None else [value]))
    )
