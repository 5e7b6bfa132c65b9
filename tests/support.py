"""Small models, batches and datasets for the tests."""

import json
import os
import subprocess
import sys
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.subjects import config
from drone_ood.api.run_folder import RunFolder
from drone_ood.cli.main import main
from drone_ood.config.request import from_stored
from drone_ood.config.schema import Config
from drone_ood.data.readers.demo import DemoScenes, draw_scene
from drone_ood.data.splits import Splits
from drone_ood.models.assigners.base import Priors
from drone_ood.models.build import build_model
from drone_ood.models.detectors.anchors import Anchors
from drone_ood.structures import Batch, Targets

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

QUICK = (
    "data.scenes.train=8",
    "data.scenes.val=4",
    "width=32",
    "trainer.max_epochs=1",
    "logger=csv",
    "trainer.enable_progress_bar=false",
)
OPEN = "head.start=0.5"
"""Lets a barely trained sparse model detect something."""


def run(*arguments):
    """Run the `drone-ood` command in this process."""
    with mock.patch.object(sys, "argv", ["drone-ood", *map(str, arguments)]):
        main()


def refusal(*arguments):
    """The message with which the command refuses these arguments."""
    with pytest.raises(SystemExit) as stop:
        run(*arguments)
    assert isinstance(stop.value.code, str) and "Traceback" not in stop.value.code
    return stop.value.code


def peak_megabytes(*arguments):
    """The most memory that the command takes, in a process of its own. Its `ru_maxrss` would include ours."""
    script = "from drone_ood.cli.main import main; main(); print(open('/proc/self/status').read())"
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return int(done.stdout.partition(b"VmHWM:")[2].split()[0]) / 1e3


def splits_of(*overrides, **options):
    chosen = config(*overrides)
    return Splits(chosen.data, chosen.shift, **options)


def rebuild(path):
    """A stored model, as it was trained."""
    artifact = RunFolder.read_model(path)
    return artifact.build(from_stored(Config, artifact.metadata.settings))


def priors_of(layout, strides):
    return Priors(layout, torch.as_tensor(strides, device=layout.device).float(), Anchors([8.0], [1.0]))


def read_json(path):
    return json.loads(path.read_text())


def randomise(module):
    """Move every bias, norm and statistic off its initial value, so that no term can be dropped unnoticed."""
    with torch.no_grad():
        for name, value in module.state_dict().items():
            if value.ndim == 1 and value.is_floating_point():
                value += torch.rand_like(value) * 0.3 if name.endswith("var") else torch.randn_like(value) * 0.1
    return module


def small_model(*overrides, num_classes=3):
    return randomise(build_model(config("backbone=tiny", "width=32", *overrides), num_classes, download=False))


def random_targets(counts, size, num_classes=3, largest=60):
    total = sum(counts)
    sides = 2 + torch.rand(total, 2) * (torch.tensor(size).clamp(max=largest) - 2)
    corners = torch.rand(total, 2) * (torch.tensor(size) - sides)
    batch_idx = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    boxes = torch.cat([corners, corners + sides], 1)
    return Targets(boxes, torch.randint(num_classes, (total,)), batch_idx, boxes[:0], batch_idx[:0])


def random_batch(counts=(3, 5), size=(96, 64)):
    images = torch.randint(256, (len(counts), size[1], size[0], 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    sizes = torch.tensor([size] * len(counts)).float()
    return Batch(images, sizes, torch.ones_like(sizes), random_targets(counts, size), list(range(len(counts))))


def write_image(path, size=(160, 96)):
    """Noise that differs with the file's name and folder."""
    random = np.random.default_rng(zlib.crc32(os.fsencode("/".join(path.parts[-3:]))))
    return write_pixels(path, random.integers(0, 256, (size[1], size[0], 3), np.uint8))


def write_pixels(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.ascontiguousarray(pixels)).save(path, **options)
    return path


def write_scenes(root, names, first_seed=0):
    """Demo scenes as a YOLO dataset."""
    write_text(root / "classes.txt", "\n".join(DemoScenes.class_names))
    for seed, name in enumerate(names, first_seed):
        scene = draw_scene("", np.random.default_rng([7, seed]))
        boxes = np.hstack([scene.boxes[:, :2] + scene.boxes[:, 2:], 2 * (scene.boxes[:, 2:] - scene.boxes[:, :2])])
        rows = np.column_stack([scene.labels, boxes / 2 / np.tile(scene.size, 2)])
        write_pixels(root / f"images/{name}.png", scene.image)
        write_text(
            root / f"labels/{name}.txt", "".join(f"{row[0]:.0f} {' '.join(map(str, row[1:]))}\n" for row in rows)
        )
    return "data=yolo", f"data.root={root}"


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((text if isinstance(text, str) else json.dumps(text)).encode())
    return path


def write_visdrone(root, split, annotations, size=(160, 96)):
    """A VisDrone split with noise images, from each stem's annotation text. Returns its folder."""
    folder = root / f"VisDrone2019-DET-{split}"
    for stem, text in annotations.items():
        write_image(folder / "images" / f"{stem}.jpg", size)
        write_text(folder / "annotations" / f"{stem}.txt", text)
    return folder
