"""Running a command once for each job of a Hydra multirun, under any launcher and sweeper."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from hydra import version
from hydra._internal.hydra import Hydra  # `hydra.main` builds an argument parser that Python 3.14 refuses
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from drone_ood.config.composition import CONF, GROUPS, option_path, options, search_path
from drone_ood.config.overrides import quote_path
from drone_ood.config.request import Request, new_run_dir
from drone_ood.errors import InputError, without_secrets


def multirun(command: str, arguments: Sequence[str], config_dirs: Sequence[str], run: Callable[[Request], Any]) -> None:
    """Hydra expands the sweep and launches the jobs. Each one's overrides are then resolved as any other run's are."""
    if any(
        argument != without_secrets(argument) for argument in arguments if argument.lstrip("+").startswith("source=")
    ):
        raise InputError("A sweep records its settings, so it takes no address that may hold a password.")
    folders, given = search_path(config_dirs), [quote_path(argument, sweep=True) for argument in arguments]
    own = [argument for argument in given if not argument.startswith("run_dir=")]
    folder = Request(command, [argument for argument in given if argument not in own]).path("run_dir") or new_run_dir()

    def for_hydra(argument: str) -> str:
        key, equals, value = argument.lstrip("+").partition("=")
        if key not in GROUPS or value == "null":
            return argument if key.startswith(("hydra", "~")) or key in GROUPS else f"++{key}{equals}{value}"
        chosen = OverridesParser.create().parse_override(argument).value()
        names = (
            chosen.filter(sorted(options(key, folders)))
            if isinstance(chosen, Glob)
            else getattr(chosen, "list", [chosen])
        )
        if not names:
            raise InputError(f"{argument} matches no choice.")
        return f"{key}=" + ",".join(option_path(key, name, folders) for name in names)

    def job(_: Any) -> Any:
        state = HydraConfig.get()
        request = Request(command, [*state.overrides.task, {"run_dir": state.runtime.output_dir}], True, config_dirs)
        lines = (re.sub(r"^\++|(?<=^row=)\w+/", "", line) for line in state.overrides.task)
        request.swept_values = {key: line for line in lines if (key := line.partition("=")[0]) not in constant}
        return run(request)

    places = [
        quote_path(f"run_dir={place}").partition("=")[2] for place in (folder, *(f"file://{f}" for f in folders[1:]))
    ]
    version.setbase("1.3")
    try:
        parsed = OverridesParser.create().parse_overrides(own)
        constant = {override.key_or_group for override in parsed if not override.is_sweep_override()}
        ours = f"hydra.sweep.dir={places[0]}", f"hydra.searchpath=[{','.join(places[1:])}]"
        hydra = Hydra.create_main_hydra2("multirun", create_config_search_path(str(CONF)))
        hydra.multirun("train", job, [*ours, *map(for_hydra, own), "hydra.mode=MULTIRUN"])
    except (HydraException, OmegaConfBaseException) as error:
        line = getattr(error, "override", None)
        raise InputError(f"{line} cannot be understood. Settings are written key=value." if line else error) from error
    finally:
        GlobalHydra.instance().clear()
