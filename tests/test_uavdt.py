"""UAVDT's layout, frame rule and protocol."""

import pytest

from benchmarks.subjects import config
from drone_ood.data.readers.uavdt import UAVDT
from tests.support import QUICK, read_json, run, splits_of, write_image, write_text


@pytest.fixture
def root(tmp_path):
    """Sequences of four frames, with boxes in the first and third."""
    flags = {
        "train/M0101": "1,0,0,0,1,0,1,1,0,0",
        "train/M0201": "0,1,0,1,0,0,0,0,1,0",
        "test/M0701 ": "0,0,1,0,0,1,0,1,0,0\r\n",
    }
    for name, text in flags.items():
        sequence = name.split("/")[1].strip()
        write_text(tmp_path / f"data/M_attr/{name}_attr.txt", text)
        ground = tmp_path / "data/UAV-benchmark-MOTD_v1.0/GT"
        write_text(ground / f"{sequence}_gt_whole.txt", "3,1,10,10,20,20,1,1,3\n1,1,12,10,20,20,1,1,1\n")
        write_text(ground / f"{sequence}_gt_ignore.txt", "1,9,50,50,30,30,1,-1,-1\n" if "test" in name else "")
        for frame in ("000001", "000002", "000003", "000004", "000001_masked"):
            write_image(tmp_path / f"data/UAV-benchmark-M/{sequence}/img{frame}.jpg")
    write_text(tmp_path / "data/M_attr/readme.txt", "daylight, night, fog")
    return tmp_path / "data"


def test_a_sequence_ends_at_its_last_annotated_frame(root):
    test = UAVDT(root, frame_stride=2).read("test")
    assert [(record.name, record.labels.tolist(), len(record.ignored)) for record in test] == [
        ("M0701/img000001", [0], 1),
        ("M0701/img000002", [], 0),
        ("M0701/img000003", [2], 0),
    ]
    assert test[0].image.name == "img000001.jpg" and test[0].size == (160, 96)
    assert {name: values[0] for name, values in test.attributes.items()} == {
        "weather": "fog",
        "altitude": "high",
        "view": "side",
    }


def test_training_strides_over_the_official_sequences_and_never_selects_on_test(root):
    train, chooser = splits_of("data=uavdt", f"data.root={root}", "data.frame_stride=2").for_training
    assert [record.name for record in train] == [f"{s}/img00000{f}" for s in ("M0101", "M0201") for f in (1, 3)]
    assert chooser is None


def test_it_trains_then_scores_the_test_split_once(root, tmp_path):
    data = "data=uavdt", f"data.root={root}", "data.image_size=160", "shift=weather"
    run("train", *data, "size=demo", *QUICK[2:], f"run_dir={tmp_path / 'run'}")
    assert {"uavdt/AP", "coco/AP", "ood/uavdt/AP"} <= read_json(tmp_path / "run/metrics.json").keys()
    assert "coco/AP" not in (tmp_path / "run/metrics.csv").read_text()


def test_the_papers_recipe():
    paper = config("data=uavdt")
    assert (paper.trainer.max_epochs, paper.data.batch_size, paper.data.image_size) == (6, 8, (1024, 540))
    assert (paper.schedule.options["drops_after"], paper.schedule.options["of_epochs"]) == ((4, 5), 6)


def test_the_official_toolkits_score(unpack, tmp_path):
    case = unpack("uavdt/sample.tar.gz")
    run(
        "eval",
        f"predictions={case / 'uavdt-results'}",
        "data=uavdt",
        f"data.root={case / 'uavdt'}",
        f"run_dir={tmp_path}",
    )
    assert read_json(tmp_path / "metrics.json")["uavdt/AP"] == pytest.approx(58.0677, abs=0.001)
