"""A trained policy, loaded from a run folder."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.base import defines, initial_state
from alf_ddp.algorithms.context import Draws, context
from alf_ddp.algorithms.needed_parts import needed_parts, with_zeros
from alf_ddp.common.randomness import SlotNoise
from alf_ddp.common.torch_internals import tree_leaves, tree_map_only
from alf_ddp.data.rollout import restarted
from alf_ddp.environments import EnvironmentRecipe, action_masks
from alf_ddp.environments.backends.memory import USE_OURS, State, has_running_statistics
from alf_ddp.environments.checks import boundary
from alf_ddp.environments.checks.space_changes import require_spaces_of_training
from alf_ddp.environments.nested_spaces import Path as PartPath
from alf_ddp.environments.nested_spaces import build_nest, leaf_at, leaves, own_path, own_space
from alf_ddp.environments.recipe import is_native_atari, open_gymnasium_slots
from alf_ddp.errors import (
    MOST_EPISODES,
    InputError,
    TrainingError,
    check_integer,
    describe,
    what_is_wrong,
)
from alf_ddp.policies.acting import Acting
from alf_ddp.policies.onnx_export import export_onnx
from alf_ddp.policies.scores import Scores
from alf_ddp.settings.stored_run import StoredRun
from alf_ddp.training.reporting.evaluation import evaluation_seed, play_episodes
from alf_ddp.training.reporting.video import record_episode

_log = logging.getLogger(__name__)

# Parameters. Below this, threads gain nothing, and beside a busy run they wait for each other.
_WORTH_THREADS = 1_000_000


class _NotMade(InputError):
    """The environment cannot be made here. A policy can still act without one."""


def load_policy(
    root_dir: str | os.PathLike[str],
    *,
    checkpoint: str | int = "latest",
    algorithm_ctor: Callable[..., Algorithm] | None = None,
    environment: EnvironmentRecipe | None = None,
) -> "Policy":
    """A policy of a run, on the CPU. The modules that its config.gin names are imported.

    Args:
        checkpoint: 'latest', 'best' by evaluation, or the iteration of a kept checkpoint.
        algorithm_ctor: as in training. It is needed if that was from Python, with your own classes.
        environment: a result of `create_environment`, to evaluate on in place of the run's.

    Raises:
        InputError: the folder holds no run, or a damaged one.
    """
    if not isinstance(environment, EnvironmentRecipe | None):
        raise InputError("environment must be a result of create_environment, or None.")
    return Policy(StoredRun(Path(root_dir).expanduser(), checkpoint), algorithm_ctor, environment)


class Policy:
    """What `load_policy` returns. A `seed` of None is the run's own.

    Attributes:
        algorithm: the trained module. Its own methods expect normalized observations.
    """

    def __init__(
        self,
        run: StoredRun,
        algorithm_ctor: Callable[..., Algorithm] | None,
        environment: EnvironmentRecipe | None,
    ) -> None:
        self._run, self._recipe = run, environment
        self._spaces = spaces = run.spaces(environment)
        self.observation_space, self.action_space = own_space(spaces[0]), spaces[1]
        self.algorithm = run.algorithm(spaces, algorithm_ctor)
        self._acting = Acting(self.algorithm, *spaces)
        self._calls = 0
        self._needed: dict[bool, list[PartPath]] = {}  # by `greedy`
        self._has_checked_spaces = False
        if environment is not None:  # `act` must not give actions for other bounds either
            with suppress(_NotMade):
                self._check_spaces(environment)

    def act(
        self, observation: Any, state: Any = None, greedy: bool = True, action_mask: Any = None
    ) -> tuple[Any, Any]:
        """The action for an observation as the environment gives it, and the next state.

        Args:
            observation: one, or a batch of them along a first dimension. A `Dict` may lack
                the parts that the actions do not depend on, such as those of the critic.
            state: what the last call returned; None at the start of an episode.
            greedy: if False, act as in training.
            action_mask: the legal actions, for a policy that was trained with a mask which the
                observation does not hold.
        """
        return self._act(observation, action_mask, state, None, greedy)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """`act`, with the arguments and defaults of Stable-Baselines3: it samples unless told.

        Args:
            episode_start: for each observation, whether its state starts anew.
        """
        return self._act(observation, action_masks, state, episode_start, deterministic)

    def _act(
        self, observation: Any, mask: Any, state: Any, starts: Any, greedy: bool
    ) -> tuple[Any, Any]:
        self._require(greedy)
        batch, is_single = self._as_batch(observation, greedy)
        size = len(tree_leaves(batch)[0])
        mask = self._as_masks(observation, mask, () if is_single else (size,))
        is_first: bool | Tensor = state is None
        state = self.initial_state(size) if is_first else state
        if starts is not None and np.size(starts) not in (1, size):
            raise InputError(f"episode_start must have one entry for each of {size} observations.")
        if any(np.shape(leaf)[:1] != (size,) for leaf in tree_leaves(state) if leaf is not None):
            raise InputError(
                f"The state is not that of {size} observations. Pass what the last call "
                "returned, or None."
            )
        noise = SlotNoise(self._run.seed, "act", range(size), step=self._calls)
        self._calls += 1
        with self._run.bindings(), torch.no_grad(), context(noise=noise, draws=Draws()):
            state = tree_map_only(np.ndarray, torch.tensor, state)
            if starts is not None and not is_first:
                is_first = torch.tensor(np.array(starts, bool)).reshape(-1).expand(size)
                state = restarted(state, initial_state(self.algorithm, size), is_first)
            action, state = self._acting(batch, mask, state, is_first, greedy)
        if not all(part.isfinite().all() for part in tree_leaves(action)):
            raise TrainingError(
                "The policy chose an action that is not finite. Check its networks."
            )

        def as_array(path: PartPath, space: Space[Any]) -> Any:
            actions = leaf_at(action, path).numpy().astype(space.dtype)
            if isinstance(space, Box):  # float32 may round past a float64 bound
                actions = actions.clip(space.low, space.high)
            return actions[0] if is_single else actions

        return build_nest(self.action_space, as_array), tree_map_only(Tensor, Tensor.numpy, state)

    def initial_state(self, batch_size: int = 1) -> Any:
        """The state at the start of an episode, a nest of arrays `[batch_size, ...]`."""
        state = initial_state(self.algorithm, batch_size)
        return tree_map_only(Tensor, lambda x: x.detach().numpy().copy(), state)

    def evaluate(
        self, num_episodes: int = 100, greedy: bool = True, seed: int | None = None
    ) -> Scores:
        """Plays the episodes that evaluation during training plays, given the same arguments."""
        check_integer("num_episodes", num_episodes, 1, MOST_EPISODES)
        with self._playing(greedy, seed) as setting:
            episodes = play_episodes(
                self.algorithm, *setting, num_episodes, greedy, spaces=self._spaces
            )
        return Scores(
            returns=[episode.episode_return for episode in episodes],
            lengths=[episode.length for episode in episodes],
            infos=[episode.info for episode in episodes],
        )

    def make_environment(self, **env_kwargs: Any) -> gymnasium.Env[Any, Any]:
        """One environment as `evaluate` has it, whose observations are right for `act`.

        Its wrappers have the statistics of the training, as `NormalizeObservation` needs them.

        Args:
            env_kwargs: added to those of the run, such as `render_mode="human"`.
        """
        with self._playing(greedy=False, seed=None) as (recipe, wrapper_state, seed):
            if recipe.batched or is_native_atari(recipe):
                raise InputError(
                    "make_environment gives one gymnasium.Env, and this run has a vector "
                    "environment. Use evaluate or record."
                )
            env_kwargs = {**recipe.env_kwargs, **env_kwargs}
            recipe = replace(recipe, env_kwargs=env_kwargs, action_mask=False)
            slots = open_gymnasium_slots(recipe, evaluation_seed(seed), wrapper_state, range(1))
            return slots.first_environment()

    def record(
        self, path: str | os.PathLike[str], greedy: bool = True, seed: int | None = None
    ) -> None:
        """Writes a video of the first episode that `evaluate` plays: .mp4, .webm or .gif."""
        with self._playing(greedy, seed) as setting:
            record_episode(self.algorithm, *setting, greedy, Path(path).expanduser())

    def export(self, path: str | os.PathLike[str]) -> str:
        """Writes the greedy policy as an ONNX model, and gives a text on its inputs and outputs."""
        if not defines(self.algorithm, "predict_step"):
            name = type(self.algorithm).__name__
            raise InputError(f"Export needs {name}.predict_step. Define it.")
        if has_running_statistics(self._run.wrapper_state):
            raise InputError(
                "The policy was trained behind NormalizeObservation, and an export holds no "
                f"wrappers, so it would act on another scale. To export, {USE_OURS}."
            )
        if names := self._run.wrappers_with_memory():
            _log.warning(
                "An export holds no wrappers, and the policy was trained behind %s. Give it "
                "observations as they come out of that, or %s.",
                " and ".join(names),
                USE_OURS,
            )
        with self._run.bindings():
            return export_onnx(
                acting=self._acting,
                space=self.observation_space,
                parts=self._needed_parts(greedy=True),
                path=Path(path).expanduser(),
            )

    def _needed_parts(self, greedy: bool) -> list[PartPath]:
        """Those of the environment's own observation that the actions depend on."""
        if greedy not in self._needed:
            space = self._spaces[0]
            with self._run.bindings():
                found = needed_parts(self.algorithm, space, greedy)
            if self._acting.layout and action_masks.has_mask_key(self.observation_space):
                found.append(own_path(space, action_masks.KEY))
            paths = [path for path, _ in leaves(self.observation_space)]
            # Without any part, nothing would tell the size of the batch.
            self._needed[greedy] = [x for x in paths if own_path(space, *x) in found] or paths[:1]
        return self._needed[greedy]

    def _require(self, greedy: bool) -> None:
        if greedy and not defines(self.algorithm, "predict_step"):
            raise InputError(
                f"{type(self.algorithm).__name__} has no predict_step, and so no greedy actions. "
                "Define it, or sample: --sampled, or greedy=False in Python."
            )

    @contextmanager
    def _playing(
        self, greedy: bool, seed: int | None
    ) -> Iterator[tuple[EnvironmentRecipe, State, int]]:
        self._require(greedy)
        if seed is not None:
            check_integer("seed", seed, 0)
        recipe = self._recipe or self._run.recipe()
        # A simulator may allow only one of its kind, so the one that plays is the one checked.
        self._check_spaces(recipe, opens_one=not recipe.batched)
        threads = torch.get_num_threads()
        if sum(parameter.numel() for parameter in self.algorithm.parameters()) < _WORTH_THREADS:
            torch.set_num_threads(1)
        try:
            with self._run.bindings():
                yield recipe, self._run.wrapper_state, self._run.seed if seed is None else seed
        except (InputError, TrainingError):
            raise
        except Exception as error:
            raise TrainingError(f"Playing an episode failed: {describe(error)}") from error
        finally:
            torch.set_num_threads(threads)

    def _check_spaces(self, recipe: EnvironmentRecipe, opens_one: bool = True) -> None:
        if self._has_checked_spaces:
            return
        if recipe.action_mask != bool(self._acting.layout):
            raise InputError(
                f"The policy was trained with {action_masks.SETTING} = {not recipe.action_mask}. "
                "Give the environment the same."
            )
        if not opens_one:
            return
        try:
            given = self._run.spaces_of(recipe)
        except InputError as error:
            raise _NotMade(str(error)) from error
        require_spaces_of_training(self._spaces, given)
        self._has_checked_spaces = True

    def _as_masks(self, observation: Any, given: Any, batch: tuple[int, ...]) -> Tensor | None:
        """`[B, actions]`, or None for a policy that takes none."""
        if (layout := self._acting.layout) is None:
            if given is not None:
                raise InputError(
                    f"The policy was trained without {action_masks.SETTING}. Give no mask."
                )
            return None
        if given is None and not action_masks.has_mask_key(self.observation_space):
            raise InputError(
                "The policy was trained with an action mask. Pass it: act(observation, "
                "action_mask=...), or predict(observation, action_masks=...)."
            )
        try:
            mask = layout.clean(observation[action_masks.KEY] if given is None else given, batch)
            action_masks.require_legal(layout.arranged(mask))
        except boundary.Misfit as misfit:
            raise InputError(f"The policy cannot act: {misfit}.") from None
        return torch.from_numpy(mask.reshape(-1, layout.size))

    def _as_batch(self, observation: Any, greedy: bool) -> tuple[Any, bool]:
        """The observation as tensors `[B, ...]`, and whether it had no batch dimension."""
        sizes = set()

        def tensor(path: tuple[Any, ...], space: Space[Any]) -> Tensor:
            given, shape = boundary.part_at(observation, path, space), space.shape or ()
            array = boundary.clean_values(given, space, path)
            if array.shape == () and math.prod(shape) == 1:
                array = array.reshape(shape)
            if shape not in (array.shape, array.shape[1:]):
                raise boundary.wrong_shape(array.shape, path, space)
            sizes.add(None if array.shape == shape else len(array))
            values = torch.from_numpy(
                np.array(array[None] if array.shape == shape else array, order="C")
            )
            return values.to(self._acting.like) if values.is_floating_point() else values

        def is_given(path: PartPath) -> bool:
            with suppress(LookupError, TypeError):
                return leaf_at(observation, path) is not None
            return False

        try:
            parts = {
                path: tensor(path, space)
                for path, space in leaves(self.observation_space)
                if is_given(path) or path in self._needed_parts(greedy)
            }
            if len(sizes) > 1:
                raise ValueError("its parts have different batch sizes")
        except (ValueError, LookupError, TypeError) as error:
            reason = what_is_wrong(error)
            raise InputError(
                f"The observation does not fit: {reason}. Give one from {self.observation_space}, "
                "or a batch of them."
            ) from error
        return with_zeros(parts, self.observation_space, self._acting.like.dtype), None in sizes
