"""From plain settings to a typed config, with errors that name the key."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from itertools import product
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec
from msgspec import inspect as types

from drone_ood.config.registry import LOSS_WEIGHTS, Signature, signature, tables
from drone_ood.errors import InputError
from drone_ood.settings import Section

_OTHERS_NAMES = {
    "conf": ("min_score", "detector.min_score"),
    "imgsz": ("data.image_size",),
    "epochs": ("trainer.max_epochs",),
    "batch": ("data.batch_size",),
    "lr0": ("optimizer.lr",),
    "iou": ("detector.nms_iou",),
    "max_det": ("detector.max_detections",),
    "model": ("ckpt", "init"),
    "device": ("trainer.devices",),
    "usual.mask_start": ("head.start",),
    "detector.rescue_iou": ("assigner.min_pos_iou",),
}


class UnknownKey(InputError):
    """A key that no schema or part has. The message is the key itself."""


def nearest_key(key: str, known: Iterable[str]) -> str | None:
    """The known key that was most likely meant, if any."""
    known = list(known)
    close = [name for name in _OTHERS_NAMES.get(key, ()) if name in known]
    close += [name for name in known if name.endswith((f".{key}", f"_{key}"))] + difflib.get_close_matches(
        key, known, 1
    )
    return next(iter(close), None)


def _section_type(hint: Any) -> type[Section] | None:
    return next((kind for kind in (hint, *get_args(hint)) if inspect.isclass(kind) and issubclass(kind, Section)), None)


def _fields(schema: type[msgspec.Struct]) -> Signature:
    return {
        field.name: (field.type, field.default) for field in msgspec.structs.fields(schema) if field.name != "options"
    }


def options_of(section: str, names: Iterable[str | None] | None = None) -> Signature:
    """The settings of the named parts of a section, or of all of its parts."""
    kind = section.rpartition(".")[2]
    parts = [signature(kind, name) for name in names or tables()[kind][0]] if kind in tables() else []
    injected = ("mask", *LOSS_WEIGHTS) if kind in ("head", "ood") else ()
    return {key: value for part in parts for key, value in part.items() if key not in injected}


def all_keys(schema: type[msgspec.Struct], prefix: str = "") -> list[str]:
    """Every dotted key that `schema` takes with some choice of parts."""
    keys = [prefix + name for name in (*_fields(schema), *options_of(prefix[:-1]))]
    sections = ((name, _section_type(hint)) for name, (hint, _) in _fields(schema).items())
    return keys + [key for name, kind in sections if kind for key in all_keys(kind, f"{prefix}{name}.")]


def validate[S: msgspec.Struct](schema: type[S], settings: Mapping[str, Any], prefix: str = "") -> S:
    """Check and convert. A part's options get its defaults, and those that are for its alternatives are dropped."""
    fields = _fields(schema)
    values: dict[str, Any] = {}
    for key, value in settings.items():
        if key in fields and (kind := _section_type(fields[key][0])) and isinstance(value, Mapping):
            values[key] = validate(kind, value, f"{prefix}{key}.")
        elif key in fields:
            values[key] = _convert(prefix + key, value, fields[key][0])
    section, others = prefix[:-1], {key: value for key, value in settings.items() if key not in fields}
    own = options_of(section, [values.get("name")])
    if section == "trainer" and others:
        from lightning import Trainer

        own = {key: (Any, None) for key in others if key in inspect.signature(Trainer).parameters}
    for key in others.keys() - own.keys() - options_of(section).keys():
        raise UnknownKey(prefix + key)
    if own:
        given = {key: others.get(key, default) for key, (_, default) in own.items()}
        values["options"] = {key: _convert(prefix + key, value, own[key][0]) for key, value in given.items()}
    try:
        return schema(**values)
    except TypeError as error:
        raise InputError(f"The settings{prefix and f' of {section}'} are incomplete: {error}.") from error


def _convert(key: str, value: Any, hint: Any) -> Any:
    if value is inspect.Parameter.empty:
        raise InputError(f"{key} needs a value.")
    # msgspec cannot take a union whose members each have constraints, so they are tried in turn.
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    forms = [(value, True), (value, False)] + [(str(value), True)] * (type(value) is int)  # a name may be all digits
    for (form, strict), kind in product(forms, kinds):
        try:
            return msgspec.convert(form, kind, strict=strict)
        except msgspec.ValidationError as error:
            cause = error
    expected = ", or ".join(filter(None, (_expected(types.type_info(kind)) for kind in kinds)))
    raise InputError(f"{key}={value} must be {expected}." if expected else f"{key}: {cause}.")


def _expected(kind: types.Type) -> str:
    match kind:
        case types.IntType() | types.FloatType():
            has_top = kind.le is not None and kind.le < 1e30
            bounds = f" from {kind.ge:g} to {kind.le:.10g}" if has_top else f" of {kind.ge or 0:g} or more"
            return f"a {'whole ' * isinstance(kind, types.IntType)}number{bounds * (kind.ge is not None)}"
        case types.BoolType():
            return "true or false"
        case types.StrType():
            return "written DAYS:HOURS:MINUTES:SECONDS" if kind.pattern else "text"
        case types.LiteralType():
            return " or ".join(map(str, kind.values))
        case types.TupleType():
            return f"a list of {len(kind.item_types)}, each {_expected(kind.item_types[0])}"
        case types.ListType() | types.VarTupleType():
            return f"a list, each {_expected(kind.item_type)}"
    return ""
