"""`drone_robust`, and its comparison with `drone_fast`."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import drone_ood
from benchmarks import robustness
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.samples import stack_images
from drone_ood.inference.runtimes.pytorch import optimise
from drone_ood.models.backbones.features import Backbone
from tests.support import small_model, write_pixels, write_visdrone

CPU = torch.device("cpu")


@cache
def stretcher():
    backbone = Backbone("mobilenetv4_conv_small", [8], auto_contrast=True).eval()
    backbone.body, backbone.picks = nn.Unflatten(0, (1, -1)), [0]
    return backbone


def stretched(*images):
    """The pixels that a network's body is given."""
    (scaled,) = (backbone := stretcher())(stack_images(images)[0])
    return (scaled * backbone.std + backbone.mean).permute(0, 2, 3, 1).numpy()


def hazy(seed, size=(320, 256)):
    return (draw_scene("", np.random.default_rng(seed), size).image * 0.3 + [150, 130, 100]).astype(np.uint8)


@given(st.integers(0, 999), st.integers(40, 100), st.integers(0, 255), st.integers(15, 90))
def test_auto_contrast_follows_its_equation_whatever_the_padding_and_the_batch(seed, side, level, spread):
    image = np.random.default_rng(seed).normal(level, spread, (side, 70, 3)).clip(0, 255).astype(np.uint8)
    mean, deviation = image[::8, ::8].mean((0, 1)), image[::8, ::8].std((0, 1)).clip(255 / 36)
    low, high = (mean - 3 * deviation).clip(0), (mean + 3 * deviation).clip(max=255)
    want = ((image - low) * (255 / (high - low)).clip(max=6)).clip(0, 255)
    assert np.abs(stretched(image, hazy(0))[0, :side, :70] - want).max() < 0.01


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (124, 116, 104)])
def test_a_flat_image_stays_flat(colour):
    assert np.ptp(stretched(np.full((32, 32, 3), colour, np.uint8)), axis=(1, 2)).max() == 0


@pytest.mark.parametrize(("rows", "columns"), [(8, 0), (0, 48), (64, 16)])
def test_black_bars_do_not_change_the_stretch(rows, columns):
    barred = np.pad(hazy(0), ((rows, rows), (columns, columns), (0, 0)), constant_values=3)
    got = stretched(barred)[0, rows : rows + 256, columns : columns + 320]
    assert np.abs(got - stretched(hazy(0))[0]).max() < 0.01


def test_drone_fast_undoes_a_stored_drone_robust(tmp_path):
    stored = drone_ood.export("experiment=drone_robust", "format=weights", {"run_dir": tmp_path}).path
    models = ("drone_fast", []), (stored, ["experiment=drone_fast"]), (stored, [])
    fast, undone, robust = (drone_ood.load(ckpt, "cpu", min_score=0.02, settings=own)(hazy(0)) for ckpt, own in models)
    assert fast.scores.tolist() == undone.scores.tolist() != robust.scores.tolist()


def test_an_untrained_drone_robust_is_timed_at_the_active_ratio_asked_for(tmp_path):
    brief = "data.image_size=320", "seconds=0.01", "images=1", {"run_dir": tmp_path}
    assert drone_ood.benchmark("experiment=drone_robust", *brief).metrics["sparse/active"] == pytest.approx(
        0.1, abs=0.01
    )


def test_auto_contrast_takes_no_part_in_training():
    plain, robust = (small_model(f"backbone.auto_contrast={each}", "head.depth=1").backbone for each in (False, True))
    robust.load_state_dict(plain.state_dict())
    images = stack_images([hazy(0)])[0]
    assert torch.equal(plain.train()(images)[0], robust.train()(images)[0])
    assert not torch.allclose(plain.eval()(images)[0], robust.eval()(images)[0])


def mix_statistics(norm, inputs, share=0.3):
    """Equation 4 of Schneider et al., written into the norm before it runs."""
    if inputs[0].shape[2] == 256 // 8:
        variance, mean = torch.var_mean(inputs[0][..., ::2, ::2], (0, 2, 3), correction=0)
        norm.running_mean.lerp_(mean, share)
        norm.running_var.lerp_(variance, share)


@pytest.mark.parametrize("name", ["mobilenetv4_s", "resnet18"])
@torch.no_grad()
def test_norm_adaptation_follows_its_equation(name):
    model = small_model(f"backbone={name}", "backbone.norm_adaptation=0.3", "head.depth=1").eval()
    images = stack_images([hazy(0)])[0]
    norms = [each for each in model.backbone.modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        for values in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            values.uniform_(0.5, 1)
    got, plain = optimise(model, CPU, half=False).backbone(images), model.backbone(images)
    for norm in norms:
        norm.register_forward_pre_hook(mix_statistics)
    for ours, want, before in zip(got, model.backbone(images), plain, strict=True):
        assert (ours - want).abs().max() < 1e-3 * want.abs().max()
        assert (ours - want).abs().max() < 0.1 * (before - want).abs().max()


def test_norm_adaptation_hardly_depends_on_padding_or_the_batch():
    model = small_model("backbone=mobilenetv4_s", "backbone.norm_adaptation=0.3", "head.depth=1").eval()
    adapted = optimise(model, CPU, half=False).backbone
    alone, padded = stack_images([hazy(0)])[0], stack_images([hazy(0), 255 - hazy(1, (704, 512))])[0]
    inner = 0, ..., slice(24), slice(32)
    want, got, before = (maps[0][inner] for maps in (adapted(alone), adapted(padded), model.backbone(alone)))
    assert (got - want).abs().mean() < 0.1 * (before - want).abs().mean()


def test_a_backbone_without_batch_norm_runs_unadapted_and_says_so(caplog):
    model = small_model("backbone=convnext_atto", "backbone.norm_adaptation=0.3", "head.depth=1").eval()
    images = stack_images([hazy(0)])[0]
    torch.testing.assert_close(
        optimise(model, CPU, half=False).backbone(images), model.backbone(images), atol=1e-3, rtol=0
    )
    assert "backbone.norm_adaptation has no effect" in caplog.text


def test_the_shipped_model_sees_more_through_haze_as_drone_robust(unpack, tmp_path):
    settings = {"ckpt": "drone_fast", "data.root": unpack("visdrone/val.tar"), "run_dir": tmp_path}
    few = "corruptions=[fog]", "data.batch_size=1", "trainer.limit_val_batches=3", "data.image_size=800"
    fast, robust = (drone_ood.evaluate(settings, *few, *own).metrics for own in ([], ["experiment=drone_robust"]))
    assert robust["corruption/fog/strength3/visdrone/AP"] > 1.5 * fast["corruption/fog/strength3/visdrone/AP"]


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("form", "precision"), [("onnx", "fp32"), ("openvino", "fp32"), ("onnx_fixed", "fp16"), ("openvino", "int8")]
)
def test_an_export_adapts_to_each_image(trained, tmp_path, form, precision):
    onnx, setting = pytest.importorskip("onnx"), ("backbone.auto_contrast=true", "backbone.norm_adaptation=0.3")
    exported = drone_ood.export(
        {"ckpt": trained, "format": form, "precision": precision, "run_dir": tmp_path}, *setting
    )
    image = hazy(1, (320, 256) if form == "onnx_fixed" else (300, 200))
    want, got = drone_ood.load(trained, "cpu", settings=setting)(image), drone_ood.load(exported.path)(image)
    assert len(want.boxes) and len(want.boxes) != len(drone_ood.load(trained, "cpu")(image).boxes)
    if precision == "fp32":
        assert got.boxes == pytest.approx(want.boxes, abs=0.05)
    else:
        assert min(exported.metrics["recall"], exported.metrics["precision"]) > 0.85
    if form == "onnx_fixed":
        from tests.tensorrt_table import violations

        assert not violations(onnx.load(exported.path))


def write_flights(root, luminances):
    for split, own in (("train", luminances), ("val", {"9_a": 120})):
        folder = write_visdrone(root, split, dict.fromkeys(own, "10,10,30,30,1,4,0,0\n"))
        for stem, luminance in own.items():
            write_pixels(folder / "images" / f"{stem}.jpg", np.full((96, 160, 3), luminance, np.uint8))


def stems(split):
    return {file.stem for file in (split / "images").iterdir()}


def test_no_flight_with_a_dark_image_is_trained_on(tmp_path):
    write_flights(tmp_path / "all", {"1_a": 120, "1_b": 30, "2_a": 120, "2_b": 60, "3_a": 40})
    robustness.lay_out(tmp_path / "all", tmp_path)
    assert stems(tmp_path / "day/train") == {"2_a"} and stems(tmp_path / "dark/val") == {"1_b", "3_a"}
    assert stems(tmp_path / "day/val") == stems(tmp_path / "sample/val") == {"9_a"}


@pytest.mark.acceptance
@pytest.mark.parametrize(("comparison", "rows"), [("corruptions", 11), ("night", 5)])
def test_the_table_has_a_column_for_each_recipe(tmp_path, capsys, comparison, rows):
    write_flights(tmp_path / "all", {"1_a": 30, "2_a": 120, "3_a": 140})
    quick = ["trainer.max_steps=1", "data.image_size=160", "data.crop=96", "backbone.pretrained=false"]
    robustness.main([comparison, str(tmp_path / "all"), *quick * (comparison == "night"), "--folder", str(tmp_path)])
    table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert table[0].split() == ["|", "|", "drone_fast", "|", "drone_robust", "|"] and len(table) == 2 + rows
