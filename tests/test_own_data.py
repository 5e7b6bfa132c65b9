"""COCO and YOLO folders as people have them, and the images in them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from drone_ood.api.run_folder import RunFolder
from drone_ood.data.images import image_size, read_image, read_pixels
from drone_ood.data.readers.coco import CocoFolder
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.data.readers.yolo import YoloFolder
from drone_ood.errors import InputError
from tests.support import OPEN, QUICK, read_json, run, splits_of, write_image, write_text

ROW, BOX = "1 0.5 0.5 0.25 0.5\n", [[60, 24, 100, 72]]


def coco(names, category=7, **changes):
    images = [{"id": at + 5, "file_name": name, "width": 160, "height": 96} for at, name in enumerate(names)]
    annotations = [
        {"image_id": float(image["id"]), "category_id": category, "bbox": [60, 24, 40, 48]} | changes
        for image in images
    ]
    categories = [{"id": category, "name": "no", "supercategory": "things"}, {"id": 3, "name": "cow"}]
    return {"images": images, "annotations": annotations, "categories": [*categories, {"id": 0, "name": "things"}]}


def summary(source):
    return {split: [(r.boxes.tolist(), r.labels.tolist()) for r in source.read(split)] for split in source.splits}


@pytest.mark.parametrize(
    ("images", "labels", "description"),
    [
        (
            "images/{}",
            "labels/{}",
            "path: ../datasets/mine\ntrain: images/train\nval: images/val\nnames:\n  0: cow\n  1: no",
        ),
        (
            "{}/images",
            "{}/labels",
            "\ufefftrain: ../train/images\r\nval: ../val/images\r\ntest: ../test/images\r\nnames: [cow, no]",
        ),
        ("{}/images", "{}/labels", "train: C:\\work\\train\\images\nval: [/content/x/val/images]\nnames: [cow, no]"),
        ("Images/{}", "Labels/{}", None),
        ("{}", "{}", None),
    ],
)
def test_yolo_layouts(tmp_path, images, labels, description):
    root = tmp_path / "données 1"
    write_text(root / ("data.yaml" if description else "classes.txt"), description or "cow\r\nno\r\n\r\n")
    for split in ("train", "val"):
        write_image(root / images.format(split) / "a.b.JPG")
        write_text(root / labels.format(split) / "a.b.txt", ROW)
    assert YoloFolder(root).class_names == ("cow", "no")
    assert summary(YoloFolder(root)) == {"train": [(BOX, [1])], "val": [(BOX, [1])]}


@pytest.mark.parametrize("description", ["train: images\nval: images/val", "train: images\nvalid: images/val", ""])
def test_training_sees_neither_val_images_nor_our_own_plots(tmp_path, description):
    write_text(tmp_path / "data.yaml", f"{description}\nnames: [cow, no]")
    write_image(tmp_path / "runs/today/plots/losses.png")
    for name in ("train/a", "val/b"):
        write_image(tmp_path / f"images/{name}.jpg")
        write_text(tmp_path / f"labels/{name}.txt", ROW)
    parts = splits_of("data=yolo", f"data.root={tmp_path}").for_training
    assert [[record.image.name for record in part] for part in parts] == [["a.jpg"], ["b.jpg"]]


def test_pose_labels_give_their_boxes(tmp_path):
    write_text(tmp_path / "data.yaml", "kpt_shape: [2, 2]\nnames: [cow, no]")
    assert summary(yolo_with(tmp_path, ROW.strip() + " .52 .52 .48 .48")) == {"train": [(BOX, [1])]}


def yolo_with(root, text):
    write_text(root / "classes.txt", "cow\nno")
    write_image(root / "images/a.png")
    write_text(root / "labels/a.txt", text)
    return YoloFolder(root)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ROW,
        "class x y w h\r\n\r\n 1\t0.5  0.5 0.25 0.5 \r\n",
        "1 0.375 0.25 0.625 0.25 0.5 0.75",
        ROW + "0 .1 .1 0 .1",
    ],
)
def test_yolo_rows_as_people_save_them(tmp_path, text):
    assert summary(yolo_with(tmp_path, text)) == {"train": [(BOX, [1])]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [("2 .5 .5 .1 .1", "class must be 0 to 1"), ("0 80 48 40 48", "fractions"), ("0 .5 .5 .1", "expected 5")],
)
def test_a_bad_yolo_row_is_named(tmp_path, row, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 2: .*{cause}"):
        yolo_with(tmp_path, ROW + row).read("train")


def test_yolo_labels_of_real_visdrone_give_the_native_boxes(unpack, tmp_path):
    native = unpack("visdrone/val.tar")
    shutil.copytree(unpack("visdrone/yolo-labels.tar.gz") / "yolo-labels", tmp_path / "labels")
    shutil.copytree(native / "VisDrone2019-DET-val/images", tmp_path / "images/val")
    write_text(tmp_path / "classes.txt", "\n".join(VisDrone.class_names))
    for ours, theirs in zip(YoloFolder(tmp_path).read("val"), VisDrone(native).read("val"), strict=True):
        assert (ours.name, ours.labels.tolist()) == (theirs.name, theirs.labels.tolist())
        assert np.abs(ours.boxes - theirs.boxes).max() <= 1


@pytest.mark.parametrize(
    ("labels", "images"),
    [("annotations/instances_{}2017.json", "{}2017"), ("{}/_annotations.coco.json", "{}"), ("{}.json", "images/{}/x")],
)
def test_coco_layouts_match_classes_by_name(tmp_path, labels, images):
    write_text(tmp_path / "annotations/captions_train2017.json", {})
    for split, category in (("train", 7), ("valid", 1)):
        write_text(tmp_path / labels.format(split), coco(["a.jpg"], category))
        write_image(tmp_path / images.format(split) / "a.jpg")
    source = CocoFolder(tmp_path)
    assert source.class_names == ("cow", "no") and summary(source) == {"train": [(BOX, [1])], "val": [(BOX, [1])]}
    assert source.read("val")[0].image == tmp_path / images.format("valid") / "a.jpg" and source.class_ids == [3, 1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"image_id": 9}, "image id 9"),
        ({"category_id": 9}, "unknown category 9"),
        ({"bbox": [1, 2, -3, 4]}, "negative"),
    ],
)
def test_a_bad_coco_annotation_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=rf"labels\.json: annotations\[0\] .*{cause}"):
        CocoFolder(write_text(tmp_path / "labels.json", coco(["a.jpg"], **changes))).read("train")


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16"])
def test_every_kind_of_png_reads_alike(tmp_path, mode):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(tmp_path / "a.png")
    assert np.abs(read_image(tmp_path / "a.png") - np.dstack([grey] * 3).astype(int)).max() <= (mode == "I;16")


def test_a_camera_photo_is_upright_and_labels_that_disagree_are_refused(tmp_path):
    stored, exif = np.zeros((96, 160, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, 6
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    assert image_size(tmp_path / "a.jpg") == (96, 160) and read_image(tmp_path / "a.jpg")[5, -5].min() > 240
    with pytest.raises(InputError, match=r"is 96x160, but its labels are for 160x96.*EXIF"):
        read_pixels(CocoFolder(write_text(tmp_path / "labels.json", coco(["a.jpg"]))).read("train")[0])


def test_fine_tuning_on_tiles_with_other_classes(tmp_path):
    run("train", *QUICK, OPEN, f"run_dir={tmp_path / 'demo'}")
    names = [f"flight{flight}/{frame}.jpg" for flight in range(3) for frame in range(2)]
    write_text(tmp_path / "data/labels.json", coco(names))
    for name in names:
        write_image(tmp_path / "data" / name)
    data = "data=coco", f"data.root={tmp_path / 'data'}", "data.tile=64", "optimizer.lr=0", "detector.min_score=0"
    run("train", *data, f"init={tmp_path / 'demo'}", *QUICK[3:], f"run_dir={tmp_path / 'tuned'}")
    before, after = (RunFolder.read_model(tmp_path / name) for name in ("demo", "tuned"))
    assert after.metadata.class_names == ("cow", "no") and len(after.weights["head.towers.0.predictor.bias"]) == 2
    assert torch.equal(*(each.weights["head.towers.1.predictor.weight"] for each in (before, after)))

    run("eval", f"ckpt={tmp_path / 'tuned'}", f"run_dir={tmp_path / 'eval'}")
    found = read_json(tmp_path / "eval/results/detections.json")
    assert len({row["image_id"] for row in found}) == 2 and {row["category_id"] for row in found} <= {3, 7}
    assert 64 < max(row["bbox"][0] + row["bbox"][2] for row in found) <= 160.001


def test_inspect_lists_every_problem_and_counts_the_rest(tmp_path):
    yolo_with(tmp_path / "data", ROW + ROW + "0 .1 .1 0 .1")
    for name in "bcde":
        write_image(tmp_path / f"data/images/{name}.jpg")
    write_text(tmp_path / "data/labels/b.txt", "5 .5 .5 .1 .1\n7 .5 .5 .1 .1")
    write_text(tmp_path / "data/labels/z.txt", ROW)
    write_text(tmp_path / "data/images/c.jpg", "not an image")
    with pytest.raises(SystemExit):
        run("inspect", "data=yolo", f"data.root={tmp_path / 'data'}", f"run_dir={tmp_path / 'out'}")
    text = (tmp_path / "out/problems.txt").read_text()
    causes = (
        "b.txt, line 1",
        "b.txt, line 2",
        "c.jpg: the image",
        "d.jpg: has no label",
        "z.txt: has no",
        "twice",
        "no width",
    )
    assert all(cause in text for cause in causes)
    counts = read_json(tmp_path / "out/dataset.json")
    assert [sum(split[key] for name, split in counts.items() if name != "problems") for key in ("images", "boxes")] == [
        3,
        2,
    ]
    assert (tmp_path / "out/plots/train_samples.png").is_file()
