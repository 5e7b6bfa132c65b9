"""Settings that can have no effect, given the others."""

from collections.abc import Iterator, Mapping
from typing import Any

from drone_ood.config.commands import DEVICE, NETWORK
from drone_ood.config.registry import signature, tables
from drone_ood.config.schema import DATASET_FORMATS
from drone_ood.config.validation import options_of

REMOVED = "mask mask.* loss.alpha loss.beta loss.lambda_* nas search search.*"
"""What a config leaves out when it has no effect, so that equal runs have equal configs."""
_NOT_TIMED = (
    "steps optimizer* ood* loss* assigner* average compile backbone_rate mask.weight mask.spread data.batch_size "
    "data.crop data.augment data.repeats data.workers trainer.[lcvogs]* trainer.accumulate* trainer.num_*"
)


def inert(flat: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Patterns of the keys that make no difference under these dotted settings, each with the reason."""
    names = {kind: flat.get(f"{kind}.name") for kind in tables() if kind in ("head", "loss") or f"{kind}.name" in flat}
    task, head = flat.get("task", "detect"), f"with head={names['head']}"
    for kind, name in names.items():
        others = options_of(kind).keys() - options_of(kind, [name]).keys()
        yield " ".join(f"{kind}.{key} {kind}.{key}.*" for key in others), f"with {kind}={name}"
    takes = {key for kind in names.keys() & {"head", "ood"} for key in signature(kind, names[kind])}
    context_read = flat.get("head.norm", "ce_gn") == "ce_gn" or flat.get("head.residual", "global") == "global"
    policy, strides = tables()["mask"][0].get(names.get("mask") or ""), flat.get("neck.strides")
    has_towers = flat.get("nas") == "nas_fad"
    form = flat.get("format")
    for patterns, reason, holds in [
        ("mask mask.*", head, "mask" not in takes),
        *((f"loss.{key}", head, key not in takes) for key in ("alpha", "beta")),
        ("loss.alpha", f"with mask={names.get('mask')}", not getattr(policy, "straight_through", True)),
        *((f"loss.{key}", f"with ood={names.get('ood')}", key not in takes) for key in ("lambda_ctx", "lambda_p")),
        ("head.context", "with this norm and residual", names["head"] == "ceasc" and not context_read),
        ("neck.extras", "without a stride past 32", isinstance(strides, list) and 64 not in strides),
        ("backbone.freeze_*", "without pretrained weights", not flat.get("backbone.pretrained")),
        ("data.crop data.image_size", "with data.tile", flat.get("data.tile")),
        ("search search.*", f"with task={task}", "search" not in task),
        ("nas", f"with task={task}", task == "detect"),
        ("search.tolerance search.inherit", "with nas=nas_fad", flat.get("nas") == "nas_fad"),
        ("search.inherit", "with task=search, which has no second stage", task == "search"),
        ("search.optimizer*", "with task=search, which uses optimizer", task == "search"),
        ("average", "with task=search, as the architecture changes", task == "search"),
        ("genotype", "without task=retrain", task != "retrain"),
        (
            "backbone backbone.*",
            "with task=retrain, whose genotype is the backbone",
            task == "retrain" and not has_towers,
        ),
        ("head head.*", "with task=retrain, whose genotype is the head", task == "retrain" and has_towers),
        ("init", "without pretrained weights", flat.get("init") == "imagenet" and not flat.get("backbone.pretrained")),
        ("init head.start backbone.pretrained backbone.freeze_*", "with resume=", flat.get("resume")),
        ("patience", "without validation", flat.get("trainer.limit_val_batches") == 0),
        ("logger.[!n]*", "without logger=wandb", flat.get("logger.name") != "wandb"),
        ("seed", "without corruptions=", not flat.get("corruptions", True)),
        ("subset", "with ckpt=", flat.get("ckpt")),
        (
            f"{NETWORK} {DEVICE} data.image_size data.tile data.batch_size corruptions",
            "on result files",
            flat.get("predictions"),
        ),
        ("detector.min_score", "with min_score=", flat.get("min_score") is not None),
        (
            "save_images",
            "unless save= names a dataset",
            not any(name in str(flat.get("save")) for name in DATASET_FORMATS),
        ),
        ("masks", "with annotate=false", flat.get("annotate") is False),
        ("shape", f"with format={form}", form in ("onnx", "weights")),
        ("budget", "without a fixed shape", form != "onnx_fixed" and not flat.get("shape")),
        ("precision batch resize nms", "with format=weights", form == "weights"),
        ("source data.root", "with precision=fp32", form and flat.get("precision", "fp32") == "fp32"),
        ("data.root", "with source=", form and flat.get("source")),
        (
            "batch images seconds backbone.auto_contrast backbone.norm_adaptation",
            "with mode=train",
            flat.get("mode") == "train",
        ),
        (_NOT_TIMED, "on inference; images in a call are batch=", flat.get("mode") == "inference"),
        ("data.root data.split shift*", "without ckpt=", flat.get("mode") == "inference" and not flat.get("ckpt")),
    ]:
        if holds:
            yield patterns, reason
