"""Runs one vector environment of tensors, and checks and standardizes what it returns."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from alf_ddp.common.nests import map_leaves
from alf_ddp.common.randomness import (
    NOISE_KINDS,
    Noise,
    global_generators_kept,
    seed_global_generators,
    uniforms_in,
)
from alf_ddp.distributed.summaries import Entry
from alf_ddp.environments.action_masks import MaskArranger, MaskLayout, MaskSource
from alf_ddp.environments.backends.in_place import InPlace
from alf_ddp.environments.backends.interface import MethodCall
from alf_ddp.environments.backends.robots import as_vector_env
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.boundary import Misfit
from alf_ddp.environments.nested_spaces import MaskedObservation, Path, build_nest, part_name
from alf_ddp.environments.recipe import EnvironmentRecipe
from alf_ddp.errors import InputError
from alf_ddp.recording.declarations import is_declared
from alf_ddp.recording.own_kernels import drawn

_INTERFACE = ("single_observation_space", "single_action_space", "reset", "step", "close")
_FINAL_KEYS = "final_obs", "final_observation"  # in Gymnasium 1, and in ManiSkill and gymnax
# A reset and the step after it draw from the noise of the same step number. The reset's draws start
# at this position, so that they never overlap with the step's draws.
_DRAWS_OF_A_RESET = 2**20


@dataclass
class _Drawing:
    find_noise: Callable[[], Noise]
    rows: slice
    position: int


_drawing: ContextVar[_Drawing] = ContextVar("drawing")


def slot_noise(kind: str, like: Tensor) -> Tensor:
    """Draws random values with the shape of `like`, in a batched environment's `reset` or `step`.

    Each row depends only on the run's seed, the step and the slot, and so not on the number of
    workers. A recorded step draws new values each time that it is played.

    Args:
        kind: the distribution, which is "uniform" (between 0 and 1), "normal" or "gumbel".
        like: a floating-point tensor `[num_envs, ...]`, whose shape, dtype and device the result
            has.
    """
    if (drawing := _drawing.get(None)) is None:
        raise InputError(
            "slot_noise works only while alf_ddp calls a batched environment's reset or step."
        )
    if kind not in NOISE_KINDS or not like.is_floating_point():
        raise InputError(
            f"slot_noise was asked for {kind!r} of {like.dtype}. It takes one of "
            f"{', '.join(map(repr, NOISE_KINDS))}, and a tensor of floats."
        )
    position, drawing.position = drawing.position, drawing.position + uniforms_in(kind)
    return drawn(
        find_noise=drawing.find_noise,
        kind=kind,
        shape=tuple(like.shape),
        position=position,
        rows=drawing.rows,
        device=like.device,
        dtype=like.dtype,
    )


class Outcome(NamedTuple):
    """A step's results, each `[B, ...]`.

    Attributes:
        following: the observation that the action led to, before any reset.
        reported: a tensor for each of the recipe's `info_keys`, with NaN where a slot has no value.
    """

    observation: Any
    following: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    reported: tuple[Tensor, ...]


class Simulator:
    """Creates and steps the user's batched environment for a range of `slots`.

    Args:
        rows: the indices of those slots among the worker's slots, and so in the worker's noise.
        find_step: returns the length of the first slot's current episode, for error messages.

    Attributes:
        layers: the user's environment, followed by its `unwrapped` environment if it is a wrapper.
        in_place: keeps the environment's tensors in place for recordings. It is None unless all
            `layers` are marked `@recordable`.
        is_robot: True for a robot simulator. A process may be unable to create a second one.
        can_reset: False for an rsl_rl `VecEnv` without a `reset`, whose episodes simply continue.
        flag_keys: the `info_keys` whose values the environment has returned as bools.
    """

    def __init__(
        self,
        recipe: EnvironmentRecipe,
        slots: range,
        rows: slice,
        device: torch.device,
        dtype: torch.dtype,
        find_noise: Callable[[], Noise],
        find_step: Callable[[], int],
    ) -> None:
        self.slots, self.rows, self.device, self.dtype = slots, rows, device, dtype
        self._find_noise, self._find_step = find_noise, find_step
        self._info_keys, size = recipe.info_keys, len(slots)
        assert recipe.env_load_fn is not None
        name = () if recipe.env_name is None else (recipe.env_name,)
        options = {"num_envs": size, "device": self.device, **recipe.env_kwargs}
        made = recipe.env_load_fn(*name, **options)
        self._env = as_vector_env(made)
        if self._env is not made and (count := getattr(made, "num_envs", size)) != size:
            raise InputError(
                f"env_load_fn was asked for num_envs={size}, and made {count} environments. Pass "
                "that argument on to the simulator."
            )
        if missing := [each for each in _INTERFACE if not hasattr(self._env, each)]:
            raise InputError(
                f"create_environment.batched needs a vector environment, but env_load_fn made a "
                f"{type(made).__name__}, which has no {missing[0]}."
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
        self.layout = MaskLayout(space) if recipe.action_mask else None
        if self.layout:
            self.observation_space = self.layout.beside(self._own_space)
            self._mask_source = MaskSource(made, self._own_space)
            self._arrange = MaskArranger(self.layout).to(self.device)
        self.flag_keys: set[str] = set()
        inner = getattr(made, "unwrapped", made)
        self.layers = [made] if inner is made else [made, inner]
        is_recordable = all(is_declared(type(layer)) for layer in self.layers)
        self.in_place = InPlace(self.layers) if is_recordable else None
        self.can_reset = hasattr(made, "reset")
        self.is_robot = self._env is not made and not is_recordable

    def reset(self, seeds: list[int]) -> tuple[Any, Any]:
        """Resets all slots, given a seed for each, and returns the observation and the `info`."""
        with torch.no_grad(), self._drawing_from(_DRAWS_OF_A_RESET), self._own_generators(seeds[0]):
            observation, info = self._env.reset(seed=seeds[0], options={"slot_seeds": seeds})
        return self._observed(observation, info), info

    def prepare(self, action: Any) -> None:
        """Prepares a recordable environment by trying any legal `action`, and undoing the step."""
        assert self.in_place is not None
        with torch.no_grad(), self._drawing_from(0), global_generators_kept():
            self.in_place.prepare(lambda: self._env.step(action))

    def stagger(self, fractions: Tensor) -> None:
        """Sets the episodes' step counters to `fractions`, `[B]`, of the time limit."""
        names = "episode_length_buf", "max_episode_length"
        owner = next((x for x in self.layers if all(hasattr(x, name) for name in names)), None)
        if owner is None:
            raise InputError(
                "create_environment.stagger_episodes needs the attributes episode_length_buf and "
                f"max_episode_length, and {type(self.layers[-1]).__name__} lacks one. Define "
                "both, or set stagger_episodes to False."
            )
        lengths = owner.episode_length_buf
        limits = torch.as_tensor(owner.max_episode_length).cpu()
        lengths.copy_((fractions * limits).floor())

    def step(self, action: Any, before: Any) -> tuple[Outcome, list[Entry]]:
        """Steps the simulator, and returns the outcome and the summaries from `info["log"]`.

        Args:
            before: the observation on which `action` was chosen.
        """
        with torch.no_grad(), self._drawing_from(0), self._staying():
            result = self._env.step(action)
            return self._cleaned(result, before), _logged(result[4] or {})

    def call(self, call: MethodCall) -> Any:
        with self._staying():
            return call.make(self.layers)

    def close(self) -> None:
        self._env.close()

    def _staying(self) -> AbstractContextManager[None]:
        return self.in_place.staying() if self.in_place else nullcontext()

    @contextmanager
    def _own_generators(self, seed: int) -> Iterator[None]:
        """Gives the reset of a recordable simulator its own state of the global generators.

        Otherwise a block's draws would depend on which blocks the same worker has reset before.
        """
        with global_generators_kept() if self.in_place else nullcontext():
            if self.in_place:
                seed_global_generators(seed, "reset", gpus=False)
            yield

    @contextmanager
    def _drawing_from(self, position: int) -> Iterator[None]:
        token = _drawing.set(_Drawing(self._find_noise, self.rows, position))
        try:
            yield
        finally:
            _drawing.reset(token)

    def _cleaned(self, result: Any, before: Any) -> Outcome:
        if len(result) != 5:
            raise InputError(
                f"The environment's step does not give five values. {boundary.STEP_FORM}"
            )
        info = result[4] or {}
        observation = self._observed(result[0], info, is_step=True)
        reward, terminated, truncated = map(self._per_slot, result[1:4])
        terminated, truncated, reward = terminated.bool(), truncated.bool(), reward.to(self.dtype)
        done = terminated | truncated

        def chosen(final: Tensor, following: Tensor) -> Tensor:
            return torch.where(done.view(-1, *[1] * (final.dim() - 1)), final, following)

        # If the simulator does not provide an episode's final observation, the observation from
        # before the step is the closest substitute.
        final = before
        if key := next((key for key in _FINAL_KEYS if info.get(key) is not None), None):
            final = self._observed(info[key], info, is_step=True, is_final=True)
        # A missing mode is an error only once an episode ends without a final observation.
        # ManiSkill, for example, states no mode, and has that key only in steps that end an
        # episode. A recordable environment is rejected at once, because a recording cannot test
        # `done`.
        elif not self._states_its_mode and (self.in_place or done.any()):
            raise InputError(
                "The batched environment states no autoreset_mode, which to Gymnasium means that "
                "it resets on the next step. Make it reset within the step that ends an episode, "
                'and say so: metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}.'
            )
        return Outcome(
            observation=observation,
            following=map_leaves(chosen, final, observation),
            reward=reward,
            terminated=terminated,
            truncated=truncated & ~terminated,
            reported=tuple(self._reported(info, key) for key in self._info_keys),
        )

    def _observed(self, nest: Any, info: Any, is_step: bool = False, is_final: bool = False) -> Any:
        """Checks and copies an observation `[B, ...]`, and adds the action mask if there is one.

        The result has its keys in the order of the declared space, whatever the order in the
        simulator's dicts. The parts that the space declares as floats get the run's dtype.
        """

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
            return MaskedObservation(own, self._mask(own, info, is_final)) if self.layout else own
        except Misfit as misfit:
            raise boundary.refusal(misfit, self.slots[0], self._find_step() + is_step) from None

    def _mask(self, observation: Any, info: Any, is_final: bool) -> Any:
        """Returns the action mask. A final mask that is unknown or empty allows every action."""
        layout, everything = (
            cast(MaskLayout, self.layout),
            self._arrange.everything(len(self.slots)),
        )
        if is_final and not self._mask_source.is_observed:
            return everything
        given, shape = self._mask_source.read(observation, info), (len(self.slots), layout.size)
        try:
            pieces = list(map(self._taken, layout.pieces(given, is_batch=True)))
        except LookupError:
            pieces = []
        if any(x.dim() < 2 for x in pieces) or sum(map(Tensor.numel, pieces)) != math.prod(shape):
            raise Misfit(f"the action mask must have the shape {shape}")
        mask = self._arrange(torch.cat([piece.flatten(1).bool() for piece in pieces], 1))
        if not is_final:
            return mask
        return map_leaves(lambda x, all_: x.where(x.any(-1, keepdim=True), all_), mask, everything)

    def _per_slot(self, value: Any) -> Tensor:
        values, size = self._taken(value), len(self.slots)
        if values.shape not in ((size,), (size, 1)):
            raise InputError(
                "The batched environment's reward, terminated and truncated must each have the "
                f"shape [{size}], one entry for each of num_envs. One has {list(values.shape)}."
            )
        return values.reshape(size)

    def _reported(self, info: Mapping[str, Any], key: str) -> Tensor:
        """Returns the values of `info[key]`, `[B]`, with NaN for the slots that have no number.

        `info["final_info"]` takes precedence, because at the end of an episode, `info` itself may
        already describe the next episode.
        """
        if isinstance(final := info.get("final_info"), Mapping) and key in final:
            info = final
        absent = torch.full((len(self.slots),), torch.nan, dtype=torch.float64, device=self.device)
        with suppress(KeyError, TypeError, ValueError, RuntimeError):
            given = torch.as_tensor(info[key])
            if given.dtype == torch.bool:
                self.flag_keys.add(key)
            values = given.to(absent).reshape(-1).expand_as(absent)
            if f"_{key}" not in info:  # Gymnasium's mask of the rows that have the key
                return values
            return values.where(torch.as_tensor(info[f"_{key}"]).to(self.device), absent)
        return absent

    def _taken(self, value: Any) -> Tensor:
        """Copies `value`, because simulators write each step into the same tensors."""
        if not isinstance(value, Tensor):
            raise InputError(
                f"The batched environment returned a {type(value).__name__}; it must return "
                "tensors. For a Gymnasium environment, set create_environment.batched = False."
            )
        return value.to(self.device, self.dtype if value.is_floating_point() else None, copy=True)


def _logged(info: Mapping[str, Any]) -> list[Entry]:
    """Returns a summary for each number or tensor in `info["log"]`, where robot simulators log."""
    entries: list[Entry] = []
    log = info.get("log")
    for key, value in log.items() if isinstance(log, Mapping) else ():
        name = f"environment/{str(key).strip('/')}"
        if isinstance(value, Tensor):
            entries.append((name, value.sum(dtype=torch.float64), value.numel()))
        elif isinstance(value, int | float | np.number | np.ndarray):
            entries.append((name, float(np.sum(value)), np.size(value)))
    return entries
