"""Stacks of layers, built from the `*_layer_params` that describe them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar

from torch import Tensor, nn

from alf_ddp.errors import InputError, check_integer, suggest
from alf_ddp.networks.batch_renorm import BatchRenorm
from alf_ddp.recording import recordable

ConvParams = Sequence[Sequence[int]]
Normalization = Literal["layer", "batch_renorm"] | None
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_weight_init = ContextVar("weight_init", default="he")

_MOST_WEIGHTS = 2 * 10**9
_MOST_LAYERS = 1000
_RESIDUAL_GAIN = 0.5  # so that the signal grows only slowly from block to block

# Each activation, with the gain that keeps the scale of the signal through a layer.
_ACTIVATIONS: dict[str, tuple[Callable[[], nn.Module], float]] = {
    "relu": (lambda: nn.ReLU(inplace=True), 2**0.5),
    "tanh": (nn.Tanh, 1.0),
    "elu": (nn.ELU, 2**0.5),
    "silu": (nn.SiLU, 2**0.5),
}


@contextmanager
def using_weight_init(name: str) -> Iterator[None]:
    """Sets the `weight_init`, 'he' or 'torch', of the bundled networks made in a `with` block."""
    token = _weight_init.set(name)
    try:
        yield
    finally:
        _weight_init.reset(token)


def initialized(layer: Layer, gain: float) -> Layer:
    """Initializes `layer` according to the current `weight_init`, and returns it.

    With 'he', the weights are uniform with variance `gain² / fan_in`, and the bias is 0. With
    'torch', the layer is left as it is. Orthogonal weights are not offered, because the bits of a
    QR decomposition depend on the number of threads.
    """
    if _weight_init.get() == "torch":
        return layer
    bound = gain * (3 / layer.weight[0].numel()) ** 0.5
    nn.init.uniform_(layer.weight, -bound, bound)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


@recordable(parts=False)
class _ChannelNorm(nn.LayerNorm):
    """Layer normalization over the channels of each pixel of `[B, C, H, W]`, as in PQN."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _activated(
    layer: nn.Linear | nn.Conv2d, activation: str, normalization: Normalization
) -> list[nn.Module]:
    """Layer normalization comes before the activation, as in PQN; the other after, as in CrossQ."""
    make_activation, gain = _ACTIVATIONS[check_activation(activation)]
    layers, size = [initialized(layer, gain), make_activation()], len(layer.weight)  # type: ignore[type-var]
    if normalization == "layer":
        layers.insert(1, nn.LayerNorm(size) if isinstance(layer, nn.Linear) else _ChannelNorm(size))
    elif normalization == "batch_renorm":
        layers.append(BatchRenorm(size))
    return layers


def dense_stack(
    size: int, widths: Sequence[int], activation: str, normalization: Normalization = None
) -> tuple[nn.Sequential, int]:
    """Layers from `[B, size]`, and the size of their output."""
    if not _are_sizes(widths):
        raise InputError(
            f"fc_layer_params is {widths!r}; it must list layer sizes of at least 1, "
            "such as (64, 64) or (512,)."
        )
    check_integer("The number of layers in fc_layer_params", len(widths), 0, _MOST_LAYERS)
    check_activation(activation)
    stack = nn.Sequential()
    for width in widths:
        check_weights("fc_layer_params", size * width)
        stack.extend(_activated(nn.Linear(size, width), activation, normalization))
        size = width
    return stack, size


def smallest_side(params: ConvParams) -> int:
    """Returns the side length of the smallest image that these convolutions can take."""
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
    shape: Sequence[int], params: ConvParams, activation: str, normalization: Normalization = None
) -> tuple[nn.Sequential, int]:
    """Layers from images `[B, C, H, W]`, and the number of values in each output."""
    channels, height, width = shape
    stack = nn.Sequential()
    for filters, kernel, stride in params:
        if kernel > min(height, width):
            raise InputError(
                f"conv_layer_params has a kernel of {kernel} where the image is down to "
                f"{height}x{width}. Use smaller kernels or strides, or fewer layers."
            )
        check_weights("conv_layer_params", channels * filters * kernel**2)
        layer = nn.Conv2d(channels, filters, kernel, stride)
        stack.extend(_activated(layer, activation, normalization))
        channels = filters
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return stack, channels * height * width


@recordable(parts=False)
class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, activation: str, normalization: Normalization) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.layers = nn.Sequential(
            _not_in_place(activation),
            *_activated(first, activation, normalization),
            initialized(second, _RESIDUAL_GAIN),
        )

    def forward(self, images: Tensor) -> Tensor:
        return images + self.layers(images)


def residual_stack(
    shape: Sequence[int], widths: Sequence[int], activation: str, normalization: Normalization
) -> tuple[nn.Sequential, int]:
    """As `conv_stack`, with the stages of IMPALA's network (Espeholt et al., 2018, figure 3).

    A stage is a convolution, max pooling that halves the image, and two residual blocks.
    """
    channels, height, width = shape
    stack = nn.Sequential()
    for filters in widths:
        check_weights("residual_layer_params", 9 * filters * max(channels, filters))
        stack.append(initialized(nn.Conv2d(channels, filters, 3, padding=1), gain=1))
        stack.append(nn.MaxPool2d(3, stride=2, padding=1))
        stack.extend([_ResidualBlock(filters, activation, normalization) for _ in range(2)])
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    return stack.append(_not_in_place(activation)), channels * height * width


def check_residual_params(widths: Sequence[int], conv_layer_params: ConvParams | None) -> None:
    if not _are_sizes(widths) or len(widths) > _MOST_LAYERS:
        raise InputError(
            f"residual_layer_params is {widths!r}; it must list the channels of each stage, such "
            "as (16, 32, 32)."
        )
    if conv_layer_params:
        raise InputError(
            "A network has both conv_layer_params and residual_layer_params. Set one to None."
        )


def _not_in_place(activation: str) -> nn.Module:
    return nn.ReLU() if activation == "relu" else _ACTIVATIONS[check_activation(activation)][0]()


def check_weights(setting: str, count: int) -> None:
    if count > _MOST_WEIGHTS:
        raise InputError(
            f"{setting} makes a layer of {count:,} weights, and the limit is {_MOST_WEIGHTS:,}. "
            "Make that layer or its input smaller."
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
