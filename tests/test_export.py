"""Exports in ONNX Runtime against PyTorch, on images other than the traced one."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import drone_ood
from benchmarks.subjects import config, save
from drone_ood.data.images import Resize, padded
from drone_ood.data.readers.demo import draw_scene
from drone_ood.inference.export.graphs import preprocessing
from drone_ood.models.build import build_model
from drone_ood.profiling import calibration
from tests.support import QUICK, read_json, refusal, run, write_pixels

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def scene(size, seed=1):
    return draw_scene("", np.random.default_rng(seed), size).image


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    run("export", f"ckpt={trained}", f"run_dir={folder}")
    return folder / "model.onnx"


def assert_same(got, want):
    assert got.names == want.names
    assert got.boxes == pytest.approx(want.boxes, abs=0.02) and got.scores == pytest.approx(want.scores, abs=1e-4)


@pytest.mark.parametrize("size", [(320, 256), (256, 320), (333, 150), (700, 40)])
def test_the_export_detects_what_pytorch_does(trained, exported, size):
    want = drone_ood.load(trained, "cpu")(scene(size))
    assert len(want.names) > 2 or size == (700, 40)
    assert_same(drone_ood.load(exported)(scene(size)), want)


def test_it_stands_alone_and_stays_sparse(trained, exported):
    session, large = onnxruntime.InferenceSession(exported), scene((320, 256)).repeat(2, 0).repeat(2, 1)
    boxes, active = session.run(["boxes", "active"], {"image": large})
    want = drone_ood.load(trained, "cpu")(large).boxes
    assert np.abs(boxes - want[:, None]).max(2).min(1).max() < 0.05 and 0 < active < 0.3
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["car", "truck", "boat", "tent"]
    assert sum(node.op_type == "NonZero" for node in onnx.load(exported).graph.node) == 3  # mask, ring and scores
    assert len(session.run(["boxes"], {"image": large, "min_score": np.float32([0.3])})[0]) < len(boxes)


@pytest.mark.parametrize(
    ("choices", "form"),
    [
        (["mask=amm"], []),
        (["experiment=drone_fast", "neck=sparse_p2"], []),
        (["mask=amm"], ["format=onnx_fixed", "shape=[320,256]"]),
    ],
    ids=["two masks", "recipe", "two masks at a fixed shape"],
)
@pytest.mark.acceptance
def test_other_models_export_too(tmp_path, choices, form):
    chosen, image = config("data=demo", "head.depth=1", *choices), scene((320, 256))
    model, probe = build_model(chosen, 3, download=False).eval(), torch.from_numpy(image).permute(2, 0, 1)[None]
    calibration.set_active(model, probe, 0.3)
    calibration.set_candidates(model, probe, 10.5)
    save(model, chosen, tmp_path / "a.ckpt")
    run("export", f"ckpt={tmp_path / 'a.ckpt'}", *form, f"run_dir={tmp_path}")
    want = drone_ood.load(tmp_path / "a.ckpt", "cpu", min_score=0.05001)(image)
    assert want.names
    assert_same(drone_ood.load(tmp_path, min_score=0.05001)(image), want)


def test_eval_and_predict_take_it(trained, exported, tmp_path):
    run("eval", f"ckpt={exported}", f"run_dir={tmp_path}")
    scores = {name: value for name, value in read_json(trained / "metrics.json").items() if "recall" not in name}
    assert read_json(tmp_path / "metrics.json") == pytest.approx(scores, abs=0.5)
    assert "Export again" in refusal("eval", f"ckpt={exported}", "head.threshold=0.1", f"run_dir={tmp_path}")
    run(
        "predict",
        f"ckpt={exported}",
        f"source={tmp_path / 'plots/predictions.png'}",
        "masks=true",
        f"run_dir={tmp_path}",
    )
    assert (tmp_path / "annotated/predictions.png.jpg").is_file()


def test_it_names_no_local_folder_and_takes_more_metadata(exported, tmp_path):
    content, model = exported.read_bytes(), onnx.load(exported)
    assert not any(
        os.fsencode(folder) in content for folder in (sys.prefix, Path(drone_ood.__file__).parent, exported.parents[1])
    )
    model.metadata_props.add(key="note", value="not JSON")
    onnx.save(model, tmp_path / "model.onnx")
    assert_same(*(drone_ood.load(path)(scene((320, 256))) for path in (tmp_path, exported)))


def test_its_sums_and_nms_fit_half_precision(exported):
    model = onnx.shape_inference.infer_shapes(onnx.load(exported))
    assert all(node.input[0] != "image" for node in model.graph.node if node.op_type == "Shape")
    floats = [value for value in model.graph.value_info if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT]
    model.graph.output.extend(floats)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    values = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"image": scene((320, 256))})
    assert (
        len(values) > 100 and max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in map(np.atleast_1d, values)) < 2048
    )


@given(st.integers(1, 3000), st.integers(1, 3000))
def test_the_resizing_inside_gives_our_sizes(width, height):
    text = '<ir_version: 10, opset_import: ["" : 18]>' + preprocessing(resize := Resize([333, 200]), None)
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    fitted, size, _ = session.run(None, {"image": np.zeros((height, width, 3), np.uint8)})
    assert np.abs(size[0] - resize.size((width, height))).max() <= 1 and fitted.shape[2:0:-1] == padded(size[0])


def test_external_data_is_refused(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(exported), "stranger.onnx", save_as_external_data=True, location="secret.bin")
    with pytest.raises(drone_ood.InputError, match="has external data"):
        drone_ood.load("stranger.onnx")


@pytest.mark.acceptance
def test_a_crowd_is_not_capped_in_either_runtime(trained, tmp_path, capsys):
    crowd, settings = np.tile(scene((320, 256), 4), (11, 10, 1)), ({"ckpt": trained}, "data.image_size=3200")
    one, exported = (
        len(drone_ood.load(trained)(scene((320, 256), 4)).names),
        drone_ood.export(*settings, f"run_dir={tmp_path}"),
    )
    source = {"source": write_pixels(tmp_path / "crowd.png", crowd), "annotate": False, "run_dir": tmp_path / "out"}
    counts = [drone_ood.predict(*model, source).metrics["detections"] for model in (settings, [{"ckpt": exported}])]
    assert (
        counts[0] > 600
        and counts == pytest.approx([110 * one] * 2, rel=0.15)
        and "has reached" not in capsys.readouterr().out
    )
    assert drone_ood.predict(*settings, source, "detector.max_detections=100").metrics["detections"] <= 100
    assert "has reached detector.max_detections=100" in capsys.readouterr().out


def test_an_empty_mask(exported):
    model = onnx.load(exported)
    biases = [tensor for tensor in model.graph.initializer if tensor.name.endswith("mask.bias")]
    for tensor in biases:
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32([-1e4]), tensor.name))
    boxes, active = onnxruntime.InferenceSession(model.SerializeToString()).run(
        ["boxes", "active"], {"image": scene((320, 256))}
    )
    assert len(biases) == 1 and boxes.shape == (0, 4) and active == 0


@pytest.mark.parametrize("budget", [600, 10])
def test_the_fixed_variant_reports_overflow(trained, tmp_path, budget):
    run("export", f"ckpt={trained}", "format=onnx_fixed", "shape=[640,512]", f"budget={budget}", f"run_dir={tmp_path}")
    path, image = tmp_path / "model_fixed.onnx", scene((320, 256)).repeat(2, 0).repeat(2, 1)
    boxes, overflow = onnxruntime.InferenceSession(path).run(["boxes", "overflow"], {"image": image})
    assert boxes.shape == (500, 4) and (overflow > 0) == (budget == 10)
    assert not {"NonZero", "Loop", "If"} & {node.op_type for node in onnx.load(path).graph.node}
    if budget == 600:
        assert_same(drone_ood.load(path)(image), drone_ood.load(trained, "cpu")(image))
        with pytest.raises(drone_ood.InputError, match="takes only 640x512"):
            drone_ood.load(path)(scene((100, 300)))


@pytest.mark.parametrize(
    "choice",
    [
        ("detector=retinanet", "head=querydet"),
        pytest.param(("detector=fsaf", "head=dense"), marks=pytest.mark.acceptance),
    ],
)
def test_other_one_stage_models(tmp_path, choice):
    run("train", *QUICK, *choice, "head.depth=1", "detector.min_score=0", f"run_dir={tmp_path / 'run'}")
    run("export", f"ckpt={tmp_path / 'run'}", f"run_dir={tmp_path}")
    got, want = (drone_ood.load(tmp_path / name, "cpu")(scene((300, 200))) for name in ("model.onnx", "run"))
    assert got.scores[:20] == pytest.approx(want.scores[:20], abs=1e-5) and len(want.scores) > 20


def test_a_two_stage_model_is_refused(tmp_path):
    run("train", *QUICK, "detector=faster_rcnn", f"run_dir={tmp_path / 'run'}")
    assert "only one-stage" in refusal("export", f"ckpt={tmp_path / 'run'}", f"run_dir={tmp_path}")


def test_slim_weights(trained, tmp_path):
    last = trained / "checkpoints/last.ckpt"
    run("export", f"ckpt={last}", "format=weights", f"run_dir={tmp_path}")
    assert (tmp_path / "model.ckpt").stat().st_size < last.stat().st_size / 2
    assert "run_dir" not in torch.load(tmp_path / "model.ckpt")["drone_ood"]["settings"]
    assert_same(*(drone_ood.load(path)(scene((320, 256))) for path in (tmp_path / "model.ckpt", last)))
