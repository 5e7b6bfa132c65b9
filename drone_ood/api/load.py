"""`drone_ood.load`."""

from os import PathLike
from typing import Any

from drone_ood.api.model import Model
from drone_ood.api.session import as_request, configure
from drone_ood.config.overrides import Overrides
from drone_ood.config.schema import SHIPPED


def load(
    path: str | PathLike[str] = SHIPPED,
    device: str | None = None,
    min_score: float | None = None,
    tile: int | None = None,
    gsd: float | None = None,
    settings: Overrides = (),
) -> Model:
    """Load the shipped model, a checkpoint, a run folder or an export. By default it runs on a GPU if there is one.

    `min_score` replaces each class's own threshold, and `tile` the stored one.
    Mosaics are read at `gsd` metres a pixel. `settings` are those that `predict` takes for the model.
    """
    kind, _, number = str(device or "auto").partition(":")
    own: dict[str, Any] = {"ckpt": path, "min_score": min_score, "data.tile": tile, "trainer.accelerator": kind}
    own |= {"gsd": gsd, "trainer.enable_progress_bar": False}
    own["trainer.devices"] = [int(number)] if number.isdecimal() else None
    given = {key: value for key, value in own.items() if value is not None}
    config, artifact = configure(as_request("predict", (given, settings)))
    assert artifact is not None
    return Model(artifact, config)
