"""Atari slots on ale-py's vector environment, which emulates and preprocesses in C++."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from alf_ddp.environments.slots import Episode, Transition
from alf_ddp.errors import InputError, check_integer, suggest
from alf_ddp.randomness import derive_seed

# What an id such as ALE/Pong-v5 fixes. Its frame skip is not among them: the default is 4.
_FROM_ID = ("repeat_action_probability", "full_action_space", "max_num_frames_per_episode")
# Left out: episodic_life, which restarts the whole game, and options that we depend on.
_OPTIONS = (
    *_FROM_ID,
    "frameskip",
    "img_height",
    "img_width",
    "max_episode_steps",
    "maxpool",
    "noop_max",
    "stack_num",
    "use_fire_reset",
)
_SIZES = {"frameskip", "img_height", "img_width", "noop_max", "stack_num"}
_LARGEST = 1000


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv" and spec.kwargs.get("obs_type") != "ram"


def atari_settings(spec: EnvSpec, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the id and `env_kwargs` ask for, by the names of ale-py's vector environment."""
    for name in options:
        if name not in _OPTIONS:
            raise InputError(
                f"create_environment.env_kwargs has {name!r}, which is not an Atari option."
                + (suggest(name, _OPTIONS) or f" Those are {', '.join(_OPTIONS)}.")
            )
    settings = {key: spec.kwargs[key] for key in _FROM_ID if key in spec.kwargs}
    settings.update(options)
    for name in settings.keys() & _SIZES:
        check_integer(name, settings[name], int(name != "noop_max"), _LARGEST)
    frameskip = settings.get("frameskip", 4)
    if (limit := settings.pop("max_episode_steps", None)) is not None:
        check_integer("max_episode_steps", limit, 1)
        settings["max_num_frames_per_episode"] = limit * frameskip
    return settings


class AtariSlots:
    """Observations are `[B, 4, 84, 84]` grey `uint8` frames. Each slot is seeded once.

    Args:
        screens: play the same games, but observe them in colour and at full size.
    """

    def __init__(
        self,
        spec: EnvSpec,
        options: Mapping[str, Any],
        seed: int,
        slots: range,
        screens: bool = False,
    ) -> None:
        settings = atari_settings(spec, options)
        if screens:
            settings.update(grayscale=False, img_height=210, img_width=160, stack_num=1)
        self._envs = AtariVectorEnv(
            spec.kwargs["game"],
            len(slots),
            num_threads=min(torch.get_num_threads(), len(slots)),
            autoreset_mode="SameStep",
            reward_clipping=False,
            **settings,
        )
        self.observation_space = self._envs.single_observation_space
        self.action_space = self._envs.single_action_space
        self.frame_stack = settings.get("stack_num", 4)
        self._slots = slots
        self._seed = seed
        self._returns = np.zeros(len(slots))
        self._lengths = np.zeros(len(slots), int)

    def reset(self) -> Any:
        return self._seeded_reset()

    def state_dict(self) -> list[Any]:
        return [None] * len(self._slots)  # the vector environment keeps its emulators to itself

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        return self._seeded_reset(steps), np.ones(len(self._slots), bool)

    def _seeded_reset(self, *indices: int) -> Any:
        seeds = [derive_seed(self._seed, "atari", slot, *indices, bits=31) for slot in self._slots]
        return self._envs.reset(seed=np.array(seeds))[0]

    def step(self, actions: NDArray[Any]) -> Transition:
        observation, reward, terminated, truncated, info = self._envs.step(actions)
        self._returns += reward
        self._lengths += 1
        ended = np.flatnonzero(terminated | truncated)
        episodes = [self._finish(int(row)) for row in ended]
        following = None
        if episodes:
            following = observation.copy()
            following[ended] = info["final_obs"][ended]
        return Transition(
            observation, reward.astype(np.float64), terminated, truncated, following, episodes
        )

    def _finish(self, row: int) -> Episode:
        total, length = float(self._returns[row]), int(self._lengths[row])
        self._returns[row] = self._lengths[row] = 0
        return Episode(self._slots[row], total, length, {})

    def close(self) -> None:
        self._envs.close()
