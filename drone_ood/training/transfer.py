"""Starting a new model from a trained one."""

from collections.abc import Sequence

from drone_ood.errors import InputError
from drone_ood.models.detectors.base import Detector


def transfer_weights(source: Detector, model: Detector, fresh: Sequence[str], classes: dict[int, int]) -> list[str]:
    """Copy the weights that fit `model`, except those with a prefix in `fresh`. Returns the parts that lack some.

    `classes` maps labels of `model` to those of `source`. The others start afresh.
    """
    own, theirs, missing = model.state_dict(), source.state_dict(), []
    same_classes = classes == {at: at for at in range(max(model.num_classes, source.num_classes))}
    for name, value in own.items():
        other = None if name.startswith(tuple(fresh)) else theirs.get(name)
        pairs = [(value, other)]
        if other is not None and name.startswith(model.class_layers) and not same_classes:
            pairs = [(model.class_rows(value)[new], source.class_rows(other)[old]) for new, old in classes.items()]
        for target, weight in pairs:
            if weight is None or weight.shape != target.shape:
                missing.append(name)
            else:
                target.copy_(weight)
    model.load_state_dict(own)  # for the modules that watch their buffers
    if {name for name in own if name.startswith(("backbone.body", "neck"))} <= set(missing):
        raise InputError("init= holds a different network: neither its backbone nor its neck fits.")
    return list(dict.fromkeys(name.split(".")[0] for name in missing))
