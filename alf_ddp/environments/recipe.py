"""Describes a run's environments, so that each worker can open its own slots."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from alf_ddp.common.validation import (
    Constructor,
    CountOrZero,
    Positive,
    check_arguments,
    check_constructor,
)
from alf_ddp.environments.action_masks import WithMask
from alf_ddp.environments.agents.adapter import GameAdapter
from alf_ddp.environments.agents.games import is_pettingzoo, unshare_spaces
from alf_ddp.environments.agents.opponents import MakePlayer, check_opponent, player_maker
from alf_ddp.environments.agents.roster import Names, Roster, check_settings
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
    agent_groups: Mapping[str, Names] | None = None
    global_state: bool = False
    teams: Sequence[Names] | None = None
    opponent: Any = None
    side: str | None = None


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
    agent_groups: Mapping[str, Names] | None = None,
    global_state: bool = False,
    teams: Sequence[Names] | None = None,
    opponent: Any = None,
    side: str | None = None,
) -> EnvironmentRecipe:
    """Describes the environments of a run.

    Args:
        env_name: a Gymnasium id, or `module:Id` to import the module that registers it.
        num_parallel_environments: the number of slots, over all workers.
        env_load_fn: makes one environment: `env_load_fn(env_name, **env_kwargs)`, or
            `env_load_fn(**env_kwargs)` when `env_name` is None. It returns a `gymnasium.Env`, or
            PettingZoo's `ParallelEnv` or `AECEnv`.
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
        agent_groups: gives each group of agents a policy of its own, as in
            `{'hunters': ['wolf_0', 'wolf_1'], 'prey': 'sheep_*'}`. With None, all share one.
        global_state: add the environment's `state()` to each observation, under the key `'state'`.
            The bundled value networks read it, and the policies do not.
        teams: the agents that win or lose together, as in `[['north', 'south'], ['east', 'west']]`.
            With None, each group is a team, or each agent if they all share one policy.
        opponent: the policy plays one team, and this plays the others. It is `'random'`, a function
            `opponent(agent, observation, info)` that returns an action, or a `StoredPolicy`.
        side: with an `opponent`, an agent of the policy's team. With None, each game draws a team.

    The settings from `agent_groups` on are for PettingZoo's environments.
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
    check_settings(agent_groups, teams)
    check_opponent(opponent, side)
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
        agent_groups=agent_groups,
        global_state=global_state,
        teams=teams,
        opponent=opponent,
        side=side,
    )


def with_opponent(recipe: EnvironmentRecipe, opponent: Any, side: str | None) -> EnvironmentRecipe:
    """`recipe`, with each of the two that is not None."""
    opponent = recipe.opponent if opponent is None else opponent
    side = recipe.side if side is None else side
    check_opponent(opponent, side)
    return replace(recipe, opponent=opponent, side=side)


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
        refuse_settings_of_games(recipe)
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
    # A stored opponent is loaded once for all slots.
    make_player = cache(lambda: player_maker(recipe.opponent))

    def make_env() -> Env:
        name = () if recipe.env_name is None else (recipe.env_name,)
        env = (recipe.env_load_fn or load_gymnasium)(*name, **recipe.env_kwargs)
        if is_pettingzoo(env):
            return _as_game(env, recipe, make_player, is_training=evaluation is None)
        refuse_settings_of_games(recipe)
        return as_gymnasium(env)

    return GymnasiumSlots(
        make_env=make_env,
        wrappers=(*recipe.wrappers, _with_mask) if recipe.action_mask else recipe.wrappers,
        info_keys=recipe.info_keys,
        seed=seed,
        total_slots=recipe.num_parallel_environments,
        evaluation=evaluation,
        overlap=recipe.overlap,
        slots=slots,
        staggers=recipe.stagger_episodes and evaluation is None,
    )


def _with_mask(env: Env) -> Env:
    """A game's adapter reads the masks of its agents by itself."""
    return env if isinstance(env.unwrapped, GameAdapter) else WithMask(env)


def _as_game(
    env: Any, recipe: EnvironmentRecipe, make_player: Callable[[], MakePlayer], is_training: bool
) -> GameAdapter:
    # Evaluation puts wrappers of its own around the adapter.
    if is_training and recipe.wrappers:
        raise InputError(
            "create_environment.wrappers is for Gymnasium's environments. Leave it out, and wrap a "
            "PettingZoo environment in the function that you give as env_load_fn."
        )
    for name in ("overlap", "stagger_episodes"):
        if getattr(recipe, name):
            raise InputError(
                f"create_environment.{name} does not apply to several agents. Set it to False."
            )
    unshare_spaces(env)
    roster = Roster(
        env=env,
        agent_groups=recipe.agent_groups,
        teams=recipe.teams,
        global_state=recipe.global_state,
        action_mask=recipe.action_mask,
    )
    return GameAdapter(
        env=env,
        roster=roster,
        reads_state=recipe.global_state,
        player=None if recipe.opponent is None else make_player()(roster),
        side=recipe.side,
    )


def refuse_settings_of_games(recipe: EnvironmentRecipe) -> None:
    """For an environment with one agent."""
    for name in ("agent_groups", "global_state", "teams", "opponent"):
        if getattr(recipe, name) not in (None, False):
            raise InputError(
                f"create_environment.{name} is for PettingZoo's environments, and this one has a "
                "single agent. Leave it out."
            )
