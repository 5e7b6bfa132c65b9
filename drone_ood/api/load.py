"""`drone_ood.load`."""

from os import PathLike
from typing import Any

from drone_ood.api.session import as_request, configure
from drone_ood.config.schema import SHIPPED
from drone_ood.inference.model import Model
from drone_ood.inference.runtimes import open_predictor


def load(
    path: str | PathLike[str] = SHIPPED,
    device: str | None = None,
    min_score: float | None = None,
    tile: int | None = None,
) -> Model:
    """Load the shipped model, a checkpoint, a run folder or an export. By default it runs on a GPU if there is one.

    `min_score` is 0.3 by default, and `tile` replaces the stored one.
    """
    kind, _, number = str(device or "auto").partition(":")
    settings: dict[str, Any] = {"ckpt": path, "min_score": min_score, "data.tile": tile, "trainer.accelerator": kind}
    settings["trainer.devices"] = [int(number)] if number.isdecimal() else None
    given = {key: value for key, value in settings.items() if value is not None}
    config, artifact = configure(as_request("predict", (given,)))
    assert artifact is not None
    return Model(
        open_predictor(artifact, config, config.data, config.trainer),
        artifact.metadata.class_names,
        config.data.decoding,
    )
