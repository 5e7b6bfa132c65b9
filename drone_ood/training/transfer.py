"""Starting a new model from a trained one."""

import logging
from collections.abc import Sequence

from drone_ood.errors import InputError
from drone_ood.models.detectors.base import Detector

log = logging.getLogger(__name__)


def transfer_weights(source: Detector, model: Detector, fresh: Sequence[str], origin: object) -> None:
    """Copy the weights that fit `model`, except those with a prefix in `fresh`, and say which parts lack some."""
    own = model.state_dict()
    fitting = {
        name: value
        for name, value in source.state_dict().items()
        if name in own and value.shape == own[name].shape and not name.startswith(tuple(fresh))
    }
    if not any(name.startswith(("backbone.body", "neck")) for name in fitting):
        raise InputError(f"init={origin} holds a different network: neither its backbone nor its neck fits.")
    model.load_state_dict(own | fitting)
    parts = dict.fromkeys(name.split(".")[0] for name in own if name not in fitting)
    log.info("Starting from %s%s.", origin, f", with new layers in: {', '.join(parts)}" if parts else "")
