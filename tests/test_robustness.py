"""`drone_robust`, and its comparison with `drone_fast`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import drone_ood
from benchmarks import robustness
from drone_ood.data.readers.demo import draw_scene
from drone_ood.data.samples import stack_images
from drone_ood.models.backbones.contrast import AutoContrast
from tests.support import small_model, write_pixels, write_visdrone


def stretched(*images):
    pixels = stack_images(images)[0].permute(0, 2, 3, 1)
    return AutoContrast()(pixels).view(pixels.shape).numpy()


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


def test_auto_contrast_takes_no_part_in_training():
    plain, robust = (small_model(f"backbone.auto_contrast={each}", "head.depth=1").backbone for each in (False, True))
    robust.load_state_dict(plain.state_dict())
    images = stack_images([hazy(0)])[0]
    assert torch.equal(plain.train()(images)[0], robust.train()(images)[0])
    assert not torch.allclose(plain.eval()(images)[0], robust.eval()(images)[0])


def test_the_shipped_model_sees_more_through_haze_as_drone_robust(unpack, tmp_path):
    settings = {"ckpt": "drone_fast", "data.root": unpack("visdrone/val.tar"), "run_dir": tmp_path}
    few = "corruptions=[fog]", "data.batch_size=1", "trainer.limit_val_batches=3", "data.image_size=800"
    fast, robust = (drone_ood.evaluate(settings, *few, *own).metrics for own in ([], ["experiment=drone_robust"]))
    assert robust["corruption/fog/strength3/visdrone/AP"] > 1.5 * fast["corruption/fog/strength3/visdrone/AP"]


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("form", "precision"), [("onnx", "fp32"), ("openvino", "fp32"), ("onnx_fixed", "fp16"), ("openvino", "int8")]
)
def test_an_export_has_auto_contrast_inside(trained, tmp_path, form, precision):
    onnx, setting = pytest.importorskip("onnx"), "backbone.auto_contrast=true"
    exported = drone_ood.export({"ckpt": trained, "format": form, "precision": precision, "run_dir": tmp_path}, setting)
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
