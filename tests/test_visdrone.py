"""Reading and downloading VisDrone, and its result files."""

import csv
import io
import logging
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

from drone_ood.data import download
from drone_ood.data.readers.visdrone import VisDrone
from drone_ood.errors import InputError
from drone_ood.structures import ANY_CLASS, NO_CLASS
from tests.support import write_visdrone

CLEAN = "10,20,30,40,1,4,0,0\n1,2,3,4,1,10,0,0\n"


def read_one(root, text):
    write_visdrone(root, "val", {"a": text})
    return VisDrone(root).read("val")[0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", ",\r\n\r\n"),
        CLEAN.replace("\n", "\r").replace(",", ", "),
        "left,top,width,height,score,category,truncation,occlusion\n" + CLEAN.strip(),
        "\n,,,,,,,\n" + CLEAN + "611,158,4,0,1,4,0,0\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    record = read_one(tmp_path, text)
    assert (record.boxes.tolist(), record.labels.tolist()) == ([[10, 20, 40, 60], [1, 2, 4, 6]], [3, 9])


def test_categories(tmp_path):
    record = read_one(tmp_path, "".join(f"1,2,3,4,1,{c},0,0\n" for c in range(12)) + "1,2,3,4,0,4,0,0")
    assert record.labels.tolist() == list(range(10))
    assert record.ignored_labels.tolist() == [ANY_CLASS, NO_CLASS, 3]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,2,3,4,1", "expected 8"),
        ("1,2,3,4,1,4,0,0,7", "expected 8"),
        ("1,2,x,4,1,4,0,0", "not a number"),
        ("1,2,nan,4,1,4,0,0", "not finite"),
        ("1,2,-3,4,1,4,0,0", "negative"),
        ("1,2,3,4,1,12,0,0", "category"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, row, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 4: .*{cause}"):
        read_one(tmp_path, f"{CLEAN}\n{row}\n")


@pytest.mark.parametrize("row", ["nan,nan,nan,nan,nan,nan,nan,nan", "1,2,x,4,1,4,0,0", "1,5;2;3;4;1;4;0;0"])
def test_a_bad_first_row_is_not_taken_for_a_title(tmp_path, row):
    with pytest.raises(InputError, match="line 1"):
        read_one(tmp_path, f"{row}\n{CLEAN}")


def test_nesting_and_letter_case(tmp_path):
    folder = write_visdrone(tmp_path / "archive" / "VisDrone2019-DET-val", "val", {"a": CLEAN})
    (folder / "images" / "a.jpg").rename(folder / "images" / "A.JPG")
    (folder / "images" / "._a.jpg").write_text("left by a Mac")
    (folder / "annotations").rename(folder / "Annotations")
    for root in (tmp_path, folder):
        assert [(record.name, record.size) for record in VisDrone(root).read("val")] == [("A", (160, 96))]


def test_an_image_without_annotations_is_not_taken_for_empty(tmp_path):
    (write_visdrone(tmp_path, "val", {"a": CLEAN, "b": ""}) / "annotations" / "a.txt").unlink()
    with pytest.raises(InputError, match=r"a\.jpg has no annotation file"):
        VisDrone(tmp_path).read("val")


def test_every_real_train_box_is_found(unpack, caplog, monkeypatch):
    root, stand_in = unpack("visdrone/all-annotations.tar.gz") / "all-annotations", io.BytesIO()
    Image.new("RGB", (8, 8)).save(stand_in, "JPEG")
    images = root / "VisDrone2019-DET-train" / "images"
    images.mkdir()
    with (root / "image_sizes.csv").open() as sizes:
        for row in csv.DictReader(sizes):
            if row["split"] == "train":
                (images / f"{row['stem']}.jpg").write_bytes(stand_in.getvalue())
    monkeypatch.setattr(logging.getLogger("drone_ood"), "propagate", True)
    with caplog.at_level(logging.INFO, "drone_ood"):
        records = VisDrone(root).read("train")
    # Of the three flat rows, one is an object and two are ignored regions.
    assert (len(records), sum(len(record.boxes) for record in records)) == (6471, 343_205 - 1)
    assert "no width or height (3 such cases in all)" in caplog.text


@pytest.mark.parametrize("failure", ["cut", "stalls", "503", "gone"])
def test_a_download_times_out_retries_and_resumes(tmp_path, monkeypatch, failure):
    write_visdrone(tmp_path / "source", "val", dict.fromkeys("abcdefgh", CLEAN))
    content, starts = Path(shutil.make_archive(tmp_path / "val", "zip", tmp_path / "source")).read_bytes(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            starts.append(start := int(self.headers["Range"][6:-1]))
            if failure == "gone" or (failure == "503" and len(starts) == 1):
                return self.send_error(404 if failure == "gone" else 503)
            self.send_response(206)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if len(starts) == 1 else content[start:])
            return time.sleep(0.6 * (failure == "stalls" and len(starts) == 1))

    monkeypatch.setenv("DRONE_OOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(download, "_PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = VisDrone(None, f"http://127.0.0.1:{server.server_port}")
        if failure == "gone":
            with pytest.raises(InputError, match="could not be downloaded: 404"):
                source.read("val")
        else:
            assert [len(source.read("val")[0].boxes) for _ in range(2)] == [2, 2]
        server.shutdown()
    assert len(starts) == (1 if failure == "gone" else 2) and (starts[-1] > 0) == (failure in ("cut", "stalls"))
