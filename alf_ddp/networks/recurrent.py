"""Recurrent cores, which give a network a memory of its episode."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from alf_ddp.common.nests import tensors_in
from alf_ddp.errors import InputError, check_integer
from alf_ddp.recording import recordable

_MOST_UNITS = 20_000


@recordable(parts=False)
class _Lstm(nn.LSTMCell):
    def initial_state(self, batch_size: int) -> Any:
        return tuple(self.weight_hh.new_zeros(batch_size, self.hidden_size) for _ in range(2))

    def step(self, features: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = self(features, tuple(state))
        return state[0], state


@recordable(parts=False)
class _Gru(nn.GRUCell):
    def initial_state(self, batch_size: int) -> Any:
        return self.weight_hh.new_zeros(batch_size, self.hidden_size)

    def step(self, features: Tensor, state: Any) -> tuple[Tensor, Any]:
        if features.is_cpu:
            state = self(features, state)
        else:  # torch.compile cannot trace CUDA's fused kernel for this cell
            ours = F.linear(features, self.weight_ih, self.bias_ih).chunk(3, 1)
            earlier = F.linear(state, self.weight_hh, self.bias_hh).chunk(3, 1)
            reset, keep = ((ours[gate] + earlier[gate]).sigmoid() for gate in (0, 1))
            state = (ours[2] + reset * earlier[2]).tanh().lerp(state, keep)
        return state, state


def recurrent_core(
    size: int, lstm_hidden_size: int | None, gru_hidden_size: int | None
) -> _Lstm | _Gru | None:
    """A core for features `[B, size]`, or None if neither size is given."""
    if lstm_hidden_size is not None and gru_hidden_size is not None:
        raise InputError("A network has lstm_hidden_size and gru_hidden_size. Set one to None.")
    if lstm_hidden_size is not None:
        check_integer("lstm_hidden_size", lstm_hidden_size, 1, _MOST_UNITS)
        return _Lstm(size, lstm_hidden_size)
    if gru_hidden_size is not None:
        check_integer("gru_hidden_size", gru_hidden_size, 1, _MOST_UNITS)
        return _Gru(size, gru_hidden_size)
    return None


def initial_state_of(network: nn.Module | None, batch_size: int) -> Any:
    """A network without the method `initial_state` has none."""
    method = getattr(network, "initial_state", None)
    return () if method is None else method(batch_size)


def require_no_state(owner: object, returned: Any) -> None:
    """Refuses the state that `owner` has returned without an initial one: it would be dropped."""
    if returned is not None and (type(returned) is not tuple or returned) and tensors_in(returned):
        raise InputError(
            f"{type(owner).__name__} returns a recurrent state, but has no initial one, so it "
            "would never get that state back. Define initial_state(self, batch_size), and return "
            "the state of an episode's start, with a row for each of the batch_size environments."
        )


def check_state(owner: object, given: Any, returned: Any, rows: int) -> None:
    """Refuses a recurrent state that cannot be stored for each environment, and restarted.

    Args:
        given: the `initial_state` of `owner` for that many `rows`.
        returned: the state that it has made of that.
    """
    before, after = ([list(x.shape) for x in tensors_in(state)] for state in (given, returned))
    name = type(owner).__name__
    if any(shape[:1] != [rows] for shape in before):
        raise InputError(
            f"{name}.initial_state({rows}) has tensors of the shapes {before}. Each must have the "
            "batch as its first dimension. For nn.LSTM or nn.GRU, which have the layers first, "
            "transpose the state on its way in and out."
        )
    if not before:
        require_no_state(owner, returned)
    if before != after:
        raise InputError(
            f"{name} returns a state with tensors of the shapes {after}, and its initial_state has "
            f"{before}. Return the new state in the same form as the initial one."
        )
