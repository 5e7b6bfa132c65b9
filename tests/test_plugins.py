"""Parts from other packages. The example is taken from docs/extending.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import drone_ood
from drone_ood.config.registry import tables
from drone_ood.data.readers.demo import DemoScenes
from drone_ood.models.assigners.atss import ATSS
from drone_ood.models.detectors.gfl import GFL
from drone_ood.models.heads.dense import DenseHead
from drone_ood.ood import ERM
from drone_ood.reporting.plots import read_history
from tests.support import OPEN, QUICK, read_json, rebuild, refusal, write_image, write_text

PROJECT = Path(__file__).parents[1]


def write_example(folder):
    files = re.findall(
        r"\n`([\w/]+\.\w+)`:\n\n```\w+\n(.*?)```", (PROJECT / "docs/extending.md").read_text(), re.DOTALL
    )
    assert len(files) == 4 and sum(text.count("\n") for _, text in files) < 40
    for name, text in files:
        write_text(folder / name, text)


def train_and_predict(command, site, folder):
    def call(*arguments):
        subprocess.run([*command, *arguments], cwd=folder, env=os.environ | {"PYTHONPATH": str(site)}, check=True)

    call(
        "train",
        "-m",
        "mask=generous",
        "mask.factor=3",
        "loss=quiet",
        *QUICK,
        OPEN,
        "head.depth=1",
        "head.threshold=0.01",
        "run_dir=run",
    )
    call("predict", "ckpt=run/0", f"source={write_image(folder / 'a.jpg')}", "min_score=0", "run_dir=out")
    assert read_json(folder / "out/predictions.json") and "loss/quiet" in read_history(folder / "run/0/metrics.csv")
    assert "mask=generous is not known" in refusal("eval", f"ckpt={folder / 'run/0'}")


def test_the_example_trains_and_predicts(tmp_path):
    write_example(site := tmp_path / "site")
    write_text(site / "generous-1.dist-info/METADATA", "Name: generous\nVersion: 1")
    write_text(site / "generous-1.dist-info/entry_points.txt", "[drone_ood.plugins]\ngenerous = generous")
    train_and_predict([sys.executable, "-m", "drone_ood"], f"{site}{os.pathsep}{PROJECT}", tmp_path)


@pytest.mark.acceptance
def test_the_example_installs_beside_the_wheel(tmp_path):
    write_example(tmp_path / "example")
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", PROJECT], check=True)
    packages = next((tmp_path / "dist").glob("*.whl")), tmp_path / "example"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *packages], check=True
    )
    train_and_predict([tmp_path / "site/bin/drone-ood"], tmp_path / "site", tmp_path)


class Patches(torch.nn.ModuleList):
    def __init__(self, channels: int = 8):
        super().__init__(torch.nn.Conv2d(3, channels, stride, stride) for stride in (8, 16, 32))

    def forward(self, x):
        return [conv(x) for conv in self]


def test_every_kind_of_part_can_be_registered(tmp_path, monkeypatch):
    parents = {
        "head": DenseHead,
        "assigner": ATSS,
        "detector": GFL,
        "backbone": Patches,
        "data": DemoScenes,
        "ood": ERM,
    }
    for kind, parent in parents.items():
        monkeypatch.setitem(tables()[kind][0], "mine", part := type("Mine", (parent,), {}))
        drone_ood.register(kind, "mine")(part)
    names = [f"{kind}.name=mine" for kind in parents]
    model = rebuild(drone_ood.train(*QUICK, *names, "head.norm=gn", "backbone.channels=12", f"run_dir={tmp_path}").dir)
    assert {type(part).__name__ for part in (model, model.head, model.assigner, model.backbone.body)} == {"Mine"}
    assert model.backbone.channels == [12] * 3
    with pytest.raises(drone_ood.InputError, match="head=dense is already registered"):
        drone_ood.register("head", "dense")(Patches)
