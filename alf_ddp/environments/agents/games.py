"""Puts PettingZoo's parallel interface and its turn-based interface behind one common interface."""

import copy
import sys
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from gymnasium import Space

from alf_ddp.environments.backends.generators import unshared
from alf_ddp.environments.checks.boundary import Misfit, clean_flag, clean_reward, shown
from alf_ddp.errors import InputError

Agent = Hashable  # an entry of the environment's `possible_agents`


class Events(NamedTuple):
    """The result of a reset or a move.

    Attributes:
        acting: the agents that must move next. If there are none, the game is over.
        ended: the agents that have left the game, with True for terminated and False for truncated.
        rewards: by agent, the reward received since the agent last appeared in `rewards`.
        observations, infos: by agent. Every acting agent has an observation. An agent that has
            ended may have no entries.
        state: the environment's `state()` if the run uses the global state, and otherwise None.
    """

    acting: list[Agent]
    ended: dict[Agent, bool]
    rewards: dict[Agent, float]
    observations: Mapping[Agent, Any]
    infos: Mapping[Agent, Any]
    state: Any


class ParallelGame:
    """A `ParallelEnv`, in which all living agents move at once."""

    def __init__(self, env: Any, reads_state: bool) -> None:
        self._env, self._reads_state = env, reads_state
        self._agents = list(env.possible_agents)
        self._state: Any = None

    def reset(self, seed: int | None) -> Events:
        result = self._env.reset(seed=seed)
        if not _are_dicts(result, count=2):
            raise InputError(
                "A ParallelEnv's reset must return `observations, infos`, each a dict by agent."
            )
        return self._events(result[0], ended={}, rewards={}, infos=result[1])

    def step(self, actions: dict[Agent, Any]) -> Events:
        moved, idle = list(actions), [x for x in self._env.agents if x not in actions]
        try:
            result = self._env.step(actions)
        except KeyError as error:
            if not (error.args and error.args[0] in idle):
                raise
            raise InputError(
                f"The agent {error.args[0]!r} has left the game, and so has no action, but it is "
                "still in env.agents. Remove it from that list in the step that ends it."
            ) from error
        if not _are_dicts(result, count=5):
            raise InputError(
                "A ParallelEnv's step must return `observations, rewards, terminations, "
                "truncations, infos`, each a dict by agent."
            )
        observations, rewards, terminations, truncations, infos = result
        ended, living = {}, self._env.agents
        for agent in self._agents:
            is_terminated = clean_flag("a termination", terminations.get(agent))
            if is_terminated or clean_flag("a truncation", truncations.get(agent)):
                ended[agent] = is_terminated
            elif agent in moved and agent not in living:  # it was removed without a flag
                ended[agent] = True
        # Some environments keep listing agents that have left, and some keep paying them their
        # team's reward. Such rewards are dropped.
        present = [x for x in self._agents if x in moved or (x in living and x not in ended)]
        rewards = {agent: clean_reward(rewards.get(agent, 0)) for agent in present}
        return self._events(observations, ended, rewards, infos)

    def _events(
        self, observations: Any, ended: dict[Agent, bool], rewards: dict[Agent, float], infos: Any
    ) -> Events:
        living = self._env.agents
        for agent in living:
            _require_known(agent, self._agents)
        # The order is that of `possible_agents`, whatever order the environment's dicts have.
        acting = [agent for agent in self._agents if agent in living and agent not in ended]
        if self._reads_state:
            try:
                self._state = copy.deepcopy(self._env.state())
            # `state()` may fail once no agent is left. The previous state is then used instead.
            except Exception:
                if acting or not ended:
                    raise
        return Events(acting, ended, rewards, observations, infos, self._state)


class TurnBasedGame:
    """An `AECEnv`, in which one agent moves at a time."""

    def __init__(self, env: Any, reads_state: bool) -> None:
        self._env, self._reads_state = env, reads_state
        self._agents = list(env.possible_agents)

    def reset(self, seed: int | None) -> Events:
        self._env.reset(seed=seed)
        return self._up_to_next_turn()

    def step(self, actions: dict[Agent, Any]) -> Events:
        (action,) = actions.values()
        self._env.step(action)
        return self._up_to_next_turn()

    def _up_to_next_turn(self) -> Events:
        """Advances the game until an agent must choose an action, or until no agent is left.

        PettingZoo gives an agent that has left one more turn, to show its last reward and
        observation. This method takes those turns with `step(None)`.
        """
        env, acting = self._env, list[Agent]()
        state = env.state() if self._reads_state else None
        ended, rewards, observations, infos = {}, {}, {}, {}
        while env.agents and not acting:
            _require_known(agent := env.agent_selection, self._agents)
            if agent in ended:
                raise InputError(
                    f"The agent {agent!r} has left the game, and stays in env.agents after "
                    "step(None). In that step, call self._was_dead_step(action)."
                )
            observations[agent], reward, terminated, truncated, infos[agent] = env.last()
            rewards[agent] = clean_reward(reward)
            is_terminated = clean_flag("a termination", terminated)
            if is_terminated or clean_flag("a truncation", truncated):
                ended[agent] = is_terminated
                # The environment may write the next agent's observation into the same array.
                observations[agent] = copy.deepcopy(observations[agent])
                env.step(None)
            else:
                acting.append(agent)
        return Events(acting, ended, rewards, observations, infos, state)


def is_pettingzoo(env: object) -> bool:
    module = sys.modules.get("pettingzoo")
    return module is not None and isinstance(env, module.ParallelEnv | module.AECEnv)


def open_game(env: Any, reads_state: bool) -> ParallelGame | TurnBasedGame:
    is_parallel = isinstance(env, sys.modules["pettingzoo"].ParallelEnv)
    return (ParallelGame if is_parallel else TurnBasedGame)(env, reads_state)


def inner_layers(env: Any) -> list[Any]:
    """PettingZoo's wrappers from the outermost in, and then the environment itself."""
    inner = next(filter(is_pettingzoo, map(vars(env).get, ("env", "aec_env"))), None)
    return [env] if inner is None else [env, *inner_layers(inner)]


def unshare_spaces(env: Any) -> None:
    """Gives each layer its own copy of any dict of spaces, such as `action_spaces`.

    Such a dict is often a class attribute. All slots would then draw from the same generators.
    """
    for layer in inner_layers(env):
        attributes: dict[str, Any] = {}
        for holder in (*reversed(type(layer).__mro__), layer):
            attributes |= vars(holder)
        for name, value in attributes.items():
            parts = list(value.values()) if type(value) is dict else []
            if parts and all(isinstance(part, Space) for part in parts):
                vars(layer)[name] = {key: unshared(space) for key, space in value.items()}


def _are_dicts(result: Any, count: int) -> bool:
    is_sequence = isinstance(result, tuple | list) and len(result) == count
    return is_sequence and all(isinstance(part, Mapping) for part in result)


def _require_known(agent: Agent, possible_agents: list[Agent]) -> None:
    if agent not in possible_agents:
        raise Misfit(f"the agent {shown(agent)} is not among the possible_agents")
