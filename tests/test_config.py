"""The recipes, and the rule that what is typed wins."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.subjects import settings
from drone_ood.cli.launch import quote_path
from drone_ood.models.build import build_model
from drone_ood.training.loggers import wandb_mode
from drone_ood.training.optimizers import rate_factor


@pytest.mark.parametrize("head", ["dense", "ceasc"])
def test_visdrone_alone_gives_the_papers_recipe(head):
    paper = settings(f"head={head}")
    assert (paper["width"], paper["backbone"]["name"], paper["trainer"]["max_epochs"]) == (512, "resnet18.tv_in1k", 15)
    assert [paper["data"][key] for key in ("batch_size", "repeats", "image_size", "crop")] == [4, 5, [1333, 800], None]
    assert paper["optimizer"] == {"name": "sgd", "lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}


@pytest.mark.parametrize("epoch", [1000, 8090])
def test_milestones_follow_the_length_of_the_run(epoch):
    factor = rate_factor(settings()["schedule"], 15 * epoch)
    steps = [0, 500, 11 * epoch - 1, 11 * epoch, 14 * epoch - 1, 14 * epoch]
    assert [factor(step) for step in steps] == pytest.approx([0.001, 1, 1, 0.1, 0.1, 0.01])


def test_pretrained_stem_and_first_stage_are_frozen():
    backbone = build_model(settings("width=32"), 10, download=False).train().backbone
    frozen = {name.split(".")[1] for name, parameter in backbone.named_parameters() if not parameter.requires_grad}
    assert frozen == {"conv1", "bn1", "layer1"}
    assert not backbone.body.layer4[0].bn1.training and backbone.body.layer4[0].bn1.weight.requires_grad


@pytest.mark.parametrize("recipe", [("data=demo",), ("size=small",), ("data=demo", "size=paper"), ()])
def test_what_is_typed_wins(recipe):
    typed = settings(*recipe, "backbone=resnet18", "optimizer=sgd", "optimizer.lr=0.5", "width=96", "data.batch_size=3")
    assert (typed["backbone"]["name"], typed["optimizer"]["name"]) == ("resnet18.tv_in1k", "sgd")
    assert (typed["optimizer"]["lr"], typed["width"], typed["data"]["batch_size"]) == (0.5, 96, 3)


@given(st.text("ab /\\'=[](){},é无", min_size=1).filter(lambda path: not path[0] == path[-1] == "'"))
def test_any_path_survives_the_override_parser(path):
    assert OverridesParser.create().parse_override(quote_path(f"data.root={path}")).value() == path


def test_wandb_is_online_only_with_a_key(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert wandb_mode() == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password key")
    assert wandb_mode() == "online"
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert wandb_mode() == "offline"


@pytest.mark.parametrize("data", ["coco", "yolo"])
def test_own_data_gets_a_recipe_that_gives_way_to_what_is_typed(data):
    usual = settings(f"data={data}")
    assert (usual["mask"]["name"], usual["loss"]["beta"], usual["data"]["crop"]) == ("guided", 1, None)
    typed = settings(f"data={data}", "mask=amm", "backbone=resnet50", "width=96", "head.depth=3")
    assert typed["backbone"]["name"].startswith("resnet50")
    assert (typed["mask"]["name"], typed["loss"]["beta"], typed["width"], typed["head"]["depth"]) == ("amm", 10, 96, 3)
    assert settings(f"data={data}", "init=x")["optimizer"]["lr"] < usual["optimizer"]["lr"]
    assert settings(f"data={data}", "detector=faster_rcnn")["neck"]["strides"] == [4, 8, 16, 32, 64]
    for papers in ("task=search", "experiment=ceasc_table3", "recipe=paper"):
        assert settings(f"data={data}", papers)["mask"]["name"] == "amm"
