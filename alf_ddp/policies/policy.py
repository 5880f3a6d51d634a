"""A trained policy, loaded from a run folder."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from alf_ddp.algorithms.base import defines
from alf_ddp.algorithms.groups import algorithms_by_group
from alf_ddp.algorithms.stored_opponent import StoredOpponent
from alf_ddp.environments import EnvironmentRecipe, action_masks
from alf_ddp.environments.agents.opponents import MakePlayer
from alf_ddp.environments.backends.memory import USE_OURS, State, has_running_statistics
from alf_ddp.environments.checks.space_changes import require_spaces_of_training
from alf_ddp.environments.nested_spaces import (
    ONLY_GROUP,
    GroupSpaces,
    MaskedSpace,
    group_of_agent,
    own_space,
    spaces_by_group,
)
from alf_ddp.environments.recipe import is_native_atari, open_gymnasium_slots, with_opponent
from alf_ddp.errors import (
    MOST_EPISODES,
    InputError,
    TrainingError,
    check_integer,
    describe,
)
from alf_ddp.policies.onnx_export import export_onnx
from alf_ddp.policies.scores import Scores
from alf_ddp.policies.stored_actor import Actor
from alf_ddp.settings.stored_run import StoredRun
from alf_ddp.training.config import AlgorithmCtor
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
    algorithm_ctor: AlgorithmCtor | None = None,
    environment: EnvironmentRecipe | None = None,
) -> "Policy":
    """Loads the trained policy of a run onto the CPU.

    Loading imports the Python modules that the run's config.gin names.

    Args:
        root_dir: the run folder.
        checkpoint: which weights to load. It is 'latest', 'best' for the best evaluation, or the
            iteration number of a checkpoint that was kept.
        algorithm_ctor: the algorithm's constructor, as it was given in training. It is needed only
            if the run was trained from Python with your own classes.
        environment: a result of `create_environment`, on which to evaluate the policy instead of on
            the run's own environment.

    Raises:
        InputError: the folder holds no run, or the run is damaged.
    """
    if not isinstance(environment, EnvironmentRecipe | None):
        raise InputError("environment must be a result of create_environment, or None.")
    return Policy(StoredRun(Path(root_dir).expanduser(), checkpoint), algorithm_ctor, environment)


class Policy:
    """A `Policy` is a trained policy that can act, be evaluated, be filmed and be exported.

    Get one from `load_policy`. In every method, a `seed` of None means the run's own seed.

    Attributes:
        algorithm: the trained module. Its own methods expect normalized observations. With groups
            of agents, `algorithm.groups[name]` is the algorithm of one group.
        observation_space: the observation space of the training, without any action mask.
        action_space: the action space of the training.
    """

    def __init__(
        self,
        run: StoredRun,
        algorithm_ctor: AlgorithmCtor | None,
        environment: EnvironmentRecipe | None,
    ) -> None:
        self._run, self._recipe = run, environment
        self._spaces = spaces = run.spaces(environment)
        self.algorithm = run.algorithm(spaces, algorithm_ctor)
        self._actors = {
            group: Actor(run, algorithm, spaces_by_group(spaces)[group], group)
            for group, algorithm in algorithms_by_group(self.algorithm).items()
        }
        self.observation_space, self.action_space = own_space(spaces[0]), spaces[1]
        self._has_checked_spaces = False
        if environment is not None:  # `act` must not give actions for other bounds either
            with suppress(_NotMade):
                self._check_spaces(environment)

    def act(
        self,
        observation: Any,
        state: Any = None,
        greedy: bool = True,
        action_mask: Any = None,
        agent: Any = None,
    ) -> tuple[Any, Any]:
        """Returns the action for a raw observation, and the next recurrent state.

        Args:
            observation: one observation as the environment gives it, or a batch `[B, ...]` of them.
                A `Dict` observation may omit the parts that the actions do not depend on, such as
                parts that only the critic reads.
            state: the state that the last call returned, or None at the start of an episode.
            greedy: if True, take the best action. If False, sample an action as in training.
            action_mask: the legal actions. It is needed if the policy was trained with a mask that
                is not a part of the observation.
            agent: the name of the agent that acts. It is needed if the run has groups of agents.
        """
        return self._actor_of(agent).act(observation, action_mask, state, None, greedy)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Does the same as `act`, with the arguments and defaults of Stable-Baselines3.

        Args:
            observation: one observation, or a batch `[B, ...]` of them.
            state: the state that the last call returned, or None at the start of an episode.
            episode_start: `[B]`, True for each observation whose recurrent state must be reset.
            deterministic: if True, take the best action. By default, the action is sampled.
            action_masks: the legal actions, like the `action_mask` of `act`.
        """
        actor = self._actor_of(agent=None)
        return actor.act(observation, action_masks, state, episode_start, deterministic)

    def initial_state(self, batch_size: int = 1, agent: Any = None) -> Any:
        """Returns the recurrent state at an episode's start, as arrays `[batch_size, ...]`."""
        return self._actor_of(agent).initial_state(batch_size)

    def evaluate(
        self,
        num_episodes: int = 100,
        greedy: bool = True,
        seed: int | None = None,
        opponent: Any = None,
        side: str | None = None,
    ) -> Scores:
        """Plays episodes with the policy, and returns their scores.

        With the same arguments, these are the episodes that evaluation plays during training.

        Args:
            num_episodes: the number of episodes to play.
            greedy: if True, take the best actions. If False, sample actions as in training.
            seed: the seed of the episodes.
            opponent: the opponent in a PettingZoo game, as for `create_environment`, or another
                `Policy`. With None, the opponent of the run's evaluations plays.
            side: an agent of the team that the policy plays. With None, the side is that of the
                run's evaluations.
        """
        check_integer("num_episodes", num_episodes, 1, MOST_EPISODES)
        with self._playing(greedy, seed, opponent, side) as setting:
            episodes = play_episodes(
                self.algorithm, *setting, num_episodes, greedy, spaces=self._spaces
            )
        return Scores(
            returns=[episode.episode_return for episode in episodes],
            lengths=[episode.length for episode in episodes],
            infos=[episode.info for episode in episodes],
        )

    def make_environment(self, **env_kwargs: Any) -> Any:
        """Creates one environment like those of `evaluate`, whose observations suit `act`.

        Wrappers such as `NormalizeObservation` get the statistics from the training. For a
        PettingZoo game, the result is the `ParallelEnv` or `AECEnv` itself, without any opponent.

        Args:
            env_kwargs: arguments to add to the run's `env_kwargs`, such as `render_mode="human"`.
        """
        with self._playing(greedy=False, seed=None) as (recipe, wrapper_state, seed):
            if recipe.batched or is_native_atari(recipe):
                raise InputError(
                    "make_environment gives one gymnasium.Env, and this run has a vector "
                    "environment. Use evaluate or record."
                )
            env_kwargs = {**recipe.env_kwargs, **env_kwargs}
            recipe = replace(
                recipe, env_kwargs=env_kwargs, action_mask=False, opponent=None, side=None
            )
            slots = open_gymnasium_slots(recipe, evaluation_seed(seed), wrapper_state, range(1))
            return slots.first_environment()

    def record(
        self,
        path: str | os.PathLike[str],
        greedy: bool = True,
        seed: int | None = None,
        opponent: Any = None,
        side: str | None = None,
    ) -> None:
        """Writes a video of the first episode that `evaluate` plays.

        `path` must end in .mp4, .webm or .gif. The other arguments are those of `evaluate`.
        """
        with self._playing(greedy, seed, opponent, side) as setting:
            record_episode(self.algorithm, *setting, greedy, Path(path).expanduser())

    def export(self, path: str | os.PathLike[str], agent: Any = None) -> str:
        """Writes the greedy policy as an ONNX model, and describes its inputs and outputs.

        Args:
            path: the file to write, which must end in .onnx.
            agent: the agent whose policy is written. It is needed if the run has groups of agents.

        Returns:
            A text with one line for each input and output of the model.
        """
        actor = self._actor_of(agent)
        if not defines(actor.algorithm, "predict_step"):
            name = type(actor.algorithm).__name__
            raise InputError(
                f"Export needs {name}.predict_step, which chooses the greedy action. Define that "
                "method."
            )
        if has_running_statistics(self._run.wrapper_state):
            raise InputError(
                "The policy was trained behind NormalizeObservation, and an export holds no "
                "wrappers, so the exported policy would get observations on the wrong scale. To "
                f"export, {USE_OURS}."
            )
        if names := self._run.wrappers_with_memory():
            _log.warning(
                "An export holds no wrappers, and the policy was trained behind %s. Give it "
                "observations that have been through the same wrapping, or %s.",
                " and ".join(names),
                USE_OURS,
            )
        with self._run.bindings():
            return export_onnx(
                acting=actor.acting,
                space=actor.observation_space,
                parts=actor.needed_parts(greedy=True),
                path=Path(path).expanduser(),
            )

    def as_opponent(self) -> MakePlayer:
        """Returns a factory of players. It is called when this policy is a game's `opponent`."""
        return StoredOpponent(self.algorithm, self._spaces)

    def _actor_of(self, agent: Any) -> Actor:
        if agent is None and ONLY_GROUP not in self._actors:
            raise InputError(
                f"The run has a policy for each of the groups {', '.join(self._actors)}. Name the "
                "agent whose policy you mean, with agent=... or --agent."
            )
        return self._actors[group_of_agent(self._spaces[0], agent)]

    @contextmanager
    def _playing(
        self, greedy: bool, seed: int | None, opponent: Any = None, side: str | None = None
    ) -> Iterator[tuple[EnvironmentRecipe, State, int]]:
        for actor in self._actors.values():
            actor.require(greedy)
        if seed is not None:
            check_integer("seed", seed, 0)
        recipe = self._recipe or self._run.recipe()
        recipe = with_opponent(recipe, opponent, side)
        # A process may be able to hold only one batched simulator. So none is opened just for this
        # check, and the simulator that plays is checked instead.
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

    def _may_be_a_game(self) -> bool:
        space = self.observation_space
        return isinstance(space, GroupSpaces) or action_masks.has_mask_key(space)

    def _check_spaces(self, recipe: EnvironmentRecipe, opens_one: bool = True) -> None:
        if self._has_checked_spaces:
            return
        # A game's masks may need no setting, and its spaces tell whether it has them.
        is_masked = isinstance(self._spaces[0], MaskedSpace)
        if recipe.action_mask != is_masked and not self._may_be_a_game():
            raise InputError(
                f"The policy was trained with {action_masks.SETTING} = {not recipe.action_mask}. "
                "Give the environment the same setting."
            )
        if not opens_one:
            return
        try:
            given = self._run.spaces_of(recipe)
        except InputError as error:
            raise _NotMade(str(error)) from error
        require_spaces_of_training(self._spaces, given)
        self._has_checked_spaces = True
