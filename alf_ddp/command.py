"""What the commands share: flags, help, and the way that errors become exit statuses."""

import gc
import os
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from importlib import import_module

from absl import flags

from alf_ddp.errors import InputError, Interrupted, TrainingError, describe, exit_status, suggest


def run_command(
    action: Callable[[list[str]], None], values: flags.FlagValues, usage: str, argv: Sequence[str]
) -> int:
    """Runs a command, and returns its exit status.

    The flags in `argv` are parsed into `values`, and `action` is called with the other arguments.
    """
    try:
        if {"-h", "-help", "--help"}.intersection(argv):
            show(_help(values, usage))
        else:
            action(_parse(values, argv))
        return 0
    except KeyboardInterrupt as error:
        return 128 + (error.signal_number if isinstance(error, Interrupted) else signal.SIGINT)
    except (InputError, TrainingError) as error:
        sys.stderr.write(f"error: {describe(error)}\n")
        return exit_status(error)


def show(text: str) -> None:
    """Prints a result. It is no error if the reader closes the pipe early, as `| head` does."""
    try:
        print(text, flush=True)
    # Python flushes stdout again as it exits, which would raise the same error.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def define_checkpoint_flag(values: flags.FlagValues) -> None:
    text = (
        "Which model to use: latest, best (by evaluation), or the iteration number of a kept "
        "checkpoint."
    )
    flags.DEFINE_string("checkpoint", "latest", text, values)


def require_root_dir(arguments: list[str], root_dir: str | None) -> None:
    if arguments:
        raise InputError(
            f"{arguments[0]!r} follows no flag. Write --root_dir before a run's folder."
        )
    if not root_dir:
        raise InputError("No --root_dir was given. Name the folder of a run.")


def find_users_modules() -> None:
    """Lets the console script import from the current folder, as `python -m` can."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def import_torch() -> None:
    """Imports torch and hides its objects from the garbage collector.

    That saves a third of the time that a command takes to start and to exit.
    """
    if "torch" not in sys.modules:
        gc.disable()
        import_module("torch")
        gc.freeze()
        gc.enable()


def _parse(values: flags.FlagValues, argv: Sequence[str]) -> list[str]:
    values.unparse_flags()
    try:
        return list(values(["", *argv])[1:])
    except flags.UnrecognizedFlagError as error:
        name = f"--{error.flagname}"
        remedy = suggest(name, [f"--{known}" for known in values]) or " See --help."
        if error.flagname in ("conf", "conf_param"):  # as later versions of ALF have them
            remedy = " Use --gin_file and --gin_param."
        raise InputError(f"There is no flag {name}.{remedy}") from None
    except flags.Error as error:
        message = re.sub(
            r"(invalid literal for int|could not convert).*", "not a number", str(error)
        )
        raise InputError(f"{message}. See --help.") from None


def _help(values: flags.FlagValues, usage: str) -> str:
    lines = [usage.strip(), ""]
    for name in values:
        flag = values[name]
        text = flag.help.split(";\n")[0]  # absl appends a sentence to flags that repeat
        if flag.default not in (None, []) and flag.default is not False:
            text += f" Default: {flag.default}."
        lines += [
            f"  --{name}",
            *textwrap.wrap(text, 88, initial_indent=" " * 6, subsequent_indent=" " * 6),
        ]
    return "\n".join(lines)
