"""`predict`, the Python interface, and checkpoints from strangers."""

import os
import socket

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import drone_ood
from drone_ood.data import images
from drone_ood.data.readers.demo import DemoScenes, draw_scene
from drone_ood.models.heads.base import Branch
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.masks import FixedRatio
from tests.support import QUICK, read_json, refusal, run, write_image, write_text

SCENES = list(DemoScenes(None, {"val": 6}).read("val"))


def save_scenes(folder):
    folder.mkdir(parents=True)
    for scene in SCENES:
        Image.fromarray(scene.image).save(folder / f"{scene.name}.png")
    return folder


def test_predict_gives_the_boxes_that_eval_scored(trained, tmp_path):
    run("eval", f"ckpt={trained}", "data.batch_size=1", f"run_dir={tmp_path / 'eval'}")
    run(
        "predict",
        f"ckpt={trained}",
        f"source={save_scenes(tmp_path / 'in')}/*.png",
        "masks=true",
        f"run_dir={tmp_path}",
    )
    got, scored = read_json(tmp_path / "predictions.json"), read_json(tmp_path / "eval/results/detections.json")
    assert len(scored) > len(got) > 20 and min(row["score"] for row in got) >= 0.3
    for ours in got:
        theirs = min(scored, key=lambda row: abs(row["score"] - ours["score"]))
        assert (ours["file_name"], ours["category_id"]) == (f"{theirs['image_id']}.png", theirs["category_id"])
        assert [*ours["bbox"], ours["score"]] == pytest.approx([*theirs["bbox"], theirs["score"]], abs=1e-3)
    drawn = np.asarray(Image.open(tmp_path / "annotated/val_0000.png.jpg"))
    assert drawn.shape == SCENES[0].image.shape and drawn.mean() < 0.9 * SCENES[0].image.mean()


def test_bad_files_are_reported_and_like_names_stay_apart(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(images, "LARGEST_IMAGE", 100_000)
    for name in ("north/a.jpg", "south/a.jpg", "south/a.png"):
        write_image(tmp_path / "in" / name)
    write_image(tmp_path / "in/huge.png", (400, 400))
    for name in ("broken.jpg", "broken.mp4"):
        write_text(tmp_path / "in" / name, "not a picture")
    assert "3 of the files could not be read" in refusal(
        "predict", f"ckpt={trained}", f"source={tmp_path / 'in'}", f"run_dir={tmp_path}"
    )
    printed = capsys.readouterr().out
    assert all(
        text in printed for text in ("broken.jpg: the image", "broken.mp4: the video", "huge.png: the image is past")
    )
    written = sorted(path.relative_to(tmp_path / "annotated").as_posix() for path in tmp_path.glob("annotated/*/*"))
    assert written == ["north/a.jpg", "south/a.jpg", "south/a.png.jpg"]
    assert isinstance(read_json(tmp_path / "predictions.json"), list)


def test_a_video_comes_back_annotated(trained, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "flight.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (320, 256))
    for scene in SCENES:
        writer.write(np.ascontiguousarray(scene.image[..., ::-1]))
    writer.release()
    run("predict", f"ckpt={trained}", f"source={tmp_path / 'flight.avi'}", "min_score=0.2", f"run_dir={tmp_path}")
    found, video = (
        read_json(tmp_path / "predictions.json"),
        cv2.VideoCapture(str(tmp_path / "annotated/flight.avi.mp4")),
    )
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (6, 12)
    assert len({row["frame"] for row in found}) > 3 and min(row["score"] for row in found) >= 0.2


def test_paths_arrays_and_tensors_give_the_same_boxes_in_original_pixels(trained, tmp_path):
    model, pixels = drone_ood.load(trained, min_score=0.2), SCENES[0].image
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    first, *others = model([save_scenes(tmp_path / "in") / "val_0000.png", pixels, tensor, tensor / 255])
    assert len(first.names) > 2 and first.names == [model.classes[label] for label in first.labels]
    assert all(np.array_equal(other.boxes, first.boxes) for other in others)
    assert model(pixels.repeat(2, 0).repeat(2, 1)).boxes == pytest.approx(2 * first.boxes)
    with pytest.raises(drone_ood.InputError, match="floats from 0 to 1"):
        model(pixels.astype(float))


def test_tiles_find_what_shrinking_loses(trained, tmp_path):
    from torchvision.ops import box_iou

    scene = draw_scene("", np.random.default_rng(3), (1280, 1024))
    results = (drone_ood.load(trained, min_score=0.2, tile=tile)(scene.image) for tile in (None, 256))
    overlaps = (box_iou(torch.from_numpy(scene.boxes), torch.from_numpy(result.boxes)) for result in results)
    whole, tiled = ((overlap > 0.5).any(1).float().mean() for overlap in overlaps)
    assert whole < 0.2 and tiled > 0.6
    Image.fromarray(scene.image).save(tmp_path / "a.jpg")
    run(
        "predict",
        f"ckpt={trained}",
        f"source={tmp_path / 'a.jpg'}",
        "data.tile=250",
        "masks=true",
        f"run_dir={tmp_path}",
    )
    assert Image.open(tmp_path / "annotated/a.jpg").size == (1280, 1024)


class SparseRetinaHead(torch.nn.Module):
    """The example in docs/extending.md."""

    def __init__(self, original, width, classes, anchors=9):
        super().__init__()
        self.original, self.sizes = original.requires_grad_(False), (classes, 4)
        branches = [Branch("class", anchors * classes, bias=-4.6, inactive=-8.0), Branch("box", anchors * 4)]
        self.sparse = CEASCHead(width, branches, mask=FixedRatio(0.9))

    def forward(self, features):
        result = self.sparse(features)
        logits, boxes = (x.reshape(len(x), -1, size) for x, size in zip(result.outputs, self.sizes, strict=True))
        if not self.training:  # a position with either branch skipped yields no detection
            skipped = ~result.masks.all(0).repeat_interleave(logits.shape[1] // result.masks.shape[2], 1)
            logits = logits.masked_fill(skipped[..., None], -1e4)
        self.own_losses = result.losses
        return {"cls_logits": logits, "bbox_regression": boxes}

    def compute_loss(self, *arguments):
        return self.original.compute_loss(*arguments) | self.own_losses


def test_the_head_works_in_torchvisions_retinanet():
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    model = RetinaNet(backbone, 3, min_size=64, max_size=64, score_thresh=0.001)
    model.head = SparseRetinaHead(model.head, backbone.out_channels, 3)
    image, target = torch.rand(3, 64, 64), {"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}
    losses = model([image, image], [target, target])
    sum(losses.values()).backward()
    assert set(losses) == {"classification", "bbox_regression", "norm", "amm"}
    assert model.head.sparse.tower(0).mask.weight.grad.any() and backbone.body.conv1.weight.grad.any()
    assert len(model.eval()([image])[0]["boxes"]) > 0


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda settings, marker: settings.update(seed=Trap(marker)),
        lambda settings, marker: settings["head"].update(_target_="os.mkdir", path=marker),
        lambda settings, marker: settings["head"].update(name="${oc.env:SECRET}"),
        lambda settings, marker: settings["backbone"].update(name="hf-hub:someone/model"),
        lambda settings, marker: settings.pop("neck"),
    ],
    ids=["pickle", "target", "interpolation", "hub", "incomplete"],
)
def test_a_strangers_checkpoint_runs_nothing(trained, tmp_path, monkeypatch, tamper):
    monkeypatch.setenv("SECRET", "dense")
    content = torch.load(trained / "checkpoints/best.ckpt")
    tamper(content["drone_ood"]["settings"], str(tmp_path / "marker"))
    torch.save(content, tmp_path / "stranger.ckpt")
    for command, key in (("eval", "ckpt"), ("train", "init")):
        assert refusal(command, f"{key}={tmp_path / 'stranger.ckpt'}", *QUICK[:2], f"run_dir={tmp_path / command}")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("suffix", [".ckpt", ".onnx"])
@pytest.mark.parametrize("length", [0, 10, 50_000])
def test_a_truncated_file_is_refused(trained, tmp_path, suffix, length):
    (tmp_path / f"cut{suffix}").write_bytes((trained / "checkpoints/best.ckpt").read_bytes()[:length])
    with pytest.raises(drone_ood.InputError, match="damaged"):
        drone_ood.load(tmp_path / f"cut{suffix}")


def test_training_and_scoring_open_no_connection(tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    run(
        "train",
        *QUICK,
        "backbone=resnet18",
        "backbone.pretrained=false",
        "data.workers=0",
        f"run_dir={tmp_path / 'run'}",
    )
    content = torch.load(tmp_path / "run/checkpoints/best.ckpt")
    content["drone_ood"]["settings"]["backbone"]["pretrained"] = True
    torch.save(content, tmp_path / "model.ckpt")
    run("eval", f"ckpt={tmp_path / 'model.ckpt'}", "data.workers=0", f"run_dir={tmp_path / 'eval'}")
    assert attempts == []
