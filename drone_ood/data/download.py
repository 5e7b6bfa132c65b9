"""Fetching a zip archive into the cache, so that an interrupted attempt never looks finished and is not lost."""

import logging
import os
import shutil
import time
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from drone_ood.errors import InputError

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30
_PAUSES = (1, 2, 4, 8)
"""Seconds before each retry. An attempt that got further than the ones before does not count."""


def cache_folder() -> Path:
    """Where downloads go: `DRONE_OOD_CACHE`, or `~/.cache/drone-ood`."""
    return Path(os.environ.get("DRONE_OOD_CACHE") or "~/.cache/drone-ood").expanduser()


def _download(url: str, path: Path) -> None:
    """Add what `path` lacks of `url`."""
    import requests

    path.touch()
    failures = furthest = 0
    while True:
        size = path.stat().st_size
        try:
            headers = {"Range": f"bytes={size}-", "Accept-Encoding": "identity"}
            with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
                if response.status_code == 416:  # there is nothing past what we have
                    return
                response.raise_for_status()
                length = int(response.headers.get("Content-Length", 0))
                with (
                    path.open("ab" if response.status_code == 206 else "wb") as file,
                    tqdm(total=length or None, unit="B", unit_scale=True, disable=None) as bar,
                ):
                    for chunk in response.iter_content(2**14):
                        bar.update(file.write(chunk))
            return
        except requests.RequestException as error:
            failures, furthest = (
                0 if path.stat().st_size > furthest else failures + 1,
                max(furthest, path.stat().st_size),
            )
            if failures > len(_PAUSES) or (error.response is not None and error.response.status_code < 500):
                raise
            time.sleep(_PAUSES[failures - 1] if failures else 0)


def fetch_archive(url: str, destination: Path) -> None:
    """Unpack `url` as the folder `destination`, unless that exists. It appears only when complete and verified."""
    if destination.exists():
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = destination.with_name(f".{destination.name}.partial")
    download = staging.with_suffix(".zip")
    with FileLock(staging.with_suffix(".lock")):
        if destination.exists():
            return
        shutil.rmtree(staging, ignore_errors=True)
        log.info("Downloading %s to %s", url, destination)
        try:
            _download(url, download)
            with zipfile.ZipFile(download) as archive:
                archive.extractall(staging)
            staging.rename(destination)
            download.unlink()
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            if is_damaged := isinstance(error, zipfile.BadZipFile | zlib.error):
                download.unlink()
            raise InputError(
                f"{url} could not be downloaded: {'the archive is incomplete' if is_damaged else error}. "
                "Try again, or unpack it yourself and pass data.root=FOLDER."
            ) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
