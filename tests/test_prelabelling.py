"""Datasets that `predict` writes, read back by our readers and by others'."""

import configparser
import shutil

import numpy as np
import pytest
from pycocotools.coco import COCO

import drone_ood
from drone_ood.data.readers.demo import draw_scene
from tests.support import QUICK, read_json, refusal, run, splits_of, write_image, write_pixels, write_text
from tests.test_media import write_video

FORMATS = "yolo", "coco", "csv", "mot"


@pytest.fixture(scope="module")
def labelled(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for seed, name in enumerate(["a.png", "a.jpg", "classes.png", "val/images/é 1.PNG", "=sum.png"], 20):
        write_pixels(folder / "in" / name, draw_scene("", np.random.default_rng(seed)).image)
    write_pixels(folder / "in/empty.png", np.full((256, 320, 3), 124, np.uint8))
    write_video(folder / "in/clip.mp4")
    settings = {"ckpt": trained, "source": folder / "in", "save": ["json", *FORMATS], "annotate": False}
    return drone_ood.predict(settings, {"run_dir": folder / "in/out"}).dir, settings


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_reads_back_what_was_found(labelled, form, tmp_path):
    out, _ = labelled
    splits, rows = splits_of(f"data={form}", f"data.root={out / form}"), read_json(out / "predictions.json")
    records = splits.own("train")
    got = sorted(
        (*box, splits.source.class_names[at])
        for r in records
        for box, at in zip(r.boxes.round(1).tolist(), r.labels, strict=True)
    )
    assert len(records) == 16 and len(got) == len(rows) > 50
    table = np.array([row[:4] for row in got])
    for row in rows:
        x, y, width, height = row["bbox"]
        close = np.flatnonzero(np.abs(table - [x, y, x + width, y + height]).max(1) < 0.06)
        assert row["category"] in {got[at][4] for at in close}
    assert not drone_ood.inspect({"data": form, "data.root": out / form, "run_dir": tmp_path}).errors


def test_other_tools_read_them(labelled):
    out, _ = labelled
    coco, about = COCO(out / "coco/annotations.json"), configparser.ConfigParser()
    assert len(coco.imgs) == 16 and all((out / "coco" / image["file_name"]).is_file() for image in coco.imgs.values())
    about.read(out / "mot/clip/seqinfo.ini")
    assert (about["Sequence"]["seqLength"], about["Sequence"]["frameRate"]) == ("10", "25")
    assert ",'=sum.png," in (out / "csv/labels.csv").read_text()
    assert (out / "yolo/images/val_images_é 1.png").read_bytes() == (out.parent / "val/images/é 1.PNG").read_bytes()


def test_they_train_and_corrections_are_never_overwritten(labelled, trained, tmp_path):
    out, settings = labelled
    assert drone_ood.predict(settings, {"run_dir": out}).metrics["detections"] == len(
        read_json(out / "predictions.json")
    )
    assert len(list((out / "yolo/images").iterdir())) == 16  # the copies below the source were not taken for more input
    small = [setting for setting in QUICK if "scenes" not in setting and "width" not in setting]
    run(
        "train",
        "data=csv",
        f"data.root={out / 'csv'}",
        f"init={trained}",
        "data.image_size=320",
        *small,
        f"run_dir={tmp_path / 'run'}",
    )
    assert read_json(tmp_path / "run/metrics.json")["coco/AP50"] > 5

    shutil.copytree(out, tmp_path / "out")
    write_text(tmp_path / "out/yolo/labels/a.txt", "0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(drone_ood.InputError, match="would be lost"):
        drone_ood.predict(settings, {"run_dir": tmp_path / "out"})


@pytest.mark.parametrize(
    "text",
    [
        "file_name,category,left,top,right,bottom\na.jpg,car,1.5,2,30,40\nb.jpg,,,,,\n",
        "\ufeffMy boxes\r\nCategory;File_Name;left;top;right;bottom\r\ncar;A.JPG;1,5;2;30;40\r\n;;;;;\r\n;b.jpg\r\n",
    ],
)
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, text):
    for name in "ab":
        write_image(tmp_path / f"photos/{name}.jpg")
    write_text(tmp_path / "boxes.csv", text)
    records = splits_of("data=csv", f"data.root={tmp_path}").own("train")
    assert [record.boxes.tolist() for record in records] == [[[1.5, 2, 30, 40]], []]


def test_bad_rows_are_named(tmp_path):
    write_image(tmp_path / "seq/img1/000001.jpg")
    write_text(tmp_path / "a.csv", "file_name,category,left,top,right,bottom\n\n000001.jpg,car,1,2,x,4\n")
    write_text(tmp_path / "seq/gt/gt.txt", "1,1,0,0,5,5,1,1,1\n1,2,0,0,5,5,1,3,1\n")
    write_text(tmp_path / "seq/gt/labels.txt", "car\n")
    assert "a.csv, line 3: left" in refusal("train", "data=csv", f"data.root={tmp_path}", f"run_dir={tmp_path / 'a'}")
    assert "gt.txt, line 2: the class must be 1 to 1" in refusal(
        "train", "data=mot", f"data.root={tmp_path}", f"run_dir={tmp_path / 'b'}"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file_name,class,left,top,right,bottom\n", "line 1: the header has no column category"),
        ('file_name,category,left,top,right,bottom\na.jpg,car,1,2,"1,200",9\n', "line 2: left, top"),
        ("file_name,category,left,top,right,bottom\na.jpg,car,1,5,2,5,30,5,40,5\n", "line 2: there are more cells"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, cause):
    write_image(tmp_path / "a.jpg")
    write_text(tmp_path / "boxes.csv", text)
    with pytest.raises(drone_ood.InputError, match=cause):
        splits_of("data=csv", f"data.root={tmp_path}").own("train")


@pytest.mark.parametrize("names", [("000000", "000001", "000002"), ("1", "2", "10"), ("f1", "f2", "f10")])
def test_mot_frames_count_from_the_first_image(tmp_path, names):
    for name in names:
        write_image(tmp_path / f"seq/img1/{name}.jpg")
    write_text(tmp_path / "seq/gt/gt.txt", "2,1,0,0,5,5,1,1,1\n")
    write_text(tmp_path / "seq/gt/labels.txt", "car\n")
    records = splits_of("data=mot", f"data.root={tmp_path}").own("train")
    assert [record.image.stem for record in records if len(record.boxes)] == [names[1]]
