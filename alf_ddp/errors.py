"""The errors that users see, and the wording that they share."""

import difflib
import importlib
import math
import numbers
import signal
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Messages name the packages, because `pip install ".[extra]"` works only in a source checkout.
_EXTRAS = {
    "box2d": "'gymnasium[box2d]'",
    "gym": "'gym>=0.26' shimmy",
    "minari": "'minari[hdf5]' pillow",
    "mlflow": "mlflow-skinny alembic sqlalchemy",
    "mujoco": "'gymnasium[mujoco]'",
    "onnx": "onnx onnxscript onnxruntime",
    "robotics": "gymnasium-robotics 'mujoco<3.12'",
    "transformers": "transformers",
    "video": "av pygame-ce",
    "wandb": "wandb",
}


MOST_EPISODES = 10**7  # of one evaluation
MOST_SEEDS = 1000  # of one command
MOST_PROCESSES = 4096  # workers that one command starts, and threads of one worker

_LONGEST_MESSAGE = 1000


class InputError(ValueError):
    """A flag, a file or a setting cannot be used. Commands exit with status 2."""


class ListedInputError(InputError):
    """An `InputError` whose message lists many causes, and is therefore never shortened."""


class TrainingError(RuntimeError):
    """Training started and could not go on. Commands exit with status 1."""


class NotFinite(TrainingError):
    """Training has met a NaN or an infinity. All workers raise this error at the same point."""


class CallbackError(TrainingError):
    """A callback raised. The message has its traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal, such as Ctrl-C, ended the run. Commands exit with status 128 + `signal_number`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.signal_number).name}"


def exit_status(error: InputError | TrainingError) -> int:
    return 2 if isinstance(error, InputError) else 1


def describe(error: BaseException) -> str:
    """Returns an error as text for the user.

    The library's own errors give only their message. Any other error also gives its type, and the
    line of the user's code where it arose.
    """
    # gin appends its own call stack to whatever passes through a configurable.
    message = str(error).split("\n  In call to configurable")[0].strip()
    if isinstance(error, CallbackError | ListedInputError):
        return message
    if len(message) > _LONGEST_MESSAGE:  # it repeats a long value
        message = f"{message[:200]} ... {message[-200:]}"
    if isinstance(error, InputError | TrainingError):
        return message
    if isinstance(error, MemoryError):
        message = f"{message or 'there is not enough memory'}. Lower the sizes in the settings"
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.endswith(".py") and not is_installed(frame.filename):
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text


def is_installed(filename: str) -> bool:
    """Whether a source file is a library's, and not the user's."""
    folders = str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib"))
    return filename.startswith(folders)


def what_is_wrong(error: Exception) -> str:
    """Why some data could not be read. A KeyError's own text is only the key."""
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def printable(text: str) -> str:
    """Escapes what would break a line or steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def suggest(name: str, valid: Iterable[str], likeness: float = 0.6) -> str:
    """Returns " Did you mean ...?" with the valid names nearest to `name`, or an empty string."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=likeness)
    if not nearest:
        return ""
    return f" Did you mean {' or '.join(by_lower_case[match] for match in nearest)}?"


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(f"{purpose} needs the '{extra}' extra: pip install {_EXTRAS[extra]}")


def import_extra(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, extra) from error


def check_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} is {value!r}; it must be a whole number, at least {minimum}.")
    if int(value) > maximum:
        raise InputError(f"{name} is {int(value):,}, and the limit is {maximum:,}. Lower it.")


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Refuses anything but a finite number in `[low, high]`."""
    if not (_is_finite(value) and low <= value <= high):  # type: ignore[operator]
        allowed = f"from {low} to {high}" if high < math.inf else f"at least {low}"
        if low == -math.inf:
            allowed = f"at most {high}"
        bounds = f", {allowed}" if low > -math.inf or high < math.inf else ""
        raise InputError(f"{name} is {value!r}; it must be a number{bounds}.")


def check_positive(name: str, value: object) -> None:
    if not (_is_finite(value) and value > 0):  # type: ignore[operator]
        raise InputError(f"{name} is {value!r}; it must be a number above 0.")


def _is_finite(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
