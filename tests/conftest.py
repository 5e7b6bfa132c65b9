import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

import drone_ood
from drone_ood.sparse import backend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
torch.backends.cudnn.allow_tf32 = False

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DRONE_OOD_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing is over half of a brief run, so the modules that are about something else go without."""
    monkeypatch.setattr("drone_ood.api.fitting.plots", mock.MagicMock(save_plots=lambda folder, figures: {}))
    monkeypatch.setattr("drone_ood.api.fitting.draw_examples", lambda *_: {})


@pytest.fixture(params=["gather", "kernels"])
def device(request, monkeypatch):
    """A device for each sparse path. Without a GPU, the kernels run under Triton's interpreter."""
    if request.param == "gather":
        return torch.device("cpu")
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return torch.device("cuda")
    monkeypatch.setattr(backend, "runs_kernels", lambda x: x.dtype != torch.float64)
    return torch.device("cpu")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that has learnt the demo scenes a little."""
    folder = tmp_path_factory.mktemp("run") / "vol [1] é=2"
    learning = "data.scenes.train=200", "data.scenes.val=6", "trainer.max_epochs=3", "head.depth=2", "logger=csv"
    return drone_ood.train("detector=gfl", "head=ceasc", "mask=guided", *learning, f"run_dir={folder}").dir


@pytest.fixture(scope="session")
def samples():
    """The folder of real sample archives that DRONE_OOD_SAMPLES names."""
    if "DRONE_OOD_SAMPLES" not in os.environ:
        pytest.skip("set DRONE_OOD_SAMPLES to the folder of real sample archives")
    return Path(os.environ["DRONE_OOD_SAMPLES"])


@pytest.fixture(scope="session")
def unpack(samples, tmp_path_factory):
    """Unpacks real sample archives."""
    folders = {}

    def unpacked(*archives):
        if archives not in folders:
            folders[archives] = tmp_path_factory.mktemp("samples")
            command = [sys.executable, samples / "unpack.py", folders[archives], *(samples / a for a in archives)]
            subprocess.run(command, check=True)
        return folders[archives]

    yield unpacked
    for folder in folders.values():
        shutil.rmtree(folder)
