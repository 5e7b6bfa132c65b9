"""Images that share content stay on one side, and a model is never scored on what it trained on."""

import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import drone_ood
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.similarity import Similarity
from drone_ood.data.video import read_video
from drone_ood.structures import Record
from tests.support import QUICK, read_json, refusal, splits_of, write_pixels, write_scenes, write_text

pytestmark = pytest.mark.usefixtures("undrawn")

BRIEF = "size=demo", "backbone=tiny", "data.image_size=160", "data.repeats=1", *QUICK[2:]


def ground(seed, size=(900, 700)):
    """Texture at several scales, as a photo has."""
    random = np.random.default_rng(seed)
    layers = [
        cv2.resize(random.normal(0, 22, (size[1] // s, size[0] // s, 3)), size, interpolation=2) for s in (3, 9, 40)
    ]
    return (128 + sum(layers)).clip(0, 255).astype(np.uint8)


def groups(images):
    records = [Record("", np.ascontiguousarray(x), x.shape[1::-1], np.zeros((0, 4)), np.zeros(0)) for x in images]
    return np.unique(Similarity(records).groups(), return_inverse=True)[1]


def turned(pixels, degrees):
    return cv2.warpAffine(pixels, cv2.getRotationMatrix2D((200, 200), degrees, 1.03), (400, 400))


TWINS = {
    "flipped": lambda x: x[:400, 399::-1],
    "upside down and brighter": lambda x: cv2.convertScaleAbs(x[399::-1, :400], alpha=0.8, beta=40),
    "shrunk and re-encoded": lambda x: cv2.imdecode(
        cv2.imencode(".jpg", cv2.resize(x[:400, :400], (250, 250)), [1, 50])[1], 1
    ),
    "flipped and cropped": lambda x: cv2.resize(x[20:380, 379:19:-1], (400, 400)),
    "zoomed": lambda x: cv2.resize(x[40:360, 40:360], (400, 400)),
    "next frame": lambda x: turned(x[25:, 60:], 4),
    "slice with a fifth in common": lambda x: x[:400, 320:720],
}


@pytest.mark.parametrize("kind", TWINS)
def test_twins_are_grouped_and_others_are_not(kind):
    found = groups([image for seed in range(6) for image in (ground(seed)[:400, :400], TWINS[kind](ground(seed)))])
    assert (found[::2] == found[1::2]).all() and len(set(found)) == 6


def test_neither_a_watermark_nor_like_objects_make_twins():
    marked = [
        cv2.putText(ground(seed, (400, 400)), "ACME SURVEY 12:00", (8, 40), 0, 1.2, (255,) * 3, 4) for seed in range(6)
    ]
    assert len(set(groups([*marked, *(draw_scene("", np.random.default_rng(seed)).image for seed in range(60))]))) == 66


@given(st.integers(0, 99))
def test_groups_do_not_depend_on_the_order(seed):
    images = [ground(at // 3, (260, 160))[:, 40 * (at % 3) :][:, :160] for at in range(9)]
    order = np.random.default_rng(seed).permutation(9)
    found = groups([images[at] for at in order])[order.argsort()].reshape(3, 3)
    assert (found == found[:, :1]).all() and len(set(found[:, 0])) == 3


def write_frames(root, named):
    write_text(root / "classes.txt", "car")
    for name, pixels in named.items():
        write_pixels(root / f"images/{name}.jpg", pixels)
        write_text(root / f"labels/{name}.txt", "0 .5 .5 .1 .1")
    return "data=yolo", f"data.root={root}"


def test_names_that_hide_the_flights_do_not_part_them(tmp_path):
    random = np.random.default_rng(0)
    frames = {
        f"{random.integers(2**32):08x}-{at // 5}x": ground(at // 5)[:300, 50 * (at % 5) :][:, :300] for at in range(35)
    }
    split = read_json(
        drone_ood.inspect(*write_frames(tmp_path / "data", frames), f"run_dir={tmp_path}").dir / "split.json"
    )
    train, val = ({name[-2] for name in split[side]} for side in ("train", "val"))
    assert len(split["val"]) == 5 and len(split["train"]) == 30 and not train & val


def test_one_long_flight_gives_its_end_and_leaves_a_gap(tmp_path):
    strip = ground(0, (3300, 300))
    train, val = splits_of(
        *write_frames(tmp_path, {f"f{at}": strip[:, 150 * at :][:, :300] for at in range(20)})
    ).for_training
    assert {r.name for r in val} == {"f17", "f18", "f19"} and {r.name for r in train} == {f"f{at}" for at in range(16)}


def test_a_real_flight_is_one_group_among_other_real_photos(samples, unpack):
    path = str(samples / "video/group1_3.mp4")
    frames = [frame.to_ndarray(format="rgb24") for timing, frame in read_video(path) if timing.number % 15 == 0]
    flights = {file.name.split("_")[0]: file for file in sorted(unpack("visdrone/val.tar").rglob("*.jpg"))}
    found = groups([*frames, *(np.asarray(Image.open(file).reduce(3)) for file in list(flights.values())[:30])])
    assert len(frames) > 5 and len(set(found[: len(frames)])) == 1 and len(set(found)) == 31


def test_twins_across_the_users_splits_are_named_and_copies_left_out(tmp_path):
    views = {"train/a": ground(0), "train/b": ground(1)[:, :500], "train/c": ground(2), "valid/x": ground(0)[::2, ::-2]}
    data = write_frames(tmp_path / "data", views | {"valid/y": ground(1)[:, 200:700]})
    problems = drone_ood.inspect(*data, f"run_dir={tmp_path}").metrics["problems"]
    assert [("a.jpg: is a copy of" in text, "b.jpg: shares content" in text) for text in sorted(problems)] == [
        (1, 0),
        (0, 1),
    ]
    assert read_json(tmp_path / "dataset.json")["problems"] == problems
    assert [record.name for record in splits_of(*data).for_training[0]] == ["b", "c"]


def test_a_val_that_is_linked_to_train_is_named_and_replaced(tmp_path):
    data = write_scenes(tmp_path / "data", [f"train/{name}" for name in "abcdefg"])
    write_text(tmp_path / "data/data.yaml", "train: images/train\nval: images/val\nnames: [car, truck, boat, tent]")
    for kind in ("images", "labels"):
        (tmp_path / "data" / kind / "val").symlink_to("train")
    assert len(drone_ood.inspect(*data, f"run_dir={tmp_path}").metrics["problems"]) == 7
    train, val = splits_of(*data).for_training
    assert sorted(record.name for record in (*train, *val)) == list("abcdefg") and len(val) == 1


def scored_names(folder, *settings):
    return {path.stem for path in (drone_ood.evaluate(*settings, f"run_dir={folder}").dir / "results").rglob("*.txt")}


def test_the_stored_split_holds_as_the_data_moves_and_grows(tmp_path):
    names = [f"site{site}_{at}" for site in "abcdefg" for at in range(2)]
    run = drone_ood.train(*write_scenes(tmp_path / "data", names), *BRIEF, f"run_dir={tmp_path / 'run'}")
    split, ckpt, out = read_json(run.dir / "split.json"), f"ckpt={run.dir}", tmp_path / "eval"
    assert sorted(split["train"] + split["val"]) == names and len(split["val"]) == 2
    write_scenes(tmp_path / "data", [f"new{site}_{at}" for site in "abcdefghijk" for at in range(2)], 100)
    assert scored_names(out, ckpt) == set(split["val"])
    shutil.move(tmp_path / "data", tmp_path / "moved")
    assert scored_names(out, ckpt, f"data.root={tmp_path / 'moved'}") == set(split["val"])
    assert scored_names(out, ckpt, *write_scenes(tmp_path / "other", names, 200)) == set(names)

    moved = "data=yolo", f"data.root={tmp_path / 'moved'}"
    tuned = drone_ood.train(*moved, *BRIEF, f"init={run.dir}", f"run_dir={tmp_path / 'tuned'}")
    assert not set(read_json(tuned.dir / "split.json")["val"]) & set(split["train"])
    drone_ood.train(f"resume={run.dir}", moved[1], "trainer.max_epochs=2")
    assert read_json(run.dir / "split.json")["val"] == split["val"]
    for name in split["val"]:
        (tmp_path / f"moved/images/{name}.png").unlink()
    assert "images that the model has not trained on" in refusal(
        "eval", f"ckpt={run.dir / 'checkpoints/last.ckpt'}", *moved
    )


def test_training_against_test_still_keeps_a_val_apart(tmp_path):
    data = write_scenes(tmp_path / "data", [*(f"train/{name}" for name in "abcdefg"), "test/x"])
    run = drone_ood.train(*data, *BRIEF, "data.split=test", f"run_dir={tmp_path / 'run'}")
    split = read_json(run.dir / "split.json")
    assert scored_names(tmp_path / "eval", f"ckpt={run.dir}", "data.split=val") == set(split["val"])
    assert len(split["val"]) == 1 and split["val"][0] not in split["train"]


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["test_flight", "north"], ("train",)),
        (["train_station", "val_de_marne", "testing ground"], ("train",)),
        (["train2017", "val2017", "Test"], ("train", "val", "test")),
        (["Farm-DET-train", "Farm-DET-val"], ("train", "val")),
        (["obj_train_data", "obj_Validation_data"], ("train", "val")),
    ],
)
def test_a_site_is_not_a_split(tmp_path, folders, splits):
    assert splits_of(*write_scenes(tmp_path, [f"{folder}/a" for folder in folders])).source.splits == splits


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_copy_with_other_labels_and_tags_is_left_out_of_training(tmp_path, split):
    data = write_scenes(tmp_path, ["train/a", "train/b", "val/x", "test/y"])
    (tags := PngInfo()).add_text("GPS", "51.5 N")
    Image.open(tmp_path / "images/train/a.png").save(tmp_path / f"images/{split}/copy.png", pnginfo=tags)
    assert [record.name for record in splits_of(*data).for_training[0]] == ["b"]


def test_the_stored_split_survives_geotagging_and_binds_no_new_folder(tmp_path):
    data = write_frames(tmp_path / "old", {name: ground(seed, (200, 200)) for seed, name in enumerate("abcdefg")})
    stored, held = (first := splits_of(*data)).to_store(), first.scored[0].image
    for path in (tmp_path / "old/images").iterdir():
        path.write_bytes(b"\xff\xd8\xff\xfe\0\x08tagged" + path.read_bytes()[2:])
    assert [record.image for record in splits_of(*data, stored=stored, scoring_only=True).scored] == [held]
    new = write_frames(tmp_path / "new", {name: ground(seed, (200, 200)) for seed, name in enumerate("xyz", 50)})
    shutil.copy(held, tmp_path / "new/images")
    assert len(splits_of(*new, stored=stored, scoring_only=True).scored) == 4
