"""Keeps policies and Q-values to the legal actions."""

from typing import Any, TypeVar, cast

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch import distributions as D

from alf_ddp.environments.actions import mask_of_part
from alf_ddp.environments.nested_spaces import MaskedObservation, in_place_of_own
from alf_ddp.errors import InputError
from alf_ddp.networks.distributions import Categorical, StructuredDistribution
from alf_ddp.networks.recurrent import initial_state_of
from alf_ddp.recording import recordable

Output = TypeVar("Output", bound=Tensor | D.Distribution)

_IMPOSSIBLE = -1e9  # minus infinity would give NaN when it is multiplied by a probability of 0


def masked(output: Output, action_mask: Any) -> Output:
    """Applies an action mask to a policy, to Q-values or to logits.

    In a policy, illegal actions get the probability 0. In a tensor, they get the value -1e9.

    Args:
        output: a tensor `[B, ..., A]`, or a `Categorical` of that shape, which may be inside an
            `Independent`. It can also be a `StructuredDistribution`, if `action_mask` is a dict
            with the masks of its parts.
        action_mask: `[B, ..., A]`, True for legal actions. None leaves `output` as it is.
    """
    if action_mask is None:
        return output
    if isinstance(output, StructuredDistribution) and isinstance(action_mask, dict):
        parts = output.map(lambda path, part: masked(part, mask_of_part(action_mask, path)))
        return cast(Output, StructuredDistribution(parts))
    if isinstance(action_mask, dict):
        raise InputError(
            f"The action mask has the parts {', '.join(action_mask)}, and does not fit a "
            f"{type(output).__name__}. Give a StructuredDistribution, or the mask of one part."
        )
    if isinstance(output, Tensor) and output.shape[-1:] == action_mask.shape[-1:]:
        return cast(Output, torch.where(action_mask, output, _IMPOSSIBLE))
    if isinstance(output, D.Categorical):
        return cast(Output, Categorical(masked(output.logits, action_mask)))
    if isinstance(output, D.Independent):
        inner, dims = masked(output.base_dist, action_mask), output.reinterpreted_batch_ndims
        return cast(Output, D.Independent(inner, dims, validate_args=False))
    raise InputError(
        f"An action mask of shape {list(action_mask.shape)} does not fit a "
        f"{type(output).__name__}. A mask applies only to a Categorical or a tensor that has the "
        "mask's shape."
    )


@recordable(parts=False)
class MaskedNetwork(nn.Module):
    """Passes `network` the observation without its action mask, and masks the output if needed."""

    def __init__(self, network: Any, role: str, observation_space: Space[Any]) -> None:
        super().__init__()
        self.network, self._role = network, role
        if role == "encoder":  # the mask passes by, to the networks that follow
            self.output_space = in_place_of_own(observation_space, network.output_space)

    def __getattr__(self, name: str) -> Any:
        """An algorithm may call its network's own methods."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "network" or name.startswith("_"):
                raise
            return getattr(self.network, name)

    def initial_state(self, batch_size: int) -> Any:
        return initial_state_of(self.network, batch_size)

    def forward(self, observation: MaskedObservation, state: Any = ()) -> tuple[Any, Any]:
        own, mask = observation
        output, state = self.network(own, state)
        if self._role == "encoder":
            return MaskedObservation(output, mask), state
        return (output if self._role == "value" else masked(output, mask)), state
