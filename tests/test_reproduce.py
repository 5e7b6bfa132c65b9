"""`make reproduce`, on a few noise images."""

import pytest

from benchmarks import reproduce
from benchmarks.subjects import config
from tests.support import read_json, write_visdrone


@pytest.mark.parametrize("row", reproduce.ROWS, ids=lambda row: row.name)
def test_every_row_is_a_full_size_run(row):
    chosen = config(f"data={row.data}", *row.settings.split())
    epochs = 100 if row.name.startswith("drone_") else 6  # the recipes train on crops
    assert (chosen.data.crop is None or epochs == 100) and chosen.trainer.max_epochs >= epochs
    assert row.score.startswith("ood/") == (chosen.shift.name != "none")


@pytest.mark.acceptance
def test_it_tabulates_and_a_second_call_trains_nothing(tmp_path):
    root, folder = tmp_path / "my data", tmp_path / "runs"
    for split in ("train", "val"):
        write_visdrone(root, split, dict.fromkeys("ab", "10,10,30,30,1,4,0,0\n"))
    quick = "backbone=tiny", "width=32", "data.image_size=[160,96]", "trainer.max_steps=1", "logger=csv"
    arguments = [*quick, "--folder", str(folder), "--visdrone", str(root), "--only", "gfl_dense", "uavdt_ceasc"]
    assert reproduce.main(arguments) == 0
    table, checkpoint = (folder / "table.md").read_text(), folder / "gfl_dense/0/checkpoints/last.ckpt"
    assert f"| {read_json(folder / 'gfl_dense/0/metrics.json')['visdrone/AP']:.1f} | 28.4 |" in table
    assert "| needs --uavdt | 17.1 |" in table and "width=32" in table

    written = checkpoint.stat().st_mtime_ns
    assert reproduce.main([*quick, "head.depth=1", *arguments[len(quick) :]]) == 0  # its row must not stand in
    assert reproduce.main(arguments) == 0
    assert (folder / "table.md").read_text() == table and checkpoint.stat().st_mtime_ns == written
