"""Gives robot simulators Gymnasium's vector interface: rsl_rl's `VecEnv`, mjlab and Isaac Lab.

They are recognized by their attributes, so none of those packages is imported.
"""

import inspect
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from alf_ddp.common.nests import map_leaves, map_tensors
from alf_ddp.errors import InputError

Step = tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]


def as_vector_env(env: Any) -> Any:
    """An adapter if `env` is a robot simulator, and otherwise `env` itself."""
    if hasattr(env, "get_observations") and hasattr(env, "num_actions"):
        return VecEnvAdapter(env)
    inner = getattr(env, "unwrapped", env)
    space = getattr(inner, "single_action_space", None)
    has_own_spaces = hasattr(space, "shape") and not isinstance(space, Space)
    if has_own_spaces or (hasattr(inner, "episode_length_buf") and hasattr(inner, "cfg")):
        return RobotAdapter(env)
    return env


class RobotAdapter:
    """Adapts a simulator whose step returns five values, and resets finished episodes itself.

    Bootstrapping at a time limit needs an episode's true last observation. The adapter switches on
    whichever option makes the simulator provide that observation.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._inner = env, getattr(env, "unwrapped", env)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.metadata |= getattr(env, "metadata", {})
        self.single_observation_space, self.single_action_space = self._find_spaces()
        self._cfg = cast(Any, getattr(self._inner, "cfg", None))
        if hasattr(self._cfg, "compute_final_obs"):  # Isaac Lab
            self._cfg.compute_final_obs = True
        # mjlab returns an episode's last observation only if its automatic resets are off. This
        # adapter then makes the resets itself.
        self._resets_by_hand = hasattr(self._cfg, "auto_reset") and self._can_reset_some()
        if self._resets_by_hand:
            self._cfg.auto_reset = False

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Any, Any]:
        return self._env.reset(seed=seed, options=options)

    def step(self, action: Tensor) -> Step:
        result = self._step(action)
        if not (self._resets_by_hand and len(result) == 5):
            return result
        # `nonzero` waits for the device. That costs nothing extra, because the simulator's own
        # automatic reset would wait at this point too.
        if not len(ended := (result[2] | result[3]).nonzero()[:, 0]):
            return result
        # The results are copied first, because the reset overwrites their tensors and empties the
        # log.
        final, reward, terminated, truncated = map_tensors(Tensor.clone, tuple(result[:4]))
        info = {**result[4], "final_obs": final}
        following, log = self._reset_some(ended)
        info["log"] = {**info.get("log", {}), **log}
        observation = map_leaves(lambda x, new: x.index_put((ended,), new[ended]), final, following)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()

    def _find_spaces(self) -> tuple[Any, Any]:
        names = "single_observation_space", "single_action_space"
        observations, actions = (
            _gymnasium_space(getattr(self._env, name, getattr(self._inner, name, None)))
            for name in names
        )
        return observations, actions

    def _step(self, action: Tensor) -> Step:
        result: Step = self._env.step(action)
        if not getattr(self._cfg, "is_finite_horizon", False):
            return result
        # In a finite-horizon task, nothing is bootstrapped at the time limit, so a truncation
        # counts as a termination.
        observation, reward, terminated, truncated, info = result
        return observation, reward, terminated | truncated, truncated, info

    def _can_reset_some(self) -> bool:
        return "env_ids" in inspect.signature(self._env.reset).parameters

    def _reset_some(self, rows: Tensor) -> tuple[Any, Mapping[str, Any]]:
        """Resets `rows`, and returns the observations of all environments and the reset's log."""
        observation, info = self._env.reset(env_ids=rows)
        return _plain(observation), info.get("log", {})


class VecEnvAdapter(RobotAdapter):
    """Adapts rsl_rl's `VecEnv`, which declares no spaces and need not have a `reset`."""

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Any, Any]:
        if hasattr(self._env, "seed") and callable(self._env.seed):
            self._env.seed(seed)
        if hasattr(self._env, "reset"):
            self._env.reset()
        return self._observe(), {}

    def _observe(self) -> Any:
        observation = self._env.get_observations()
        if isinstance(observation, tuple):
            raise InputError(
                "The environment's get_observations returns a tuple, as it did before rsl_rl 3. "
                "Make it return the groups of observations, in a dict or a TensorDict."
            )
        return _plain(observation)

    def _find_spaces(self) -> tuple[Any, Any]:
        actions = spaces.Box(-np.inf, np.inf, (int(self._env.num_actions),))
        return _space_of_values(self._observe()), actions

    def _step(self, action: Tensor) -> Step:
        result = self._env.step(action.to(getattr(self._env, "device", action.device)))
        if len(result) != 4:
            raise InputError(
                f"The step of {type(self._env).__name__} gives {len(result)} values. One with "
                "rsl_rl's interface must return observations, rewards, dones and extras."
            )
        observation, reward, done, extras = result
        done, info = done.bool(), dict(extras or {})
        if isinstance(info.get("episode"), Mapping):  # rsl_rl logs this key too
            info["log"] = {**info["episode"], **info.get("log", {})}
        truncated = torch.zeros_like(done)
        if (time_outs := info.get("time_outs")) is not None:
            truncated = done & time_outs.to(done).view_as(done)
        # A robot may fall in the very step that reaches the time limit. That step is a termination,
        # which `time_outs` alone cannot show.
        if isinstance(has_fallen := getattr(self._inner, "reset_terminated", None), Tensor):
            truncated = truncated & ~has_fallen.to(done).view_as(done)
        return _plain(observation), reward, done & ~truncated, truncated, info

    def _can_reset_some(self) -> bool:
        reset = getattr(self._inner, "reset", None)
        return reset is not None and "env_ids" in inspect.signature(reset).parameters

    def _reset_some(self, rows: Tensor) -> tuple[Any, Mapping[str, Any]]:
        _, info = self._inner.reset(env_ids=rows)
        # The observations are read through the wrapper, because the wrapper may change them.
        return self._observe(), info.get("log", {})


def _plain(observation: Any) -> Any:
    """Returns `observation` with each `TensorDict` replaced by a dict."""
    if not hasattr(observation, "items"):
        return observation
    return {key: _plain(part) for key, part in observation.items()}


def _space_of_values(observation: Any) -> Any:
    """Infers the observation space of one environment from a batch of observations `[B, ...]`."""
    if isinstance(observation, dict):
        return spaces.Dict({key: _space_of_values(part) for key, part in observation.items()})
    if not isinstance(observation, Tensor):
        raise InputError(
            f"The environment's get_observations gives a {type(observation).__name__}; it must "
            "give tensors, with a row for each environment."
        )
    dtype = torch.float32 if observation.dtype == torch.bfloat16 else observation.dtype
    return _box(observation.shape[1:], dtype, -np.inf, np.inf)


def _gymnasium_space(space: Any) -> Any:
    """Converts a simulator's own kind of space to a Gymnasium space.

    A space that is not recognized is returned unchanged, and `check_spaces` rejects it later.
    """
    if isinstance(space, Space):
        return space
    if isinstance(members := getattr(space, "spaces", None), Mapping):
        return spaces.Dict({key: _gymnasium_space(member) for key, member in members.items()})
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(np.asarray(space.nvec))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "shape"):
        return space
    return _box(
        shape=space.shape,
        dtype=getattr(space, "dtype", "float32"),
        low=getattr(space, "low", -np.inf),
        high=getattr(space, "high", np.inf),
    )


def _box(shape: Any, dtype: Any, low: Any, high: Any) -> spaces.Box:
    if isinstance(dtype, torch.dtype):
        dtype = torch.empty(0, dtype=dtype).numpy().dtype
    dtype = np.dtype(dtype)
    # Integers and booleans have no infinity, so their bounds are limited to the range of the dtype.
    # For uint8, the bounds 0 and 255 also mark the values as pixels.
    if dtype.kind != "f":
        most = min(np.iinfo(dtype).max, 2**53) if dtype.kind != "b" else 1
        low, high = np.maximum(low, -most if dtype.kind == "i" else 0), np.minimum(high, most)
    low, high = (np.broadcast_to(bound, tuple(shape)).astype(dtype) for bound in (low, high))
    return spaces.Box(low, high, dtype=dtype)
