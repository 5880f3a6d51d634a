"""Atari slots, whose observation is a stack of each emulator's latest frames."""

import multiprocessing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from numpy.typing import NDArray

from alf_ddp.environments.backends.emulators import AtariSettings, Emulators
from alf_ddp.environments.backends.interface import Slots, Transition
from alf_ddp.environments.backends.subprocess_slots import SubprocessSlots
from alf_ddp.errors import InputError, suggest

# The settings that are taken from an id such as ALE/Pong-v5. The id's frame skip is ignored, so the
# default of 4 applies.
_FROM_ID = "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv" and spec.kwargs.get("obs_type") != "ram"


def atari_settings(spec: EnvSpec, options: Mapping[str, Any]) -> AtariSettings:
    """Returns the settings of the id, overridden by `options`, the user's `env_kwargs`."""
    known = [field.name for field in fields(AtariSettings)]
    for name in options:
        if name not in known:
            raise InputError(
                f"create_environment.env_kwargs has {name!r}, which is not an Atari option."
                + (suggest(name, known) or f" Those are {', '.join(known)}.")
            )
    return AtariSettings(
        **{x: spec.kwargs[x] for x in _FROM_ID if x in spec.kwargs} | dict(options)
    )


class AtariSlots:
    """Steps Atari emulators, and stacks their frames.

    By default, observations are `[B, 4, 84, 84]` greyscale `uint8` frames. Each slot is seeded
    once, and not for each episode.

    Args:
        in_background: True if another thread must run Python code while these slots step. The
            emulators then all run in child processes.
    """

    def __init__(
        self,
        spec: EnvSpec,
        options: Mapping[str, Any],
        seed: int,
        slots: range,
        in_background: bool = False,
    ) -> None:
        settings = atari_settings(spec, options)
        open_slots = partial(Emulators, spec.kwargs["game"], settings, seed)
        # An emulator holds the GIL while it runs, so threads would not help. The emulators are
        # instead spread over as many processes as torch has threads in this worker.
        per_process = -(-len(slots) // torch.get_num_threads())
        wants_processes = per_process < len(slots) or in_background
        self._emulators: Slots
        if wants_processes and not multiprocessing.current_process().daemon:
            self._emulators = SubprocessSlots(
                open_slots, slots, per_process, joins_in=not in_background
            )
        else:
            self._emulators = open_slots(slots)
        self.frame_stack = settings.stack_num
        shape = self.frame_stack, *(self._emulators.observation_space.shape or ())
        self.observation_space: Any = Box(0, 255, shape, np.uint8)
        self.action_space = self._emulators.action_space
        self._stacks = np.zeros((len(slots), *shape), np.uint8)

    def reset(self) -> Any:
        self._stacks = self._pushed(np.zeros_like(self._stacks), self._emulators.reset())
        return self._stacks

    def step(self, actions: NDArray[Any]) -> Transition:
        result = self._emulators.step(actions)
        before, following = self._stacks, None
        self._stacks = self._pushed(before, result.observation)
        if result.next_observation is not None:
            following = self._pushed(before, result.next_observation)
            self._stacks[result.terminated | result.truncated, :-1] = 0
        return result._replace(observation=self._stacks, next_observation=following)

    def state_dict(self) -> list[Any]:
        pairs = zip(self._emulators.state_dict(), self._stacks, strict=True)
        return [{"emulator": emulator, "frames": frames} for emulator, frames in pairs]

    def restore(self, states: Sequence[Any], steps: int) -> tuple[Any, NDArray[np.bool_]]:
        frames, restarted = self._emulators.restore([s and s["emulator"] for s in states], steps)
        self._stacks = self._pushed(np.zeros_like(self._stacks), frames)
        for row in np.flatnonzero(~restarted).tolist():
            self._stacks[row] = states[row]["frames"]
        return self._stacks, restarted

    def close(self) -> None:
        self._emulators.close()

    @staticmethod
    def _pushed(stacks: NDArray[Any], frames: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([stacks[:, 1:], frames[:, None]], 1)
