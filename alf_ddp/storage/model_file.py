"""Writes and reads `model.safetensors`: the weights, and the spaces that they were made for."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors.torch
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from alf_ddp.algorithms.groups import stored_of_group, weights_prefix
from alf_ddp.common import run_folder
from alf_ddp.distributed.shared_files import write_atomically
from alf_ddp.environments.backends.memory import State
from alf_ddp.environments.nested_spaces import (
    ONLY_GROUP,
    GroupSpaces,
    MaskedSpace,
    SpaceWithState,
    spaces_by_group,
)
from alf_ddp.errors import InputError, printable, suggest, what_is_wrong

Spaces = tuple[Space[Any], Space[Any]]  # of observations and of actions


class _UnusualSpace(Exception):
    pass


class StoredModel(NamedTuple):
    """The content of a model file. A field is None if the file does not have it.

    Attributes:
        wrapper_state: the state of the training's wrappers that evaluation needs.
        initial: the `initial_checksums` of the module as it was built.
        attributes: the plain attributes that have changed since then, from a `ModuleTracker`.
    """

    weights: dict[str, Any]
    spaces: Spaces | None
    activations: dict[str, str] | None
    wrapper_state: State
    initial: dict[str, int] | None
    attributes: dict[str, Any]

    @property
    def groups(self) -> list[str]:
        return list(spaces_by_group(self.spaces)) if self.spaces else [ONLY_GROUP]

    def of_group(self, group: str) -> "StoredModel":
        """The part of one of its `groups`, as the model of a run with one policy."""
        prefix = weights_prefix(group)

        def own(by_name: Any) -> Any:
            return by_name and {
                name.removeprefix(prefix): x
                for name, x in by_name.items()
                if name.startswith(prefix)
            }

        return self._replace(
            weights=own(self.weights),
            spaces=self.spaces and spaces_by_group(self.spaces)[group],
            activations=own(self.activations),
            initial=own(self.initial),
            attributes=stored_of_group(self.attributes, group),
        )


def save_model(path: Path, model: StoredModel, **facts: float) -> None:
    """`facts` go into the metadata."""
    # Copied, because safetensors refuses tensors that share memory, as tied weights do.
    tensors = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, value in model.weights.items()
        if isinstance(value, Tensor)
    }
    metadata = {"format_version": str(run_folder.FORMAT_VERSION), "crc32": _checksum(tensors)}
    metadata |= {name: json.dumps(value) for name, value in facts.items()}
    metadata |= {"activations": json.dumps(model.activations), "initial": json.dumps(model.initial)}
    for name, state in (("wrappers", model.wrapper_state), ("attributes", model.attributes)):
        if state:
            metadata[name] = json.dumps(state, default=_array_to_json)
    if model.spaces and (text := spaces_as_json(model.spaces)):
        metadata["spaces"] = text
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def spaces_as_json(both: Spaces) -> str | None:
    """Returns the spaces as JSON, or None if one is of a kind that JSON cannot describe here.

    Code that loads a model without spaces gets them from the environment.
    """
    try:
        return json.dumps([_to_json(space) for space in both])
    except _UnusualSpace:
        return None


def spaces_from_json(text: str | None) -> Spaces | None:
    if text is None:
        return None
    observations, actions = json.loads(text)
    return _from_json(observations), _from_json(actions)


def initial_checksums(module: nn.Module) -> dict[str, int]:
    """Returns checksums of a newly built module's tensors, by name.

    A later run compares them with its own, to find the tensors whose initial values have changed.
    The normalizers are left out, and so are torch's own layers, whose values are random or zero.
    """
    containers = nn.Module, nn.Sequential, nn.ModuleList, nn.ParameterList, nn.ParameterDict
    found, saved = {}, module.state_dict()
    for prefix, part in module.named_modules():
        bases = set(type(part).__mro__) - set(containers)
        is_layer = any(base.__module__.startswith("torch.nn") for base in bases)
        tensors = (
            *part.named_parameters(prefix, recurse=False),
            *part.named_buffers(prefix, recurse=False),
        )
        is_normalizer = re.match(r"(groups\.\w+\.)?normalizers", prefix)
        for name, tensor in () if is_layer or is_normalizer else tensors:
            if name in saved:
                found[name] = tensor_checksum(tensor)
    return found


def tensor_checksum(tensor: Tensor) -> int:
    """Returns a checksum that is the same in float32 and float64.

    It ignores the last bits of each value, which may differ between machines.
    """
    bits = tensor.detach().to_dense().cpu().float().contiguous().view(-1).view(torch.int32)
    return zlib.crc32(((bits + 32) >> 6).numpy().data)


def activations(module: nn.Module) -> dict[str, str]:
    """The kind of each activation, which the weights' shapes do not tell."""
    return {
        name: type(layer).__name__
        for name, layer in module.named_modules()
        if type(layer).__module__ == nn.ReLU.__module__
    }


def load_model(path: Path) -> StoredModel:
    """Raises ValueError if the file is damaged."""
    # Read once: a run that is still training replaces the file.
    content = path.read_bytes()
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = header.get("__metadata__", {})
        with_arrays = partial(json.loads, object_hook=_array_from_json)
        model = StoredModel(
            weights=tensors,
            spaces=spaces_from_json(metadata.get("spaces")),
            activations=json.loads(metadata.get("activations", "null")),
            wrapper_state=with_arrays(metadata.get("wrappers", "{}")),
            initial=json.loads(metadata.get("initial", "null")),
            attributes=with_arrays(metadata.get("attributes", "{}")),
        )
    except Exception as error:
        raise ValueError("it is cut short, or of another kind") from error
    if metadata.get("crc32") not in (None, _checksum(tensors)):
        raise ValueError("its checksum is wrong")
    return model


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, value)
    return str(value)


def _array_to_json(array: np.ndarray) -> dict[str, Any]:
    return {"ndarray": [array.tolist(), str(array.dtype)]}


def _array_from_json(content: dict[str, Any]) -> Any:
    return np.array(*content["ndarray"]) if content.keys() == {"ndarray"} else content


def _to_json(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, GroupSpaces):
        return {"Groups": [[key, _to_json(x), space.agents[key]] for key, x in space.items()]}
    if type(space) in (spaces.Dict, SpaceWithState):
        members = cast(spaces.Dict, space).spaces
        if all(isinstance(key, str) for key in members):
            return {type(space).__name__: [[key, _to_json(x)] for key, x in members.items()]}
    if type(space) is spaces.Tuple or type(space) is MaskedSpace:
        return {type(space).__name__: [_to_json(member) for member in space.spaces]}
    if type(space) is spaces.MultiBinary:
        return {"MultiBinary": {"n": space.shape}}
    arguments: dict[str, Any] = {"dtype": str(space.dtype)}
    if type(space) is spaces.Box:
        arguments |= {"low": _brief(space.low), "high": _brief(space.high), "shape": space.shape}
    elif type(space) is spaces.Discrete:
        arguments |= {"n": int(space.n), "start": int(space.start)}
    elif type(space) is spaces.MultiDiscrete:
        arguments |= {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    else:
        raise _UnusualSpace
    return {type(space).__name__: arguments}


def _brief(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def _from_json(description: dict[str, Any]) -> Space[Any]:
    ((kind, content),) = description.items()
    if kind == "Groups":
        agents = {key: names for key, _, names in content}
        return GroupSpaces([(key, _from_json(member)) for key, member, _ in content], agents)
    if kind in ("Dict", "SpaceWithState"):
        members = [(key, _from_json(member)) for key, member in content]
        return (spaces.Dict if kind == "Dict" else SpaceWithState)(members)
    if kind in ("Tuple", "MaskedSpace"):
        return (spaces.Tuple if kind == "Tuple" else MaskedSpace)(map(_from_json, content))
    if kind == "Box":
        low, high = (
            np.full(content["shape"], content[k], content["dtype"]) for k in ("low", "high")
        )
        return spaces.Box(low, high, dtype=content["dtype"])
    if kind == "Discrete" and content["dtype"] == "int64":
        del content["dtype"]  # Gymnasium 1.2 has no such argument
    kinds = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {each.__name__: each for each in kinds}[kind](**content)


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    name = printable(str(path))
    try:
        yield path
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError) as error:
        reason = printable(what_is_wrong(error))
        raise InputError(f"{name} is damaged ({reason}). Restore it from a copy.") from error


def read_model(folder: Path, file: str = run_folder.MODEL) -> StoredModel:
    name = printable(str(folder))
    with reading(folder):
        around = [p for p in list(folder.parents)[:2] if (p / run_folder.DESCRIPTION).exists()]
        if around and not (folder / run_folder.DESCRIPTION).exists():
            raise InputError(f"{name} is no run's folder. Give {printable(str(around[0]))}.")
        if not folder.is_dir():
            nearby = [printable(str(other)) for other in folder.parent.glob("*") if other.is_dir()]
            remedy = suggest(name, nearby) or " Give the --root_dir of a run."
            raise InputError(f"There is no folder {name}.{remedy}")
        if not (folder / run_folder.DESCRIPTION).exists():
            inner = sorted(folder.glob(f"*/{run_folder.DESCRIPTION}"))
            example = f", such as {printable(str(inner[0].parent))}" if inner else ""
            raise InputError(
                f"{name} holds no run: it has no {run_folder.DESCRIPTION}. "
                f"Give the --root_dir of a run{example}."
            )
        if not (folder / file).exists():
            first = "evaluate (TrainerConfig.evaluate)" if file != run_folder.MODEL else "train"
            raise InputError(
                f"{name} has no {file}. Let the run {first} first, or restore the file."
            )
    with reading(folder / file) as path:
        return load_model(path)


def load_weights(
    module: nn.Module, weights: Mapping[str, Any], kinds: Mapping[str, str] | None = None
) -> str | None:
    """Loads `weights` and returns None, or returns the names of a few that do not fit.

    `kinds` are the `activations` of the module that the weights were trained in.
    """
    expected = {k: v for k, v in module.state_dict().items() if isinstance(v, Tensor)}
    given = {k: v for k, v in weights.items() if isinstance(v, Tensor)}
    misfits = sorted(expected.keys() ^ given.keys())
    if kinds is not None and not misfits:
        misfits = sorted({name for name, _ in activations(module).items() ^ kinds.items()})
    if not misfits:
        try:
            module.load_state_dict(weights, strict=False)
            return None
        except RuntimeError:
            misfits = [name for name in expected if expected[name].shape != given[name].shape]
            if not misfits:
                raise
    return printable(", ".join(misfits[:3]))
