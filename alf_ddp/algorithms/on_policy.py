"""The base class of algorithms that learn once from each unroll, through its own graph."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from alf_ddp.algorithms.algorithm import Algorithm
from alf_ddp.algorithms.records import Experience, LossInfo
from alf_ddp.distributed import data_distributed
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError


class OnPolicyAlgorithm(Algorithm):
    """Keeps the graph of `rollout_step`, so that `calc_loss` needs no second forward pass."""

    def estimate_value(self, time_step: TimeStep, state: Any) -> Tensor:
        """The return `[B]` expected from here, for episodes that go on unseen. By default 0."""
        return torch.zeros_like(time_step.reward)

    def train_iter(self, unroll_length: int) -> None:
        experience = self.preprocess_experience(self.unroll(unroll_length))
        loss_info = self.calc_loss(experience)
        shape = experience.reward.shape
        if not isinstance(loss_info, LossInfo) or loss_info.loss.shape != shape:
            raise InputError(
                f"{type(self).__name__}.calc_loss must return a LossInfo whose loss has the shape "
                f"[T, B], here {list(shape)}. Do not take its mean: that is done over all workers."
            )
        self._update(loss_info, unroll_length * self._attached().environment.total_slots)

    @data_distributed
    def unroll(self, unroll_length: int) -> Experience:
        """Takes `unroll_length` steps in each of this worker's slots."""
        rollout = self._attached()
        rollout.detach_state()
        steps = []
        for t in range(unroll_length):
            observation = rollout.time_step.observation
            action, state, info = self.rollout_step(rollout.time_step, rollout.state)
            rollout.advance(action, state)
            result = rollout.time_step
            cut = ~result.terminated if t == unroll_length - 1 else result.truncated
            value = self._bootstrap(result, state, cut)
            steps.append(
                Experience(observation, action, result.reward, result.is_first, value, info)
            )
        return tree_map(_stack, *steps)

    @torch.no_grad()
    def _bootstrap(self, result: TimeStep, state: Any, cut: Tensor) -> Tensor:
        """Values `[B]` of the observations that the last actions led to; 0 where not `cut`."""
        values = torch.zeros_like(result.reward)
        if cut.any():
            no = torch.zeros_like(cut)
            inputs = result._replace(observation=result.next_observation, is_first=no), state
            values[cut] = self.estimate_value(*tree_map_only(Tensor, lambda x: x[cut], inputs))
        return values


def _stack(*leaves: Any) -> Tensor | None:
    if leaves[0] is None:
        return None
    if not isinstance(leaves[0], Tensor):
        raise InputError(
            f"rollout_step returned a {type(leaves[0]).__name__} in its AlgStep. The output and "
            "info must be tensors [B, ...], or tuples, named tuples or dicts of them."
        )
    return torch.stack(leaves)
