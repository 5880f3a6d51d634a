"""Turns observations of any ordinary space into feature vectors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from alf_ddp.environments.nested_spaces import (
    STATE_KEY,
    SpaceWithState,
    leaf_at,
    leaves,
    own_space,
    split_mask,
)
from alf_ddp.errors import InputError, suggest
from alf_ddp.networks.batch_renorm import BatchRenorm
from alf_ddp.networks.layers import (
    ConvParams,
    Normalization,
    check_residual_params,
    conv_stack,
    dense_stack,
    residual_stack,
    smallest_side,
)
from alf_ddp.networks.observation_format import Format, choose_formats
from alf_ddp.networks.recurrent import initial_state_of, recurrent_core
from alf_ddp.recording import recordable

_MakeStack = Callable[[Sequence[int]], tuple[nn.Sequential, int]]  # from an image's shape

_converted: ContextVar[dict[Any, tuple[Tensor, Tensor]] | None] = ContextVar("images", default=None)


@contextmanager
def sharing_images() -> Iterator[None]:
    """The networks that read one tensor of images in this block convert it to floats once."""
    token = _converted.set({})
    try:
        yield
    finally:
        _converted.reset(token)


@recordable(parts=False)
class _Flatten(nn.Module):
    def __init__(self, space: Space[Any], chosen: Format) -> None:
        super().__init__()
        self.size = math.prod(space.shape or ())
        self._pixels = chosen.values == "pixels"

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        values = (values.reshape(-1, self.size) if self.size else values.flatten(1)).to(dtype)
        return values / 255 if self._pixels else values


@recordable(parts=False)
class _OneHot(nn.Module):
    def __init__(self, space: "spaces.Discrete[Any] | spaces.MultiDiscrete") -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(int)
        self.size = int(sizes.sum())
        offsets = np.cumsum(sizes) - sizes - np.ravel(space.start).astype(int)
        self.offsets: Tensor
        self.register_buffer("offsets", torch.as_tensor(offsets).long(), persistent=False)

    def forward(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        columns = values.reshape(-1, len(self.offsets)).long() + self.offsets
        return columns.new_zeros((columns.shape[0], self.size), dtype=dtype).scatter_(1, columns, 1)


@recordable(parts=False)
class _Convolutions(nn.Module):
    def __init__(self, space: Space[Any], chosen: Format, make_stack: _MakeStack) -> None:
        super().__init__()
        self._shape, self._format = space.shape or (), chosen[:2]
        axes = sorted(range(len(self._shape)), key=lambda axis: "HWC".index(chosen.layout[axis]))
        self._order = (0, *(axis + 1 for axis in axes))
        channels, height, width = chosen.image_shape(space)
        self._image = height, width, channels
        self.layers, self.size = make_stack((channels, height, width))
        if isinstance(space, spaces.MultiDiscrete):
            codes = space.start[..., None].astype(int) + np.arange(space.nvec.max(), dtype=int)
            self.codes: Tensor
            self.register_buffer("codes", torch.as_tensor(codes), persistent=False)

    def forward(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling() or (shared := _converted.get()) is None:
            inputs = self._as_input(images, dtype)
        else:
            if (key := (id(images), self._format, dtype)) not in shared:
                # storing `images` keeps its id from being reused
                shared[key] = images, self._as_input(images, dtype)
            inputs = shared[key][1]
        return self.layers(inputs).permute(0, 2, 3, 1).flatten(1)

    def _as_input(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        images, (layout, values) = images.reshape(-1, *self._shape), self._format
        # Convolutions run faster on channels-last memory. The weights stay contiguous: fused
        # Adam goes wrong, in silence, when a gradient's layout is not its parameter's.
        if values == "categories":
            images = (images.long()[..., None] == self.codes).permute(*self._order, -1)
        elif layout == "CHW":
            images = torch.stack(images.unbind(1), dim=-1)  # quicker than a copy by strides
        else:
            images = images.permute(self._order)
        images = images.reshape(-1, *self._image)
        is_scaled = values == "pixels"
        images = images.to(dtype, copy=True).mul_(1 / 255) if is_scaled else images.to(dtype)
        return images.permute(0, 3, 1, 2)


@recordable(parts=False)
class EncodingNetwork(nn.Module):
    """An encoder that applies convolutions to each image, and then dense layers to all inputs.

    Discrete values become one-hot, and `uint8` images are scaled to [0, 1]. The network infers from
    the shapes which parts are images, and which axes are channels.
    `TrainerConfig.observation_format` overrides that.

    Args:
        conv_layer_params: the `(filters, kernel size, stride)` of each convolution.
        fc_layer_params: the size of each dense layer.
        activation: the activation after every layer: 'relu', 'tanh', 'elu' or 'silu'.
        lstm_hidden_size, gru_hidden_size: setting one of these adds an LSTM or a GRU of that size
            after the dense layers.
        output_fc_layer_params: the size of each dense layer after the LSTM or GRU.
        observation_keys: the parts of a `Dict` observation that the network reads, or None for all.
            A part inside another `Dict` is written with a dot, as in `'sensors.camera'`.
        normalization: 'layer' puts `nn.LayerNorm` before each activation. 'batch_renorm' puts a
            `BatchRenorm` after each activation, and one before the dense layers.
        residual_layer_params: the number of channels in each stage of IMPALA's residual network,
            such as (16, 32, 32). Use this in place of `conv_layer_params`.

    Attributes:
        output_space: the space of the features, from which further networks can be built.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        conv_layer_params: ConvParams | None = None,
        fc_layer_params: Sequence[int] | None = (64, 64),
        activation: str = "relu",
        lstm_hidden_size: int | None = None,
        gru_hidden_size: int | None = None,
        output_fc_layer_params: Sequence[int] = (),
        observation_keys: Sequence[str] | None = None,
        normalization: Normalization = None,
        residual_layer_params: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.body = Encoder(
            space=chosen_parts("EncodingNetwork", observation_space, observation_keys),
            conv_layer_params=conv_layer_params,
            fc_layer_params=fc_layer_params,
            activation=activation,
            lstm_hidden_size=lstm_hidden_size,
            gru_hidden_size=gru_hidden_size,
            output_fc_layer_params=output_fc_layer_params,
            normalization=normalization,
            residual_layer_params=residual_layer_params,
        )
        self.output_space = spaces.Box(-np.inf, np.inf, (self.body.size,))

    def initial_state(self, batch_size: int) -> Any:
        return self.body.initial_state(batch_size)

    def forward(self, observation: Any, state: Any = ()) -> tuple[Tensor, Any]:
        """Maps observations `[B, ...]` to features `[B, F]`, and a new state."""
        return self.body(observation, state)


@recordable(parts=False)
class Encoder(nn.Module):
    """The layers of `EncodingNetwork`, for networks that have their own gin settings.

    With `in_bfloat16`, the convolutions and dense layers compute in bfloat16. The weights and the
    results stay float32.
    """

    in_bfloat16 = False

    def __init__(
        self,
        space: Space[Any],
        conv_layer_params: ConvParams | None,
        fc_layer_params: Sequence[int] | None,
        activation: str,
        lstm_hidden_size: int | None = None,
        gru_hidden_size: int | None = None,
        output_fc_layer_params: Sequence[int] = (),
        normalization: Normalization = None,
        residual_layer_params: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if normalization not in (None, "layer", "batch_renorm"):
            raise InputError(
                f"normalization is {normalization!r}; it must be None, 'layer' or 'batch_renorm'."
            )
        self._paths, parts = zip(*leaves(own_space(space)), strict=True)
        side, setting, make_stack = None, "conv_layer_params", None
        options: Any = {"activation": activation, "normalization": normalization}
        if residual_layer_params:
            check_residual_params(residual_layer_params, conv_layer_params)
            side, setting = 1, "residual_layer_params"
            make_stack = partial(residual_stack, widths=residual_layer_params, **options)
        elif conv_layer_params:
            side = smallest_side(conv_layer_params)
            make_stack = partial(conv_stack, params=conv_layer_params, **options)
        inputs = [
            _input_layer(part, chosen, make_stack)
            for part, chosen in zip(parts, choose_formats(parts, side), strict=True)
        ]
        if make_stack and not any(isinstance(layer, _Convolutions) for layer in inputs):
            raise InputError(
                f"{setting} needs images, but the network's input is {_brief(space)}. "
                "Set it to None."
            )
        self.inputs = nn.ModuleList(inputs)
        widths = () if fc_layer_params is None else fc_layer_params
        size = sum(layer.size for layer in inputs)
        self.dense, self.size = dense_stack(size, widths, **options)
        if normalization == "batch_renorm":
            self.dense.insert(0, BatchRenorm(size))
        self.core = recurrent_core(self.size, lstm_hidden_size, gru_hidden_size)
        if self.core is not None:
            self.size = self.core.hidden_size
        self.output = None
        if output_fc_layer_params:
            self.output, self.size = dense_stack(self.size, output_fc_layer_params, **options)
        # Follows .to(dtype), also where there are no layers to ask.
        self.like: Tensor
        self.register_buffer("like", torch.empty(0), persistent=False)

    def initial_state(self, batch_size: int) -> Any:
        return initial_state_of(self.core, batch_size)

    def forward(self, observation: Any, state: Any) -> tuple[Tensor, Any]:
        like, observation = self.like, split_mask(observation)[0]
        if self.in_bfloat16:
            with torch.autocast(like.device.type, torch.bfloat16, cache_enabled=False):
                features = self._features(observation, like.dtype).to(like.dtype)
        else:
            features = self._features(observation, like.dtype)
        if self.core is not None:
            features, state = self.core.step(features, state)
        return (features if self.output is None else self.output(features)), state

    def _features(self, observation: Any, dtype: torch.dtype) -> Tensor:
        parts = [
            layer(leaf_at(observation, path), dtype)
            for path, layer in zip(self._paths, self.inputs, strict=True)
        ]
        return self.dense(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))


def chosen_parts(
    network: str, space: Space[Any], keys: Sequence[str] | None, reads_state: bool = False
) -> Space[Any]:
    """`space` with only the parts that a network's `observation_keys` name.

    The parts keep the order of `space`, so the order of `keys` changes no weight's meaning.

    Args:
        reads_state: without `keys`, the network reads a game's global state too. A policy must not,
            since an agent has only its own observation once it is trained.
    """
    if keys is None and isinstance(own := own_space(space), SpaceWithState) and not reads_state:
        return spaces.Dict([(key, part) for key, part in own.items() if key != STATE_KEY])
    if keys is None:
        return space
    setting, space = f"{network}.observation_keys", own_space(space)
    if not (isinstance(keys, list | tuple) and keys and all(type(key) is str for key in keys)):
        raise InputError(f"{setting} is {keys!r}; it must list keys, such as ['actor'].")
    if not isinstance(space, spaces.Dict):
        raise InputError(
            f"{setting} chooses parts of a Dict, but the network's input is {_brief(space)}. Set "
            "it to None. Behind a shared encoder, give the keys to the encoder."
        )
    known: list[str] = []

    def kept(parts: spaces.Dict, prefix: str) -> spaces.Dict:
        found = []
        for key, part in parts.items():
            known.append(name := f"{prefix}{key}")
            inner = kept(part, f"{name}.") if isinstance(part, spaces.Dict) else None
            if name in keys or inner:
                found.append((key, part if name in keys else inner))
        return spaces.Dict(found)  # type: ignore[arg-type]

    chosen = kept(space, prefix="")
    for key in keys:
        if key not in known:
            raise InputError(
                f"{setting} names {key!r}, which is no part of the observation."
                f"{suggest(key, known)} Its parts are {', '.join(map(repr, known))}."
            )
    return chosen


def _input_layer(
    space: Space[Any], chosen: Format, make_stack: _MakeStack | None
) -> _Flatten | _OneHot | _Convolutions:
    if make_stack and chosen.layout:
        return _Convolutions(space, chosen, make_stack)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _OneHot(space)
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        raise InputError(
            f"The networks cannot read observations of {_brief(space)}. Add a wrapper that turns "
            "them into Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )
    return _Flatten(space, chosen)


def _brief(space: Space[Any]) -> str:
    return f"a {type(space).__name__}" + (f" of shape {space.shape}" if space.shape else " space")
