"""Fetching a zip archive into the cache, so that an interrupted attempt never looks finished."""

import logging
import os
import shutil
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock
from torch.hub import download_url_to_file

from drone_ood.errors import InputError

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Where downloads go: `DRONE_OOD_CACHE`, or `~/.cache/drone-ood`."""
    return Path(os.environ.get("DRONE_OOD_CACHE") or "~/.cache/drone-ood").expanduser()


def fetch_archive(url: str, destination: Path) -> None:
    """Unpack `url` as the folder `destination`, unless that exists. It appears only when complete and verified."""
    if destination.exists():
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = destination.with_name(f".{destination.name}.partial")
    with FileLock(staging.with_suffix(".lock")):
        if destination.exists():
            return
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        log.info("Downloading %s to %s", url, destination)
        try:
            download_url_to_file(url, str(staging / "archive.zip"))
            with zipfile.ZipFile(staging / "archive.zip") as archive:
                archive.extractall(staging / "files")
            (staging / "files").rename(destination)
        except (OSError, ValueError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
            cause = "the archive is incomplete" if isinstance(error, zipfile.BadZipFile | zlib.error) else error
            raise InputError(
                f"{url} could not be downloaded: {cause}. Try again, or unpack it yourself and pass data.root=FOLDER."
            ) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
