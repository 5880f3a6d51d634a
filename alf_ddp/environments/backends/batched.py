"""A worker's slots as one vector environment that takes and returns tensors, on its device."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from numpy.typing import NDArray
from torch import Tensor

from alf_ddp.common.attribute_changes import Changes
from alf_ddp.common.device_copies import fetch, send
from alf_ddp.common.nests import map_leaves, map_tensors
from alf_ddp.common.randomness import derive_seed
from alf_ddp.common.stopwatch import ENVIRONMENT, stopwatch
from alf_ddp.common.torch_internals import tree_leaves
from alf_ddp.environments.action_masks import (
    NO_LEGAL_ACTION,
    MaskArranger,
    MaskLayout,
    MaskSource,
    mention_unused_mask,
)
from alf_ddp.environments.backends.interface import Episode, MethodCall
from alf_ddp.environments.backends.memory import State, track_environment
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.boundary import Misfit
from alf_ddp.environments.environment import Environment, not_finite_action
from alf_ddp.environments.nested_spaces import (
    MaskedObservation,
    Path,
    build_nest,
    leaf_at,
    leaves,
    part_name,
)
from alf_ddp.environments.recipe import EnvironmentRecipe
from alf_ddp.environments.time_step import TimeStep
from alf_ddp.errors import InputError

_INTERFACE = ("single_observation_space", "single_action_space", "reset", "step", "close")
_FINAL_KEYS = "final_obs", "final_observation"  # in Gymnasium 1, and in ManiSkill and gymnax
_ACTION_FAULT = -1  # beside those of `_faults`


def open_environment(recipe: EnvironmentRecipe, *args: Any, **options: Any) -> Environment:
    return (BatchedEnvironment if recipe.batched else Environment)(recipe, *args, **options)


class BatchedEnvironment(Environment):
    """Nothing in a step waits for the device. Episodes are counted when they are asked for."""

    def _open(self, seed: int, **options: Any) -> None:
        recipe, size = self._recipe, len(self.slots)
        assert recipe.env_load_fn is not None
        self._is_training = options["evaluation"] is None
        name = () if recipe.env_name is None else (recipe.env_name,)
        options = {"num_envs": size, "device": self.device, **recipe.env_kwargs}
        self._env = recipe.env_load_fn(*name, **options)
        if missing := [each for each in _INTERFACE if not hasattr(self._env, each)]:
            raise InputError(
                f"create_environment.batched needs a vector environment, but env_load_fn made a "
                f"{type(self._env).__name__}, which has no {missing[0]}."
            )
        mode = getattr(self._env, "metadata", {}).get("autoreset_mode")
        self._states_its_mode = mode is not None
        if mode not in (None, AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value):
            raise InputError(
                f"The batched environment's autoreset_mode is {mode}. It must reset within the "
                "step that ends an episode: AutoresetMode.SAME_STEP."
            )
        boundary.check_spaces(self._env, *_INTERFACE[:2])
        self.observation_space = self._own_space = self._env.single_observation_space
        self.action_space = space = self._env.single_action_space
        self._layout = MaskLayout(space) if recipe.action_mask else None
        if self._layout:
            self.observation_space = self._layout.beside(self._own_space)
            self._mask_source = MaskSource(self._env, self._own_space)
            self._arrange = MaskArranger(self._layout).to(self.device)
        self.frame_stack, self._seed = 1, seed
        self._action_dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        names = ("low", "high") if isinstance(space, spaces.Box) else ("start",)
        self._limits = [send(np.array(getattr(space, name, 0)), self.device) for name in names]
        self._parts = dict(leaves(self.observation_space))
        self._ranges = {
            path: [send(np.array(limit, np.int64), self.device) for limit in limits]
            for path, leaf in self._parts.items()
            if (limits := boundary.category_range(leaf))
        }
        self._log: list[tuple[int, Tensor]] = []  # env_steps, and `[3 + keys, B]`
        self._flag_keys: set[str] = set()  # those of `info_keys` that have come as bools
        self._trackers = [track_environment(layer) for layer in self._layers()]
        self._is_set_up = False
        self._saved_attributes: list[Changes] = []
        self._returns, self._lengths = np.zeros(size), np.zeros(size, int)

    def reset(self) -> TimeStep:
        seeds = [derive_seed(self._seed, "batch", slot, self.steps, bits=31) for slot in self.slots]
        observation, info = self._env.reset(seed=seeds[0], options={"slot_seeds": seeds})
        for tracker in () if self._is_set_up else self._trackers:
            tracker.restart()  # what the first reset changes is set-up, and not state
        self._is_set_up = True
        if self._is_training and self.slots[0] == self.steps == 0:
            mention_unused_mask(self._env, self.observation_space, info)
        self._observation = self._observed(observation, info)
        self._refuse(fetch(self._faults(self._observation)), self._observation)
        no = torch.zeros(len(self.slots), dtype=torch.bool, device=self.device)
        return TimeStep(self._observation, no.to(self.dtype), no, no, ~no, self._observation)

    def state_dict(self) -> list[Any]:
        return [None] * len(self.slots)

    def workers_state(self) -> State:
        return {"attributes": [tracker.changes() for tracker in self._trackers]}

    def set_workers_state(self, state: State, is_own: bool) -> None:
        # An array may have a row for each of the other worker's environments.
        self._saved_attributes = [
            {path: x for path, x in changes.items() if is_own or not _holds_arrays(x)}
            for changes in state.get("attributes", ())
        ]

    def restore(self, states: Sequence[Any]) -> tuple[TimeStep, NDArray[np.bool_]]:
        if self.calls or any(self._saved_attributes):
            self.reset()  # as before the first of them
        failed = None if self.slots.start else set[str]()
        for call in self.calls:
            call.make_again(self._layers(), failed)
        for tracker, changes in zip(self._trackers, self._saved_attributes, strict=False):
            tracker.load(changes, device=self.device)
        return self.reset(), np.ones(len(self.slots), bool)

    def step(self, action: Tensor) -> TimeStep:
        phase = stopwatch.switch(ENVIRONMENT)
        action = action.detach()
        is_unsent = None
        if len(self._limits) == 2:
            action, is_unsent = self._finite(action.clamp(*self._limits))
        else:
            action = action + self._limits[0]
        with torch.no_grad():
            result = self._env.step(action.to(self._action_dtype))
        if len(result) != 5:
            raise InputError(f"The environment's step gives no five values. {boundary.STEP_FORM}")
        info = result[4] or {}
        observation = self._observed(result[0], info, is_step=True)
        reward, terminated, truncated = map(self._per_slot, result[1:4])
        terminated, truncated, reward = terminated.bool(), truncated.bool(), reward.to(self.dtype)
        done = terminated | truncated

        def chosen(final: Tensor, following: Tensor) -> Tensor:
            return torch.where(done.view(-1, *[1] * (final.dim() - 1)), final, following)

        # Where the simulator does not say how an episode ended, the step before is the nearest.
        final, self._observation = self._observation, observation
        if key := next((key for key in _FINAL_KEYS if info.get(key) is not None), None):
            final = self._observed(info[key], info, is_step=True, is_final=True)
        elif not self._states_its_mode:
            raise InputError(
                "The batched environment states no autoreset_mode, which to Gymnasium means that "
                "it resets on the next step. Make it reset within the step that ends an episode, "
                'and say so: metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}.'
            )
        following = map_leaves(chosen, final, observation)
        faults = self._faults(observation, following, reward=reward)
        if is_unsent is not None:
            faults.masked_fill_(is_unsent, _ACTION_FAULT)
        if self._is_on_host and faults.any():
            self.take_episodes()  # which counts the steps
            self._refuse(faults.numpy(), observation, following, is_step=True, reward=reward)
        self._count_step()
        facts = [reward, done, faults, *(self._reported(info, k) for k in self._recipe.info_keys)]
        self._log.append((self.env_steps, torch.stack([each.double() for each in facts])))
        self._latest = TimeStep(
            observation=observation,
            reward=self.learned_reward(reward),
            terminated=terminated,
            truncated=truncated & ~terminated,
            is_first=done,
            next_observation=following,
        )
        stopwatch.switch(phase)
        return self._latest

    def _finite(self, action: Tensor) -> tuple[Tensor, Tensor | None]:
        """`action`, and on a device also the rows `[B]` in which it had to be replaced.

        Asking the device at once would make each step wait, so the error comes a little later.
        """
        is_finite = action.isfinite()
        if self._is_on_host:
            if not is_finite.all():
                raise not_finite_action(self.steps + 1)
            return action, None
        harmless = torch.where(is_finite, action, 0).clamp(*self._limits)
        return harmless, ~is_finite.reshape(len(action), -1).all(1)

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
        for (env_steps, _), (reward, done, faults, *values) in zip(log, steps, strict=True):
            if (faults == _ACTION_FAULT).any():
                raise not_finite_action(env_steps // self.total_slots)
            self._refuse(faults, is_step=True)
            self._returns += reward
            self._lengths += 1
            for row in done.nonzero()[0].tolist():
                pairs = zip(self._recipe.info_keys, values, strict=True)
                info = {
                    key: bool(each[row]) if key in self._flag_keys else float(each[row])
                    for key, each in pairs
                    if not np.isnan(each[row])
                }
                totals = float(self._returns[row]), int(self._lengths[row])
                episodes.append((env_steps, Episode(self.slots[row], *totals, info)))
                self._returns[row] = self._lengths[row] = 0
        return episodes

    def close(self) -> None:
        self._env.close()

    def _call(self, call: MethodCall) -> list[Any]:
        return [call.make(self._layers())]

    def _layers(self) -> list[Any]:
        inner = getattr(self._env, "unwrapped", self._env)
        return [self._env] if inner is self._env else [self._env, inner]

    def _observed(self, nest: Any, info: Any, is_step: bool = False, is_final: bool = False) -> Any:
        """In the order and the types of the space, whatever those of the simulator's dicts."""

        def part(path: Path, space: spaces.Space[Any]) -> Tensor:
            values, shape = self._taken(boundary.part_at(nest, path, space)), space.shape or ()
            if values.shape[:1] != (len(self.slots),) or (
                values.shape[1:] != shape and not values[0].numel() == math.prod(shape) == 1
            ):
                raise Misfit(
                    f"{part_name(path)} has the shape {tuple(values.shape)}, but is declared with "
                    f"the shape {shape} for each of {len(self.slots)} environments"
                )
            is_float = np.dtype(space.dtype).kind == "f"
            return values.reshape(-1, *shape).to(self.dtype if is_float else None)

        try:
            own = build_nest(self._own_space, part)
            return MaskedObservation(own, self._mask(own, info, is_final)) if self._layout else own
        except Misfit as misfit:
            step = int(self._lengths[0]) + len(self._log) + is_step
            raise boundary.refusal(misfit, self.slots[0], step) from None

    def _mask(self, observation: Any, info: Any, is_final: bool) -> Tensor:
        """An episode's last mask allows everything if it is unknown, or allows nothing."""
        everything = self._arrange.exists.expand(len(self.slots), *self._arrange.exists.shape)
        if is_final and not self._mask_source.is_observed:
            return everything
        given = self._mask_source.read(observation, info)
        parts = [self._taken(x) for x in (given if isinstance(given, tuple) else [given])]
        size = cast(MaskLayout, self._layout).size
        if (
            any(x.dim() < 2 for x in parts)
            or sum(map(Tensor.numel, parts)) != len(everything) * size
        ):
            raise Misfit(f"the action mask must have the shape {(len(everything), size)}")
        mask = self._arrange(tuple(parts))
        return mask.where(mask.any(-1, keepdim=True), everything) if is_final else mask

    def _faults(self, *observations: Any, reward: Tensor | None = None) -> Tensor:
        """`[B]`: 0, or which part has values that cannot be right, from 1. The reward is last.

        An action mask is the last part, and is wrong if it allows nothing.
        """
        faults = torch.zeros(len(self.slots), dtype=torch.long, device=self.device)
        if reward is not None:
            faults.masked_fill_(~reward.isfinite(), len(self._parts) + 1)
        for number, path in enumerate(self._parts, 1):
            for values in (leaf_at(each, path) for each in observations):
                if limits := self._ranges.get(path):
                    wrong = values.long().clamp(*limits) != values
                elif self._layout and number == len(self._parts):
                    wrong = ~values.any(-1)
                elif values.is_floating_point():
                    wrong = ~values.isfinite()
                else:
                    continue
                faults.masked_fill_(wrong.reshape(len(faults), -1).any(1), number)
        return faults

    def _refuse(
        self, faults: NDArray[Any], *observations: Any, is_step: bool = False, reward: Any = None
    ) -> None:
        """Raises for the first of `faults`, with its value where that is still at hand."""
        for row in faults.nonzero()[0][:1].tolist():
            name = [*map(part_name, self._parts), "the reward"][int(faults[row]) - 1]
            try:
                if self._layout and faults[row] == len(self._parts):
                    raise Misfit(NO_LEGAL_ACTION)
                for each in observations:
                    one = map_tensors(lambda x, row=row: fetch(x[row]), each)  # type: ignore[misc]
                    boundary.clean_observation(one, self.observation_space)
                if reward is not None:
                    boundary.clean_reward(reward[row].item())
                raise Misfit(f"{name} is not finite, or is out of its declared range")
            except Misfit as misfit:
                step = int(self._lengths[row]) + is_step
                raise boundary.refusal(misfit, self.slots[row], step) from None

    def _per_slot(self, value: Any) -> Tensor:
        values, size = self._taken(value), len(self.slots)
        if values.shape not in ((size,), (size, 1)):
            raise InputError(
                "The batched environment's reward, terminated and truncated must each have the "
                f"shape [{size}], one entry for each of num_envs. One has {list(values.shape)}."
            )
        return values.reshape(size)

    def _reported(self, info: Mapping[str, Any], key: str) -> Tensor:
        """`[B]`, with NaN for no number. At an end, `info` itself may be the next episode's."""
        if isinstance(final := info.get("final_info"), Mapping) and key in final:
            info = final
        absent = torch.full((len(self.slots),), torch.nan, dtype=torch.float64, device=self.device)
        with suppress(KeyError, TypeError, ValueError, RuntimeError):
            given = torch.as_tensor(info[key])
            if given.dtype == torch.bool:
                self._flag_keys.add(key)
            values = given.to(absent).reshape(-1).expand_as(absent)
            if f"_{key}" not in info:  # Gymnasium's mask of the rows that have it
                return values
            return values.where(torch.as_tensor(info[f"_{key}"]).to(self.device), absent)
        return absent

    def _taken(self, value: Any) -> Tensor:
        """A copy, since simulators write each step into the same tensors."""
        if not isinstance(value, Tensor):
            raise InputError(
                f"The batched environment returned a {type(value).__name__}; it must return "
                "tensors. For a Gymnasium environment, set create_environment.batched = False."
            )
        return value.to(self.device, self.dtype if value.is_floating_point() else None, copy=True)


def _holds_arrays(change: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) and leaf.ndim for leaf in tree_leaves(change))
