"""Training in sweeps, which skip their finished jobs and resume the others."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from drone_ood.api.run_folder import RunFolder, effective
from drone_ood.api.session import configure
from drone_ood.config.request import Request


def sweep(folder: Path, settings: Sequence[str]) -> None:
    """Train in a process of its own. A failure raises `CalledProcessError`."""
    subprocess.run([sys.executable, "-m", "drone_ood", "train", "-m", f"run_dir='{folder}'", *settings], check=True)


def trained(folder: Path, settings: Sequence[str]) -> RunFolder:
    """The finished job with these settings. The folder may hold jobs with others."""
    sweep(folder, settings)
    request = Request("train", [each for each in settings if not each.lstrip("+").startswith("hydra")], sweep=True)
    wanted = {"state": "finished", "settings": effective(configure(request)[0])}
    return next(job for job in RunFolder(folder).jobs("*") if wanted.items() <= job.read_status().items())
