"""Saves the state that an environment and its wrappers carry from one episode to the next.

That state is the environment's *memory*, such as a curriculum level or running statistics. A
resumed run loads all of it. Evaluation loads the part that affects observations.
"""

import copy
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from alf_ddp.common.attribute_changes import FOR_MODEL_FILE, AttributeTracker
from alf_ddp.common.plain_values import NotPlain, TooLarge, checksum, plain_copy, rebuilt
from alf_ddp.common.tensor_trees import split_state
from alf_ddp.environments.wrappers import Adapter, TransparentWrapper, is_library_code, layers
from alf_ddp.errors import InputError

_log = logging.getLogger(__name__)

State = dict[str, Any]  # by layer, and then by attribute

USE_OURS = "train with TrainerConfig.normalize_observations = True in place of that wrapper"

# The `plain_copy` budget for one attribute, which allows an array of 64 MB. Anything larger is
# assumed to be a data set, and is not saved.
_LARGEST = 2**18
_OWN_STATE, _ARGUMENTS = "state_dict()", "arguments()"  # no attribute has these names
# These attributes are not saved. They are Gymnasium's bookkeeping, and the random generator, which
# is seeded anew for each episode.
_SKIPPED = frozenset(
    {"_np_random", "_np_random_seed", "_saved_kwargs", "_cached_spec", "spec", "render_mode"}
)


def track_environment(layer: object) -> AttributeTracker:
    return AttributeTracker(layer, skipped=_SKIPPED, limit=_LARGEST)


def has_running_statistics(state: State) -> bool:
    """Returns whether a result of `for_evaluation` has `NormalizeObservation` statistics."""
    return any(path.partition(".")[0] == "obs_rms" for own in state.values() for path in own)


class EnvironmentMemory:
    """Saves and loads the state of each layer of a wrapped environment.

    A layer that has `state_dict` and `load_state_dict` saves itself. For any other layer, the state
    is the attributes that have changed since the first reset. The changes made by the first reset
    count as set-up and not as state, such as the port of a simulator that the reset starts. A
    resumed run repeats that reset.

    Args:
        arguments: by the id of each wrapper, the names of the keyword arguments that the recipe
            passed to it.

    Attributes:
        is_set_up: True once the first reset has been made.
        first_observations: by the id of each layer, the observation that it returned from that
            reset.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], arguments: Mapping[int, Collection[str]]
    ) -> None:
        self._env, self._arguments = env, arguments
        self._layers: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        has_users_code = not is_library_code(env)
        for layer in reversed(list(layers(env))):
            seen[name := type(layer).__name__] += 1
            if _may_remember(layer, has_users_code):
                self._layers[name if seen[name] == 1 else f"{name} {seen[name]}"] = layer
        self._saving = {key for key, layer in self._layers.items() if _saves_itself(layer)}
        self._trackers = {
            key: track_environment(x) for key, x in self._layers.items() if key not in self._saving
        }
        # Trackers for the wrappers that change observations; the first reset removes the other
        # wrappers. These trackers also count the changes made by the first reset, because what a
        # wrapper learns from its very first observation affects what the policy sees.
        self._observing = {
            key: track_environment(layer)
            for key, layer in self._layers.items()
            if isinstance(layer, gymnasium.Wrapper)
        }
        self._warned: set[str] = set()
        self.first_observations: dict[int, Any] = {}
        self.is_set_up = False

    @property
    def is_empty(self) -> bool:
        """Whether no layer can have a memory."""
        return not self._layers

    @property
    def lost(self) -> list[str]:
        """The attributes that `load` could not bring back."""
        return [f"{key}.{path}" for key, x in self._trackers.items() for path in sorted(x.lost)]

    def reset(self, seed: int) -> Any:
        """Resets the environment. The first reset finds which wrappers change observations."""
        if self.is_set_up or self.is_empty:
            return self._env.reset(seed=seed)
        with self._noting_observations():
            result = self._env.reset(seed=seed)
        self._observing = {
            key: tracker
            for key, tracker in self._observing.items()
            if self._changes_observations(self._layers[key])
        }
        for tracker in self._trackers.values():
            tracker.restart()
        self.is_set_up = True
        return result

    # Saving and loading for a resumed run.

    def snapshot(self) -> dict[str, Any]:
        """Returns a quick copy of the state, without large attributes, to pass to `state_dict`."""
        if not self.is_set_up:
            return {}
        snapshots = {key: tracker.snapshot() for key, tracker in self._trackers.items()}
        return snapshots | self._own_states()

    def state_dict(self, snapshot: Mapping[str, Any] | None = None) -> State:
        """Returns the state at the time of `snapshot`, or without one, the whole current state."""
        if snapshot is None:
            state = {key: x.changes() for key, x in self._trackers.items()} | self._own_states()
        else:
            state = {
                key: own if key in self._saving else self._trackers[key].changes(own)
                for key, own in snapshot.items()
            }
        return {key: own for key, own in state.items() if own}

    def large_part(self, state: State) -> dict[str, list[str]]:
        """Lists, by layer, the attributes in `state` that are too large for snapshots."""
        part = {
            key: sorted(x.large & state.get(key, {}).keys()) for key, x in self._trackers.items()
        }
        return {key: paths for key, paths in part.items() if paths}

    def load(self, state: State) -> None:
        for key, own in state.items():
            if key in self._saving and "state_dict" in own:
                self._layers[key].load_state_dict(copy.deepcopy(own["state_dict"]))
            elif key in self._trackers:
                self._trackers[key].load(own)

    def forget(self) -> None:
        """Resets the small attributes to the values that they had after the first reset."""
        for tracker in self._trackers.values():
            tracker.forget()

    def _own_states(self) -> State:
        return {
            key: {"state_dict": copy.deepcopy(self._layers[key].state_dict())}
            for key in sorted(self._saving)
        }

    # Passing the state of wrappers from training to evaluation, or to another run.

    def for_evaluation(self) -> State:
        """Returns the state of the wrappers that change observations, which evaluation needs."""
        state = {}
        for key, tracker in self._observing.items() if self.is_set_up else ():
            layer, own = self._layers[key], tracker.changes(budget=FOR_MODEL_FILE)
            if key in self._saving:
                with suppress(NotPlain, TooLarge):
                    own = {_OWN_STATE: plain_copy(layer.state_dict(), 4 * FOR_MODEL_FILE)}
            for path in tracker.drop_too_large(own):
                if (name := f"{key}.{path}") not in self._warned:
                    self._warned.add(name)
                    _log.warning("Evaluation starts without %s, which is over 4 MB.", name)
            if own and (arguments := self._arguments.get(id(layer))):
                own[_ARGUMENTS] = sorted(arguments)
            if own or isinstance(layer, NormalizeObservation):
                state[key] = own
        return state

    def take_over(self, state: State) -> None:
        """Loads the wrappers' state that `for_evaluation` returned in a training run.

        If this recipe passes a wrapper an argument that the training's recipe did not pass, the
        attribute of that name keeps its new value.
        """
        if has_running_statistics({k: x for k, x in state.items() if k not in self._layers}):
            raise InputError(
                "The policy was trained behind NormalizeObservation, which this environment lacks. "
                f"Add it, or {USE_OURS}."
            )
        normalizing = self._normalizing()
        if not all(state.get(key) for key, x in normalizing.items() if x.update_running_mean):
            raise InputError(
                "The run holds no statistics for this environment's NormalizeObservation, which "
                "would show the policy observations on another scale than in training. Leave the "
                "wrapper out. If the run did have it, train that run for one more iteration, which "
                f"stores them; or {USE_OURS}."
            )
        for key, own in state.items():
            layer = self._layers.get(key)
            if key in normalizing and not normalizing[key].update_running_mean:
                continue  # the user has frozen this wrapper with statistics of their own
            if _OWN_STATE in own:
                self.load(
                    {key: {"state_dict": rebuilt(own[_OWN_STATE])}} if key in self._saving else {}
                )
            elif tracker := self._trackers.get(key) or self._observing.get(key):
                new = set(self._arguments.get(id(layer), ())) - set(own.get(_ARGUMENTS, ()))
                kept = {_ARGUMENTS, "_update_running_mean", *new, *(f"_{name}" for name in new)}
                tracker.load({path: x for path, x in own.items() if path not in kept})

    def freeze_statistics(self) -> None:
        for wrapper in self._normalizing().values():
            wrapper.update_running_mean = False

    def _normalizing(self) -> dict[str, Any]:
        return {key: x for key, x in self._layers.items() if isinstance(x, NormalizeObservation)}

    @contextmanager
    def _noting_observations(self) -> Iterator[None]:
        def noted(layer: Any, reset: Any, *args: Any, **kwargs: Any) -> Any:
            # Gymnasium's checker inspects the signature of `reset`, and needs the name `kwargs`.
            result = reset(*args, **kwargs)
            if isinstance(result, tuple) and result:
                self.first_observations[id(layer)] = copy.deepcopy(result[0])
            return result

        probed = [x for x in layers(self._env) if hasattr(x, "reset") and "reset" not in vars(x)]
        for layer in probed:
            vars(layer)["reset"] = partial(noted, layer, layer.reset)
        try:
            yield
        finally:
            for layer in probed:
                del vars(layer)["reset"]

    def _changes_observations(self, wrapper: Any) -> bool:
        if isinstance(wrapper, gymnasium.ObservationWrapper):
            return True
        outer, inner = (self.first_observations.get(id(x)) for x in (wrapper, wrapper.env))
        try:
            return checksum(plain_copy(outer)) != checksum(plain_copy(inner))
        except NotPlain:
            return True


def _saves_itself(layer: Any) -> bool:
    """Returns whether `layer` has `state_dict` methods whose result a checkpoint can store."""
    if not (hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")):
        return False
    try:
        split_state(layer.state_dict())
    except Exception:
        return False
    return True


def _may_remember(layer: object, has_users_code: bool) -> bool:
    if isinstance(layer, NormalizeObservation | NormalizeReward):
        return True
    if isinstance(layer, Adapter) or type(layer).__module__.startswith("pettingzoo.utils."):
        return False
    if not isinstance(layer, gymnasium.Wrapper):
        return has_users_code  # a wrapper of the user's may change even Gymnasium's environment
    is_ours = isinstance(layer, TransparentWrapper)
    return not (is_ours or type(layer).__module__.startswith(("gymnasium.", "alf_ddp.")))
