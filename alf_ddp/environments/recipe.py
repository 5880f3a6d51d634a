"""Describes a run's environments, so that each worker can open its own slots."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from alf_ddp.common.validation import (
    Constructor,
    CountOrZero,
    Positive,
    check_arguments,
    check_constructor,
)
from alf_ddp.environments.action_masks import WithMask
from alf_ddp.environments.backends.atari import AtariSlots, is_atari
from alf_ddp.environments.backends.gymnasium_slots import GymnasiumSlots
from alf_ddp.environments.backends.interface import Slots
from alf_ddp.environments.backends.memory import State
from alf_ddp.environments.backends.subprocess_slots import SubprocessSlots
from alf_ddp.environments.loaders import Env, as_gymnasium, find_spec, load_gymnasium
from alf_ddp.errors import InputError, check_integer


@dataclass(frozen=True)
class EnvironmentRecipe:
    """What `create_environment` returns: its arguments, checked. No environment exists yet."""

    env_name: str | None
    num_parallel_environments: int
    env_load_fn: Callable[..., Any] | None
    env_kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Env], Env]]
    reward_clip: float | None
    reward_scale: float
    info_keys: Sequence[str]
    slots_per_process: int
    overlap: bool = False
    batched: bool = False
    action_mask: bool = False
    stagger_episodes: bool = False


def create_environment(
    env_name: str | None = None,
    num_parallel_environments: int = 16,
    env_load_fn: Constructor | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Callable[[Env], Env]] = (),
    reward_clip: Positive | None = None,
    reward_scale: Positive = 1.0,
    info_keys: Sequence[str] = (),
    slots_per_process: CountOrZero = 0,
    overlap: bool = False,
    batched: bool = False,
    action_mask: bool = False,
    stagger_episodes: bool = False,
) -> EnvironmentRecipe:
    """Describes the environments of a run.

    Args:
        env_name: a Gymnasium id, or `module:Id` to import the module that registers it.
        num_parallel_environments: the number of slots, over all workers.
        env_load_fn: makes one environment: `env_load_fn(env_name, **env_kwargs)`, or
            `env_load_fn(**env_kwargs)` when `env_name` is None.
        env_kwargs: arguments of the environment.
        wrappers: applied to each environment, the first one innermost.
        reward_clip: learn from rewards clipped to `[-reward_clip, reward_clip]`.
        reward_scale: learn from rewards multiplied by this, after clipping.
        info_keys: keys of each episode's last `info` whose means are reported.
        slots_per_process: step the slots in child processes, this many in each; 0 for none.
        overlap: step half of a worker's slots in a thread while the networks act for the others.
        batched: `env_load_fn` also gets `num_envs` and `device`, and makes one vector environment
            that takes and returns tensors. It has Gymnasium's interface, or rsl_rl's `VecEnv`.
        action_mask: choose only legal actions, as told by the observation's key `action_mask`, else
            the method `action_masks()`, else `info["action_mask"]`.
        stagger_episodes: cut each slot's first episode short by a random part of the time limit, so
            that later episodes do not all end in the same step. First episodes are not reported.
    """
    if env_name is None and env_load_fn is None:
        raise InputError("No environment is chosen. Set create_environment.env_name.")
    if not isinstance(env_name, str | None):
        raise InputError(f"create_environment.env_name is {env_name!r}; it must be a quoted id.")
    name, most = "create_environment.num_parallel_environments", 10**7 if batched else 10**5
    check_integer(name, num_parallel_environments, 1, most)
    check_arguments("create_environment", create_environment, locals())
    if not isinstance(env_kwargs, Mapping | None):
        raise InputError(f"create_environment.env_kwargs is {env_kwargs!r}; it must be a dict.")
    for name, values in (("wrappers", wrappers), ("info_keys", info_keys)):
        if not isinstance(values, list | tuple):
            raise InputError(f"create_environment.{name} is {values!r}; it must be a list.")
    for wrapper in wrappers:
        check_constructor("An entry of create_environment.wrappers", wrapper)
    if batched and (env_load_fn is None or wrappers or slots_per_process or overlap):
        raise InputError(
            "create_environment.batched needs an env_load_fn, which does any wrapping. Give one, "
            "and leave out wrappers, slots_per_process and overlap."
        )
    return EnvironmentRecipe(
        env_name=env_name,
        num_parallel_environments=num_parallel_environments,
        env_load_fn=env_load_fn,
        env_kwargs=dict(env_kwargs or {}),
        wrappers=tuple(wrappers),
        reward_clip=reward_clip,
        reward_scale=reward_scale,
        info_keys=tuple(info_keys),
        slots_per_process=slots_per_process,
        overlap=overlap,
        batched=batched,
        action_mask=action_mask,
        stagger_episodes=stagger_episodes,
    )


def is_native_atari(recipe: EnvironmentRecipe) -> bool:
    return recipe.env_load_fn is None and is_atari(find_spec(recipe.env_name or ""))


def open_slots(
    recipe: EnvironmentRecipe,
    seed: int,
    slots: range,
    evaluation: State | None = None,
) -> Slots:
    """Opens the back end that fits the recipe.

    Args:
        evaluation: None in training; else `Environment.wrapper_state` of the training.
    """
    if is_native_atari(recipe):
        for name in (
            "wrappers",
            "info_keys",
            "slots_per_process",
            "action_mask",
            "stagger_episodes",
        ):
            if getattr(recipe, name):
                raise InputError(
                    f"create_environment.{name} does not apply to Atari's native environment. "
                    "Leave it out, or set create_environment.env_load_fn = @load_gymnasium "
                    "and preprocess the frames with wrappers."
                )
        spec = find_spec(recipe.env_name or "")
        return AtariSlots(spec, recipe.env_kwargs, seed, slots, in_background=recipe.overlap)

    open_here = partial(open_gymnasium_slots, recipe, seed, evaluation)
    if recipe.slots_per_process:
        return SubprocessSlots(open_here, slots, recipe.slots_per_process)
    return open_here(slots)


def open_gymnasium_slots(
    recipe: EnvironmentRecipe, seed: int, evaluation: State | None, slots: range
) -> GymnasiumSlots:
    def make_env() -> Env:
        name = () if recipe.env_name is None else (recipe.env_name,)
        return as_gymnasium((recipe.env_load_fn or load_gymnasium)(*name, **recipe.env_kwargs))

    return GymnasiumSlots(
        make_env=make_env,
        wrappers=(*recipe.wrappers, WithMask) if recipe.action_mask else recipe.wrappers,
        info_keys=recipe.info_keys,
        seed=seed,
        total_slots=recipe.num_parallel_environments,
        evaluation=evaluation,
        overlap=recipe.overlap,
        slots=slots,
        staggers=recipe.stagger_episodes and evaluation is None,
    )
