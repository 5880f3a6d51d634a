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
    """An `EnvironmentRecipe` holds the checked arguments of `create_environment`.

    The recipe contains no environment. Each worker uses the recipe to create its own environments.
    """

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
    """Describes the environments of a run. The workers create them later from the result.

    The arguments from `agent_groups` on apply only to PettingZoo's environments.

    Args:
        env_name: a Gymnasium id. Write `module:Id` to import the module that registers the id.
        num_parallel_environments: the total number of environments (slots) over all workers.
        env_load_fn: a function that creates one environment. It is called as `env_load_fn(env_name,
            **env_kwargs)`, or as `env_load_fn(**env_kwargs)` when `env_name` is None. It returns a
            `gymnasium.Env`, or PettingZoo's `ParallelEnv` or `AECEnv`.
        env_kwargs: the keyword arguments with which each environment is created.
        wrappers: the wrappers to apply to each environment. The first one is innermost.
        reward_clip: if given, the algorithm learns from rewards that are clipped to `[-reward_clip,
            reward_clip]`.
        reward_scale: the factor by which rewards are multiplied for learning, after clipping.
        info_keys: the keys of each episode's last `info` whose means are reported as metrics.
        slots_per_process: the number of environments that each child process steps. With 0, the
            worker steps its environments itself.
        overlap: if True, a thread steps half of a worker's environments while the networks choose
            the actions for the other half.
        batched: if True, `env_load_fn` also receives `num_envs` and `device`, and creates one
            vector environment that takes and returns tensors. That environment must have
            Gymnasium's vector interface, or that of rsl_rl's `VecEnv`.
        action_mask: if True, the policy chooses only legal actions. The mask comes from the first
            of these that exists: the observation's key `action_mask`, the environment's method
            `action_masks()`, and `info["action_mask"]`.
        stagger_episodes: if True, each environment's first episode is shortened by a random part of
            the time limit, so that later episodes do not all end in the same step. Those first
            episodes are not reported.
        agent_groups: the groups of agents that each get a policy of their own, as in `{'hunters':
            ['wolf_0', 'wolf_1'], 'prey': 'sheep_*'}`. With None, all agents share one policy.
        global_state: if True, the environment's `state()` is added to each observation, under the
            key `'state'`. The bundled value networks read that key, and the policies do not.
        teams: the lists of agents that win or lose together, as in `[['north', 'south'], ['east',
            'west']]`. With None, each group is a team. If all agents share one policy, each agent
            is then a team of its own.
        opponent: a fixed player for all teams but the one that the policy plays. It is `'random'`,
            a `StoredPolicy`, or a function `opponent(agent, observation, info)` that returns an
            action.
        side: the name of an agent in the team that the policy plays against `opponent`. With None,
            the policy's team is drawn at random for each game.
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
            "create_environment.batched needs an env_load_fn, which must apply any wrappers "
            "itself. Give an env_load_fn, and leave out wrappers, slots_per_process and overlap."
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
    """Returns `recipe` with `opponent` and `side` replaced, where those are not None."""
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
    """Raises if the recipe of a single-agent environment has a setting for PettingZoo games."""
    for name in ("agent_groups", "global_state", "teams", "opponent"):
        if getattr(recipe, name) not in (None, False):
            raise InputError(
                f"create_environment.{name} is for PettingZoo's environments, and this one has a "
                "single agent. Leave it out."
            )
