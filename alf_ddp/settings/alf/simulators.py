"""What a translation must know of the environments whose simulators come with an extra."""

import re
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete

ROBOTICS = "gymnasium_robotics"
MODULES = "Box2D", "mujoco", ROBOTICS


class Outline(NamedTuple):
    """Of the actions, only their kind and their number matter to a translation."""

    action_space: Space[Any]
    has_pixels: bool = False
    spec: EnvSpec | None = None


def _continuous(size: int, has_pixels: bool = False) -> Outline:
    return Outline(Box(low=-1, high=1, shape=(size,)), has_pixels=has_pixels)


# By the name without its version, since all versions have the same actions.
_OF_GYMNASIUM = {
    "BipedalWalker": _continuous(4),
    "BipedalWalkerHardcore": _continuous(4),
    "CarRacing": _continuous(3, has_pixels=True),
    "LunarLander": Outline(Discrete(4)),
    "LunarLanderContinuous": _continuous(2),
    "Ant": _continuous(8),
    "HalfCheetah": _continuous(6),
    "Hopper": _continuous(3),
    "Humanoid": _continuous(17),
    "HumanoidStandup": _continuous(17),
    "InvertedDoublePendulum": _continuous(1),
    "InvertedPendulum": _continuous(1),
    "Pusher": _continuous(7),
    "Reacher": _continuous(2),
    "Swimmer": _continuous(2),
    "Walker2d": _continuous(6),
}

_WITH_SENSORS = "Block(RotateZ|RotateParallel|RotateXYZ)?|(Egg|Pen)(Rotate)?"
_HAND_TASKS = f"(Block|Egg|Pen)Full|({_WITH_SENSORS})(_(Boolean|Continuous)TouchSensors)?"
# The names of each family, with its latest version and its number of actions.
_OF_ROBOTICS = (
    ("Fetch(Reach|Push|Slide|PickAndPlace)(Dense)?", 4, 4),
    ("HandReach(Dense)?", 3, 20),
    (f"HandManipulate({_HAND_TASKS})(Dense)?", 1, 20),
)


def latest_robotics_id(stem: str) -> str | None:
    """Returns the latest id of a Fetch or Hand task, without needing Gymnasium-Robotics."""
    for names, version, _ in _OF_ROBOTICS:
        if re.fullmatch(names, stem):
            return f"{stem}-v{version}"
    return None


def known_outline(env_name: str) -> Outline | None:
    """Returns the outline of a known environment, or None if it must be built to find out."""
    module, _, env_id = env_name.rpartition(":")
    stem = re.sub(r"-v\d+$", "", env_id)
    if module != ROBOTICS:
        return None if module else _OF_GYMNASIUM.get(stem)
    for names, _, actions in _OF_ROBOTICS:
        if re.fullmatch(names, stem):
            return _continuous(actions)
    return None
