"""Wrappers that Gymnasium lacks, and functions that walk the layers of a wrapped environment."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
from gymnasium import spaces

from alf_ddp.errors import InputError


class Adapter(gymnasium.Env[Any, Any]):
    """The base of classes that present another kind of environment as a Gymnasium environment.

    Attributes:
        inner_layers: the adapted environment's wrappers, outermost first, and then that environment
            itself.
        companions: other objects whose attributes are part of the slot's state, such as an
            opponent.
        reported_keys: the keys of an episode's last `info` that are reported even if
            `create_environment.info_keys` does not list them.
    """

    inner_layers: Sequence[Any] = ()
    companions: Sequence[Any] = ()
    reported_keys: Sequence[str] = ()


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outermost in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)
    elif isinstance(env, Adapter):
        yield from env.companions
        yield from env.inner_layers


def find_layer(env: Any, method: str) -> Any:
    """The outermost layer that has the method; None if none has."""
    own = (layer for layer in layers(env) if not isinstance(layer, TransparentWrapper))
    return next((layer for layer in own if callable(getattr(layer, method, None))), None)


def find_method(env: Any, name: str) -> Any:
    """Returns the method `name` of the outermost layer that has it, or None."""
    layer = find_layer(env, name)
    return None if layer is None else getattr(layer, name)


def is_library_code(env: Any) -> bool:
    """Returns whether every layer comes from Gymnasium or alf_ddp, and holds no function to call.

    Such an environment draws random numbers only from its `np_random`, and has no memory of earlier
    episodes.
    """
    return all(
        type(layer).__module__.startswith(("gymnasium.", "alf_ddp."))
        and not any(map(callable, vars(layer).values()))
        for layer in layers(env)
    )


class TransparentWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The base of the wrappers that the library inserts beneath the user's wrappers.

    The user's wrappers must not notice the extra layer, so attribute access passes through it. A
    user's wrapper that reads or sets `self.env.level` still reaches the environment beneath.

    Args:
        own: the wrapper's own attributes, under names that no environment is likely to have.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], **own: Any) -> None:
        vars(self).update(vars(gymnasium.Wrapper(env)), **own)

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # `copy` asks for these before `env` is set
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.env, name, value)


class KeepObservations(gymnasium.ObservationWrapper[Any, Any, Any]):
    """This wrapper keeps only some entries of a vector observation, as to hide velocities.

    Args:
        env: an environment whose observation space is a one-dimensional `Box`.
        indices: the positions of the entries to keep, counted from 0.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], indices: Sequence[int] = ()) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, spaces.Box) or len(space.shape) != 1:
            raise InputError(f"KeepObservations needs a vector, not {space}. Leave it out.")
        if not (
            isinstance(indices, list | tuple)
            and indices
            and all(type(index) is int and 0 <= index < space.shape[0] for index in indices)
        ):
            raise InputError(
                f"KeepObservations.indices is {indices!r}; it must list entries of the "
                f"observation, from 0 to {space.shape[0] - 1}."
            )
        self._indices = list(indices)
        self.observation_space = spaces.Box(
            space.low[self._indices], space.high[self._indices], dtype=space.dtype.type
        )

    def observation(self, observation: Any) -> Any:
        return observation[self._indices]
