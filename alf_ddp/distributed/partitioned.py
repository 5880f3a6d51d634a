"""An optimizer whose state is divided among the workers: stage 1 of ZeRO."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from alf_ddp.common.torch_internals import UNSCALES_ITSELF, foreach_copy_, tree_map_only, version
from alf_ddp.distributed.collectives import (
    all_gather,
    all_max,
    all_sum,
    exchanging,
    group_for,
    rank,
    share,
    world_size,
)
from alf_ddp.distributed.optimizer_state import (
    Piece,
    load_shards,
    save_shards,
    shard_of,
    state_from,
    whole_pieces,
)
from alf_ddp.errors import InputError

_ELEMENTWISE = (
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
_BUCKET_BYTES = 2**23  # of an exchange; four times this took twice as long on a CPU
# A multiple of every kernel's vector width. A kernel may round differently in the elements that are
# left over after its last whole vector.
_VECTOR_ELEMENTS = 64


class PartitionedOptimizer(torch.optim.Optimizer):
    """Wraps an optimizer so that each of N workers holds only 1/N of the optimizer's state.

    The results are those of the wrapped optimizer. Each worker updates an equal slice of every
    flattened parameter, so the shares stay equal whichever parameters are frozen or have no
    gradient. Create the wrapper after the process group exists. All workers must call `step`,
    `clip_grad_norm_` and `state_dict` together.

    Args:
        optimizer: the optimizer whose parameter groups and state are taken over. Do not use it
            afterwards.
        reduce_scatter: whether this optimizer averages the gradients itself. Set it if the
            gradients are still local, as after `no_sync`. Each worker then receives only its own
            slices of the average.
        elementwise: set it to declare that `optimizer` updates each element of a parameter
            independently of the others. torch's common optimizers are known to do so.
        exact: whether to cut parameters only at multiples of the kernels' vector width. On one
            thread, the results then equal those of `optimizer` bit for bit, but the shares are less
            equal.

    Attributes:
        local: the optimizer of this worker's slices, which holds the state.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        reduce_scatter: bool = False,
        elementwise: bool = False,
        exact: bool = False,
    ) -> None:
        kind = type(optimizer)
        if not (elementwise or kind in (getattr(torch.optim, name) for name in _ELEMENTWISE)):
            raise InputError(
                f"{kind.__name__} cannot be partitioned: it is not known to update each element "
                f"of a parameter independently, as {', '.join(_ELEMENTWISE)} do. If it does, pass "
                "elementwise=True."
            )
        self.reduce_scatter = reduce_scatter
        # This makes a GradScaler call `step` on every worker, so that all of them refuse the
        # scaler. Otherwise it would skip the step on the workers whose gradients overflowed.
        setattr(self, UNSCALES_ITSELF, reduce_scatter)
        self._sliced: list[tuple[Tensor | None, int]] = []  # the gradients, and their versions
        self._spans: dict[Tensor, list[range]] = {}  # by rank
        self._unit = _VECTOR_ELEMENTS if exact else 1
        self._next_spare = 0  # the worker whose turn it is to take a unit more
        self._local_groups: list[dict[str, Any]] = []
        self.pieces: list[Piece] = []
        super().__init__(optimizer.param_groups, optimizer.defaults)
        # A twin with all of its attributes, but for the wrapper that a scheduler puts on `step`.
        self.local = object.__new__(kind)
        vars(self.local).update(_attributes(optimizer))
        self.local.param_groups, self.local.state = self._local_groups, defaultdict(dict)
        self._take_state({p: optimizer.state.pop(p) for p in list(optimizer.state)})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group of parameters, and divides each of them among the workers."""
        super().add_param_group(param_group)
        workers, holders = world_size(), []
        for parameter in param_group["params"]:
            size, unit = parameter.numel(), self._unit
            units = -(-size // unit)
            turns = [(worker - self._next_spare) % workers for worker in range(workers)]
            self._spans[parameter] = spans = [
                range(min(each.start * unit, size), min(each.stop * unit, size))
                for each in (share(units, turn, workers) for turn in turns)
            ]
            self._next_spare = (self._next_spare + units) % workers
            if mine := spans[rank()]:
                holders.append(_slice(parameter.detach().reshape(-1), mine).detach())
                self.pieces.append(Piece(parameter, mine, holders[-1]))
        group = _settings(param_group) | {"params": holders}
        if hasattr(self, "local"):
            self.local.add_param_group(group)
        else:
            self._local_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of the parameters, and this worker's slices of them."""
        super().zero_grad(set_to_none)
        self._drop_slices()

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips the norm of the whole gradient to `max_norm`, and returns the norm before that.

        With `reduce_scatter`, use this method in place of `torch.nn.utils.clip_grad_norm_`, which
        would see only this worker's local gradients.
        """
        if not self.reduce_scatter:
            return nn.utils.clip_grad_norm_(list(self._spans), max_norm)
        self._slice_gradients()
        holders = [piece.holder for piece in self.pieces]
        mine = nn.utils.get_total_norm([h.grad for h in holders if h.grad is not None])
        squares = mine.to(next(iter(self._spans)).device, torch.float64).square()
        norm = all_sum(squares, "the norm of the gradient").sqrt()
        if norm > max_norm - 1e-6:  # torch's own margin
            nn.utils.clip_grads_with_norm_(holders, max_norm, norm)
        return norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates this worker's slices, and then exchanges them so that all parameters agree."""
        if hasattr(self, "found_inf"):
            raise InputError(
                "A GradScaler sees only local gradients, so the workers could disagree on "
                "whether to skip a step. Turn off reduce_scatter."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._slice_gradients()
            # Views, but for a parameter that is not contiguous.
            flat = {p: p.detach().reshape(-1) for p in self._spans if p.grad is not None}
            for parameter, span, holder in self.pieces:
                if parameter in flat:
                    holder.data = _slice(flat[parameter], span)
            for ours, theirs in zip(self.param_groups, self.local.param_groups, strict=True):
                theirs.update(_settings(ours))
            self.local.step()
            for ours, theirs in zip(self.param_groups, self.local.param_groups, strict=True):
                ours.update(_settings(theirs))  # some optimizers count there
            self._drop_slices()
            for bucket in _buckets(list(flat)) if world_size() > 1 else ():
                self._gather(bucket, flat)
            for parameter, values in flat.items():
                if not parameter.is_contiguous():
                    parameter.copy_(values.view_as(parameter))
            torch.autograd.graph.increment_version(list(flat))
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Returns the whole state on every worker, on the CPU, in the plain optimizer's format."""
        names = {piece.parameter: index for index, piece in enumerate(whole_pieces(self))}
        mine = save_shards(self.local, self.pieces, names)
        saved = all_gather(tree_map_only(Tensor, Tensor.cpu, mine), "the optimizer's state")
        state = {
            index: state_from(shards, range(parameter.numel()), parameter.shape)
            for parameter, index in names.items()
            if (shards := [part[index] for part in saved if index in part])
        }
        return super().state_dict() | {"state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the `state_dict` of a plain or a partitioned optimizer."""
        super().load_state_dict(state_dict | {"state": {}})
        indices = itertools.chain(*(group["params"] for group in state_dict["param_groups"]))
        pairs = zip(self._spans, indices, strict=True)
        self._take_state({p: state_dict["state"].get(index) for p, index in pairs})

    def __getstate__(self) -> dict[str, Any]:
        return _attributes(self)

    def _take_state(self, state: dict[Tensor, Any]) -> None:
        whole = {
            id(p): shard_of(each, range(p.numel()), p.shape) for p, each in state.items() if each
        }
        for ours, theirs in zip(self.param_groups, self.local.param_groups, strict=True):
            theirs.update(_settings(ours))
        load_shards(self.local, self.pieces, {p: id(p) for p in self._spans}, [whole])

    def _slice_gradients(self) -> None:
        if self._sliced and all(
            old is new and then == now
            for (old, then), (new, now) in itertools.zip_longest(
                self._sliced, self._gradients(), fillvalue=(None, -1)
            )
        ):
            return
        self._drop_slices()
        if any(p.grad is not None and p.grad.is_sparse for p in self._spans):
            raise InputError("Sparse gradients cannot be partitioned. Use a plain optimizer.")
        averaged = self._scatter() if self.reduce_scatter and world_size() > 1 else None
        for parameter, span, holder in self.pieces:
            if parameter.grad is not None:
                own = _slice(parameter.grad.reshape(-1), span)
                holder.data = _slice(parameter.detach().reshape(-1), span)  # it may have moved
                holder.grad = own if averaged is None else averaged[parameter]
        self._sliced = self._gradients() if self.reduce_scatter else []

    def _gradients(self) -> list[tuple[Tensor | None, int]]:
        return [(p.grad, 0 if p.grad is None else version(p.grad)) for p in self._spans]

    def _drop_slices(self) -> None:
        self._sliced = []
        for piece in self.pieces:
            piece.holder.grad = None

    def _scatter(self) -> dict[Tensor, Tensor]:
        """This worker's slices of the mean gradients."""
        used = torch.tensor([int(parameter.grad is not None) for parameter in self._spans])
        used = all_max(used.to(next(iter(self._spans)).device), "the exchange of gradients")
        flat: dict[Tensor, Tensor] = {}
        averaged: dict[Tensor, Tensor] = {}
        for parameter in itertools.compress(self._spans, used.tolist()):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            flat[parameter] = parameter.grad.reshape(-1)
        for bucket in _buckets(list(flat)):
            slices, width = self._slices(bucket, flat)
            sent = [_packed(each, width) for each in slices]
            received = torch.empty_like(sent[0])
            with exchanging("the exchange of gradients", received.device):
                dist.reduce_scatter(received, sent, group=group_for(received.device))
            mean = _unpacked(received.div_(world_size()), slices[rank()])
            averaged.update(zip(bucket, mean, strict=True))
        return averaged

    def _gather(self, bucket: Sequence[Tensor], flat: dict[Tensor, Tensor]) -> None:
        slices, width = self._slices(bucket, flat)
        sent = _packed(slices[rank()], width)
        received = [torch.empty_like(sent) for _ in slices]
        with exchanging("the updated parameters", sent.device):
            dist.all_gather(received, sent, group_for(sent.device))
        for worker, (targets, values) in enumerate(zip(slices, received, strict=True)):
            if worker != rank():
                foreach_copy_(targets, _unpacked(values, targets))

    def _slices(
        self, bucket: Sequence[Tensor], flat: dict[Tensor, Tensor]
    ) -> tuple[list[list[Tensor]], int]:
        """Each worker's views of `flat`, and the most elements that a worker has."""
        slices = [[_slice(flat[p], self._spans[p][w]) for p in bucket] for w in range(world_size())]
        return slices, max(sum(map(len, each)) for each in slices)


def local_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The one that has this worker's state."""
    return optimizer.local if isinstance(optimizer, PartitionedOptimizer) else optimizer


def local_pieces(optimizer: torch.optim.Optimizer) -> list[Piece]:
    """The parts of parameters that this worker's state is for."""
    return (
        optimizer.pieces if isinstance(optimizer, PartitionedOptimizer) else whole_pieces(optimizer)
    )


def own_optimizer_state(optimizer: torch.optim.Optimizer, module: nn.Module) -> Any:
    """What this worker must save, by the names of `module`'s parameters; None if rank 0 has all."""
    if rank() != 0 and not isinstance(optimizer, PartitionedOptimizer):
        return None
    return save_shards(local_optimizer(optimizer), local_pieces(optimizer), parameter_names(module))


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, module: nn.Module, parts: Sequence[Any]
) -> None:
    """Takes what any number of workers saved, whether they or we are partitioned or not."""
    load_shards(local_optimizer(optimizer), local_pieces(optimizer), parameter_names(module), parts)


def parameter_names(module: nn.Module) -> dict[Tensor, str]:
    return {parameter: name for name, parameter in module.named_parameters()}


def _slice(flat: Tensor, span: range) -> Tensor:
    return flat[span.start : span.stop]


def _packed(slices: list[Tensor], width: int) -> Tensor:
    joined = torch.cat(slices)
    return joined if len(joined) == width else F.pad(joined, (0, width - len(joined)))


def _unpacked(joined: Tensor, like: list[Tensor]) -> list[Tensor]:
    sizes = [len(each) for each in like]
    return list(joined[: sum(sizes)].split(sizes))


def _attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {name: value for name, value in vars(optimizer).items() if name != "step"}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of one device and type, of bounded size."""
    for kind in dict.fromkeys((p.device, p.dtype) for p in parameters):
        bucket, size = [], 0
        for parameter in parameters:
            if (parameter.device, parameter.dtype) == kind and parameter.numel():
                bucket.append(parameter)
                size += parameter.nbytes
                if size >= _BUCKET_BYTES:
                    yield bucket
                    bucket, size = [], 0
        if bucket:
            yield bucket
