"""The base class of callbacks, and the check of those that a run is given."""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from alf_ddp.errors import InputError, suggest

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

HOOKS = ("on_start", "on_iteration", "on_evaluation", "on_summary", "on_end")
_FROM_STABLE_BASELINES = {
    **dict.fromkeys(("on_step", "on_rollout_start", "on_rollout_end"), "on_iteration"),
    "on_training_start": "on_start",
    "on_training_end": "on_end",
}

Metrics = Mapping[str, Any]


class Callback:
    """The base class for code that runs between a run's iterations. Override the methods you need.

    Every worker runs every callback, at the same iterations and with the same values. So all
    workers make the same decisions, and only code that writes files or messages needs
    `if run.is_chief`.
    """

    def on_start(self, run: "Run") -> None:
        """Runs when training starts or resumes. On a resume, `load_state_dict` has run before."""

    def on_iteration(self, run: "Run") -> None:
        """Runs after each iteration's updates."""

    def on_evaluation(self, run: "Run", metrics: Metrics) -> None:
        """Runs after each evaluation. `metrics` is the summary that holds its results."""

    def on_summary(self, run: "Run", metrics: Metrics) -> None:
        """Runs at each summary. `metrics` holds the values of its line in `metrics.jsonl`."""

    def on_end(self, run: "Run") -> None:
        """Runs when training ends, after the last checkpoint.

        `run.is_finished` is True if the run is complete, and False if a signal has interrupted it.
        """

    def close(self) -> None:
        """Releases the callback's resources. It runs last of all, even after a failure."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that a checkpoint should save for this callback.

        The state may hold numbers, strings, arrays and tensors, inside lists and dicts. If you do
        not override this method, checkpoints save the callback's plain attributes that have
        changed.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state on a resume. Every worker gets what `state_dict` gave on the chief."""


def trained_return(metrics: Metrics, prefix: str) -> str:
    """The name of the return that the run learns to raise, in training ("") or in "eval/".

    It is the raw one, unless the user's wrappers give other rewards.
    """
    wrapped = f"{prefix}wrapped_return"
    return wrapped if wrapped in metrics else f"{prefix}average_return"


def overrides(callback: Callback, method: str) -> bool:
    return getattr(getattr(callback, method), "__func__", None) is not getattr(Callback, method)


def check_callbacks(callbacks: object) -> None:
    if not isinstance(callbacks, list | tuple):
        raise InputError("TrainerConfig.callbacks must be a list. Put the callback in [brackets].")
    for each in callbacks:
        if isinstance(each, type) and issubclass(each, Callback):
            raise InputError(
                f"TrainerConfig.callbacks has the class {each.__name__}. Write {each.__name__}() "
                "with parentheses."
            )
        name = type(each).__name__
        if not isinstance(each, Callback):
            raise InputError(
                f"TrainerConfig.callbacks has a {name}. Each entry must be an instance of a "
                f"subclass of alf_ddp.training.Callback (in gin: @Name())."
            )
        for method, _ in inspect.getmembers(type(each), inspect.isfunction):
            meant = _FROM_STABLE_BASELINES.get(method.removeprefix("_"))
            if meant or (method.startswith("on_") and method not in HOOKS):
                remedy = f" Use {meant}." if meant else suggest(method, HOOKS)
                raise InputError(
                    f"{name}.{method} would never be called.{remedy} The hooks are "
                    f"{', '.join(HOOKS)}."
                )
        if overrides(each, "state_dict") != overrides(each, "load_state_dict"):
            raise InputError(f"{name} needs both state_dict and load_state_dict, or neither.")
