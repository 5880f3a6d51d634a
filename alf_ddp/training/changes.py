"""Finds how the settings of a resumed run differ from those that it had."""

import inspect
import re
from pathlib import Path

from alf_ddp import algorithms, environments, networks
from alf_ddp.errors import InputError, printable
from alf_ddp.gin_settings import read_settings
from alf_ddp.storage.folder import read_description
from alf_ddp.training import config

# These leave what has been learned, and how it goes on, as it is.
_FREE = {
    *(
        f"TrainerConfig.{name}"
        for name in (
            *("num_iterations", "num_env_steps", "summary_interval", "summarize_grads_and_vars"),
            *("evaluate", "eval_interval", "num_eval_episodes", "summarize_noise_scale"),
            *("checkpoint_interval", "num_checkpoints"),
            *("partition_optimizer", "reduce_scatter_gradients", "record_steps", "compile"),
        )
    ),
    "create_environment.info_keys",
    "create_environment.overlap",
    "create_environment.slots_per_process",
}
_OPEN_MACRO = re.compile(r"^# To train from this file, define (\w+)\. It was (.*?) *$", re.M)


def settings_of(config_text: str) -> dict[str, str]:
    """The settings in a config.gin, with what its comments say of the user's own classes."""
    return read_settings(config_text) | {f"%{k}": v for k, v in _OPEN_MACRO.findall(config_text)}


def changes(folder: Path, config_text: str) -> list[str]:
    """Those that need `--allow_config_change`. A setting that one side lacks has its default."""
    old, new = read_description(folder).settings, settings_of(config_text)
    found = []
    for name in sorted((old.keys() | new.keys()) - _FREE):
        before, now = (side[name] if name in side else _default(name) for side in (old, new))
        if before != now:
            found.append(f"{name} from {before} to {now}")
    return found


def require_same_run(config_text: str, allow_change: bool, folder: Path) -> None:
    if (changed := changes(folder, config_text)) and not allow_change:
        raise InputError(
            f"{folder} holds a run with other settings: this would change "
            f"{printable('; '.join(changed))}. To go on with them, add --allow_config_change; for "
            "a new run, choose another --root_dir."
        )


def _default(setting: str) -> str:
    owner, _, argument = setting.rpartition("/")[2].rpartition(".")
    for module in (config, algorithms, networks, environments):
        if callable(target := getattr(module, owner, None)):
            parameter = inspect.signature(target).parameters.get(argument)
            if parameter is not None and parameter.default is not parameter.empty:
                value = parameter.default
                text = f"@{value.__name__}" if callable(value) else repr(value)
                return read_settings(f"a.b = {text}")["a.b"]
    return "nothing"
