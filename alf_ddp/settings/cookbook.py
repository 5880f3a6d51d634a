"""Chooses the settings for `train --algo NAME --env ID`, and writes them as one gin text.

The files in `configs/recipes` are named by algorithm and family, as `ppo_box2d.gin` is. A recipe is
such a file with its includes, and with the few settings that follow from the environment's spaces.
"""

import ast
import importlib.util
import re
import textwrap
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec

from alf_ddp import algorithms
from alf_ddp.environments.backends.atari import is_atari
from alf_ddp.environments.goals import ACHIEVED, DESIRED
from alf_ddp.environments.loaders import find_spec, load_gymnasium
from alf_ddp.environments.nested_spaces import leaves
from alf_ddp.errors import InputError, suggest
from alf_ddp.networks.action_box import bounded_entries, is_continuous
from alf_ddp.networks.observation_format import choose_formats
from alf_ddp.settings.gin_files import BUNDLED
from alf_ddp.training.build import as_bad_input

_FOLDER = BUNDLED / "recipes"

ALGORITHMS: dict[str, type[algorithms.Algorithm]] = {
    "ac": algorithms.ActorCriticAlgorithm,
    "ppo": algorithms.PPOAlgorithm,
    "dqn": algorithms.DqnAlgorithm,
    "qrdqn": algorithms.QrDqnAlgorithm,
    "pqn": algorithms.PqnAlgorithm,
    "sac": algorithms.SacAlgorithm,
    "td3": algorithms.Td3Algorithm,
    "td7": algorithms.Td7Algorithm,
    "crossq": algorithms.CrossQAlgorithm,
}
_BUILT_ON = {"qrdqn": "dqn", "td3": "sac", "crossq": "sac"}  # whose file comes before their own

# For each family, the names of the files that serve it, best first. Last comes `<algorithm>.gin`.
_FAMILIES = {
    "classic": ("classic",),
    "box2d": ("box2d", "mujoco"),
    "mujoco": ("mujoco", "box2d"),
    "atari": ("atari",),
    "goals": ("goals", "mujoco"),
    "grids": ("grids",),
}
_FAMILY_BY_MODULE = {
    "gymnasium.envs.classic_control": "classic",
    "gymnasium.envs.box2d": "box2d",
    "gymnasium.envs.mujoco": "mujoco",
    "gymnasium.envs.toy_text": "grids",
    "minigrid": "grids",
}
# Their ids are registered only once the package has been imported.
_PACKAGE_BY_ID = {
    "MiniGrid-|BabyAI-": "minigrid",
    "Fetch|Hand|AdroitHand|PointMaze_|AntMaze_": "gymnasium_robotics",
}

_LARGE_IMAGE, _LARGE_IMAGES_LAYERS = 36, "((32, 8, 4), (64, 4, 2), (64, 3, 1))"  # Mnih et al.
_SMALL_IMAGE, _SMALL_IMAGES_LAYERS = 3, "((16, 2, 1), (32, 2, 1))"
_ATARI_FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8)
_TENSOR_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary

Settings = dict[str, str]  # gin's text for each value, by the setting's name


class Recipe(NamedTuple):
    """A chosen recipe. `sentence` tells the user why it was chosen, and `text` is its gin file."""

    name: str
    sentence: str
    text: str


def choose_recipe(algorithm: object, env_name: object, params: Sequence[str] = ()) -> Recipe:
    """Returns the recipe for an algorithm and an environment.

    `params` are the gin lines that will override the recipe. They are needed here because their
    `env_kwargs` may change the environment's spaces.
    """
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        remedy = suggest(str(algorithm).lower(), ALGORITHMS)
        raise InputError(
            f"There is no recipe for the algorithm {algorithm!r}.{remedy} The algorithms are "
            f"{', '.join(ALGORITHMS)}."
        )
    if not isinstance(env_name, str) or not env_name:
        raise InputError(f"The environment is {env_name!r}; it must be an id, such as CartPole-v1.")
    env_name = _with_its_package(env_name)
    spec = find_spec(env_name)
    observations, actions = _find_spaces(env_name, spec, _env_kwargs(params))
    _require_fit(algorithm, spec, actions)
    family, reason = _find_family(spec, observations, actions)
    files = _files_for(algorithm, family)
    settings = {"create_environment.env_name": repr(env_name)} | _read(files, algorithm)
    _fit_observations(settings, algorithm, spec, observations)
    if algorithm == "sac" and isinstance(actions, spaces.Discrete):
        settings["QNetwork.fc_layer_params"] = settings.pop("CriticNetwork.fc_layer_params")
        del settings["ActorDistributionNetwork.state_dependent_std"]
    sentence = f"The recipe is {' with '.join(files)}, since {spec.id} {reason}."
    lines = [f"# {line}" for line in textwrap.wrap(sentence, 98)]
    for owner in dict.fromkeys(name.partition(".")[0] for name in settings):
        lines += ["", *(f"{k} = {x}" for k, x in settings.items() if k.startswith(f"{owner}."))]
    return Recipe(f"{algorithm}_{spec.name}", sentence, "\n".join(lines) + "\n")


def list_recipes() -> str:
    """A table of the file that each algorithm takes for each family."""
    rows = [["--algo", *_FAMILIES]]
    for name in ALGORITHMS:
        rows.append([name, *("+".join(_files_for(name, family)) for family in _FAMILIES)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", "To see the settings of one, add --algo and --env."])


def _with_its_package(env_name: str) -> str:
    for pattern, package in _PACKAGE_BY_ID.items():
        if (
            ":" not in env_name
            and re.match(pattern, env_name)
            and importlib.util.find_spec(package)
        ):
            return f"{package}:{env_name}"
    return env_name


def _env_kwargs(params: Sequence[str]) -> dict[str, Any]:
    """Empty if they are no plain dict. gin then takes them, or says what is wrong with them."""
    found = None
    for name, _, value in (param.partition("=") for param in params):
        if name.strip() == "create_environment.env_kwargs":
            with suppress(ValueError, TypeError, SyntaxError):
                found = ast.literal_eval(value.strip())
    return found if isinstance(found, dict) else {}


def _find_spaces(
    env_name: str, spec: EnvSpec, kwargs: dict[str, Any]
) -> tuple[Space[Any], Space[Any]]:
    if is_atari(spec):  # only the kinds of its spaces matter, and loading a game takes a while
        return _ATARI_FRAMES, spaces.Discrete(18)
    with (
        as_bad_input("The environment cannot be made"),
        closing(load_gymnasium(env_name, **kwargs)) as env,
    ):
        return env.observation_space, env.action_space


def _require_fit(algorithm: str, spec: EnvSpec, actions: Space[Any]) -> None:
    def fits(kind: type[algorithms.Algorithm]) -> bool:
        if not isinstance(actions, spaces.Box):
            return isinstance(actions, kind.action_spaces)
        needs_bounds = issubclass(kind, algorithms.OffPolicyAlgorithm)
        has_bounds = bounded_entries(actions).all() or not needs_bounds
        return spaces.Box in kind.action_spaces and is_continuous(actions) and bool(has_bounds)

    if not fits(ALGORITHMS[algorithm]):
        able = [name for name, kind in ALGORITHMS.items() if fits(kind)]
        remedy = f"These can: {', '.join(able)}" if able else "None can; wrap the environment"
        raise InputError(
            f"{algorithm} cannot choose the actions of {spec.id}, {actions}. {remedy}."
        )


def _find_family(spec: EnvSpec, observations: Space[Any], actions: Space[Any]) -> tuple[str, str]:
    """The family, and the end of a sentence that says why."""
    if is_atari(spec):
        return "atari", "is an Atari game"
    if isinstance(observations, spaces.Dict) and {ACHIEVED, DESIRED} <= observations.keys():
        return "goals", "has goals"
    if (side := _image_side(observations)) >= _LARGE_IMAGE:
        return "atari", "shows images"
    for module, family in _FAMILY_BY_MODULE.items():
        if str(spec.entry_point).startswith(module):
            return family, f"is of the family {family}"
    has_box = any(isinstance(part, spaces.Box) for _, part in leaves(actions))
    if (side and not has_box) or not _has_floats(observations):
        return "grids", "shows a grid or categories"
    if has_box:
        return "mujoco", "is of no known family, and has continuous actions"
    return "box2d", "is of no known family, and has discrete actions"


def _files_for(algorithm: str, family: str) -> list[str]:
    def best(name: str) -> str:
        stems = (f"{name}_{suffix}" for suffix in _FAMILIES[family])
        return next((stem for stem in stems if (_FOLDER / f"{stem}.gin").exists()), name)

    return [best(name) for name in (_BUILT_ON.get(algorithm), algorithm) if name]


def _read(files: list[str], algorithm: str) -> Settings:
    """With the macros filled in, and without the settings of the algorithms that it is built on."""
    found: Settings = {}

    def read(name: str) -> None:
        for line in (_FOLDER / name).read_text(encoding="utf-8").splitlines():
            if line.startswith("include "):
                read(line.split("'")[1])
            elif line and not line.startswith("#"):
                setting, value = line.split(" = ")
                found[setting] = value

    for stem in files:
        read(f"{stem}.gin")
    others = {kind.__name__ for name, kind in ALGORITHMS.items() if name != algorithm}
    return {
        setting: found[value[1:]] if value.startswith("%") else value
        for setting, value in found.items()
        if "." in setting and setting.partition(".")[0] not in others
    }


def _fit_observations(settings: Settings, algorithm: str, spec: EnvSpec, space: Space[Any]) -> None:
    if not _has_floats(space):
        settings.pop("TrainerConfig.normalize_observations", None)
    if is_atari(spec):
        settings["create_environment.env_kwargs"] = "{'max_episode_steps': 4500}"
        settings["create_environment.reward_clip"] = "1.0"
    if isinstance(space, spaces.Dict):
        usable = [
            key
            for key, part in space.items()
            if all(isinstance(leaf, _TENSOR_SPACES) for _, leaf in leaves(part))
        ]
        if 0 < len(usable) < len(space):  # as for the text of a MiniGrid's mission
            settings["create_environment.wrappers"] = "[@FilterObservation]"
            settings["FilterObservation.filter_keys"] = repr(usable)
        if str(spec.entry_point).startswith("minigrid"):  # its codes are declared as pixels
            settings["TrainerConfig.observation_format"] = "{'image': 'raw'}"
    if (side := _image_side(space)) < _SMALL_IMAGE:
        return
    layers = _LARGE_IMAGES_LAYERS if side >= _LARGE_IMAGE else _SMALL_IMAGES_LAYERS
    if algorithm in ("dqn", "qrdqn", "pqn"):
        settings["QNetwork.conv_layer_params"] = layers
        return
    settings["EncodingNetwork.conv_layer_params"] = layers
    if algorithm != "td7":  # each of whose networks has an encoder of its own
        settings[f"{ALGORITHMS[algorithm].__name__}.encoder_ctor"] = "@EncodingNetwork"
        settings["EncodingNetwork.fc_layer_params"] = "(512,)" if side >= _LARGE_IMAGE else "(64,)"


def _image_side(space: Space[Any]) -> int:
    """The shorter side of the smallest image among the parts; 0 if there is none."""
    sides = []
    for _, part in leaves(space):
        if isinstance(part, spaces.Box) and (len(part.shape) > 2 or part.dtype == np.uint8):
            (chosen,) = choose_formats([part], smallest_side=_SMALL_IMAGE)
            sides += [min(chosen.image_shape(part)[1:])] if chosen.layout else []
    return min(sides, default=0)


def _has_floats(space: Space[Any]) -> bool:
    return any(is_continuous(part) for _, part in leaves(space))
