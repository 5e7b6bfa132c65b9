"""`drone_ood.export`."""

from pathlib import Path

from msgspec.structs import replace

from drone_ood.api.run_folder import EXPORTS, Run
from drone_ood.api.session import Settings, as_request, configure
from drone_ood.config.schema import STORED_KEYS
from drone_ood.data.images import Resize
from drone_ood.inference.artifact import Metadata, require_onnx, write_weights


def export(*settings: Settings) -> Run:
    """Write `ckpt` in the `format` asked for. The result's `path` is the file."""
    config, artifact = configure(as_request("export", settings))
    assert artifact is not None
    path, model, resize = Path(config.run_dir, EXPORTS[config.format]), artifact.build(config), Resize.of(config.data)
    shape = config.shape or ((config.data.tile,) * 2 if config.data.tile else (resize.long, resize.short))
    # The file may be passed on, so it keeps no paths or account names of the machine that trained it.
    config = replace(config, data=replace(config.data, root=None, domains=None))
    metadata = Metadata.of(config, artifact.metadata.class_names, shape if config.format == "onnx_fixed" else None)
    metadata = replace(metadata, settings={key: metadata.settings[key] for key in STORED_KEYS})
    if config.format == "weights":
        write_weights(path, model, metadata)
    else:
        require_onnx()
        from drone_ood.inference.export.writing import write_onnx

        write_onnx(path, model, metadata, resize, config.budget if metadata.shape else None)
    return Run(path.parent, path=path)
