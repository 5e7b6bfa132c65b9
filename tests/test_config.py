"""The recipes, and the rule that what is typed wins."""

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.subjects import config
from drone_ood.api.run_folder import as_yaml
from drone_ood.config.commands import COMMANDS
from drone_ood.config.composition import CONF, GROUPS
from drone_ood.config.overrides import quote_path
from drone_ood.config.request import Request, from_stored
from drone_ood.config.schema import TrainConfig
from drone_ood.config.validation import all_keys
from drone_ood.errors import InputError
from drone_ood.models.build import build_model
from drone_ood.settings import flatten, plain
from drone_ood.training.optimizers import lr_factor
from tests.support import refusal, run, write_text


def at(chosen, *keys):
    flat = flatten(plain(chosen)) | dict.fromkeys(chosen.auto, "auto")
    return [flat.get(key) for key in keys]


PINNED = "width backbone.name mask.name optimizer.name optimizer.lr "
PINNED += "data.batch_size trainer.max_epochs data.repeats data.crop"
RESNET, FAST = "resnet18.tv_in1k", "mobilenetv4_conv_small.e2400_r224_in1k"


@pytest.mark.parametrize(
    ("typed", "want"),
    [
        ("data=visdrone", [512, RESNET, "amm", "sgd", 0.01, 4, 15, 5, None]),
        ("data=visdrone head=dense", [512, RESNET, None, "sgd", 0.01, 4, 15, 5, None]),
        ("data=visdrone detector=faster_rcnn", [256, RESNET, "amm", "sgd", 0.01, 4, 15, 5, None]),
        ("data=uavdt", [512, RESNET, "amm", "sgd", 0.01, 8, 6, 5, None]),
        ("data=bdd100k", [512, RESNET, "amm", "sgd", 0.01, 8, 12, 1, None]),
        ("data=demo", [64, "test_resnet", "amm", "adamw", 3e-3, 8, 6, 2, 128]),
        ("data=demo optimizer=sgd stretch=2", [64, "test_resnet", "amm", "sgd", 0.01, 8, 12, 2, 128]),
        ("data=visdrone size=small", [64, RESNET, "amm", "adamw", 4e-4, 4, 4, 1, 320]),
        (
            "data=visdrone size=small experiment=drone_fast stretch=0.5",
            [96, FAST, "guided", "muon", 2e-3, 4, 2, 1, 320],
        ),
        ("data=visdrone size=finetune", [96, FAST, "guided", "muon", 2e-3, 8, "auto", 1, "auto"]),
        ("data=yolo", [96, FAST, "guided", "muon", 2e-3, 8, "auto", 1, "auto"]),
        ("data=coco init=x", [96, FAST, "guided", "muon", 4e-4, 8, "auto", 1, "auto"]),
        ("data=yolo size=paper", [512, RESNET, "amm", "sgd", 0.01, 4, 15, 5, None]),
        ("data=yolo recipe=paper", [512, RESNET, "amm", "sgd", 0.01, 8, "auto", 1, "auto"]),
        ("data=yolo size=small", [64, FAST, "guided", "muon", 4e-4, 4, 4, 1, 320]),
        ("data=yolo size=paper task=detect", [512, RESNET, "amm", "sgd", 0.01, 4, 15, 5, None]),
        ("data=visdrone experiment=drone_fast", [96, FAST, "guided", "muon", 2e-3, 8, 150, 6, 320]),
        ("data=bdd100k experiment=nasdo task=search", [256, "supernet", None, "sgd", 0.025, 8, 500, 1, None]),
        ("data=visdrone row=retinanet256_resnet50", [256, "resnet50.tv_in1k", None, "sgd", 0.01, 4, 15, 5, None]),
    ],
)
def test_the_documented_combinations(typed, want):
    assert at(config(*typed.split()), *PINNED.split()) == want


@pytest.mark.parametrize("epoch", [1000, 8090])
def test_milestones_follow_the_length_of_the_run(epoch):
    steps, schedule = [0, 500, 11 * epoch - 1, 11 * epoch, 14 * epoch - 1, 14 * epoch], config().schedule
    assert [lr_factor(schedule, step, 15 * epoch) for step in steps] == pytest.approx([0.001, 1, 1, 0.1, 0.1, 0.01])


def test_every_yaml_value_is_a_literal():
    assert [path.name for path in CONF.rglob("*.yaml") if "${" in path.read_text()] == ["train.yaml"]


def test_pretrained_stem_and_first_stage_are_frozen():
    backbone = build_model(config("width=32"), 10, download=False).train().backbone
    frozen = {name.split(".")[1] for name, parameter in backbone.named_parameters() if not parameter.requires_grad}
    assert frozen == {"conv1", "bn1", "layer1"}
    assert not backbone.body.layer4[0].bn1.training and backbone.body.layer4[0].bn1.weight.requires_grad


@pytest.mark.parametrize("recipe", [("data=demo",), ("size=small",), ("data=demo", "size=paper"), ()])
def test_what_is_typed_wins(recipe):
    typed = config(*recipe, "backbone=resnet18", "optimizer=sgd", "optimizer.lr=0.5", "width=96", "data.batch_size=3")
    assert at(typed, *PINNED.split()[:6]) == [96, RESNET, "amm", "sgd", 0.5, 3]


@given(st.text("ab /\\'=[](){},é无", min_size=1).filter(lambda path: not path[0] == path[-1] == "'"))
def test_any_path_survives_the_override_parser(path):
    assert OverridesParser.create().parse_override(quote_path(f"data.root={path}")).value() == path


@pytest.mark.parametrize("data", ["coco", "yolo"])
def test_own_data_gets_a_recipe_that_gives_way_to_what_is_typed(data):
    keys = "mask.name", "loss.beta", "width", "head.depth"
    assert at(config(f"data={data}"), *keys) == ["guided", 1, 96, 2]
    assert at(config(f"data={data}", "mask=amm", "width=96", "head.depth=3"), *keys) == ["amm", 10, 96, 3]
    assert at(config(f"data={data}", "detector=faster_rcnn"), "neck.strides") == [[4, 8, 16, 32, 64]]
    assert config(f"data={data}", "experiment=ceasc_table3", "row=ceasc").mask.name == "amm"


def test_a_mapping_and_strings_give_one_config(tmp_path):
    root = tmp_path / "vol [1] é=2"
    strings = config("data=yolo", f"data.root={root}", "data.image_size=[640,480]", "head.threshold=0.3", "run_dir=x")
    mapping = {"data": "yolo", "data.root": root, "data.image_size": (640, 480), "head": {"threshold": 0.3}}
    assert Request("train", [mapping, ["run_dir=x"]]).resolve() == strings and strings.data.root == str(root)


@given(st.sampled_from(["data=demo", "data=yolo", "size=small"]), st.sampled_from(sorted(CONF.glob("row/*/*.yaml"))))
def test_a_saved_config_reads_back_equal(data, row):
    chosen = config(data, f"row={row.stem}")
    assert from_stored(TrainConfig, yaml.safe_load(as_yaml(plain(chosen)))) == chosen


@pytest.mark.parametrize(
    "typed",
    [
        "head=dense mask=guided",
        "head=dense loss.beta=3",
        "head=dense head.threshold=0.3",
        "mask=guided loss.alpha=3",
        "mask.ratio=0.5",
        "loss.lambda_p=1",
        "ood.weight=1",
        "schedule=cosine schedule.drops_after=[1]",
        "optimizer=adamw optimizer.momentum=0.5",
        "search.lr=0.1",
        "task=search average=0.9",
        "genotype=x",
        "data.tile=512 data.crop=256",
        "data.frame_stride=2",
        "backbone=tiny backbone.freeze_stride=8",
        "neck.strides=[8,16] neck.extras=input",
        "head.norm=gn head.residual=none head.context=cbam",
        "logger=csv logger.project=mine",
    ],
)
def test_a_setting_without_effect_is_refused_by_name(typed):
    with pytest.raises(InputError, match=f"^{typed.split()[-1].partition('=')[0]}=.* has no effect"):
        config(*typed.split())


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("train imgsz=640", "data.image_size"),
        ("train epochs=3", "trainer.max_epochs"),
        ("train batch=8", "data.batch_size"),
        ("train conf=0.2", "detector.min_score"),
        ("predict conf=0.2", "min_score"),
        ("predict sorce=x", "source"),
        ("train head.treshold=0.2", "head.threshold"),
        ("train data.batchsize=2", "data.batch_size"),
        ("train trainer.max_epoch=2", "trainer.max_epochs"),
        ("train usual.mask_start=0.5", "head.start"),
    ],
)
def test_an_unknown_key_gets_the_nearest(typed, ours):
    assert refusal(*typed.split()).endswith(f"Did you mean {ours}?")


def test_a_users_own_experiment_beats_the_size_and_is_checked(tmp_path):
    write_text(tmp_path / "experiment/mine.yaml", "# @package _global_\noptimizer: {lr: 0.5}\nwidth: 24")
    write_text(tmp_path / "experiment/typo.yaml", "# @package _global_\nhead: {dept: 1}")
    assert at(Request("train", ["experiment=mine"], False, [tmp_path]).resolve(), "width", "optimizer.lr") == [24, 0.5]
    assert "Did you mean head.depth?" in refusal("train", "--config-dir", tmp_path, "experiment=typo")


@pytest.mark.parametrize("command", [*COMMANDS, "report"])
def test_help_fits_a_screen_and_names_real_settings(command, capsys):
    run(command, "--help")
    lines = capsys.readouterr().out.splitlines()
    assert 4 < len(lines) <= 24 and max(map(len, lines)) <= 80
    if command in COMMANDS:
        keys = {shown.partition("=")[0] for shown in COMMANDS[command].help}
        assert keys <= {*GROUPS, *all_keys(COMMANDS[command].schema)}
