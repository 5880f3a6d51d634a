"""A worker's slots as one vector environment that takes and returns tensors, on its device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.distributed.stopwatch import ENVIRONMENT, stopwatch
from alf_ddp.environments.environment import Environment
from alf_ddp.environments.nests import build_nest, leaf_at
from alf_ddp.environments.recipe import EnvironmentRecipe
from alf_ddp.environments.slots import Episode
from alf_ddp.environments.time_step import TimeStep
from alf_ddp.errors import InputError
from alf_ddp.nesting import map_leaves
from alf_ddp.randomness import derive_seed
from alf_ddp.transfers import fetch, send

_INTERFACE = ("single_observation_space", "single_action_space", "reset", "step", "close")


def open_environment(recipe: EnvironmentRecipe, *args: Any, **options: Any) -> Environment:
    return (BatchedEnvironment if recipe.batched else Environment)(recipe, *args, **options)


class BatchedEnvironment(Environment):
    """Nothing in a step waits for the device. Episodes are counted when they are asked for."""

    def _open(self, seed: int, exact: bool) -> None:
        recipe, size = self._recipe, len(self.slots)
        assert recipe.env_load_fn is not None
        name = () if recipe.env_name is None else (recipe.env_name,)
        options = {"num_envs": size, "device": self.device, **recipe.env_kwargs}
        self._env = recipe.env_load_fn(*name, **options)
        if missing := [each for each in _INTERFACE if not hasattr(self._env, each)]:
            raise InputError(
                f"create_environment.batched needs a vector environment, but env_load_fn made a "
                f"{type(self._env).__name__}, which has no {missing[0]}."
            )
        mode = getattr(self._env, "metadata", {}).get("autoreset_mode", AutoresetMode.SAME_STEP)
        if AutoresetMode(mode) != AutoresetMode.SAME_STEP:
            raise InputError(
                f"The batched environment's autoreset_mode is {mode}. It must reset within the "
                "step that ends an episode: AutoresetMode.SAME_STEP."
            )
        self.observation_space = self._env.single_observation_space
        self.action_space = space = self._env.single_action_space
        self.frame_stack, self._seed = 1, seed
        self._action_dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        names = ("low", "high") if isinstance(space, spaces.Box) else ("start",)
        self._limits = [send(np.array(getattr(space, name, 0)), self.device) for name in names]
        self._log: list[tuple[int, Tensor]] = []  # env_steps, and `[2 + keys, B]`
        self._returns, self._lengths = np.zeros(size), np.zeros(size, int)

    def reset(self) -> TimeStep:
        seeds = [derive_seed(self._seed, "batch", slot, self.steps, bits=31) for slot in self.slots]
        observation, _ = self._env.reset(seed=seeds[0], options={"slot_seeds": seeds})
        self._observation = self._observed(observation)
        no = torch.zeros(len(self.slots), dtype=torch.bool, device=self.device)
        return TimeStep(self._observation, no.to(self.dtype), no, no, ~no, self._observation)

    def state_dict(self) -> list[Any]:
        return [None] * len(self.slots)

    def restore(self, states: Sequence[Any]) -> tuple[TimeStep, NDArray[np.bool_]]:
        return self.reset(), np.ones(len(self.slots), bool)

    def step(self, action: Tensor) -> TimeStep:
        phase = stopwatch.switch(ENVIRONMENT)
        action = action.detach()
        action = action.clamp(*self._limits) if len(self._limits) == 2 else action + self._limits[0]
        with torch.no_grad():
            observation, *result, info = self._env.step(action.to(self._action_dtype))
        observation = self._observed(observation)
        reward, terminated, truncated = map(self._taken, result)
        if not reward.shape == terminated.shape == truncated.shape == (len(self.slots),):
            raise InputError(
                "The batched environment's reward, terminated and truncated must each have the "
                f"shape [{len(self.slots)}], one entry for each of num_envs."
            )
        terminated, truncated, reward = terminated.bool(), truncated.bool(), reward.to(self.dtype)
        done = terminated | truncated
        self._count_step()
        absent = torch.full_like(reward, torch.nan)
        facts = [reward, done, *(info.get(key, absent) for key in self._recipe.info_keys)]
        self._log.append((self.env_steps, torch.stack([each.double() for each in facts])))

        def chosen(final: Tensor, following: Tensor) -> Tensor:
            return torch.where(done.view(-1, *[1] * (final.dim() - 1)), final, following)

        # Where the simulator does not say how an episode ended, the step before is the nearest.
        final = self._observed(info["final_obs"]) if "final_obs" in info else self._observation
        self._observation = observation
        if (limit := self._recipe.reward_clip) is not None:
            reward = reward.clamp(-limit, limit)
        self._latest = TimeStep(
            observation=observation,
            reward=reward * self._recipe.reward_scale,
            terminated=terminated,
            truncated=truncated & ~terminated,
            is_first=done,
            next_observation=map_leaves(chosen, final, observation),
        )
        stopwatch.switch(phase)
        return self._latest

    def latest_on_host(self) -> TimeStep:
        """Without observations. This waits for the device, as fetching actions otherwise would."""
        facts = torch.stack([each.to(self.dtype) for each in self._latest[1:5]])
        reward, *flags = torch.from_numpy(fetch(facts))
        terminated, truncated, is_first = map(Tensor.bool, flags)
        return TimeStep(None, reward, terminated, truncated, is_first, None)

    def take_episodes(self) -> list[tuple[int, Episode]]:
        log, self._log = self._log, []
        steps: Any = fetch(torch.stack([facts for _, facts in log])) if log else []
        episodes = []
        for (env_steps, _), (reward, done, *values) in zip(log, steps, strict=True):
            self._returns += reward
            self._lengths += 1
            for row in done.nonzero()[0].tolist():
                pairs = zip(self._recipe.info_keys, values, strict=True)
                info = {key: float(each[row]) for key, each in pairs if not np.isnan(each[row])}
                totals = float(self._returns[row]), int(self._lengths[row])
                episodes.append((env_steps, Episode(self.slots[row], *totals, info)))
                self._returns[row] = self._lengths[row] = 0
        return episodes

    def close(self) -> None:
        self._env.close()

    def _observed(self, nest: Any) -> Any:
        """In the order of the space, whatever that of the simulator's dicts."""
        return build_nest(self.observation_space, lambda path, _: self._taken(leaf_at(nest, path)))

    def _taken(self, value: Any) -> Tensor:
        """A copy, since simulators write each step into the same tensors."""
        if not isinstance(value, Tensor):
            raise InputError(
                f"The batched environment returned a {type(value).__name__}; it must return "
                "tensors. For a Gymnasium environment, set create_environment.batched = False."
            )
        return value.to(self.device, self.dtype if value.is_floating_point() else None, copy=True)
