"""Stacks of layers, built from the `*_layer_params` that describe them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from torch import nn

from alf_ddp.errors import InputError, check_integer, suggest

ConvParams = Sequence[Sequence[int]]
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_weight_init = ContextVar("weight_init", default="he")

_MOST_WEIGHTS = 2 * 10**9
_MOST_LAYERS = 1000

# Each activation, with the gain that keeps the scale of the signal through a layer.
_ACTIVATIONS: dict[str, tuple[Callable[[], nn.Module], float]] = {
    "relu": (lambda: nn.ReLU(inplace=True), 2**0.5),
    "tanh": (nn.Tanh, 1.0),
    "elu": (nn.ELU, 2**0.5),
    "silu": (nn.SiLU, 2**0.5),
}


@contextmanager
def using_weight_init(name: str) -> Iterator[None]:
    """The bundled networks that are made in this block get that one of `WEIGHT_INITS`."""
    token = _weight_init.set(name)
    try:
        yield
    finally:
        _weight_init.reset(token)


def initialized(layer: Layer, gain: float) -> Layer:
    """With 'he', uniform weights of variance `gain² / fan_in` and no bias; with 'torch', as it is.

    Not orthogonal: the bits of a QR decomposition depend on the number of threads.
    """
    if _weight_init.get() == "torch":
        return layer
    bound = gain * (3 / layer.weight[0].numel()) ** 0.5
    nn.init.uniform_(layer.weight, -bound, bound)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def dense_stack(size: int, widths: Sequence[int], activation: str) -> tuple[nn.Sequential, int]:
    """Layers from `[B, size]`, and the size of their output."""
    if not _are_sizes(widths):
        raise InputError(
            f"fc_layer_params is {widths!r}; it must list layer sizes of at least 1, "
            "such as (64, 64) or (512,)."
        )
    check_integer("The number of layers in fc_layer_params", len(widths), 0, _MOST_LAYERS)
    make_activation, gain = _ACTIVATIONS[check_activation(activation)]
    stack = nn.Sequential()
    for width in widths:
        check_weights("fc_layer_params", size * width)
        stack.extend([initialized(nn.Linear(size, width), gain), make_activation()])
        size = width
    return stack, size


def smallest_side(params: ConvParams) -> int:
    """Of an image that these convolutions can take."""
    if not isinstance(params, list | tuple) or not all(
        _are_sizes(layer) and len(layer) == 3 for layer in params
    ):
        raise InputError(
            f"conv_layer_params is {params!r}; it must list (filters, kernel size, stride) for "
            "each layer, such as ((32, 8, 4), (64, 4, 2))."
        )
    side = 1
    for _, kernel, stride in reversed(params):
        side = (side - 1) * stride + kernel
    return side


def conv_stack(
    shape: Sequence[int], params: ConvParams, activation: str
) -> tuple[nn.Sequential, int]:
    """Layers from images `[B, C, H, W]`, and the number of values in each output."""
    make_activation, gain = _ACTIVATIONS[check_activation(activation)]
    channels, height, width = shape
    stack = nn.Sequential()
    for filters, kernel, stride in params:
        if kernel > min(height, width):
            raise InputError(
                f"conv_layer_params has a kernel of {kernel} where the image is down to "
                f"{height}x{width}. Use smaller kernels or strides, or fewer layers."
            )
        check_weights("conv_layer_params", channels * filters * kernel**2)
        layer = initialized(nn.Conv2d(channels, filters, kernel, stride), gain)
        stack.extend([layer, make_activation()])
        channels = filters
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return stack, channels * height * width


def check_weights(setting: str, count: int) -> None:
    if count > _MOST_WEIGHTS:
        raise InputError(
            f"{setting} makes a layer of {count:,} weights, and the limit is {_MOST_WEIGHTS:,}. "
            "Make it, or its input, smaller."
        )


def check_activation(name: str) -> str:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise InputError(
            f"activation is {name!r}; it must be one of {', '.join(map(repr, _ACTIVATIONS))}."
            + suggest(str(name), _ACTIVATIONS)
        )
    return name


def _are_sizes(values: object) -> bool:
    return isinstance(values, list | tuple) and all(type(v) is int and v > 0 for v in values)
