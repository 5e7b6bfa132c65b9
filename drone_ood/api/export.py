"""`drone_ood.export`."""

from pathlib import Path

from msgspec.structs import replace

from drone_ood.api.run_folder import EXPORTS, Run, RunFolder
from drone_ood.api.session import Settings, as_request, configure
from drone_ood.config.schema import STORED_KEYS
from drone_ood.data.images import Resize
from drone_ood.errors import InputError
from drone_ood.inference.artifact import Metadata, require_onnx, write_weights


def export(*settings: Settings) -> Run:
    """Write `ckpt` in the `format` asked for. The result's `path` is the file."""
    config, artifact = configure(as_request("export", settings))
    assert artifact is not None
    path, model, resize = Path(config.run_dir, EXPORTS[config.format]), artifact.build(config), Resize.of(config.data)
    shape = config.shape or ((config.data.tile,) * 2 if config.data.tile else (resize.long, resize.short))
    # The file may be passed on, so it keeps no paths or account names of the machine that trained it.
    options = {key: value for key, value in config.data.options.items() if key != "url"}
    config = replace(config, data=replace(config.data, root=None, domains=None, options=options))
    metadata = Metadata.of(config, artifact.metadata.class_names, artifact.metadata.split)
    stored = {key: metadata.settings[key] for key in STORED_KEYS}
    metadata = replace(metadata, settings=stored, shape=shape if config.format == "onnx_fixed" else None)
    if config.format == "weights" and path.exists():
        raise InputError(f"{path} is a trained model, which would be lost. Choose another run_dir.")
    with RunFolder(path.parent).writing([path], [artifact.path]):
        if config.format == "weights":
            write_weights(path, model, metadata)
        else:
            require_onnx()
            from drone_ood.inference.export.writing import write_onnx

            write_onnx(path, model, metadata, resize, config.budget if metadata.shape else None)
    return Run(path.parent, path=path)
