"""Deals an algorithm's parameters out to its optimizers."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from alf_ddp.algorithms.optimizers import Optimizer
from alf_ddp.errors import InputError

Claim = tuple[str, Optimizer, tuple[nn.Module | Tensor, ...]]  # the arguments of add_optimizer


class Group(NamedTuple):
    """The parameters that one optimizer trains. `name` is empty for the algorithm's main one."""

    name: str
    settings: Optimizer
    parameters: list[nn.Parameter]


def make_groups(
    module: nn.Module, claims: Sequence[Claim], main: Optimizer, main_is_given: bool
) -> list[Group]:
    """A group for each of `claims`, and one with `main` for the parameters that are left."""
    owner = type(module).__name__
    free = {id(parameter): parameter for parameter in module.parameters()}
    groups = []
    for name, settings, parts in claims:
        ids = [id(p) for x in parts for p in ([x] if isinstance(x, Tensor) else x.parameters())]
        if not free.keys() >= set(ids):
            raise InputError(
                f"The optimizer {name!r} has a parameter that another has too, or that is not "
                f"{owner}'s. Give each of its parameters to one optimizer."
            )
        groups.append(Group(name, settings, [free.pop(key) for key in dict.fromkeys(ids)]))
    groups.append(Group("", main, list(free.values())))
    is_used = any(p.requires_grad for g in groups if g.settings is main for p in g.parameters)
    if main_is_given and claims and not is_used:
        raise InputError(
            f"{owner}.optimizer is never used, since every part has its own. Set it to None."
        )
    return [group for group in groups if group.parameters]
