"""Makes an algorithm's networks, and checks that each has the output of its role."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_ddp.common.nests import tensors_in
from alf_ddp.common.randomness import global_generators_kept
from alf_ddp.common.validation import check_constructor
from alf_ddp.environments.nested_spaces import MaskedSpace, example_batch, own_space
from alf_ddp.errors import InputError
from alf_ddp.networks.masking import MaskedNetwork
from alf_ddp.networks.recurrent import check_state, initial_state_of

Role = Literal["encoder", "actor", "value", "q", "critic"]

_ROWS = 3


def make_network(
    setting: str,
    role: Role,
    ctor: Callable[..., nn.Module],
    *spaces: Space[Any],
    may_be_recurrent: bool = True,
) -> Any:
    """Builds a network as `ctor(*spaces)`, and checks that its output fits its role.

    If the observations have an action mask, the network is wrapped so that the mask is applied to
    its policy or its Q-values.

    Args:
        setting: the name of the setting that chose `ctor`, for error messages.
        role: what the network outputs. An 'actor' gives a distribution of batch shape `[B]`, a
            'value' or a 'critic' gives `[B]`, a 'q' gives `[B, A]`, and an 'encoder' gives
            features.
        ctor: the class or function that makes the network.
        spaces: the observation space, followed by the action space for an 'actor', a 'q' or a
            'critic'.
        may_be_recurrent: if False, a network with a recurrent state is an error.
    """
    check_constructor(setting, ctor)
    own_spaces = own_space(spaces[0]), *spaces[1:]
    network = ctor(*own_spaces)
    if not isinstance(network, nn.Module):
        raise InputError(f"{setting} made a {type(network).__name__}; it must make an nn.Module.")
    if not may_be_recurrent and tensors_in(initial_state_of(network, 1)):
        raise InputError(
            f"{setting} made a recurrent network, but this network cannot be recurrent in this "
            "algorithm. Leave out its lstm_hidden_size or gru_hidden_size."
        )
    _check_output(setting, role, network, own_spaces)
    is_masked = isinstance(spaces[0], MaskedSpace)
    return MaskedNetwork(network, role, spaces[0]) if is_masked else network


def _check_output(setting: str, role: Role, network: nn.Module, spaces: tuple[Any, ...]) -> None:
    try:
        with torch.no_grad(), global_generators_kept():
            both = tuple(example_batch(space, _ROWS) for space in spaces)
            inputs, state = both if role == "critic" else both[0], initial_state_of(network, _ROWS)
            check_state(network, given=state, returned=state, rows=_ROWS)
            trial = copy.deepcopy(network).eval()
            result = trial(inputs, state)
            _refuse_hidden_memory(trial, inputs, state)
    except InputError:
        raise
    except Exception:
        return  # it may need real data, its device or its dtype; training will tell
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(f"The network of {setting} must return a pair: (output, state).")
    check_state(network, given=state, returned=result[1], rows=_ROWS)
    output = result[0]
    shape = list(getattr(output, "batch_shape", getattr(output, "shape", ())))
    kind, wanted = (Distribution if role == "actor" else Tensor), [_ROWS]
    if role == "q":
        wanted.append(int(spaces[1].n))
    if role != "encoder" and not (isinstance(output, kind) and shape == wanted):
        hint = (
            " If an action has several dimensions, wrap the distribution in Independent."
            if role == "actor"
            else ""
        )
        raise InputError(
            f"For {_ROWS} rows, the network of {setting} outputs a {type(output).__name__} of "
            f"shape {shape}. It must output a {kind.__name__} of shape {wanted}.{hint}"
        )


def _refuse_hidden_memory(network: nn.Module, inputs: Any, state: Any) -> None:
    """Refuses a network that keeps its recurrent state in an attribute. It has been called once.

    Such a state would be mixed up between acting and learning, and never restart with an episode.
    An attribute that only shows the latest call's values is the same after each of these calls.
    """

    def rows_kept() -> dict[str, list[Tensor]]:
        attributes = {
            f"{type(module).__name__}.{name}": tensors_in(value)
            for module in network.modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor | tuple)
        }
        return {k: [x.clone() for x in v if _ROWS in x.shape[:2]] for k, v in attributes.items()}

    def after_a_call() -> dict[str, list[Tensor]]:
        with global_generators_kept():  # so that both calls draw the same
            network(inputs, state)
        return rows_kept()

    if any(rows_kept().values()):
        first, second = after_a_call(), after_a_call()
        for name, tensors in first.items():
            if not all(map(partial(torch.allclose, rtol=0, equal_nan=True), tensors, second[name])):
                raise InputError(
                    f"{name} carries values from one call to the next. A recurrent network must "
                    "take its state as the argument `state`, return the new one, and define "
                    "initial_state(self, batch_size)."
                )
