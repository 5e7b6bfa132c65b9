"""Damaged and oversized files, and services and devices."""

import gzip
import json
import os
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import drone_ood
from drone_ood import devices
from drone_ood.errors import InputError
from drone_ood.files import read_json
from drone_ood.settings import TrainerConfig
from drone_ood.training.trainer import build_trainer
from tests.support import QUICK, refusal, run, write_text


def nested(depth):
    value = ["x"] * 9
    for _ in range(depth):
        value = [value] * 9
    return value


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda c: c["drone_ood"]["settings"].update(width=20000), "width=20000 must be"),
        (lambda c: c["drone_ood"]["settings"].update(width=2048, head={"name": "dense", "depth": 32}), "much larger"),
        (lambda c: c["drone_ood"]["settings"]["detector"].update(max_detections=10**10), "max_detections"),
        (lambda c: c["drone_ood"]["settings"].update(seed=nested(12)), "past the limit"),
        (lambda c: c["drone_ood"]["settings"]["neck"].pop("strides"), "neck.strides needs a value"),
        (lambda c: c["drone_ood"]["settings"].pop("data"), "damaged"),
        (lambda c: c["drone_ood"]["classes"].pop(), "damaged"),
        (lambda c: c["state_dict"].popitem(), "damaged"),
        (lambda c: c["state_dict"].update({"model.level_scales": "one"}), "damaged"),
    ],
)
def test_a_tampered_checkpoint_gets_one_error_that_names_it(trained, tmp_path, tamper, cause):
    tamper(content := torch.load(trained / "checkpoints/best.ckpt"))
    torch.save(content, tmp_path / "stranger.ckpt")
    with pytest.raises(InputError, match=f"stranger.ckpt.*{cause}"):
        drone_ood.load(tmp_path / "stranger.ckpt")


def test_a_flipped_bit_in_the_weights_is_noticed(trained, tmp_path):
    content = bytearray((trained / "checkpoints/best.ckpt").read_bytes())
    with zipfile.ZipFile(trained / "checkpoints/best.ckpt") as archive:
        content[max(archive.infolist(), key=lambda member: member.file_size).header_offset + 1000] ^= 1
    (tmp_path / "a.ckpt").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        drone_ood.load(tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("damage", "cause"), [("bomb", "more than the limit"), ("encrypted", "is encrypted"), ("corrupt", "damaged")]
)
def test_a_bad_zip_of_results_is_refused(tmp_path, damage, cause):
    with zipfile.ZipFile(path := tmp_path / "results.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("detections.json", json.dumps([{"score": 0.5}] * (10**6 if damage == "bomb" else 100)))
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\1\2") + 8] |= damage == "encrypted"
    content[50] ^= 255 * (damage == "corrupt")
    path.write_bytes(content)
    assert cause in refusal("eval", f"predictions={path}", "data.scenes.val=2", f"run_dir={tmp_path}")


def test_a_gzip_bomb_and_nested_yaml_aliases_are_refused(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b" " * 2**25 + b"[]"))
    with pytest.raises(InputError, match="more than the limit"):
        read_json(tmp_path / "a.json.gz", list)
    levels = "a0: &a0 [x, x]\n" + "".join(f"a{at + 1}: &a{at + 1} [{f'*a{at}, ' * 9}x]\n" for at in range(12))
    write_text(tmp_path / "data/data.yaml", levels + "names: [car]\ntrain: *a12")
    write_text(tmp_path / "run/config.yaml", levels)
    assert "YAML aliases" in refusal(
        "inspect", "data=yolo", f"data.root={tmp_path / 'data'}", f"run_dir={tmp_path / 'out'}"
    )
    assert "YAML aliases" in refusal("train", f"resume={tmp_path / 'run'}")


WANDB = """
import os
from drone_ood.training.loggers import wandb_mode
print(wandb_mode())
os.system("{python} -m wandb login --no-verify " + "k" * 40 + " >&2")
open("down", "w")
print(wandb_mode())
os.remove("down")
print(wandb_mode())
os.system("{python} -m wandb offline >&2")
print(wandb_mode())
"""


def test_wandb_is_asked_for_the_login_and_the_users_mode_wins(tmp_path):
    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if (tmp_path / "down").exists():
                return self.send_error(401)
            viewer = {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(json.dumps({"data": {"viewer": viewer}}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {
            "HOME": str(tmp_path),
            "NETRC": str(tmp_path / "netrc"),
            "no_proxy": "127.0.0.1",
            "WANDB_ERROR_REPORTING": "false",
        }
        own |= {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "PYTHONPATH": os.getcwd()}
        environment = {key: value for key, value in os.environ.items() if not key.startswith("WANDB")} | own
        program = [sys.executable, "-c", WANDB.format(python=sys.executable)]
        modes = subprocess.run(
            program, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True, timeout=200
        ).stdout
        server.shutdown()
    assert [line for line in modes.splitlines() if " " not in line] == ["offline", "offline", "online", "offline"]


@pytest.mark.parametrize(("tasks", "environment"), [(1, "LightningEnvironment"), (2, "SLURMEnvironment")])
def test_slurm_leads_the_ranks_only_if_it_started_them(tmp_path, monkeypatch, tasks, environment):
    place = dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0)
    for key, value in {"NTASKS": tasks, "NTASKS_PER_NODE": tasks, "JOB_NAME": "job", **place}.items():
        monkeypatch.setenv(f"SLURM_{key}", str(value))
    cluster = build_trainer(
        TrainerConfig(devices=2, accelerator="cpu", strategy="ddp"), tmp_path, [], {}
    ).strategy.cluster_environment
    assert type(cluster).__name__ == environment and not getattr(cluster, "auto_requeue", False)


def test_a_requeued_jobs_checkpoint_is_not_loaded(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    (tmp_path / "hpc_ckpt_1.ckpt").write_bytes((trained / "checkpoints/last.ckpt").read_bytes())
    run("train", *QUICK, "run_dir=run")
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 2


def test_a_command_names_its_device_and_why_a_gpu_went_unused(trained, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    drone_ood.load(trained)
    assert "Running on CPU (The NVIDIA GPU is unused" in capsys.readouterr().out
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.choose_device(TrainerConfig(accelerator="mps")).type == "mps"
