"""Compares a run's settings with those of its earlier start, and says what each change affects."""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from alf_ddp import algorithms, environments, networks
from alf_ddp.common.gin_tree import read_settings
from alf_ddp.errors import InputError, printable
from alf_ddp.storage.folder import Description, read_description
from alf_ddp.training import config
from alf_ddp.training.callbacks import bundled, trackers
from alf_ddp.training.config_file import BLOCKS, CALLBACK_MACRO, EVALUATION
from alf_ddp.training.hidden_settings import PERHAPS

_BUNDLED_CALLBACKS = [
    name
    for name, kind in (vars(bundled) | vars(trackers)).items()
    if isinstance(kind, type) and issubclass(kind, bundled.BundledCallback)
]

# A resume may change these settings freely. They affect learning at most through rounding.
_FREE = {
    *(
        f"TrainerConfig.{name}"
        for name in (
            *("num_iterations", "num_env_steps", "summary_interval", "summarize_grads_and_vars"),
            *("evaluate", "eval_interval", "num_eval_episodes", "summarize_noise_scale"),
            *("checkpoint_interval", "num_checkpoints", "best_metric"),
            *("partition_optimizer", "reduce_scatter_gradients", "record_steps", "compile"),
            *("native", "cuda_graphs", "tf32", "callbacks", "weight_init", "exact_blocks"),
        )
    ),
    "create_environment.info_keys",
    "create_environment.overlap",
    "create_environment.slots_per_process",
}
_CALLBACKS = "TrainerConfig.callbacks"
_LIMITS = "TrainerConfig.num_iterations", "TrainerConfig.num_env_steps"
_LEARNED_REWARDS = "create_environment.reward_clip", "create_environment.reward_scale"
_SLOTS = "create_environment.num_parallel_environments"
_DEMONSTRATIONS = "TrainerConfig.demonstrations"

Settings = Mapping[str, str]


class Outdated(NamedTuple):
    """The parts of a checkpoint that no longer fit the run.

    Each field lists the changed settings that make that part outdated, and is empty if the part is
    still valid.

    Attributes:
        episodes: the recent returns, which belong to the old task.
        replay: the replay buffer, whose steps or rewards belong to the old task.
        reward_scale: the statistics by which rewards are normalized.
        scores: the best evaluation, and whatever callbacks remember of earlier scores.
    """

    episodes: list[str]
    replay: list[str]
    reward_scale: list[str]
    scores: list[str]


def find_outdated(earlier: Description, now: Description) -> Outdated:
    differences = _differences(earlier.settings, now.settings)
    hidden = {k: x for k, x in _hidden_differences(earlier, now).items() if PERHAPS not in k}
    sides = earlier.settings, now.settings

    def chosen(test: Callable[[str], bool]) -> list[str]:
        return [text for name, text in differences.items() if test(name)]

    of_task = set().union(*map(_of_the_task, sides))
    task = chosen(of_task.__contains__)
    task = task or [text for name, text in hidden.items() if "create_environment" in name]
    rewards = chosen(_LEARNED_REWARDS.__contains__)
    has_demonstrations = now.settings.get(_DEMONSTRATIONS, "None") != "None"
    demonstrations = chosen(lambda name: name == _DEMONSTRATIONS and has_demonstrations)
    of_evaluation = {"TrainerConfig.best_metric"}.union(*map(_of_evaluation, sides))
    evaluation = chosen(of_evaluation.__contains__)
    evaluation += [text for name, text in hidden.items() if EVALUATION in name]
    return Outdated(
        episodes=task,
        replay=task + rewards + demonstrations,
        reward_scale=task + rewards + chosen(lambda name: name.endswith(".gamma")),
        scores=task + evaluation,
    )


def changes(folder: Path, now: Description) -> list[str]:
    """Returns the changes that need `--allow_config_change`.

    A setting that is missing on one side is compared by its default.
    """
    earlier = read_description(folder)
    sides = earlier.settings, now.settings
    free = _FREE.union(*map(_of_evaluation, sides))
    found = [
        text
        for name, text in _differences(*sides).items()
        if name not in free and not any(_callback_of(name, side) for side in sides)
    ]
    if earlier.blocks != now.blocks:  # whether the run has chosen them, or the user
        found.append(f"{BLOCKS} from {earlier.blocks} to {now.blocks}")
    # Hidden settings would mostly repeat those changes, so they are listed only if there are none.
    hidden = _hidden_differences(earlier, now)
    return found or [x for name, x in hidden.items() if not (PERHAPS in name or EVALUATION in name)]


def possible_changes(folder: Path, now: Description) -> list[str]:
    """Returns the changes that may be harmless, such as a new folder for an environment's log."""
    earlier = read_description(folder)
    hidden = _hidden_differences(earlier, now)
    found = [x for name, x in hidden.items() if PERHAPS in name and EVALUATION not in name]
    return list(map(printable, found + _callback_changes(earlier, now)))


def require_same_run(
    description: Description, allow_change: bool, folder: Path, same_callbacks: bool = False
) -> None:
    changed = changes(folder, description)
    if same_callbacks:
        changed += _callback_changes(read_description(folder), description)
    if changed and not allow_change:
        consequence = ""
        if find_outdated(read_description(folder), description).replay:
            consequence = " (any replay then starts empty)"
        raise InputError(
            f"{folder} holds a run with other settings: this would change "
            f"{printable('; '.join(changed))}. To go on with them, add --allow_config_change"
            f"{consequence}; for a new run, choose another --root_dir."
        )


def stop_conditions(settings: Settings, callback: str) -> dict[str, str]:
    """The settings under which a run stays stopped, once a callback of that class has ended it.

    One that has its default is left out, since an earlier version may not have had it.
    """
    return {
        name: value
        for name, value in settings.items()
        if (name in _LIMITS or _callback_of(name, settings) == callback) and value != _default(name)
    }


def _differences(old: Settings, new: Settings) -> dict[str, str]:
    found = {}
    for name in sorted(old.keys() | new.keys()):
        before, after = (side[name] if name in side else _default(name) for side in (old, new))
        if before != after:
            found[name] = f"{name} from {before} to {after}"
    return found


def _hidden_differences(earlier: Description, now: Description) -> dict[str, str]:
    """Returns the changed hidden settings, by their names.

    A name starts with `PERHAPS` only if it does on both sides. For example, a path that led to data
    and now leads nowhere is a sure change, because it is probably mistyped.

    A setting that only one side has comes from another version of the library, and is ignored.
    """
    found = {}
    for name, after in sorted(now.hidden_settings.items()):
        bare = name.removeprefix(PERHAPS)
        # A function's code has an entry of each kind; any other setting may have changed its kind.
        other_kind = bare if name != bare else PERHAPS + bare
        before = earlier.hidden_settings.get(name)
        if before is None and other_kind not in now.hidden_settings:
            name, before = bare, earlier.hidden_settings.get(other_kind)
        if before not in (None, after):
            found[name] = f"{bare} from {before} to {after}"
    return found


def _default(setting: str) -> str:
    owner, _, argument = setting.rpartition("/")[2].rpartition(".")
    for module in (config, bundled, trackers, algorithms, networks, environments):
        if callable(target := getattr(module, owner, None)):
            parameter = inspect.signature(target).parameters.get(argument)
            if parameter is not None and parameter.default is not parameter.empty:
                value = parameter.default
                text = f"@{value.__name__}" if callable(value) else repr(value)
                return read_settings(f"a.b = {text}")["a.b"]
    return "nothing"


# Which part of the run a setting belongs to.


def _of_the_task(settings: Settings) -> set[str]:
    """The settings that decide what the environments do.

    Those of a user's class that nothing refers to count too, since an environment that is made by
    its id may read them.
    """
    ours = {"TrainerConfig", *_BUNDLED_CALLBACKS, *algorithms.__all__, *networks.__all__}
    of_environment = {name for name in settings if name.startswith("create_environment.")}
    of_others = _reached_from({name for name in settings if _owner(name) in ours}, settings)
    task = _reached_from(of_environment, settings) | (settings.keys() - of_others)
    return task - {*_FREE, *_LEARNED_REWARDS, _SLOTS, "create_environment.stagger_episodes"}


def _of_evaluation(settings: Settings) -> set[str]:
    """`eval_environment`, and the settings that nothing else reads."""
    own = _reached_from({EVALUATION} & settings.keys(), settings)
    return {EVALUATION} | {name for name in own if "/" in name or name.startswith("%eval")}


def _reached_from(roots: set[str], settings: Settings) -> set[str]:
    """`roots`, and the settings of all classes and macros that their values refer to."""
    found, waiting = set(roots), list(roots)
    while waiting:
        for sign, target in re.findall(r"([@%])([\w./]+)", settings[waiting.pop()]):
            scope, _, selector = target.rpartition("/")
            new = {
                name
                for name in settings.keys() - found
                if name == sign + target
                or (
                    sign == "@"
                    and _owner(name) == selector.rpartition(".")[2]
                    and name.rpartition("/")[0] in ("", scope)
                )
            }
            found |= new
            waiting += new
    return found


def _owner(setting: str) -> str:
    """The class or function that a setting is an argument of."""
    return re.split("[./]", setting.rpartition(".")[0])[-1]


def _callback_changes(earlier: Description, now: Description) -> list[str]:
    before, after = (_users_callbacks(side.settings) for side in (earlier, now))
    return [f"your callbacks from {before} to {after}"] if before != after else []


def _callback_of(setting: str, settings: Settings) -> str | None:
    """The class of the callback that a setting belongs to, if it belongs to one."""
    if setting.startswith(f"%{CALLBACK_MACRO}"):
        return setting.removeprefix(f"%{CALLBACK_MACRO}").rstrip("_")
    return _owner(setting) if _owner(setting) in _named_callbacks(settings) else None


def _named_callbacks(settings: Settings) -> list[str]:
    return re.findall(r"(\w+)\(\)", settings.get(_CALLBACKS, ""))


def _users_callbacks(settings: Settings) -> str:
    """With their settings. The bundled ones leave the learning as it is."""
    ours = None, *_BUNDLED_CALLBACKS
    parts = [name for name in _named_callbacks(settings) if name not in ours]
    for name, value in settings.items():
        if _callback_of(name, settings) not in ours:
            parts.append(value if name.startswith("%") else f"{name} = {value}")
    return f"[{', '.join(sorted(parts))}]"
