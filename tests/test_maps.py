"""Mosaics with planted objects, and photos with a GPS position."""

import math
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from scipy import ndimage
from scipy.spatial import KDTree

import drone_ood
from drone_ood.data.frames import camera_facts
from drone_ood.data.images import Resize
from drone_ood.data.mosaic import Mosaic
from drone_ood.data.readers.demo import draw_scene
from drone_ood.inference.mosaics import detect_mosaic
from drone_ood.inference.predictor import Prediction, Predictor
from drone_ood.settings import Decoding
from drone_ood.structures import Detections
from tests.support import peak_megabytes, read_json, refusal, run, write_pixels

rasterio = pytest.importorskip("rasterio")

RADIUS = 6378137


def from_mercator(x, y):
    return math.degrees(x / RADIUS), math.degrees(math.atan(math.sinh(y / RADIUS)))


# Each has a grid, and the longitude and latitude of a pixel by a way that does not go through PROJ.
PROJECTIONS = {
    "EPSG:3857": ((0.1, 0, -8e6, 0, -0.1, -4e6), lambda x, y: from_mercator(-8e6 + 0.1 * x, -4e6 - 0.1 * y)),
    # Near a zone's central meridian at the equator, UTM is a plain scaling of 0.9996. This grid is also turned.
    "EPSG:32633": (
        (0.08, 0.06, 500_000, 0.06, -0.08, 3000),
        lambda x, y: (
            15 + (0.08 * x + 0.06 * y) / 0.9996 / 111319.491,
            (3000 + 0.06 * x - 0.08 * y) / 0.9996 / 110574.276,
        ),
    ),
}


def open_mosaic(path, size, crs="EPSG:3857", count=3, dtype="uint8", **options):
    grid = rasterio.Affine(*PROJECTIONS[crs][0])
    return rasterio.open(path, "w", "GTiff", *size, count, crs, grid, dtype, **options)


def write_mosaic(path, pixels, **options):
    with open_mosaic(path, pixels.shape[1::-1], count=pixels.shape[2], dtype=pixels.dtype, **options) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


class Blobs(Predictor):
    """Finds bright rectangles a little off their places, and never twice with the same class."""

    def __init__(self, window=128):
        super().__init__(torch.device("cpu"), Resize(window), None, 0.6, False)
        self.calls = 0

    def run(self, batch):
        self.calls += 1
        places = ndimage.find_objects(ndimage.label(batch.images[0, 0].numpy() > 200)[0])
        boxes = (
            torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in places]).view(-1, 4)
            + torch.rand(len(places), 4)
            - 0.5
        )
        return [
            Prediction(
                Detections(boxes, 0.5 + torch.rand(len(boxes)) / 2, torch.full([len(boxes)], self.calls)), None, 1.0
            )
        ]


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(list(PROJECTIONS)), st.sampled_from([6, 16, 44]))
def test_planted_objects_are_found_once_and_in_their_places(tmp_path_factory, seed, crs, side):
    random, pixels = np.random.default_rng(seed), np.full((420, 600, 3), 60, np.uint8)
    corners = np.mgrid[0:540:60, 0:360:60].reshape(2, -1).T + random.integers(0, 12, (54, 2))
    for x, y in corners:
        pixels[y : y + side, x : x + side] = 255
    with closing(Mosaic(write_mosaic(tmp_path_factory.mktemp("m") / "a.tif", pixels, crs=crs), Decoding())) as mosaic:
        boxes = detect_mosaic(Blobs(), mosaic)[0].detections.boxes.numpy()
        found = mosaic.degrees((boxes[:, :2] + boxes[:, 2:]) / 2)
    wanted = np.array([PROJECTIONS[crs][1](*corner + side / 2) for corner in corners])
    assert len(found) == 54 and np.abs(found - wanted[:, None]).max(2).min(1).max() < 0.07 / 111_000


def test_empty_ground_is_skipped_and_deep_values_share_one_contrast(tmp_path):
    values = np.full((256, 1280, 1), -9999, np.float32)
    values[:, :256] = np.random.default_rng(0).normal(20, 0.1, (256, 256, 1))
    values[30:50, 30:50] = 37  # the only warm thing, so the other windows must not stretch their noise
    with closing(Mosaic(write_mosaic(tmp_path / "a.tif", values, nodata=-9999), Decoding())) as mosaic:
        boxes = detect_mosaic(blobs := Blobs(), mosaic)[0].detections.boxes
    assert boxes.round().tolist() == [[30, 30, 50, 50]] and blobs.calls == 9


def test_predict_writes_geojson_at_any_ground_resolution(trained, tmp_path):
    scenes = [draw_scene("", np.random.default_rng(seed)) for seed in range(2)]
    pixels = np.dstack([np.hstack([scene.image for scene in scenes]), np.full((256, 640), 255, np.uint8)])
    pixels[:, 500:, 3] = 0
    source = write_mosaic(tmp_path / "é [1].tif", pixels, alpha="yes", photometric="rgb")
    run("predict", f"ckpt={trained}", f"source={source}", f"run_dir={tmp_path / 'out'}")
    features, rows = (
        read_json(tmp_path / "out/predictions.geojson")["features"],
        read_json(tmp_path / "out/predictions.json"),
    )
    assert len(features) == len(rows) == sum(read_json(tmp_path / "out/counts.json").values()) > 4
    for feature, (x, y, width, height) in zip(features, (row["bbox"] for row in rows), strict=True):
        ring = [(x, y), (x, y + height), (x + width, y + height), (x + width, y), (x, y)]  # anticlockwise on a map
        want = [PROJECTIONS["EPSG:3857"][1](*point) for point in ring]
        assert (
            np.array(feature["geometry"]["coordinates"][0]) == pytest.approx(np.array(want), abs=1e-8, rel=0)
            and x + width / 2 < 500
        )

    fine = write_mosaic(tmp_path / "fine.tif", pixels.repeat(3, 0).repeat(3, 1), alpha="yes", photometric="rgb")
    metres = 0.3 * math.cos(math.radians(from_mercator(0, -4e6)[1]))
    coarse = drone_ood.load(trained, gsd=metres)(fine)
    assert coarse.boxes[:3] / 3 == pytest.approx(drone_ood.load(trained)(source).boxes[:3], abs=1)

    tracked = drone_ood.predict({"ckpt": trained, "source": source, "track": True, "run_dir": tmp_path / "tracked"})
    assert tracked.metrics["counts"] == read_json(tmp_path / "out/counts.json")
    with open_mosaic(tmp_path / "wrong.tif", (64, 64)) as file:
        file.crs = "EPSG:4326"
    assert "outside its coordinate system" in refusal(
        "predict", f"ckpt={trained}", f"source={tmp_path / 'wrong.tif'}", f"run_dir={tmp_path / 'out'}"
    )
    assert read_json(tmp_path / "out/predictions.json") == rows
    source.write_bytes(source.read_bytes()[:100_000])
    assert (
        "cannot be read"
        in drone_ood.predict({"ckpt": trained, "source": source, "run_dir": tmp_path / "cut"}).errors[0]
    )
    assert "no effect" in refusal("predict", f"source={source}", "save_images=false")


def tagged(path, **gps):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS[f"GPS{name}"]: value for name, value in gps.items()}
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.DateTimeOriginal: "2026:05:01 10:20:30",
        ExifTags.Base.OffsetTimeOriginal: "-03:00",
    }
    return write_pixels(path, draw_scene("", np.random.default_rng(1)).image, exif=exif)


def test_a_photo_passes_on_its_cameras_position(trained, tmp_path):
    place = {"Latitude": (33.0, 30.0, 36.0), "LatitudeRef": "S", "Longitude": (70.0, 45.0, 0.0), "LongitudeRef": "W"}
    source = tagged(tmp_path / "a.jpg", **place, Altitude=12.5, AltitudeRef=b"\1")
    run("predict", f"ckpt={trained}", f"source={source}", "save=[json,geojson]", f"run_dir={tmp_path / 'out'}")
    row, (feature,) = (
        read_json(tmp_path / "out/predictions.json")[0],
        read_json(tmp_path / "out/predictions.geojson")["features"],
    )
    wanted = {
        "camera_latitude": -33.51,
        "camera_longitude": -70.75,
        "camera_altitude": -12.5,
        "camera_time": "2026-05-01T10:20:30-03:00",
    }
    assert row.items() >= wanted.items() and "latitude" not in row
    assert feature["geometry"]["coordinates"] == [-70.75, -33.51] and feature["properties"]["position_of"] == "camera"
    for nonsense in (
        {"Status": "V"},
        {"Latitude": (0.0,) * 3, "Longitude": (0.0,) * 3},
        {"Latitude": (95.0, 0.0, 0.0)},
    ):
        assert camera_facts(tagged(tmp_path / "b.jpg", **place | nonsense)).keys() == {"time"}


@pytest.mark.acceptance
@pytest.mark.parametrize("crs", PROJECTIONS)
def test_600_megapixels_in_under_2_gb(tmp_path, crs):
    """One file is in tiles and the other in strips. Noise keeps every window from being skipped."""
    path, random = tmp_path / "a.tif", np.random.default_rng(0)
    corners = np.mgrid[100:29900:307, 100:19900:293].reshape(2, -1).T
    with open_mosaic(path, (30000, 20000), crs, tiled=crs == "EPSG:3857") as file:
        for top in range(0, 20000, 500):
            ground = random.integers(58, 63, (1, 500, 30000), np.uint8).repeat(3, 0)
            for x, y in corners[np.abs(corners[:, 1] - top) < 500] - (0, top):
                ground[:, max(y, 0) : max(y + 40, 0), x : x + 40] = 255
            file.write(ground, window=((top, top + 500), (0, 30000)))
    with closing(Mosaic(path, Decoding())) as mosaic:
        boxes = detect_mosaic(Blobs(800), mosaic)[0].detections.boxes.numpy()
        found = mosaic.degrees((boxes[:, :2] + boxes[:, 2:]) / 2)
    wanted = np.array([PROJECTIONS[crs][1](*corner + 20) for corner in corners])
    error = KDTree(found).query(wanted)[0].max() * 111_000 / 0.1
    peak = peak_megabytes("predict", f"source={path}", f"run_dir={tmp_path / 'out'}")
    path.unlink()
    print(f"{peak:.0f} MB. {len(found)} of {len(wanted)} objects, off by at most {error:.2f} pixels")
    assert peak < 2000 and len(found) == len(wanted) and error < 1
