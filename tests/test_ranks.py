"""Two ranks: their losses, what they hold at the end of a search, and how they stop."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

from benchmarks.training import training_losses
from drone_ood.reporting.plots import read_history
from tests.support import QUICK, random_batch, small_model

PROGRAM = """
import os, sys, torch
from drone_ood.cli.main import main
from drone_ood.training.search import SearchTask

def keep(task):
    torch.save(task.model.state_dict(), f"{task.genotype_file.parent}/rank{task.global_rank}.pt")

SearchTask.on_train_end = keep
if __name__ == "__main__":
    main("train")
"""


def compare_with_the_whole_batch(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    batch, own = random_batch((1, 9), (96, 96)), torch.arange(2) == rank
    for detector in ("gfl", "fcos"):
        model, totals = small_model(f"detector={detector}", "head=dense").eval(), {}
        torch.nn.init.zeros_(model.head.tower(0).predictor.bias)  # or GFL's box weights would sum to under their floor
        for model.shares_normalisers in (True, False):
            losses = training_losses(model, batch.images[own], batch.targets.of_images(own))
            dist.all_reduce(totals.setdefault(model.shares_normalisers, torch.stack([*losses.values()]).detach() / 2))
        whole = torch.stack([*training_losses(model, batch.images, batch.targets).values()])
        torch.testing.assert_close(totals[True], whole, atol=0, rtol=1e-4)
        assert not torch.allclose(totals[False], whole, 1e-3)
    dist.destroy_process_group()


def test_the_mean_loss_of_unequal_ranks_is_that_of_their_whole_batch(tmp_path):
    torch.multiprocessing.spawn(compare_with_the_whole_batch, (tmp_path / "store",), 2)


@pytest.mark.acceptance
def test_two_ranks_search_and_retrain_with_equal_weights(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    ranks = (
        "trainer.devices=2",
        "trainer.accelerator=cpu",
        "task=search_retrain",
        "trainer.max_epochs=3",
        "search.lr=0.05",
        "shift=time",
        "data.scenes.train=24",
        "data.scenes.val=12",
    )
    command = [
        sys.executable,
        "-c",
        f"import runpy; runpy.run_path({str(tmp_path / 'program.py')!r}, run_name='__main__')",
    ]
    subprocess.run([*command, *QUICK, *ranks, f"run_dir={tmp_path / 'run'}"], check=True)
    first, second = (torch.load(tmp_path / f"run/search/rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    history = read_history(tmp_path / "run/search/metrics.csv")
    assert any(len(set(values)) > 1 for name, (_, values) in history.items() if name.startswith("search_choice"))
    assert json.loads((tmp_path / "run/status.json").read_text())["state"] == "finished"


@pytest.mark.acceptance
def test_two_ranks_save_when_their_whole_job_is_terminated(tmp_path):
    ranks = "trainer.devices=2", "trainer.accelerator=cpu", "data.workers=1", "trainer.log_every_n_steps=1"
    settings = *QUICK, *ranks, "data.repeats=5000", f"run_dir={tmp_path}"
    history = tmp_path / "metrics.csv"
    with subprocess.Popen([sys.executable, "-m", "drone_ood", "train", *settings], start_new_session=True) as job:
        while job.poll() is None and not (history.exists() and history.read_text().count("\n") > 3):
            time.sleep(0.1)
        os.killpg(job.pid, signal.SIGTERM)
    assert job.returncode == 128 + signal.SIGTERM
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["global_step"] >= 3
