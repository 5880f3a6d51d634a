"""An optimizer's state as shards of flat parameters, which can be cut again in any other way."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_ddp.common.tensor_trees import read_tensors

# What torch's optimizers keep once for a parameter. For a scalar one, shapes cannot tell.
_NOT_ELEMENTWISE = {"step", "mu", "mu_product", "eta"}


class Piece(NamedTuple):
    """The elements `span` of a flat `parameter`, which an optimizer knows as `holder`."""

    parameter: Tensor
    span: range
    holder: Tensor


def whole_pieces(optimizer: torch.optim.Optimizer) -> list[Piece]:
    return [Piece(p, range(p.numel()), p) for g in optimizer.param_groups for p in g["params"]]


def shard_of(state: Mapping[str, Any], span: range, shape: torch.Size) -> dict[str, Any]:
    """The `state` of a holder of `shape`: what it has for each element, and what it has once."""
    flat = {
        key: value.reshape(-1)
        for key, value in state.items()
        if isinstance(value, Tensor)
        and value.shape == shape
        and (shape or key not in _NOT_ELEMENTWISE)
    }
    once = {key: value for key, value in state.items() if key not in flat}
    return {"start": span.start, "stop": span.stop, "elements": flat, "once": once}


def state_from(shards: Sequence[Mapping[str, Any]], span: range, shape: torch.Size) -> Any:
    """The state for a holder of `span`. Of stored tensors, only what it needs is read."""
    state = {
        key: value.clone() if isinstance(value, Tensor) else value
        for key, value in read_tensors(dict(shards[0]["once"])).items()
    }
    ordered = sorted(shards, key=lambda shard: shard["start"])
    for key in shards[0]["elements"]:
        parts = [
            each["elements"][key][max(span.start - each["start"], 0) : span.stop - each["start"]]
            for each in ordered
            if each["start"] < span.stop and span.start < each["stop"]
        ]
        state[key] = torch.cat(read_tensors(parts) or [torch.empty(0)]).view(shape)
    return state


def save_shards(
    optimizer: torch.optim.Optimizer, pieces: Sequence[Piece], names: Mapping[Tensor, Any]
) -> dict[Any, Any]:
    """What `optimizer` has for `pieces`, by the names of their parameters."""
    return {
        names[piece.parameter]: shard_of(state, piece.span, piece.holder.shape)
        for piece in pieces
        if (state := optimizer.state.get(piece.holder))
    }


def load_shards(
    optimizer: torch.optim.Optimizer,
    pieces: Sequence[Piece],
    names: Mapping[Tensor, Any],
    saved: Sequence[Mapping[Any, Any]],
) -> None:
    """Gives `pieces` their state, from all workers' `save_shards`. Settings stay as they are."""
    indices = {piece.holder: index for index, piece in enumerate(whole_pieces(optimizer))}
    state = {}
    for parameter, span, holder in pieces:
        if shards := [part[names[parameter]] for part in saved if names[parameter] in part]:
            state[indices[holder]] = state_from(shards, span, holder.shape)
    # Through torch, which knows the device and the type that each entry needs.
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    for holder, index in indices.items():
        for key in state.get(index, {}).keys() & (_NOT_ELEMENTWISE - {"step"}):
            # torch has cast these to the parameter's type, and would round them otherwise.
            optimizer.state[holder][key] = state[index][key].to(holder.device)
