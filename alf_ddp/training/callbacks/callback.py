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
    """Code of yours that runs between a run's iterations. Define the methods that you need.

    Every worker runs every callback, at the same iterations and with the same values. So all
    decide alike, and only files and messages need `if run.is_chief`.
    """

    def on_start(self, run: "Run") -> None:
        """At each start. A resumed run has called `load_state_dict` by then."""

    def on_iteration(self, run: "Run") -> None:
        """After each iteration's updates."""

    def on_evaluation(self, run: "Run", metrics: Metrics) -> None:
        """After each evaluation. `metrics` is the summary that holds its results."""

    def on_summary(self, run: "Run", metrics: Metrics) -> None:
        """At each summary. `metrics` is its line of `metrics.jsonl`."""

    def on_end(self, run: "Run") -> None:
        """After the last checkpoint of a start: `run.is_finished`, or a signal has stopped it."""

    def close(self) -> None:
        """Last of all, and after a failure too."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps, in place of the plain attributes that have changed.

        It may hold numbers, texts, arrays and tensors, in lists and dicts.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes what the chief's `state_dict` gave."""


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
