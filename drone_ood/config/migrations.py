"""Bringing what earlier releases stored up to date. Nothing else knows of earlier formats."""

import copy
from typing import Any

from drone_ood.inference.artifact import ENTRY, FORMAT

_ASSIGNERS_1: dict[str, dict[str, Any]] = {
    "gfl": {"name": "atss"},
    "fsaf": {"name": "center_region"},
    "retinanet": {"name": "max_iou", "neg_iou": 0.4, "pos_iou": 0.5, "min_pos_iou": 0.0},
}


def migrate_settings(stored: dict[str, Any], found: int) -> dict[str, Any]:
    """Plain settings of the format `found`, in today's. Sections that no schema has any more are simply never read."""
    settings = copy.deepcopy(stored)
    if found < 2:
        detector, data, ood = settings["detector"], settings["data"], settings.get("ood", {})
        rpn = {"name": "max_iou", "neg_iou": 0.3, "pos_iou": 0.7, "min_pos_iou": detector.pop("rescue_iou", 0.3)}
        settings["assigner"] = _ASSIGNERS_1.get(detector["name"], rpn)
        ood.update({key.replace("_share", "_ratio"): ood.pop(key) for key in list(ood) if key.endswith("_share")})
        data.pop("paper", None)
        data["image_size"] = data["image_size"] or [1333, 800]  # tiles needed none
        is_own = data["name"] in ("coco", "yolo")  # only those were held out by names, or could have 16 bits
        data.update(grouping="names" if is_own else "content", contrast=[0, 2**16] if is_own else "auto")
        for key, usual in {"candidates": 3000, "max_detections": 500}.items():  # now where limits start, and no cap
            detector[key] = None if detector.get(key) == usual else detector.get(key)
        if not settings["backbone"].get("pretrained"):  # the rate applied to no other backbone
            settings["backbone_rate"] = 1.0
    settings["data"].pop("url", None)  # a stranger's file must not decide what is fetched
    return settings


def migrate_entries(entries: dict[str, Any]) -> None:
    """Update the entries of a checkpoint or an export in place."""
    about = entries[ENTRY]
    about.update(settings=migrate_settings(about["settings"], about["format"]), format=FORMAT)
