"""Each command from the shell, start-up included. `DRONE_OOD_VISDRONE` names the folder of the large input."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import torch

from drone_ood.data.readers.visdrone import VisDrone


def commands(device: torch.device, folder: Path) -> dict[str, float]:
    """Seconds, once each. Small is one photo or a few generated scenes, and large is VisDrone."""
    if not (root := os.environ.get("DRONE_OOD_VISDRONE")):
        print("Skipped: it needs DRONE_OOD_VISDRONE.")
        return {}
    photo, visdrone, seconds = Path(VisDrone(root).read("val")[0].image), ["data=visdrone", f"data.root={root}"], {}
    scenes = ["data.scenes.train=8", "data.scenes.val=4"]
    with tempfile.TemporaryDirectory() as place:
        for name, settings in {
            "predict/small": [f"source={photo}"],
            "predict/large": [f"source={photo.parent}"],
            "inspect/small": scenes,
            "inspect/large": visdrone,
            "train/small": [*scenes, "trainer.max_epochs=1", "logger=csv"],
            "eval/small": [f"ckpt={place}/train/small"],
            "eval/large": ["ckpt=drone_fast", *visdrone],
            "export/small": [f"ckpt={place}/train/small"],
            "export/large": ["format=openvino", "precision=int8", f"source={photo.parent}"],
        }.items():
            start, command = perf_counter(), [sys.executable, "-m", "drone_ood", name.partition("/")[0], *settings]
            subprocess.run([*command, f"run_dir={place}/{name}"], capture_output=True, check=True)
            seconds[name] = perf_counter() - start
    return seconds
