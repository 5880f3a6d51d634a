"""The base class of algorithms that learn from replay."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.frames import frames_needed, observation_bytes
from alf_ddp.algorithms.learner import Partition
from alf_ddp.algorithms.minibatch_update import learn_from
from alf_ddp.algorithms.minibatches import Batching, MemberNoise, deal
from alf_ddp.algorithms.optimizers import Optimizer
from alf_ddp.algorithms.records import Choice, Transitions
from alf_ddp.algorithms.replay import Replay
from alf_ddp.algorithms.rollout import Rollout
from alf_ddp.algorithms.stepping import choose, take_steps
from alf_ddp.distributed.stopwatch import INFERENCE, LEARNING, stopwatch
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError, check_integer, check_number
from alf_ddp.nesting import map_tensors
from alf_ddp.networks.action_box import bounded_entries, is_continuous
from alf_ddp.randomness import Noise
from alf_ddp.transfers import send

_log = logging.getLogger(__name__)

_MOST_OF_A_GPU = 0.25  # the part of its free memory that replay may take
_BOOKKEEPING_BYTES = 26  # for each step: its reward, how it ended, and where its frames are


class OffPolicyAlgorithm(Algorithm):
    """Acts without gradients, stores each step, and runs `train_step` on `Transitions`.

    Until `TrainerConfig.initial_collect_steps` it does not learn, and uniformly random actions
    replace those of `rollout_step`, whose `info` and state are stored all the same.

    Args:
        gamma: the discount.
        n_step: the most rewards that a transition sums before it bootstraps.
    """

    def __init__(
        self, optimizer: Optimizer | None = None, gamma: float = 0.99, n_step: int = 1
    ) -> None:
        super().__init__(optimizer)
        check_number(f"{type(self).__name__}.gamma", gamma, 0, 1)
        check_integer(f"{type(self).__name__}.n_step", n_step, 1)
        self.gamma, self.n_step = gamma, n_step
        self._replay: Replay | None = None

    def train_iter(self, unroll_length: int) -> None:
        rollout, plan, replay = self._attached(), self._batching, self._replay
        assert replay is not None
        environment = rollout.environment
        random_steps = plan.initial_collect_steps / environment.total_slots
        act = partial(self._explore_in_slots, environment.steps - replay.steps + random_steps)
        stopwatch.switch(INFERENCE)
        with torch.no_grad():
            for _ in take_steps(self, unroll_length, act, self._store_slots_step):
                pass
        stopwatch.switch(LEARNING)
        self._update_normalizers()
        if replay.steps >= max(random_steps, plan.mini_batch_length or 0):
            self._learn_from_replay(replay, rollout)

    def _learn_from_replay(self, replay: Replay, rollout: Rollout) -> None:
        plan, environment, noise = self._batching, rollout.environment, rollout.minibatch_noise
        size, length = plan.mini_batch_size or 0, plan.mini_batch_length or 0
        updates = range(self.num_updates, self.num_updates + (plan.num_updates_per_train_iter or 0))
        shares, uniforms = [], []
        for update in updates:
            shares.append(deal(update * size, size, rollout.slots, environment.total_slots))
            noise.seek(update)
            uniforms.append(MemberNoise(noise, shares[-1]).uniform(shares[-1].rows.shape))
        rows = [share.rows + rollout.rows.start for share in shares]
        batches = replay.samples(rows, uniforms, length, self.n_step, self.gamma)
        for update, share, batch in zip(updates, shares, batches, strict=True):
            noise.seek(update, draw=1)  # the first chose the members
            if replay.device != environment.device:
                batch = map_tensors(lambda x: send(x, environment.device), batch)
            learn_from(self, batch, share, noise, prepare=self._normalized_batch)

    def _explore_in_slots(self, is_random_until: float, rollout: Rollout) -> Choice:
        choice = choose(self, rollout)
        if rollout.steps >= is_random_until:
            return choice
        space = rollout.environment.action_space
        return choice._replace(action=_random_like(choice.action, space, rollout.noise))

    def _store_slots_step(self, choice: Choice) -> None:
        assert self._replay is not None
        rollout = self._attached()
        on_host = rollout.environment.latest_on_host()
        self._replay.add(choice.action, choice.info, choice.before, rollout.time_step, on_host)

    def _normalized_batch(self, batch: Transitions) -> Transitions:
        """Replay holds raw values, so that old steps get today's normalization."""
        return batch._replace(
            observation=self.normalizers.observation(batch.observation),
            next_observation=self.normalizers.observation(batch.next_observation),
            reward=self.normalizers.reward(batch.reward),
        )

    def _plan(self, batching: Batching, unroll_length: int, environment: Environment) -> Batching:
        steps, length = batching.replay_buffer_length or 100_000, batching.mini_batch_length or 1
        slots = environment.total_slots
        if steps < slots * length:
            raise InputError(
                f"TrainerConfig.replay_buffer_length is {steps}, a total over {slots} environments "
                f"that each need room for {length}. Raise it to at least {slots * length}."
            )
        return replace(
            batching.minibatches_of(length),
            replay_buffer_length=steps,
            initial_collect_steps=batching.initial_collect_steps,
        )

    def _attach(
        self, rollout: Rollout, batching: Batching | None = None, partition: Partition | None = None
    ) -> None:
        assert batching is not None
        super()._attach(rollout, batching, partition)
        environment = rollout.environment
        self._replay = Replay(
            rollout.time_step.observation,
            len(environment.slots),
            *_capacities(batching, environment),
            environment.frame_stack,
            _replay_device(batching, environment),
        )

    def _slot_states(self) -> list[dict[str, Any]]:
        assert self._replay is not None
        pairs = zip(super()._slot_states(), self._replay.state_dict(), strict=True)
        return [slot | {"replay": replay} for slot, replay in pairs]

    def _load_slot_states(self, slots: list[dict[str, Any]]) -> None:
        assert self._replay is not None
        super()._load_slot_states(slots)
        self._replay.load_state_dict([slot["replay"] for slot in slots], self._attached().restarted)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_replay": None}


def replay_bytes(plan: Batching, environment: Environment) -> int:
    """The size of a full replay over all workers, without an algorithm's own `info` and state."""
    steps, frames = _capacities(plan, environment)
    observation = observation_bytes(environment.observation_space, environment.dtype)
    step = _BOOKKEEPING_BYTES + 8 * math.prod(environment.action_space.shape or ())
    frame = observation // environment.frame_stack
    return environment.total_slots * (steps * step + frames * frame)


def _replay_device(plan: Batching, environment: Environment) -> torch.device:
    device = environment.device
    if device.type == "cuda":
        mine = replay_bytes(plan, environment) * len(environment.slots) / environment.total_slots
        if mine > _MOST_OF_A_GPU * torch.cuda.mem_get_info(device)[0]:
            _log.info("Replay stays in the CPU's memory: it would crowd %s.", device)
            return torch.device("cpu")
    return device


def _capacities(plan: Batching, environment: Environment) -> tuple[int, int]:
    """The steps and the frames that each slot keeps."""
    steps = -(-(plan.replay_buffer_length or 0) // environment.total_slots)
    size = observation_bytes(environment.observation_space, environment.dtype)
    return steps, frames_needed(steps, plan.mini_batch_length or 0, environment.frame_stack, size)


def _random_like(action: Tensor, space: Space[Any], noise: Noise) -> Tensor:
    """Uniform over `space`; where there is no such thing, `action` itself."""
    uniform = noise.uniform(tuple(action.shape))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        values = uniform * (space.n if isinstance(space, spaces.Discrete) else space.nvec) // 1
    elif isinstance(space, spaces.Box) and is_continuous(space) and bounded_entries(space).all():
        values = space.low + uniform * (space.high - space.low)
    else:
        return action
    return send(values, action.device, action.dtype)
