"""Brings stored weights into a run whose task or settings may differ from those that made them.

That happens with `--init_from`, and in a resume with changed settings. What the new run states
wins over what the weights bring along: its action bounds, and a first value such as `initial_std`.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from alf_ddp.algorithms import Algorithm
from alf_ddp.algorithms.groups import algorithms_by_group, weights_prefix
from alf_ddp.algorithms.reward_bonus import bonus_of
from alf_ddp.common.randomness import global_generators_kept
from alf_ddp.environments.checks.space_changes import other_bounds, other_layout
from alf_ddp.environments.nested_spaces import ONLY_GROUP, leaves, spaces_by_group
from alf_ddp.errors import InputError, printable, suggest
from alf_ddp.storage.folder import Description, read_description
from alf_ddp.storage.kept_models import read_kept_model
from alf_ddp.storage.model_file import (
    Spaces,
    StoredModel,
    activations,
    initial_checksums,
    load_weights,
    tensor_checksum,
)
from alf_ddp.training.build import build_for_group
from alf_ddp.training.config import TrainerConfig

_RETURNS, _BONUS = "normalizers.returns.", "reward_bonus."
# The tensors that our settings fill, for model files that hold no `initial` checksums.
_FIRST_VALUES = {
    "log_std": "ActorDistributionNetwork.initial_std",
    "log_alpha": "SacAlgorithm.initial_alpha",
}


@dataclass(frozen=True)
class Origin:
    """What a new run starts from: `--init_from`, `--init_checkpoint` and `--init_networks`."""

    folder: Path
    checkpoint: str | int = "latest"
    networks: Sequence[str] = ()

    @classmethod
    def of_start(cls, start: Mapping[str, Any]) -> "Origin | None":
        """Reads what `for_start` has added to an entry of `run.json`'s `starts`."""
        if "init_from" not in start:
            return None
        checkpoint, networks = (
            start.get("init_checkpoint", "latest"),
            start.get("init_networks", ()),
        )
        return cls(Path(start["init_from"]), checkpoint, networks)

    def for_start(self) -> dict[str, Any]:
        return {
            "init_from": str(self.folder.resolve()),
            "init_checkpoint": str(self.checkpoint),
            "init_networks": list(self.networks),
        }

    def is_same_as(self, other: "Origin") -> bool:
        """The folders are compared by name, since they may have been moved."""
        return (
            self.folder.resolve().name == other.folder.resolve().name
            and str(self.checkpoint) == str(other.checkpoint)
            and set(self.networks) == set(other.networks)
        )

    def read(self) -> StoredModel:
        return read_kept_model(self.folder, self.checkpoint)


@dataclass(frozen=True)
class Target:
    """A run's algorithm, just as it was built from the other fields."""

    algorithm: Algorithm
    spaces: Spaces
    seed: int
    config: TrainerConfig
    observation_rules: int
    group: str = ONLY_GROUP

    def by_group(self) -> dict[str, "Target"]:
        spaces = spaces_by_group(self.spaces)
        return {
            name: replace(self, algorithm=algorithm, spaces=spaces[name], group=name)
            for name, algorithm in algorithms_by_group(self.algorithm).items()
        }

    def build(self, spaces: Spaces, seed: int) -> Algorithm:
        with global_generators_kept():
            return build_for_group(self.config, spaces, seed, self.observation_rules, self.group)[0]


def start_from(origin: Origin, target: Target) -> str:
    """Loads the origin's weights, and gives a text that says what was taken.

    A group of agents takes those of the origin's group of its name, or else of its only policy.
    """
    model, sentences = origin.read(), []
    for group, own in target.by_group().items():
        source = group if group in model.groups else ONLY_GROUP
        if source not in model.groups:
            raise InputError(
                f"{printable(str(origin.folder))} has the groups {', '.join(model.groups)}. Give "
                "this run's create_environment.agent_groups those names, or leave out --init_from."
            )
        sentences.append(
            (group and f"{group}: ") + _start_group(origin, model.of_group(source), own)
        )
    return " ".join(sentences)


def _start_group(origin: Origin, model: StoredModel, target: Target) -> str:
    algorithm, name = target.algorithm, printable(str(origin.folder))
    own = algorithm.state_dict()
    copies = _target_copies(algorithm, origin.networks)
    weights = {k: x for k, x in model.weights.items() if not k.startswith(_RETURNS)}
    # A run that learns its deviation in the other form, by `std_type`, starts that anew.
    for log_form in [k for k in (*own, *weights) if k.endswith(".log_std")]:
        forms = log_form, log_form.removesuffix("log_std") + "std"
        for stored, wanted in (forms, forms[::-1]):
            if stored in weights and wanted in own and stored not in own:
                weights = {k: x for k, x in weights.items() if k != stored} | {wanted: own[wanted]}
    kinds = model.activations
    if origin.networks:
        if not algorithm.has_separable_networks:
            raise InputError(
                f"The networks of {type(algorithm).__name__} depend on each other's weights, so "
                "they can only be taken together. Leave out --init_networks."
            )
        _require_networks(origin.networks, own, weights, name)
        taken = [*origin.networks, "normalizers"]
        weights = {k: x for k, x in weights.items() if _is_in(k, taken)}
        weights |= {k: x for k, x in own.items() if not _is_in(k, taken)}
        weights |= _statistics_of_other_shapes(own, weights)
        kinds = None
        _require_same_activations(algorithm, model, origin.networks, name)
    # The rewards' scale belongs to the task, and nothing tells whether that is still the same.
    weights |= {k: x for k, x in own.items() if k.startswith(_RETURNS)}
    # Only one of the two runs may have a bonus, and what is novel depends on the task.
    if bonus_of(algorithm) is not None or not hasattr(algorithm, "reward_bonus"):
        weights = {k: x for k, x in weights.items() if not k.startswith(_BONUS)}
        weights |= {k: x for k, x in own.items() if k.startswith(_BONUS)}
        kinds = kinds and {k: x for k, x in kinds.items() if not k.startswith(_BONUS)}
        kinds = kinds and kinds | {
            k: x for k, x in activations(algorithm).items() if k.startswith(_BONUS)
        }
    _require_same_layout(model, target, name, remedy="leave out --init_from")
    kept = _stated_anew(model, read_description(origin.folder), target)
    if misfits := load_weights(algorithm, weights | {k: own[k] for k in kept}, kinds):
        raise InputError(
            f"The weights in {name} do not fit this run's algorithm: they differ in {misfits}. Use "
            "the same networks and normalizers, name those that fit in --init_networks, or leave "
            "out --init_from."
        )
    for copy, source in copies.items():
        algorithm.get_submodule(copy).load_state_dict(algorithm.get_submodule(source).state_dict())
    which = origin.checkpoint
    which = f"the {which} model" if which in ("latest", "best") else f"checkpoint {which}"
    learned = dict.fromkeys(name.partition(".")[0] for name, _ in algorithm.named_parameters())
    learned.pop("reward_bonus", None)
    taken = list(origin.networks or learned)
    taken += ["the observations' statistics"] * bool(algorithm.normalizers.observations)
    kept = [k for k in kept if not origin.networks or _is_in(k, [*origin.networks, "normalizers"])]
    return f"Starting from {which} of {name}, with {', '.join(taken)}.{kept_sentence(kept)}"


def _statistics_of_other_shapes(
    own: Mapping[str, Any], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """Those of `own`. The networks that are taken need not be the ones that read observations."""
    names = [name for name in own if _is_in(name, ["normalizers"]) and name in stored]
    parts = {name.rpartition(".")[0] for name in names if own[name].shape != stored[name].shape}
    return {name: own[name] for name in names if _is_in(name, parts)}


def resume_weights(
    model: StoredModel, earlier: Description, target: Target, place: Path, restarts_returns: bool
) -> list[str]:
    """Loads a checkpoint's weights, and gives the names of those that start anew."""
    targets = target.by_group()
    if set(model.groups) != targets.keys():
        raise InputError(
            f"The weights in {place} were made for other groups of agents. Go back to the earlier "
            "create_environment.agent_groups, or choose another --root_dir."
        )
    return [
        weights_prefix(group) + name
        for group, own in targets.items()
        for name in _resume_group(model.of_group(group), earlier, own, place, restarts_returns)
    ]


def _resume_group(
    model: StoredModel, earlier: Description, target: Target, place: Path, restarts_returns: bool
) -> list[str]:
    _require_same_layout(model, target, str(place), remedy="choose another --root_dir")
    own, kept = target.algorithm.state_dict(), _stated_anew(model, earlier, target)
    kept += [name for name in own if restarts_returns and name.startswith(_RETURNS)]
    weights = model.weights | {name: own[name] for name in kept if name in model.weights}
    if misfits := load_weights(target.algorithm, weights):
        raise InputError(
            f"The weights in {place} do not fit the algorithm: they differ in {misfits}. Go back "
            "to the earlier networks and normalizers, or choose another --root_dir."
        )
    return kept


def kept_sentence(kept: Collection[str]) -> str:
    """Returns a sentence on the tensors that start anew, with a leading space, or else ''."""
    names = dict.fromkeys(re.sub(r"\.(count|mean|variance)$", "", name) for name in kept)
    return f" These start anew, to follow this run's task and settings: {', '.join(names)}." * bool(
        kept
    )


def _stated_anew(model: StoredModel, earlier: Description, target: Target) -> list[str]:
    """Returns the names of the tensors whose initial value differs from that of the earlier run.

    A random initial value does not express a setting. So a tensor counts only if another seed gives
    it the same value.
    """
    own = target.algorithm.state_dict()
    now = initial_checksums(target.algorithm)
    before = _first_checksums(model, earlier, target) if model.initial is None else model.initial
    changed = [
        name
        for name in now
        if before.get(name, now[name]) != now[name]
        and name in model.weights
        and model.weights[name].shape == own[name].shape
    ]
    if changed:
        again = initial_checksums(target.build(target.spaces, target.seed + 1))
        changed = [name for name in changed if again.get(name) == now[name]]
    # A deviation that depends on the observation is this layer's output plus `log_std`.
    layers = tuple(f"{name}_change." for name in changed if name.endswith("log_std"))
    return [*changed, *(name for name in own if name.startswith(layers)), *_rescaled(model, target)]


def _first_checksums(model: StoredModel, earlier: Description, target: Target) -> dict[str, int]:
    """Works out `initial` for a file that lacks it, from the spaces and the run's settings."""
    found = initial_checksums(target.algorithm)
    if model.spaces and model.spaces[1] != target.spaces[1]:
        with suppress(Exception):  # the algorithm may not take those, and then nothing fits
            found = initial_checksums(
                target.build((target.spaces[0], model.spaces[1]), target.seed)
            )
    for name, tensor in model.weights.items():
        setting = _FIRST_VALUES.get(name.rpartition(".")[2], "")
        if value := earlier.hidden_settings.get(setting) or earlier.settings.get(setting):
            with suppress(ValueError):  # several networks had different values
                found[name] = tensor_checksum(torch.full(tensor.shape, math.log(float(value))))
    return found


def _rescaled(model: StoredModel, target: Target) -> list[str]:
    """The names of the statistics of observations that have other bounds, and so other units."""
    algorithm, outdated = target.algorithm, []
    before = dict(leaves(model.spaces[0])) if model.spaces else {}
    for path, leaf in leaves(target.spaces[0]):
        old = before.get(path)
        if old is not None and old.shape == leaf.shape and other_bounds(old, leaf):
            outdated.append(algorithm.normalizers.statistics_of(path))
    names = [name for name, module in algorithm.named_modules() if module in outdated]
    return [name for name in algorithm.state_dict() if _is_in(name, names)]


def _require_same_layout(model: StoredModel, target: Target, name: str, remedy: str) -> None:
    """Refuses spaces in which the same weights would silently stand for other things."""
    kinds = zip(("observations", "actions"), model.spaces or (), target.spaces, strict=False)
    for kind, old, new in kinds:
        # With spaces of other sizes, the weights' shapes tell whether the networks fit.
        if _size(old) == _size(new) and (difference := other_layout(old, new)):
            raise InputError(
                f"The weights in {name} were made for other {kind}: {difference}. Declare the "
                f"{kind} as they were, or {remedy}."
            )


def _size(space: spaces.Space[Any]) -> int:
    """How many inputs or outputs of a network it takes."""
    total = 0
    for _, leaf in leaves(space):
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            total += int(np.sum(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec))
        else:
            total += math.prod(leaf.shape or ())
    return total


def _is_in(name: str, networks: Collection[str]) -> bool:
    return any(name == network or name.startswith(f"{network}.") for network in networks)


def _require_networks(
    networks: Sequence[str], own: Mapping[str, Any], stored: Mapping[str, Tensor], name: str
) -> None:
    for whose, names in (("this run's algorithm", own), (name, stored)):
        for network in networks:
            if not any(_is_in(each, [network]) for each in names):
                known = dict.fromkeys(each.partition(".")[0] for each in names)
                raise InputError(
                    f"init_networks names {network!r}, which {whose} does not have."
                    f"{suggest(network, known)} It has {', '.join(known)}."
                )


def _require_same_activations(
    algorithm: Algorithm, model: StoredModel, networks: Sequence[str], name: str
) -> None:
    for layer, kind in (model.activations or {}).items():
        with suppress(AttributeError):  # the weights' names tell of a layer that is missing
            now = type(algorithm.get_submodule(layer)).__name__
            if _is_in(layer, networks) and now != kind:
                raise InputError(
                    f"{layer} is a {kind} in {name}, and a {now} in this run. Use the same "
                    "activation, or leave that network out of --init_networks."
                )


def _target_copies(algorithm: Algorithm, networks: Sequence[str]) -> dict[str, str]:
    """Finds the target networks of the `networks` that are loaded. Maps each to its source."""

    def is_copy(one: nn.Module, other: nn.Module) -> bool:
        first, second = one.state_dict(), other.state_dict()
        tensors = [name for name, value in first.items() if isinstance(value, Tensor)]
        is_alike = bool(tensors) and first.keys() == second.keys()
        return is_alike and all(torch.equal(first[name], second[name]) for name in tensors)

    children, sources = dict(algorithm.named_children()), {x.partition(".")[0] for x in networks}
    return {
        name: source
        for name, child in children.items()
        for source in sorted(sources & children.keys())
        if name not in sources and is_copy(child, children[source])
    }
