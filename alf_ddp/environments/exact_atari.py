"""Atari slots that can be saved, for exact mode. On several threads they are a little slower."""

import multiprocessing
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box
from numpy.typing import NDArray

from alf_ddp.environments.atari_slots import atari_settings
from alf_ddp.environments.emulators import AtariSettings, Emulators
from alf_ddp.environments.slots import Slots, Transition
from alf_ddp.environments.subprocess_slots import SubprocessSlots


class ExactAtariSlots:
    """As `AtariSlots`, but for the draws of no-ops and sticky actions."""

    def __init__(self, spec: EnvSpec, options: Mapping[str, Any], seed: int, slots: range) -> None:
        settings = AtariSettings(**atari_settings(spec, options))
        open_slots = partial(Emulators, spec.kwargs["game"], settings, seed)
        # An emulator holds Python's lock as it runs, so the worker's threads become processes.
        per_process = -(-len(slots) // torch.get_num_threads())
        self._emulators: Slots
        if per_process < len(slots) and not multiprocessing.current_process().daemon:
            self._emulators = SubprocessSlots(open_slots, slots, per_process)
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
