"""Decomposes kernels into simpler ones, where torch's decomposition would not give native ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tag, Tensor

from alf_ddp.common.torch_internals import decomposition_of
from alf_ddp.recording.backends.native.library import Unavailable

# torch's decompositions are written for its compiler, and some differ from their kernels in rare
# cases. So we use them only for elementwise kernels, and for the kernels below, which our tests
# compare with torch.
_TAKEN_FROM_TORCH = {
    *("_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "logsumexp"),
    *("native_layer_norm", "native_layer_norm_backward", "std", "linalg_vector_norm"),
    *("huber_loss", "huber_loss_backward", "smooth_l1_loss", "smooth_l1_loss_backward"),
    *("mse_loss", "mse_loss_backward", "binary_cross_entropy_with_logits"),
    *("elu_backward", "silu_backward", "gelu_backward", "softplus_backward"),
    *("leaky_relu_backward", "hardtanh_backward", "embedding_dense_backward"),
    *("_unsafe_masked_index_put_accumulate", "index_add", "repeat", "split_with_sizes_copy"),
}


def find_decomposition(kernel: Any) -> Callable[..., Any]:
    """A function that computes `kernel` with simpler ones, or returns `NotImplemented`."""
    name = kernel.overloadpacket.__name__.removesuffix("_")
    is_taken = Tag.pointwise in kernel.tags or name in _TAKEN_FROM_TORCH
    return _DECOMPOSITIONS.get(name) or (is_taken and decomposition_of(kernel)) or kernel.decompose


def _of_truths(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(*values: Any) -> Tensor:
        if any(getattr(each, "dtype", type(each)) not in (torch.bool, bool) for each in values):
            raise Unavailable("bitwise arithmetic")
        return function(*values)

    return checked


def _mean(values: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = values.sum(dim, keepdim, dtype=dtype)
    return total / (values.numel() // max(total.numel(), 1))


def _var_mean(
    values: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    squares = (values - values.mean(dim, True)).square().sum(dim, keepdim)
    count = values.numel() // max(squares.numel(), 1) - (1 if correction is None else correction)
    return squares / max(count, 0), values.mean(dim, keepdim)


def _cumsum(values: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    if values.numel() * values.shape[dim] > 2**20:
        # the work below grows with the square of the length
        raise Unavailable("of so many entries")
    places = torch.arange(values.shape[dim])
    terms = torch.where(places[:, None] >= places, values.movedim(dim, -1)[..., None, :], 0)
    return terms.sum(-1, dtype=dtype).movedim(-1, dim)


def _along(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """Expands a vector of indices along `dim` to the form that `gather` needs for that `shape`."""
    sizes = list(shape)
    sizes[dim] = index.numel()
    return index.reshape(-1, *[1] * (len(shape) - 1 - dim % len(shape))).expand(sizes)


def _flip(values: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        values = values.index_select(dim, torch.arange(values.shape[dim] - 1, -1, -1))
    return values


def _flat_index(table: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, int, Tensor]:
    """Turns indexing with several tensors into indexing along one dimension.

    Returns `table` with its indexed dimensions flattened into one, the number of that dimension,
    and the indices into it. An index that is out of range becomes -1.
    """
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if dims[-1] - dims[0] != len(dims) - 1:
        raise Unavailable("indices with a slice between them")
    flat, is_valid = torch.zeros((), dtype=torch.long), torch.ones((), dtype=torch.bool)
    for dim, index in enumerate(indices):
        if index is not None:
            size = table.shape[dim]
            flat = flat * size + torch.where(index < 0, index + size, index)
            is_valid = is_valid & (-size <= index) & (index < size)
    return table.flatten(dims[0], dims[-1]), dims[0], torch.where(is_valid, flat, -1)


def _index(table: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    table, dim, flat = _flat_index(table, indices)
    return table.gather(dim, _along(flat, dim, table.shape))


def _index_put(table: Tensor, indices: Sequence[Any], values: Tensor, adds: bool = False) -> Tensor:
    if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        raise Unavailable("assignment through a mask")
    table, dim, flat = _flat_index(table, indices)
    index = _along(flat, dim, table.shape)
    values = values.expand(*table.shape[:dim], *flat.shape, *table.shape[dim + 1 :])
    scatter = torch.scatter_add if adds else torch.scatter
    return scatter(table, dim, index, values.reshape(index.shape))


def _placed(gradient: Tensor, sizes: Sequence[int], view: Callable[[Tensor], Tensor]) -> Tensor:
    result = gradient.new_zeros(sizes)
    view(result).copy_(gradient)
    return result


def _slice_backward(gradient: Tensor, sizes: Sequence[int], *where: int) -> Tensor:
    return _placed(gradient, sizes, lambda x: torch.ops.aten.slice(x, *where))


def _batch_norm(
    values: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies batch normalization with running statistics. `rest` is `(momentum, epsilon)`."""
    if training:
        raise Unavailable("with the batch's statistics")
    shape = -1, *[1] * (values.dim() - 2)
    scale = (variance + rest[1]).rsqrt() * (1 if weight is None else weight)
    result = (values - mean.view(shape)) * scale.view(shape)
    nothing = values.new_zeros(0)
    return result if bias is None else result + bias.view(shape), nothing, nothing


def _log_softmax(values: Tensor, dim: int, _: bool) -> Tensor:
    shifted = values - values.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


# A decomposition must return the kernel's elements in the right order, but may use any shape.
_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "logical_and": lambda x, y: x.bool() * y.bool(),
    "logical_or": lambda x, y: x.bool() + y.bool(),
    "bitwise_and": _of_truths(torch.mul),
    "bitwise_or": _of_truths(torch.add),
    "bitwise_xor": _of_truths(torch.ne),
    "bitwise_not": _of_truths(torch.logical_not),
    "any": lambda x, *dim: x.bool().amax(*dim),
    "all": lambda x, *dim: x.bool().amin(*dim),
    "isnan": lambda x: x != x,
    "isinf": lambda x: x.abs() == math.inf,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "mean": _mean,
    "var_mean": _var_mean,
    "var": lambda *args, **options: _var_mean(*args, **options)[0],
    "cumsum": _cumsum,
    "_log_softmax": _log_softmax,
    "native_batch_norm": _batch_norm,
    "flip": _flip,
    "index": _index,
    "index_put": _index_put,
    "_unsafe_index_put": _index_put,
    "index_select": lambda table, dim, index: table.gather(dim, _along(index, dim, table.shape)),
    "embedding": lambda table, index, *_: table.gather(0, _along(index, 0, table.shape)),
    "select_backward": lambda g, sizes, *where: _placed(g, sizes, lambda x: x.select(*where)),
    "slice_backward": _slice_backward,
}
