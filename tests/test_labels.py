"""Labels as CVAT, Label Studio, Roboflow, labelImg and Ultralytics write them."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drone_ood
from drone_ood.boxes import upright_box
from drone_ood.data.problems import Problems
from drone_ood.data.readers.coco import CocoFolder
from drone_ood.data.readers.voc import VocFolder
from drone_ood.data.readers.yolo import YoloFolder
from drone_ood.errors import InputError
from tests.support import splits_of, write_image, write_text
from tests.test_own_data import BOX, ROW, coco, summary


def lay_out(root, files):
    """Images where the content is None, and text or JSON elsewhere."""
    for name, content in files.items():
        write_image(root / name) if content is None else write_text(root / name, content)
    return root


def pairs(root, source, split="train"):
    return {r.name: r.image.relative_to(root).as_posix() for r in source.read(split) if r.image.name}


@pytest.mark.parametrize("prefix", ["", "images/", "C:\\Users\\me\\export\\"])
def test_a_missing_image_never_gets_its_namesake(tmp_path, prefix):
    labels = coco([f"{prefix}flight{flight}/frame_{at}.jpg" for flight, at in ("A4", "A5", "B5")])
    lay_out(
        tmp_path,
        {"labels.json": labels} | dict.fromkeys(f"images/flight{f}/frame_{at}.jpg" for f, at in ("A5", "B5", "C4")),
    )
    problems = Problems(collected=True)
    index = splits_of("data=coco", f"data.root={tmp_path}", problems=problems).own("train")
    assert [record.image.parent.name for record in index] == ["flightA", "flightB"]
    assert len(problems.notes) == 1 and "flightA/frame_4: has no image file" in problems.notes[0]


def test_a_missing_val_image_is_not_taken_from_train(tmp_path):
    files = {f"annotations/{split}.json": coco(["a.jpg", "b.jpg"]) for split in ("train", "val")}
    source = CocoFolder(lay_out(tmp_path, files | dict.fromkeys(["train/a.jpg", "train/b.jpg", "val/a.jpg"])))
    assert pairs(tmp_path, source, "val") == {"a": "val/a.jpg"}


def test_label_studios_upload_paths_and_our_own_runs_beside_them(tmp_path):
    labels = coco([f"../../label-studio/data/media/upload/{project}/{name}.jpg" for project, name in ("1a", "2b")])
    lay_out(
        tmp_path,
        {"result.json": labels, "runs/train/metrics.json": {"coco/AP": 1}, "images/a.jpg": None, "images/b.jpg": None},
    )
    assert list(pairs(tmp_path, CocoFolder(tmp_path)).values()) == ["images/a.jpg", "images/b.jpg"]


def test_a_rotated_box_scores_as_the_upright_one_around_it(tmp_path):
    labels = coco(["a.jpg"], attributes={"occluded": False, "rotation": 90.0})
    perfect = [{"image_id": 5, "category_id": 7, "bbox": [56, 28, 48, 40], "score": 0.9}]
    lay_out(tmp_path, {"data/val.json": labels, "data/a.jpg": None, "perfect.json": perfect})
    settings = {
        "data": "coco",
        "data.root": tmp_path / "data",
        "predictions": tmp_path / "perfect.json",
        "run_dir": tmp_path,
    }
    assert drone_ood.evaluate(settings).metrics["coco/AP"] == pytest.approx(100)


@given(st.floats(-720, 720))
def test_the_upright_box_holds_the_turned_corners(degrees):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = np.array([[x, y] for x in (-40, 40) for y in (-10, 10)]) @ [[cos, sin], [-sin, cos]] + [50, 30]
    assert upright_box([10, 20, 90, 40], degrees) == pytest.approx([*corners.min(0), *corners.max(0)], abs=1e-9)


NAMES, PAIR = "names: [cow, no]\n", {"images/train/a.jpg": None, "labels/train/a.txt": ROW}


@pytest.mark.parametrize(
    "files",
    [
        PAIR | {"data.yaml": NAMES + "path: .\ntrain: train.txt", "train.txt": "data/images/train/a.jpg\n"},
        PAIR | {"data.yaml": NAMES + "train: train.txt", "train.txt": "D:\\sets\\farm\\images\\train\\a.jpg\r\n\r\n"},
        PAIR | {"data.yaml": NAMES + "train: lists/train.txt", "lists/train.txt": "/content/farm/images/train/a.jpg"},
        PAIR | {"data.yaml": NAMES + "train: images/train", "labels/train/a.txt": ROW.strip() + " 17"},
        PAIR | {"data.yaml": "nc: 2\ntrain: images/train"},
        {"train/_darknet.labels": "cow\nno", "train/a.jpg": None, "train/a.txt": ROW, "README.roboflow.txt": "Hello"},
        {
            "obj.names": "cow\nno",
            "obj_train_data/a.jpg": None,
            "obj_train_data/a.txt": ROW,
            "train.txt": "data/obj_train_data/a.jpg",
        },
    ],
    ids=["CVAT's list", "Windows list", "Colab list", "track ids", "nc alone", "Roboflow Darknet", "CVAT Darknet"],
)
def test_yolo_exports(tmp_path, files):
    assert summary(YoloFolder(lay_out(tmp_path, files))) == {"train": [(BOX, [1])]}


@pytest.mark.parametrize("path", ["../elsewhere", "ABSOLUTE", "elsewhere"])
def test_yolos_path_wins_over_the_folder_beside_it(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "elsewhere" if path == "ABSOLUTE" else path
    lay_out(tmp_path / "elsewhere", PAIR)
    lay_out(
        tmp_path / "own", PAIR | {"labels/train/a.txt": "", "data.yaml": f"{NAMES}path: {path}\ntrain: images/train"}
    )
    assert summary(YoloFolder(tmp_path / "own")) == {"train": [(BOX, [1])]}


def test_each_folders_classes_are_matched_by_name(tmp_path):
    val = {
        "images/val/b.jpg": None,
        "labels/val/b.txt": ROW + "2 .5 .5 .1 .1",
        "labels/val/classes.txt": "Van\ncar\nbus",
    }
    source = YoloFolder(lay_out(tmp_path, PAIR | {"labels/train/classes.txt": "car\nvan"} | val))
    assert source.class_names == ("car", "van", "bus")
    assert [source.read(split)[0].labels.tolist() for split in ("train", "val")] == [[1], [0, 2]]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(tmp_path, encoding):
    (lay_out(tmp_path, PAIR) / "classes.txt").write_text("vache\nvélo", encoding)
    with pytest.raises(InputError, match=r"classes.txt, line \d: is not UTF-8.*UTF-16 or Windows-1252"):
        YoloFolder(tmp_path)


def test_a_mistyped_val_is_an_error(tmp_path):
    with pytest.raises(InputError, match="the val images are not at images/vall"):
        YoloFolder(lay_out(tmp_path, PAIR | {"data.yaml": NAMES + "train: images/train\nval: images/vall"}))


def voc(name="no", file="a.jpg", box=(60, 24, 100, 72), extra="", size=(160, 96)):
    corners = "".join(
        f"<{key}>{value}</{key}>" for key, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    found = f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object>"
    return f"<annotation><filename>{file}</filename>{sides}\n{found}</annotation>"


SPLITS, KINDS = ("train", "val"), (("images", "jpg", None), ("labels", "xml", voc(file="")))
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": "\ufeff" + voc(file="renamed since.jpg").replace("\n", "\r\n"), "a.JPG": None},
        {
            "Annotations/7.xml": voc(size=(0, 0)),
            "images/a.jpg": None,
            ".idea/misc.xml": "<project/>",
            "map.xml": "<kml/>",
        },
        {
            "Annotations/x/a.xml": voc(box=(56.0, 28, 104, 68), extra=ROTATION),
            "JPEGImages/x/a.jpg": None,
            "JPEGImages/y/a.jpg": None,
        },
        {
            "Annotations/a.xml": voc(),
            "JPEGImages/a.jpg": None,
            "SegmentationClass/a.png": None,
            "ImageSets/Main/default.txt": "a",
        },
        {"Fog/Fog_PASCAL_VOC/a.xml": voc(), "Fog/a.jpg": None, "Rain/a.jpg": None},
        {"truth/a.xml": voc(), "photos/a.jpg": None},
    ],
    ids=["labelImg", "Label Studio", "CVAT", "VOC", "DAWN", "own folders"],
)
def test_voc_layouts(tmp_path, files):
    (record,) = VocFolder(lay_out(tmp_path, files)).read("train")
    assert (
        record.boxes.round(6).tolist() == BOX
        and record.size == (160, 96)
        and record.image.parent.name not in ("y", "Rain")
    )


@pytest.mark.parametrize("listed", [False, True])
def test_voc_splits_classes_and_difficult_objects(tmp_path, listed):
    first, second = ("", "") if listed else ("train/", "valid/")
    files = {f"{first}a.xml": voc("van"), f"{second}b.xml": voc("Car", "b.jpg", extra="<difficult>1</difficult>")}
    lists = {"ImageSets/Main/trainval.txt": "a\nb", "ImageSets/Main/val.txt": "b", "ImageSets/Main/car_val.txt": "a -1"}
    source = VocFolder(
        lay_out(tmp_path, files | {f"{first}a.jpg": None, f"{second}b.jpg": None} | (lists if listed else {}))
    )
    assert source.class_names == ("Car", "van") and summary(source) == {"train": [(BOX, [1])], "val": [([], [])]}
    assert source.read("val")[0].ignored_labels.tolist() == [0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (voc()[:-5], "not valid XML.*line 2"),
        (voc(box=(60, "top", 100, 72)), "object 1 has 'top' for bndbox/ymin"),
        (voc(box=(60, 24, 50, 72)), "object 1 has a negative size"),
        ('<!DOCTYPE a [<!ENTITY b SYSTEM "notes.txt">]>' + voc("&b;"), "declares entities"),
    ],
)
def test_a_bad_voc_file_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"b\.xml: .*{cause}"):
        VocFolder(lay_out(tmp_path, {"a.xml": voc(), "a.jpg": None, "b.xml": text})).read("train")


def test_dawn_is_read_as_it_is(unpack):
    index = splits_of("data=voc", f"data.root={unpack('dawn/dawn.tar.gz')}").own("train")
    assert (len(index), index.object_count()) == (1027, 7846)


def test_each_voc_site_keeps_its_own_boxes(tmp_path):
    sites = "avocado_north", "avocado_south", "flight1_images", "flight2_images"
    files = {f"{site}/a.xml": voc(site) for site in sites} | {f"{site}/a.jpg": None for site in sites}
    source = VocFolder(lay_out(tmp_path, files | {"flight1_images/b.xml": voc("avocado_north")}))
    found = {r.image.parent.name: source.class_names[r.labels[0]] for r in source.read("train") if r.image.name}
    assert found == {site: site for site in sites}


@pytest.mark.parametrize(
    "files",
    [
        {f"{split}_{kind}/{split}.{suffix}": text for split in SPLITS for kind, suffix, text in KINDS},
        {f"labels/{split}.xml": voc() for split in SPLITS} | {f"images/{s}/{s}.jpg": None for s in SPLITS},
        {f"{kind}/{split}.{suffix}": text for split in SPLITS for kind, suffix, text in KINDS}
        | {f"ImageSets/Main/{split}.txt": f"{split}.jpg" for split in SPLITS},
    ],
)
def test_a_voc_val_is_found_wherever_it_is_stated(tmp_path, files):
    source = VocFolder(lay_out(tmp_path, files))
    assert [[record.image.stem for record in source.read(split)] for split in SPLITS] == [["train"], ["val"]]


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("coco", {"val.json": coco(["flightA/a.jpg"]), "images/flightC/a.jpg": None}),
        ("coco", {"val.json": coco(["a.jpg"]), "train.json": coco(["a.jpg"]), "train/a.jpg": None}),
        (
            "yolo",
            {"data.yaml": "names: [a]\nval: v.txt", "v.txt": "images/flightA/a.jpg", "images/flightC/a.jpg": None},
        ),
        ("yolo", {"data.yaml": "names: [a]\nval: night/images/val", "images/val/a.jpg": None}),
    ],
)
def test_a_missing_folder_never_gets_its_namesakes(tmp_path, kind, files):
    with pytest.raises(InputError, match=r"has no val images|does not exist|are not at"):
        splits_of(f"data={kind}", f"data.root={lay_out(tmp_path, files)}").own("val")


def test_accents_match_in_either_form_and_a_log_is_not_labels(tmp_path):
    files = {"a.json": coco(["for\u00eat.jpg", "b.jpg"]), "fore\u0302t.jpg": None, "b.jpg": None}
    source = CocoFolder(lay_out(tmp_path, files | {"runs/train/metrics.json": '{"loss": NaN}\n{"loss": 1}'}))
    assert len(pairs(tmp_path, source)) == 2
    files = {"a.xml": voc("v\u00e9lo"), "b.xml": voc("ve\u0301lo")}
    assert VocFolder(lay_out(tmp_path / "voc", files)).class_names == ("v\u00e9lo",)
