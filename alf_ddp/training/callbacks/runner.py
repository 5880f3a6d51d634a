"""Calls the callbacks on every worker, and gives them their view of the run."""

import logging
import re
import traceback
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from alf_ddp.algorithms import Algorithm
from alf_ddp.common.attribute_changes import AttributeTracker, warn_of_lost
from alf_ddp.common.randomness import global_generators_kept, seed_global_generators
from alf_ddp.common.tensor_trees import split_state
from alf_ddp.common.torch_internals import tree_map_only
from alf_ddp.distributed.collectives import all_gather, patiently, rank
from alf_ddp.distributed.stop_vote import StopVote
from alf_ddp.engine.engine import Engine
from alf_ddp.errors import CallbackError, InputError, TrainingError, check_number, describe
from alf_ddp.training.callbacks.callback import HOOKS, Callback, Metrics, overrides
from alf_ddp.training.config import TrainerConfig
from alf_ddp.training.config_file import sketch
from alf_ddp.training.reporting.evaluation import Evaluator
from alf_ddp.training.reporting.reporter import Reporter
from alf_ddp.training.reporting.video import record_episode

_log = logging.getLogger(__name__)

_TRAINERS_METRICS = re.compile(
    "iteration|env_steps|seconds|steps_per_second|episodes|updates|average_return|"
    "wrapped_return|reward_clip_fraction|average_episode_length|"
    "(loss|gradient_norm|learning_rate)(/.*)?|(eval|info|groups)/.*"
)


class Run:
    """The view of the run that a callback receives.

    Everything except `is_chief` has the same value on every worker.

    Attributes:
        iteration: the number of iterations that are done.
        is_finished: whether the run ends with this iteration, because it has reached its limit or
            because a call of `stop` has reached all workers.
        has_new_task: whether the run was resumed with a changed environment, or with changed
            evaluation settings. Earlier scores then cannot be compared with new ones.
        is_chief: True on exactly one worker, which is the one that should write files.
        root_dir: the run folder.
        config: the run's `TrainerConfig`.
        seed: the run's random seed.
    """

    def __init__(
        self,
        root_dir: Path,
        config: TrainerConfig,
        engine: Engine,
        reporter: Reporter,
        evaluator: Evaluator,
        runner: "CallbackRunner",
    ) -> None:
        self.root_dir, self.config, self.seed = root_dir, config, evaluator.seed
        self.iteration, self.is_finished, self.is_chief = reporter.iteration, False, rank() == 0
        self._engine, self._reporter, self._runner = engine, reporter, runner
        self._recipe = evaluator.recipe
        self.has_new_task = False

    @property
    def env_steps(self) -> int:
        return self._engine.environment.env_steps

    @property
    def seconds(self) -> float:
        """The training time, including that before any resume. It updates about once a second."""
        return self._reporter.seconds

    @property
    def num_recent_episodes(self) -> int:
        """The number of episodes in the last summary's `average_return`, which is at most 100."""
        return self._reporter.num_recent_episodes

    @property
    def algorithm(self) -> Algorithm:
        return self._engine.algorithm

    def stop(self) -> None:
        """Ends the run after this iteration, and marks it as finished.

        It is enough for one worker to call this method.
        """
        self._runner.ask_to_stop()

    def call_environments(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls the method `name` on every training environment, or on one of its wrappers.

        All workers must make the same call. A resumed run repeats each earlier call, at the same
        point at which it was first made.

        Returns:
            The results of all slots, in the order of the slots.
        """
        if not isinstance(name, str) or name in ("reset", "step", "close"):
            raise InputError(
                f"call_environments cannot call {name!r}. Name a method of your own, in quotes."
            )
        # Convert NumPy scalars now, so that the call has the same arguments when a resumed run
        # repeats it from a checkpoint.
        args, kwargs = tree_map_only(np.generic, np.generic.item, (args, kwargs))
        split_state({f"the arguments of {name}": [args, kwargs]})
        with self._runner.together(sketch([name, args, kwargs])):
            mine = self._engine.environment.call(name, args, kwargs)
        return [each for part in all_gather(mine, f"the results of {name}") for each in part]

    def summarize(self, name: str, value: float) -> None:
        """Reports `value` for the metric `name`.

        The next summary shows the mean of such values. All workers must pass the same value.
        """
        if not isinstance(name, str):
            raise InputError(f"summarize takes a metric's name first, in quotes, and got {name!r}.")
        if _TRAINERS_METRICS.fullmatch(name):
            raise InputError(f"The run has a metric {name!r}. Give yours another name.")
        check_number(f"The value of the metric {name}", value, -np.inf)
        self._engine.summaries.add(name, value)

    def record_video(self, path: str | Path) -> None:
        """Records the first episode of an evaluation as a video.

        `path` must end in .mp4, .webm or .gif. On workers other than the chief, this method does
        nothing.
        """
        if self.is_chief:
            setting = self._recipe, self._engine.environment.wrapper_state(), self.seed
            record_episode(self.algorithm, *setting, True, Path(path))


class CallbackRunner:
    """Calls the callbacks. Every worker has a runner, and calls it at the same points.

    Args:
        own: the trainer's own callbacks. They run first, and synchronize the workers by themselves.
        heartbeats: a second process group, on which workers wait for a slow callback. The callback
            itself may use the main group meanwhile.
    """

    def __init__(
        self,
        own: Sequence[Callback],
        users: Sequence[Callback],
        vote: StopVote,
        heartbeats: Any,
    ) -> None:
        self._own, self._users = list(own), list(users)
        self._open = [*own, *users]
        self._vote, self._heartbeats = vote, heartbeats
        self._with_hook = {
            hook: [(n, each) for n, each in enumerate(users, 1) if overrides(each, hook)]
            for hook in HOOKS
        }
        self._calling = 0  # the number of a user's callback, from 1
        self._patience: ExitStack | None = None
        self._warned: set[str] = set()
        self.users_state = UsersState(users)

    @property
    def stopped_by(self) -> str | None:
        """The class of a callback that has asked to stop, as of the last vote or slow hook."""
        return type(self._users[self._vote.wish - 1]).__name__ if self._vote.wish else None

    def ask_to_stop(self) -> None:
        self._vote.wish = self._calling

    def has_users(self, hook: str) -> bool:
        """Whether a callback of the user's has that hook."""
        return bool(self._with_hook[hook])

    def call(self, hook: str, run: Run, *metrics: Metrics) -> None:
        for each in self._own:
            getattr(each, hook)(run, *metrics)
        # The stop vote follows this hook, and another collective in each iteration would cost too
        # much.
        if hook == "on_iteration":
            self._call_users(hook, run)
        elif self._with_hook[hook]:
            with ExitStack() as self._patience:
                self._begin_patience()
                self._call_users(hook, run, *metrics)
            self._patience = None
            self._vote.meet(0, f"the callbacks' {hook}")

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """A block that all workers must enter with the same `call`."""
        if self._patience:
            self._patience.close()
        if not self._vote.meet(1 + zlib.crc32(ascii(call).encode()), "call_environments"):
            raise InputError(
                f"{type(self._users[self._calling - 1]).__name__} uses call_environments on some "
                "workers only, or with other arguments on each. Call it outside `if run.is_chief`, "
                "and decide by the run's metrics."
            )
        if self._patience:
            self._begin_patience()
        yield

    def state_dict(self) -> dict[str, Any]:
        return {"own": _states_of(self._own)} | self.users_state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _load_states(self._own, state.get("own", {}))
        self.users_state.load_state_dict(state)
        if rank() == 0:
            warn_of_lost(self.users_state.lost, remedy="state_dict and load_state_dict")

    def close_together(self) -> None:
        """Closes the callbacks, and waits until all workers have done so.

        If one worker exited first with a signal's status, the launcher would kill the others.
        """
        if any(overrides(each, "close") for each in self._users):
            with patiently("the callbacks to close", group=self._heartbeats):
                self.close()

    def close(self) -> None:
        still_open, self._open = self._open, []
        for each in still_open:
            try:
                each.close()
            except Exception as error:  # it must not hide the error that has ended the run
                _log.warning("%s.close failed: %s", type(each).__name__, describe(error))

    def _begin_patience(self) -> None:
        assert self._patience is not None
        self._patience.enter_context(patiently("the callbacks", group=self._heartbeats))

    def _call_users(self, hook: str, run: Run, *metrics: Metrics) -> None:
        if not self._with_hook[hook]:
            return
        # What they draw is then the same on every worker, and leaves the training's draws alone.
        with global_generators_kept():
            seed_global_generators(run.seed, hook, run.iteration, gpus=False)
            for number, callback in self._with_hook[hook]:
                self._calling = number
                if _call(callback, hook, run, *map(dict, metrics)) is False and run.is_chief:
                    self._warn_of_false(f"{type(callback).__name__}.{hook}")

    def _warn_of_false(self, method: str) -> None:
        if method not in self._warned:  # in Stable-Baselines3, returning False stops training
            self._warned.add(method)
            _log.warning("%s returns False, which does nothing. To stop, call run.stop().", method)


class UsersState:
    """The state of the user's callbacks: each one's `state_dict`, or its changed attributes."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._trackers = {
            key: AttributeTracker(each)
            for key, each in _by_key(callbacks).items()
            if not overrides(each, "state_dict")
            and not type(each).__module__.startswith("alf_ddp.")
        }

    @property
    def lost(self) -> list[str]:
        return [f"{key}.{path}" for key, x in self._trackers.items() for path in sorted(x.lost)]

    def state_dict(self) -> dict[str, Any]:
        attributes = {key: tracker.changes() for key, tracker in self._trackers.items()}
        return {"users": _states_of(self._callbacks), "attributes": attributes}

    def load_state_dict(self, state: Mapping[str, Any], is_of_copies: bool = False) -> None:
        """Restores the state.

        `is_of_copies` means that it comes from a worker's copies of these same callbacks, and not
        from an earlier start.
        """
        _load_states(self._callbacks, state.get("users", {}))
        for key, tracker in self._trackers.items():
            changes = state.get("attributes", {}).get(key, {})
            tracker.load(changes, keeps_new_settings=not is_of_copies)


def _states_of(callbacks: Sequence[Callback]) -> dict[str, Any]:
    keyed = _by_key(callbacks).items()
    return {key: _call(each, "state_dict") for key, each in keyed if overrides(each, "state_dict")}


def _load_states(callbacks: Sequence[Callback], states: Mapping[str, Any]) -> None:
    """A callback that is new to the run stays as it is."""
    for key, each in _by_key(callbacks).items():
        if key in states:
            _call(each, "load_state_dict", states[key])


def _by_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Names callbacks by class and not by position, so that a resume can insert another one."""
    seen, keyed = Counter[str](), {}
    for each in callbacks:
        seen[name := type(each).__name__] += 1
        keyed[name if seen[name] == 1 else f"{name} {seen[name]}"] = each
    return keyed


def _call(callback: Callback, method: str, *arguments: Any) -> Any:
    try:
        return getattr(callback, method)(*arguments)
    except (InputError, TrainingError):
        raise
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # from the callback's on
        lines = traceback.format_exception(type(error), error, frames)
        place = f"{type(callback).__name__}.{method}"
        raise CallbackError(f"worker {rank()} failed in {place}:\n{''.join(lines)}") from error
