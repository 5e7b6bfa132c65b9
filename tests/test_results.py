"""Result files in every format."""

import numpy as np
import pytest
import torch

from drone_ood.errors import InputError
from drone_ood.metrics.results import FORMATS
from drone_ood.metrics.results.base import as_detections
from drone_ood.structures import Record
from tests.support import write_text

FOUND = {0: as_detections([[1.5, 2, 11.5, 22, 2, 0.75]]), 1: as_detections([[0, 0, 5, 5, 0, 0.5]] * 2)}


def files(name):
    names = ["M0101/img000001", "M0101/img000002"] if name == "uavdt" else ["0000001_02999_d_0000005", "b"]
    empty = np.zeros((0, 4)), np.zeros(0)
    return FORMATS[name](
        [Record(n, np.zeros(0), (200, 100), *empty, key=str(at)) for at, n in enumerate(names, 1)], [4, 5, 9]
    )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("path", ["results", "results.zip"])
def test_what_is_written_comes_back(tmp_path, name, path):
    files(name).write(tmp_path / "results", FOUND)
    torch.testing.assert_close(files(name).read(tmp_path / path), FOUND, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "file", "start"),
    [
        ("visdrone", "0000001_02999_d_0000005.txt", "1.50000,2.00000,10.00000,20.00000,0.75,3,-1,-1\n"),
        ("uavdt", "M0101.txt", "1,-1,1.50000,2.00000,10.00000,20.00000,0.75,3,-1\n"),
        (
            "coco",
            "detections.json",
            '[{"image_id": 1, "category_id": 9, "bbox": [1.5, 2.0, 10.0, 20.0], "score": 0.75}',
        ),
        ("yolo", "0000001_02999_d_0000005.txt", "2 0.032500000 0.120000000 0.050000000 0.200000000 0.75\n"),
    ],
)
def test_each_format_is_the_datasets_own(tmp_path, name, file, start):
    files(name).write(tmp_path / "results", FOUND)
    assert (tmp_path / "results" / file).read_text().startswith(start)


def test_results_of_another_split_are_refused(tmp_path):
    write_text(tmp_path / "other.txt", "")
    with pytest.raises(InputError, match="nothing is named after an image of this split"):
        files("visdrone").read(tmp_path)
