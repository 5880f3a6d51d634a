"""Rules that translate torch's kernels into instructions for the C code.

A rule takes a writer, the kernel's result or results, and the kernel's arguments. It returns
`NotImplemented` to leave a case to the kernel's decomposition.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alf_ddp.recording.backends.native.library import Unavailable
from alf_ddp.recording.backends.native.writer import REDUCTIONS, Writer, map_functions

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def add_rule(name: str, rule: Callable[..., None]) -> None:
    """Registers the rule for one of our own kernels, which other files define."""
    _RULES[name] = rule


def rule_for(name: str) -> Callable[..., Any] | None:
    if name in REDUCTIONS:
        return partial(_reduce, name)
    return _RULES.get(name) or (partial(_map, name) if name in map_functions() else None)


def _map(name: str, writer: Writer, out: Tensor, *inputs: Any, **options: Any) -> None:
    dtype = torch.result_type(*inputs) if name in _COMPARISONS else out.dtype
    if (alpha := options.pop("alpha", 1)) != 1:
        writer.map("mul", dtype, scaled := writer.new(out.shape, dtype), inputs[1], alpha)
        inputs = inputs[0], scaled
    if any(options.values()):
        raise Unavailable(f"{name} with {', '.join(options)}")
    writer.map(name, dtype, out, *inputs)


def _pow(writer: Writer, out: Tensor, base: Any, exponent: Any) -> None:
    is_whole = not isinstance(exponent, Tensor) and exponent in (1, 2)
    other = (base if exponent == 2 else 1) if is_whole else exponent
    writer.map("mul" if is_whole else "pow", out.dtype, out, base, other)


def _clamp(writer: Writer, out: Tensor, values: Tensor, min: Any = None, max: Any = None) -> None:
    for function, limit in (("maximum", min), ("minimum", max)):
        if limit is not None:
            writer.map(function, out.dtype, out, values, limit)
            values = out


def _elu(writer: Writer, out: Tensor, values: Tensor, *scales: float) -> Any:
    if any(scale != 1 for scale in scales):
        return NotImplemented
    return writer.map("plain_elu", out.dtype, out, values)


def _elu_backward(writer: Writer, out: Tensor, gradient: Tensor, *others: Any) -> Any:
    *scales, is_result, values = others
    if is_result or any(scale != 1 for scale in scales):
        return NotImplemented
    return writer.map("plain_elu_backward", out.dtype, out, gradient, values)


def _masked_fill(writer: Writer, out: Tensor, values: Tensor, mask: Tensor, value: Any) -> None:
    writer.map("where", out.dtype, out, mask, value, values)


def _reduce(
    name: str, writer: Writer, out: Tensor, values: Tensor, dim: Any = None, *_: Any, **__: Any
) -> None:
    values = torch.atleast_1d(values)
    dims = [dim] if isinstance(dim, int) else dim or range(values.dim())
    writer.reduce(name, out, values, sorted(each % values.dim() for each in dims))


def _extreme(name: str, writer: Writer, out: Any, values: Tensor, *dim: Any) -> None:
    """Translates `max` or `min`: over all elements, or along `dim` together with the indices."""
    for prefix, each in zip(("a", "arg"), out if dim else [out], strict=False):
        _reduce(prefix + name, writer, each, values, *dim)


def _cat(writer: Writer, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    parts = [part for part in parts if part.dim() == out.dim()]
    for place, part in zip(out.split([x.shape[dim] for x in parts], dim), parts, strict=True):
        writer.copy(place, part)


def _stack(writer: Writer, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    for place, part in zip(out.unbind(dim), parts, strict=True):
        writer.copy(place, part)


def _gather(writer: Writer, out: Tensor, table: Tensor, dim: int, index: Tensor, **_: Any) -> None:
    writer.index("gather", table, dim, index, out)


def _index_select(writer: Writer, out: Tensor, table: Tensor, dim: int, index: Tensor) -> Any:
    if dim or not (table.dim() and len(table) and table.is_contiguous() and out.is_contiguous()):
        return NotImplemented
    return writer.take(out, table, index)


def _scatter(
    function: str, writer: Writer, out: Tensor, table: Tensor, dim: int, index: Tensor, values: Any
) -> None:
    if out is not table:
        writer.copy(out, table)
    if not isinstance(values, Tensor):
        values = torch.tensor(values, dtype=out.dtype).expand(index.shape)
    writer.index(function, out, dim, index, values[tuple(map(slice, index.shape))])


def _matrix_product(writer: Writer, out: Tensor, a: Tensor, b: Tensor) -> None:
    for matrices in zip(out, a, b, strict=True) if out.dim() == 3 else [(out, a, b)]:
        writer.product(*matrices)


def _addmm(
    writer: Writer, out: Tensor, added: Tensor, a: Tensor, b: Tensor, **factors: float
) -> None:
    if any(factor != 1 for factor in factors.values()):
        raise Unavailable("addmm with alpha or beta")
    if added.shape == out.shape[1:]:
        return writer.product(out, a, b, bias=added)
    writer.copy(out, added)
    writer.product(out, a, b, accumulates=True)


def _convolution(
    writer: Writer, out: Tensor, images: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> None:
    padded, inside = _padded(writer, images, *options)
    if padded is not images:
        writer.copy(inside, images)
    windows = _windows(padded, weight, out, *options).permute(0, 1, 2, 5, 3, 4)
    writer.product(out.permute(0, 2, 3, 1), windows, weight.permute(1, 2, 3, 0), bias, row_axes=3)


def _convolution_backward(
    writer: Writer, outs: Any, gradient: Tensor, images: Tensor, weight: Tensor, _: Any, *rest: Any
) -> None:
    (to_images, to_weight, to_bias), (*options, wanted) = outs, rest
    by_pixel = gradient.permute(0, 2, 3, 1)
    if wanted[0]:
        padded, inside = _padded(writer, to_images, *options)
        if padded is to_images:
            writer.copy(padded, 0)
        windows, pixels = _windows(padded, weight, gradient, *options), gradient[0, 0].numel()
        writer.product(windows, by_pixel, weight.permute(0, 2, 3, 1), None, True, 3, pixels)
        if padded is not to_images:
            writer.copy(to_images, inside)
    if wanted[1]:
        padded, inside = _padded(writer, images, *options)
        if padded is not images:
            writer.copy(inside, images)
        windows = _windows(padded, weight, gradient, *options).permute(3, 4, 5, 0, 1, 2)
        sums = writer.new(to_weight.permute(2, 3, 1, 0).shape, weight.dtype)
        writer.product(sums, windows, by_pixel, row_axes=3)
        writer.copy(to_weight, sums.permute(3, 2, 0, 1))
    if wanted[2]:
        writer.reduce("sum", to_bias, gradient, [0, 2, 3])


def _padded(
    writer: Writer, images: Tensor, _: Any, padding: Sequence[int], *options: Any
) -> tuple[Tensor, Tensor]:
    """Returns a zeroed buffer of the padded size, and the view of it where the images belong.

    If there is no padding, both results are `images` itself.
    """
    _, is_transposed, _, groups = options
    if images.dim() != 4 or is_transposed or groups != 1:
        raise Unavailable("a convolution that is grouped, transposed, or not of images")
    if not any(padding):
        return images, images
    (count, channels, height, width), (top, left) = images.shape, _pair(padding)
    padded = writer.new((count, height + 2 * top, width + 2 * left, channels), images.dtype)
    writer.copy(padded := padded.permute(0, 3, 1, 2), 0)
    return padded, padded[:, :, top : top + height, left : left + width]


def _windows(
    images: Tensor, weight: Tensor, out: Tensor, stride: Any, _: Any, dilation: Any, *__: Any
) -> Tensor:
    """Returns a view of the sliding windows.

    Its shape is `[B, rows, columns, kernel rows, kernel columns, C]`.
    """
    image, channel, *pixel = images.stride()
    steps = map(math.prod, zip(2 * pixel, [*_pair(stride), *_pair(dilation)], strict=True))
    sizes = len(images), *out.shape[2:], *weight.shape[2:], weight.shape[1]
    return images.as_strided(sizes, (image, *steps, channel))


def _pair(values: Sequence[int]) -> tuple[int, int]:
    return values[0], values[-1]


_RULES: dict[str, Callable[..., Any]] = {
    "clone": lambda writer, out, values, **_: writer.copy(out, values),
    "_to_copy": lambda writer, out, values, **_: writer.copy(out, values),
    "lift_fresh_copy": lambda writer, out, values: writer.copy(out, values),
    "copy": lambda writer, out, _, values, *__: writer.copy(out, values),
    "fill": lambda writer, out, _, value: writer.copy(out, value),
    "zero": lambda writer, out, _: writer.copy(out, 0),
    "cat": _cat,
    "stack": _stack,
    "neg": lambda writer, out, x: _map("mul", writer, out, x, -1),
    "rsub": lambda writer, out, x, y, alpha=1: _map("sub", writer, out, y, x, alpha=alpha),
    "reciprocal": lambda writer, out, x: _map("div", writer, out, 1, x),
    "relu": lambda writer, out, x: _map("threshold_backward", writer, out, x, x, 0),
    "logical_not": lambda writer, out, x: _map("eq", writer, out, x, 0),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "pow": _pow,
    "clamp": _clamp,
    "masked_fill": _masked_fill,
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "gather": _gather,
    "index_select": _index_select,
    "scatter": partial(_scatter, "scatter"),
    "scatter_add": partial(_scatter, "scatter_add"),
    "mm": _matrix_product,
    "bmm": _matrix_product,
    "addmm": _addmm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
