"""BDD100K's label releases, shifts and protocol."""

import shutil

import pytest

from drone_ood.data.readers import bdd100k
from drone_ood.data.readers.bdd100k import BDD100K
from drone_ood.errors import InputError
from tests.support import QUICK, read_json, refusal, run, write_image, write_text

BOX = {"x1": 10, "y1": 20, "x2": 29, "y2": 49}


def read_frames(root, frames):
    write_text(root / "labels/det_20/det_val.json", frames)
    return BDD100K(root).read("val")


def place(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def test_aliases_distractors_crowds_and_frames_without_labels(tmp_path):
    labels = [{"category": name, "box2d": BOX} for name in ("person", "pedestrian", "motor", "other vehicle")]
    labels += [{"category": "bus", "box2d": BOX, "attributes": {"crowd": True}}, {"category": "lane", "poly2d": []}]
    full, bare, null = read_frames(
        tmp_path, [{"name": "a.jpg", "labels": labels}, {"name": "b.jpg"}, {"name": "c.jpg", "labels": None}]
    )
    assert (full.labels.tolist(), full.ignored_labels.tolist()) == ([0, 0, 6], [2, 4])
    assert full.boxes[0].tolist() == [10, 20, 30, 50] and len(bare.boxes) == len(null.boxes) == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            [{"name": "a.jpg", "labels": [{"category": "dragon", "box2d": BOX}]}],
            "a.jpg has the unknown category 'dragon'",
        ),
        ([{"name": "a.jpg", "labels": [{"category": "car", "box2d": {"x1": 1}}]}], r"`y1` - at `\$\[0\].labels\[0\]"),
        ([{"name": "a.jpg"}, {"name": "a"}], "a is listed more than once"),
        ('[\n{"name": "a.jpg"},\n{name}]', "det_val.json, line 3"),
    ],
)
def test_bad_labels_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_frames(tmp_path, content)


def test_the_index_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    parses, parse = [], bdd100k._parse
    monkeypatch.setattr(bdd100k, "_parse", lambda *arguments: parses.append(1) or parse(*arguments))
    assert read_frames(tmp_path, [{"name": "a.jpg"}])[0].name == BDD100K(tmp_path).read("val")[0].name == "a"
    assert len(parses) == 1 and read_frames(tmp_path, '\ufeff[{"name": "b.jpg"}]')[0].name == "b"


def test_images_are_found_in_any_nesting_but_never_masks(tmp_path):
    write_image(tmp_path / "bdd100k/labels/drivable/masks/val/a.png")
    write_image(tmp_path / "bdd100k/images/10k/val/a.jpg")
    photo = write_image(tmp_path / "bdd100k_images_100k/bdd100k/bdd100k/images/100k/val/testB/A.JPG")
    assert read_frames(tmp_path, [{"name": "a.jpg"}])[0].image == photo


def test_a_missing_folder_says_what_to_fetch(tmp_path):
    for name in ("bdd100k", "uavdt"):
        assert "manual download" in refusal("train", f"data={name}", f"run_dir={tmp_path / name}")


def test_every_real_format_loads(samples, tmp_path):
    files = sorted((samples / "bdd100k/formats").rglob("*.json"))
    for at, path in enumerate(files):
        target = f"labels/100k/val/{path.name}" if "per_image" in path.parts else "labels/det_20/det_val.json"
        place(path, tmp_path / str(at) / target)
        index = BDD100K(tmp_path / str(at)).read("val")
        boxes = sum(len(record.boxes) + len(record.ignored) for record in index)
        assert boxes == path.read_text().count('"x1"') > 0, path
    assert len(files) == 9


@pytest.mark.parametrize(("shift", "sizes"), [("weather", (6585, 2258)), ("time", (6036, 3929))])
def test_real_val_counts(samples, tmp_path, shift, sizes):
    place(samples / "bdd100k/val-labels.json.gz", tmp_path / "data/labels/bdd100k_labels_images_val.json.gz")
    with pytest.raises(SystemExit):  # it has no train split
        run(
            "inspect", "data=bdd100k", f"data.root={tmp_path / 'data'}", f"shift={shift}", f"run_dir={tmp_path / 'out'}"
        )
    val = read_json(tmp_path / "out/dataset.json")["val"]
    assert (val["images"], val["boxes"], (val["source"], val["target"])) == (10_000, 185_526, sizes)


@pytest.mark.parametrize("name", ["bbox_predictions.json", "bbox_predictions_empty.json"])
def test_scalabels_expected_scores(unpack, tmp_path, name):
    case = unpack("bdd100k/scoring.tar.gz") / "bdd100k-scoring"
    place(case / "track_sample_anns.json", tmp_path / "data/det_val.json")
    run(
        "eval",
        f"predictions={case / name}",
        "data=bdd100k",
        f"data.root={tmp_path / 'data'}",
        f"run_dir={tmp_path / 'out'}",
    )
    ours, sizes = read_json(tmp_path / "out/metrics.json"), {"s": "_small", "m": "_medium", "l": "_large"}
    for key, want in read_json(case / "expected_scores.json")[name].items():
        ending = f"_class_{key}" if "/" in key else f"/{key[:2]}{sizes.get(key[2:], key[2:])}"
        assert ours.get(f"bdd100k{ending}") == pytest.approx(want, abs=0.001), key


@pytest.mark.parametrize(
    ("shift", "domain"), [("weather", "snowy"), pytest.param("time", "night", marks=pytest.mark.acceptance)]
)
def test_training_under_a_shift_on_real_images(unpack, tmp_path, shift, domain):
    data = "data=bdd100k", f"data.root={unpack('bdd100k/sample.tar')}", "data.image_size=256", f"shift={shift}"
    run("train", *data, "size=demo", *QUICK[2:], "detector.min_score=0", f"run_dir={tmp_path / 'run'}")
    run("eval", f"ckpt={tmp_path / 'run'}", f"run_dir={tmp_path / 'eval'}")
    scores, again = (read_json(tmp_path / name / "metrics.json") for name in ("run", "eval"))
    assert scores["gap/bdd100k/AP"] == scores["iid/bdd100k/AP"] - scores["ood/bdd100k/AP"]
    assert {f"domain/{domain}/bdd100k/AP", f"domain/{domain}/mask/active", "val/bdd100k/AP", "coco/AP"} <= scores.keys()
    assert again == pytest.approx({name: value for name, value in scores.items() if not name.startswith("val/")})
