"""Exports in lower precision, for OpenVINO, in batches, and without their resizing or NMS."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import batched_nms

import drone_ood
from drone_ood.imports import import_openvino
from drone_ood.inference.export.graphs import postprocessing
from tests.support import read_json, refusal, run, write_pixels
from tests.test_export import assert_same, onnx, onnxruntime, scene


@pytest.fixture(scope="module")
def openvino_export(trained, tmp_path_factory):
    pytest.importorskip("openvino")
    return drone_ood.export({"ckpt": trained, "format": "openvino", "run_dir": tmp_path_factory.mktemp("ir") / "é 1"})


@pytest.mark.parametrize("size", [(320, 256), (150, 333)])
def test_openvino_detects_what_pytorch_does(trained, openvino_export, size):
    want, model = drone_ood.load(trained, "cpu")(scene(size)), drone_ood.load(openvino_export.dir)
    assert_same(model(scene(size)), want)
    assert want.names and not model(np.full((*size[::-1], 3), 124, np.uint8)).names  # and not the last frame's


def test_openvino_runs_it_alone(trained, openvino_export):
    core, image = import_openvino().Core(), scene((320, 256))[:250].repeat(2, 0).repeat(2, 1)
    model, want = core.read_model(openvino_export.path), drone_ood.load(trained, "cpu")(image).boxes
    found = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image)
    assert np.abs(found["boxes"] - want[:, None]).max(2).min(1).max() < 0.05
    assert json.loads(model.get_rt_info("classes").astype(str)) == ["car", "truck", "boat", "tent"]


def test_its_two_files_belong_together(openvino_export, tmp_path):
    shutil.copy(openvino_export.path, tmp_path)
    for content in (None, openvino_export.path.with_suffix(".bin").read_bytes()[:-1] + b"?"):
        if content:
            (tmp_path / "model.bin").write_bytes(content)
        with pytest.raises(drone_ood.InputError, match=r"model\.bin is missing, damaged or another's"):
            drone_ood.load(tmp_path)


def test_benchmark_takes_an_export(openvino_export, tmp_path):
    run("benchmark", f"ckpt={openvino_export.path}", "seconds=0", "images=2", f"run_dir={tmp_path}")
    results = read_json(tmp_path / "benchmark.json")
    assert results["export/ms"] > 0 and 0 < results["export/active"] < 0.5


def test_predict_loads_neither_telemetry_nor_the_training_stack(openvino_export, tmp_path):
    source = write_pixels(tmp_path / "a.png", scene((320, 256)))
    script = (
        "import sys; from drone_ood.cli.main import main\n"
        "for ckpt in sys.argv[1:]:\n"
        f"    sys.argv[1:] = ['predict', 'ckpt=' + ckpt, {f'source={source}'!r}]; main()\n"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    command = [sys.executable, "-c", script, "drone_fast", openvino_export.path]
    loaded = set(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split())
    unwanted = {"openvino_telemetry", "lightning", "wandb", "albumentations", "torchmetrics", "matplotlib", "sklearn"}
    assert {"timm", "openvino"} <= loaded and not loaded & unwanted


@pytest.mark.parametrize(
    ("form", "precision"),
    [
        ("openvino", "int8"),
        ("onnx_fixed", "int8"),
        ("onnx_fixed", "fp16"),
        *(
            pytest.param(*pair, marks=pytest.mark.acceptance)
            for pair in [("onnx", "int8"), ("onnx", "fp16"), ("openvino", "fp16"), ("onnx_fixed", "fp32")]
        ),
    ],
)
def test_lower_precision_keeps_the_score(trained, tmp_path, form, precision):
    from tests.tensorrt_table import violations

    pytest.importorskip(form.partition("_")[0])
    exported = drone_ood.export({"ckpt": trained, "format": form, "precision": precision, "run_dir": tmp_path})
    if precision != "fp32":
        assert exported.metrics == read_json(tmp_path / "agreement.json") and exported.metrics["boxes"] > 50
        assert min(exported.metrics["recall"], exported.metrics["precision"]) > 0.9
    scores = drone_ood.evaluate({"ckpt": exported, "run_dir": tmp_path / "scores"}).metrics
    assert scores["coco/AP"] == pytest.approx(read_json(trained / "metrics.json")["coco/AP"], abs=4)
    if form == "onnx_fixed":
        graph = onnx.load(exported.path)
        assert not violations(graph)
        kind = {"fp32": onnx.TensorProto.FLOAT, "fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}
        assert {each.data_type for each in graph.graph.initializer if each.dims[2:] == [3, 3]} >= {kind[precision]}


@pytest.mark.acceptance
@pytest.mark.parametrize("form", ["onnx", "openvino"])
def test_int8_costs_the_shipped_model_under_a_point(unpack, tmp_path, form):
    root = unpack("visdrone/train-0.tar", "visdrone/val.tar", "visdrone/val-rest.tar")
    source = next(root.rglob("*-train/images"))
    exported = drone_ood.export({"format": form, "precision": "int8", "source": source, "run_dir": tmp_path})
    exact, rounded = (
        drone_ood.evaluate({"ckpt": ckpt, "data.root": root, "run_dir": tmp_path / "scores"}).metrics["visdrone/AP"]
        for ckpt in ("drone_fast", exported)
    )
    print(f"AP {exact:.2f}, and {rounded:.2f} in int8, with {exported.metrics}")
    assert rounded > exact - 1


def test_settings_that_cannot_work_are_refused(trained, tmp_path):
    assert "Give source=" in refusal("export", "precision=int8", f"run_dir={tmp_path}")
    assert "no effect with precision=fp32" in refusal("export", f"source={tmp_path}")
    assert "no effect with format=weights" in refusal("export", "format=weights", "precision=fp16")
    assert "no effect with format=onnx" in refusal("export", "shape=[640,480]")


@pytest.mark.parametrize("form", ["onnx", pytest.param("onnx_fixed", marks=pytest.mark.acceptance)])
def test_a_batch_without_resizing_or_nms(trained, tmp_path, form):
    settings = "batch=2", "resize=false", "nms=false", f"format={form}"
    exported = drone_ood.export({"ckpt": trained, "run_dir": tmp_path}, settings)
    images, reference = np.stack([scene((320, 256), seed) for seed in (1, 2)]), drone_ood.load(trained, "cpu")
    assert not {"NonMaxSuppression"} & {node.op_type for node in onnx.load(exported.path).graph.node}
    outputs = onnxruntime.InferenceSession(exported.path).run(["boxes", "scores", "labels"], {"image": images})
    for image, *parts in zip(images, *outputs, strict=True):
        boxes, scores, labels = (torch.from_numpy(part[parts[1] > 0.3]) for part in parts)
        kept, want = batched_nms(boxes, scores, labels, 0.6), reference(image)
        assert len(kept) < len(boxes) and np.abs(boxes[kept].numpy() - want.boxes[:, None]).max(2).min(1).max() < 0.02
        assert_same(drone_ood.load(exported)(image), want)


@given(st.integers(0, 10**6), st.integers(1, 30), st.booleans())
def test_the_nms_inside_is_torchvisions_and_names_what_it_cut(seed, limit, is_fixed):
    random = np.random.default_rng(seed)
    corners, sides = random.uniform(0, 40, (2, 30, 2)), random.uniform(10, 30, (2, 30, 2))
    found = np.dstack([corners, corners + sides, random.random((2, 30)), random.integers(3, size=(2, 30))]).astype("f")
    text = '<ir_version: 10, opset_import: ["" : 18]>' + postprocessing(3, 0.5, limit, is_fixed, batch=2)
    inputs = {"threshold": np.float32([0.4]), "last_candidate": np.zeros(2, "f"), "factors": np.full((2, 2), 2, "f")}
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    for rows, boxes, scores, labels, cutoff in zip(found, *session.run(None, {"found": found} | inputs), strict=True):
        rows = torch.from_numpy(rows[rows[:, 4] > 0.4])
        want, count = rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.5)].numpy(), np.count_nonzero(scores)
        assert np.column_stack([boxes / 2, scores, labels])[:count] == pytest.approx(want[:limit])
        assert not boxes[count:].any() and cutoff == want[limit:, 4].max(initial=0)
