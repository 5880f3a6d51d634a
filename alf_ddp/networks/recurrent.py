"""Recurrent cores, which give a network a memory of its episode."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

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
