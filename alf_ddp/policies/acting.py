"""The whole way from a raw observation to an action that the environment accepts."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.algorithms.base import Algorithm, act, first_weight
from alf_ddp.common.torch_internals import tree_leaves
from alf_ddp.environments import TimeStep
from alf_ddp.environments.action_masks import MaskArranger, MaskLayout
from alf_ddp.environments.actions import ActionLimits
from alf_ddp.environments.nested_spaces import MaskedObservation, MaskedSpace


class Acting(nn.Module):
    """Maps raw observations to actions in torch, so an export matches what `Policy.act` runs."""

    def __init__(
        self, algorithm: Algorithm, observation_space: Space[Any], action_space: Space[Any]
    ) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.layout = (
            MaskLayout(action_space) if isinstance(observation_space, MaskedSpace) else None
        )
        self.arrange = MaskArranger(self.layout) if self.layout else None
        self.action_space, self.limits = action_space, ActionLimits(action_space)
        self.like: Tensor
        self.register_buffer("like", first_weight(algorithm).new_empty(0), persistent=False)

    def forward(
        self,
        observation: Any,
        mask: Any,
        state: Any,
        is_first: bool | Tensor = False,
        greedy: bool = True,
    ) -> tuple[Any, Any]:
        """Observations and state `[B, ...]` to actions and the next state. The reward is 0.

        Args:
            observation, mask: as the environment gives them. The mask is None if there is none.
        """
        if self.arrange is not None:
            observation = MaskedObservation(observation, self.arrange(mask))
        observation = self.algorithm.normalizers.observation(observation)
        reward = self.like.new_zeros(tree_leaves(observation)[0].shape[0])
        no = torch.zeros_like(reward, dtype=torch.bool)
        if isinstance(is_first, bool):
            is_first = ~no if is_first else no
        time_step = TimeStep(observation, reward, no, no, is_first, observation)
        action, state, _ = act(self.algorithm, time_step, state, greedy)
        return self.limits(action), state
