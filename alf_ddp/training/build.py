"""Builds a run's algorithm from its settings, and checks that the parts fit."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import nn

from alf_ddp import algorithms
from alf_ddp.algorithms.base import Algorithm, OffPolicyAlgorithm
from alf_ddp.algorithms.groups import AgentGroups, algorithms_by_group
from alf_ddp.algorithms.reward_bonus import RewardBonus, bonus_of
from alf_ddp.common.randomness import derive_seed, seed_global_generators
from alf_ddp.engine.settings import EngineSettings
from alf_ddp.environments.goals import ACHIEVED, DESIRED
from alf_ddp.environments.nested_spaces import (
    ONLY_GROUP,
    in_place_of_own,
    own_space,
    spaces_by_group,
)
from alf_ddp.errors import InputError, describe
from alf_ddp.networks.layers import using_weight_init
from alf_ddp.networks.normalizers import Normalizers, standardized_space
from alf_ddp.networks.observation_format import RULES_VERSION, Reading, plan_reading
from alf_ddp.optim.schedules import follows_schedule
from alf_ddp.storage.model_file import Spaces
from alf_ddp.training.config import TrainerConfig

_UNSET_IN_GIN = r"supplied by Gin or caller for arguments: \['(\w+)'.*?call to configurable '(\w+)'"


def build_algorithm(
    config: TrainerConfig, spaces: Spaces, seed: int, observation_rules: int = RULES_VERSION
) -> tuple[Algorithm, dict[str, Reading]]:
    """Returns the algorithm on the CPU, and how each group's networks read their observations.

    The initial weights follow from `seed`.
    """
    ctors, by_group = config.algorithm_ctor, spaces_by_group(spaces)
    if isinstance(ctors, Mapping) and ctors.keys() != by_group.keys():
        groups = f"the groups are {', '.join(by_group)}" if all(by_group) else "there are none"
        raise InputError(
            f"TrainerConfig.algorithm_ctor names the groups {', '.join(map(str, ctors))}, but in "
            f"create_environment.agent_groups {groups}. Give each group one algorithm, or give a "
            "single algorithm for all groups."
        )
    built, readings = {}, {}
    for group, own in by_group.items():
        built[group], readings[group] = build_for_group(
            config=config, spaces=own, seed=seed, observation_rules=observation_rules, group=group
        )
    return built[ONLY_GROUP] if ONLY_GROUP in built else AgentGroups(built), readings


def build_for_group(
    config: TrainerConfig, spaces: Spaces, seed: int, observation_rules: int, group: str
) -> tuple[Algorithm, Reading]:
    """Builds the algorithm of one group of agents. `spaces` are that group's own."""
    observation_space, action_space = spaces
    ctors = config.algorithm_ctor
    assert ctors is not None
    ctor = ctors[group] if isinstance(ctors, Mapping) else ctors
    seed = derive_seed(seed, f"the weights of {group}") if group else seed
    # If the class is known, check the action space first. Otherwise one of its networks would fail
    # with a less helpful message.
    kind = ctor.func if isinstance(ctor, partial) else ctor
    _check_action_space(kind, action_space)
    reading = plan_reading(
        own_space(observation_space), config.observation_format, observation_rules
    )
    seen = reading.space
    if config.normalize_observations:
        seen = standardized_space(
            observation_space=in_place_of_own(observation_space, reading.space),
            clip=config.normalized_observation_clip,
        )
    # A user's network that was trained under earlier rules may depend on the environment's bounds.
    if observation_rules >= 3:
        reading.space = seen

    def build(weight_init: str) -> Algorithm:
        seed_global_generators(seed, "weights", gpus=False)
        with reading.in_force(), using_weight_init(weight_init):
            return ctor(in_place_of_own(observation_space, reading.space), action_space)

    expected = config.weight_init or _usual_weight_init(kind, action_space)
    algorithm = build(expected)
    # If `ctor` is a function, the kind of algorithm is known only now. Build it again if that kind
    # needs other initial weights.
    if (
        right := config.weight_init or _usual_weight_init(type(algorithm), action_space)
    ) != expected:
        algorithm = build(right)
    if not isinstance(algorithm, Algorithm):
        raise InputError(
            f"TrainerConfig.algorithm_ctor made a {type(algorithm).__name__}; "
            "it must make an alf_ddp.Algorithm."
        )
    _check_action_space(type(algorithm), action_space)
    if config.reward_bonus is not None:
        with replace(reading, space=seen).in_force():
            _add_bonus(algorithm, config.reward_bonus(seen))
    reading.require_used()
    for module in algorithm.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the same gradient, in the form that DDP and Adam take
    algorithm.to(getattr(torch, config.dtype))
    algorithm.normalizers = Normalizers(  # after the cast: their statistics stay float64
        observation_space=observation_space if config.normalize_observations else None,
        gamma=algorithm.gamma if config.normalize_rewards else None,
        observation_clip=config.normalized_observation_clip,
        reward_clip=config.normalized_reward_clip,
        # Hindsight turns achieved goals into desired ones, which by themselves may never vary.
        pooled_keys=(ACHIEVED, DESIRED) if config.her_proportion else (),
    )
    return algorithm, reading


def _add_bonus(algorithm: Algorithm, bonus: object) -> None:
    if not isinstance(bonus, RewardBonus):
        raise InputError(
            f"TrainerConfig.reward_bonus made a {type(bonus).__name__}; it must make a "
            "RewardBonus, as @RandomNetworkDistillation does."
        )
    if isinstance(algorithm, algorithms.DistillationAlgorithm):
        raise InputError(
            f"{type(algorithm).__name__} learns from its teacher and reads no rewards, so "
            "TrainerConfig.reward_bonus would have no effect. Set the bonus to None."
        )
    if hasattr(algorithm, "reward_bonus"):
        raise InputError(
            f"{type(algorithm).__name__} has an attribute reward_bonus, which is where "
            "TrainerConfig.reward_bonus goes. Rename that attribute."
        )
    algorithm.reward_bonus = bonus
    algorithm.add_optimizer("reward_bonus", bonus.optimizer, bonus)


def _usual_weight_init(kind: object, action_space: Space[Any]) -> str:
    """Returns the default for `weight_init`.

    The published results of SAC and TD3 use torch's own, smaller initial weights. With the larger
    ones that suit the other algorithms, SAC learns HalfCheetah more slowly.
    """
    is_off_policy = isinstance(kind, type) and issubclass(kind, OffPolicyAlgorithm)
    return "torch" if is_off_policy and isinstance(action_space, Box) else "he"


def rate_left_at_zero(algorithm: Algorithm, progress: float) -> str | None:
    """Names a rate that its schedule has brought to 0 by `progress`, which ends the learning."""
    if isinstance(algorithm, AgentGroups):
        names = (rate_left_at_zero(x, progress) for x in algorithms_by_group(algorithm).values())
        return next(filter(None, names), None)
    schedules = {
        f"the learning rate{group.name and f' of the {group.name}'}": group.settings.lr
        for group in algorithm.parameter_groups()
    }
    loss = getattr(algorithm, "loss", None)
    schedules["importance_ratio_clipping"] = getattr(loss, "importance_ratio_clipping", 1)
    for name, schedule in schedules.items() if progress else ():  # a warm-up may start from 0
        if callable(schedule) and schedule(progress) <= 0:
            return name
    return None


def has_schedule(algorithm: Algorithm, config: EngineSettings) -> bool:
    if isinstance(algorithm, AgentGroups):
        return any(has_schedule(each, config) for each in algorithms_by_group(algorithm).values())
    holders = [
        algorithm,
        bonus_of(algorithm),
        *(group.settings for group in algorithm.parameter_groups()),
    ]
    return any(map(follows_schedule, holders)) or (
        config.priority_replay and callable(config.priority_replay_beta)
    )


def _check_action_space(kind: object, space: Space[Any]) -> None:
    if not isinstance(kind, type) or not issubclass(kind, Algorithm):
        return
    if isinstance(space, kind.action_spaces):
        return
    kinds = {n: getattr(getattr(algorithms, n), "action_spaces", ()) for n in algorithms.__all__}
    del kinds["DistillationAlgorithm"]  # never suggest it, because it needs a teacher
    able = [name for name, each in kinds.items() if Space not in each and isinstance(space, each)]
    usable = " or ".join(usable.__name__ for usable in kind.action_spaces)
    remedy = (
        f"Use {' or '.join(able)}" if able else "No bundled algorithm can; wrap the environment"
    )
    raise InputError(f"{kind.__name__} takes {usable} actions, and cannot use {space}. {remedy}.")


@contextmanager
def as_bad_input(context: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if lack := re.search(_UNSET_IN_GIN, str(error), re.S):
            remedy = "Set it."
            if lack[1] in ("observation_space", "action_space"):
                remedy = f"The run supplies it if you write @{lack[2]} without parentheses."
            raise InputError(f"{lack[2]}.{lack[1]} has no default. {remedy}") from error
        raise InputError(f"{context}: {describe(error)}") from error
