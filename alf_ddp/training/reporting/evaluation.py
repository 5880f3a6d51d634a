"""Plays whole episodes with a policy, apart from training."""

import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from multiprocessing import connection
from typing import Any

import torch
from gymnasium.wrappers import TimeLimit
from torch import Tensor

from alf_ddp.algorithms.base import Algorithm, act, first_weight, initial_state
from alf_ddp.algorithms.context import Draws, context, report_nothing
from alf_ddp.algorithms.groups import algorithms_by_group
from alf_ddp.common.randomness import derive_seed, global_generators_kept, seed_global_generators
from alf_ddp.data.rollout import Rollout, is_empty, where_rows
from alf_ddp.distributed.collectives import all_gather, patiently, rank, share, world_size
from alf_ddp.distributed.processes.signals import StopRequest
from alf_ddp.distributed.processes.spawning import WatchedProcess
from alf_ddp.engine.engine import Engine
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.environments.agent_rows import Agents
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.environments.backends.interface import Episode
from alf_ddp.environments.backends.memory import State
from alf_ddp.environments.checks.space_changes import require_spaces_of_training
from alf_ddp.environments.environment import Environment, closing_environment
from alf_ddp.environments.global_state import GlobalState, serialize_with_gin
from alf_ddp.environments.loaders import Env
from alf_ddp.environments.nested_spaces import ONLY_GROUP
from alf_ddp.environments.recipe import is_native_atari
from alf_ddp.environments.wrappers import layers
from alf_ddp.errors import InputError
from alf_ddp.storage.model_file import Spaces
from alf_ddp.training.config import TrainerConfig

_log = logging.getLogger(__name__)

# A greedy policy can walk into a wall for ever, where the environment sets no limit.
_MOST_STEPS = 50_000
_POLL_SECONDS = 0.1


class Evaluator:
    """Evaluates a run as it trains, on the same episode seeds each time. It has no state."""

    def __init__(
        self, config: TrainerConfig, recipe: EnvironmentRecipe, seed: int, engine: Engine
    ) -> None:
        self._config, self.recipe, self.seed, self._engine = config, recipe, seed, engine

    def evaluate(self, stop: StopRequest) -> list[Episode]:
        """All workers' episodes; none if a signal came first. Every worker calls this."""
        count = self._config.num_eval_episodes
        parts = self._engine.blocks.count or world_size()
        state = all_gather(self._engine.environment.wrapper_state(), "the wrappers' statistics")[0]
        environment = self._engine.environment
        play = partial(
            play_episodes,
            algorithm=self._engine.algorithm,
            recipe=self.recipe,
            wrapper_state=state,
            seed=self.seed,
            count=count,
            spaces=(environment.observation_space, environment.action_space),
        )
        mine = []
        with patiently("the evaluation"):
            for index in share(parts, rank(), world_size()):
                if environment.is_robot:
                    mine += _in_new_process(partial(play, part=(index, parts)), stop)
                else:
                    mine += play(part=(index, parts), go_on=lambda _: not stop.signal_number)
        episodes = [e for part in all_gather(mine, "the evaluation's results") for e in part]
        return episodes if len(episodes) == count else []


def _in_new_process(play: Callable[[], list[Episode]], stop: StopRequest) -> list[Episode]:
    """Evaluates in a new process, because a process may allow only one robot simulator."""
    process = WatchedProcess(partial(_play_anew, GlobalState.capture(), serialize_with_gin(play)))
    try:
        outcome = None
        while outcome is None and not stop.signal_number:
            connection.wait([process.stderr], _POLL_SECONDS)
            lines, outcome = process.poll()
            for line in lines:
                _log.info("Evaluation: %s", line, extra={"console": False})
    finally:
        process.kill()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome or []


def _play_anew(state: GlobalState, play: bytes) -> list[Episode]:
    state.restore()
    torch.set_num_threads(1)
    episodes: list[Episode] = pickle.loads(play)()
    return episodes


def evaluation_seed(seed: int) -> int:
    return derive_seed(seed, "evaluation")


def play_episodes(
    algorithm: Algorithm,
    recipe: EnvironmentRecipe,
    wrapper_state: State,
    seed: int,
    count: int,
    greedy: bool = True,
    part: tuple[int, int] = (0, 1),
    go_on: Callable[[Tensor], bool] = lambda action: True,
    spaces: Spaces | None = None,
) -> list[Episode]:
    """Plays in new environments, and leaves the algorithm and the global generators as they were.

    Each slot plays a fixed number of episodes: taking the first to end would favour short ones.

    Args:
        wrapper_state: that of the training's environment.
        count: the episodes over all workers.
        part: this worker's number, and how many share the work.
        go_on: is shown each step's actions, and can end the play early.
        spaces: those of the training, if the environment is still to be checked against them.
    """
    total_slots = min(count, recipe.num_parallel_environments)
    slots = share(total_slots, *part)
    if not slots:
        return []
    recipe = replace(recipe, overlap=False)
    if not is_native_atari(recipe) and not recipe.batched:
        recipe = replace(recipe, wrappers=(*recipe.wrappers, _with_an_end))
    if (like := first_weight(algorithm)).is_cuda:
        torch.cuda.set_device(like.device)
    played: dict[int, list[Episode]] = {slot: [] for slot in slots}
    missing = {slot: len(share(count, slot, total_slots)) for slot in slots}
    seed, most_steps = evaluation_seed(seed), _MOST_STEPS * -(-count // total_slots)
    with global_generators_kept(), _only_acting(algorithm):
        seed_global_generators(seed, "environments", slots.start, gpus=False)
        environment = open_environment(
            recipe, seed, slots, like.device, like.dtype, evaluation=wrapper_state
        )
        with closing_environment(environment):
            if spaces:
                given = environment.observation_space, environment.action_space
                require_spaces_of_training(trained=spaces, given=given)
            players = _Players(algorithm, environment, seed)
            while any(missing.values()):
                action = players.choose(greedy)
                if not go_on(action):
                    break
                if recipe.batched and environment.steps > most_steps:
                    raise InputError(
                        f"An episode of the evaluation has gone on for {_MOST_STEPS:,} steps. "
                        "Give the batched environment a time limit."
                    )
                players.step(action)
                for _, episode in environment.take_episodes():
                    if missing[episode.slot]:
                        missing[episode.slot] -= 1
                        played[episode.slot].append(episode)
    episodes = [episode for slot in slots for episode in played[slot]]
    if any(episode.length == _MOST_STEPS for episode in episodes):
        _log.warning(
            "Evaluation cut an episode at %d steps. To choose the limit, set max_episode_steps "
            "in create_environment.env_kwargs.",
            _MOST_STEPS,
        )
    return episodes


class _Players:
    """Plays in an environment from its reset on, with each group's algorithm in its own rows."""

    def __init__(self, algorithm: Algorithm, environment: Environment, seed: int) -> None:
        self._algorithms, self._environment = algorithms_by_group(algorithm), environment
        self._agents = Agents(environment, environment.roster) if environment.roster else None
        self._rollouts: dict[str, Rollout] = {}
        self._states: dict[str, Any] = {}  # after the latest choice
        first = environment.reset()
        if self._agents:
            self._agents.show(first)
        for name, own in self._algorithms.items():
            rows = self._agents.groups[name].rows if self._agents else environment.rows
            own_seed = derive_seed(seed, name) if name else seed
            self._states[name] = initial_state(own, len(rows))
            self._rollouts[name] = Rollout(own_seed, rows, self._states[name])
        self._move_to(first)

    def choose(self, greedy: bool) -> Any:
        """The action for `step`. With several agents it has each group's."""
        actions = {}
        for name, algorithm in self._algorithms.items():
            rollout = self._rollouts[name]
            time_step = algorithm.normalizers.time_step(rollout.time_step)
            before = rollout.current_state()
            with context(noise=rollout.noise, draws=Draws()):
                actions[name], state, _ = act(algorithm, time_step, before, greedy)
            if self._agents and not is_empty(before):  # an agent that waits keeps its state
                state = where_rows(self._agents.groups[name].acting_on_device(), state, before)
            self._states[name] = state
        return actions if self._agents else actions[ONLY_GROUP]

    def step(self, action: Any) -> None:
        if self._agents:
            self._agents.step(action)
        self._move_to(None if self._agents else self._environment.step(action))

    def _move_to(self, result: Any) -> None:
        for name, rollout in self._rollouts.items():
            time_step = self._agents.groups[name].time_step if self._agents else result
            rollout.move_to(self._environment.steps, time_step, self._states[name])


def _with_an_end(env: Env) -> Env:
    has_one = any(isinstance(layer, TimeLimit) for layer in layers(env))
    return env if has_one else TimeLimit(env, _MOST_STEPS)


@contextmanager
def _only_acting(algorithm: Algorithm) -> Iterator[None]:
    modes = [(module, module.training) for module in algorithm.modules()]
    algorithm.eval()
    try:
        with torch.no_grad(), context(report=report_nothing):
            yield
    finally:
        for module, training in modes:
            module.training = training
