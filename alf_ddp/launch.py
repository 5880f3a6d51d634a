"""Run a script that uses alf_ddp.adaptive on several workers of this machine.

usage: python -m alf_ddp.launch --num_workers 2 [FLAGS] SCRIPT [ITS ARGUMENTS]
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from absl import flags

from alf_ddp.command import import_torch, run_command
from alf_ddp.errors import (
    MOST_PROCESSES,
    InputError,
    check_integer,
    check_positive,
    printable,
    suggest,
)

_FLAGS = flags.FlagValues()
flags.DEFINE_integer("num_workers", 1, "How many processes run the script.", flag_values=_FLAGS)
flags.DEFINE_integer(
    "threads_per_worker",
    None,
    "How many CPU threads torch uses in each worker. Default: the usable cores, divided among "
    "the workers.",
    flag_values=_FLAGS,
)
flags.DEFINE_float(
    "collective_timeout",
    1800,
    "How many seconds a worker waits for the others before it fails.",
    flag_values=_FLAGS,
)
flags.DEFINE_integer(
    "max_restarts",
    0,
    "How many times to start the script again after a failure.",
    flag_values=_FLAGS,
)


def _launch(command: Sequence[str], _: list[str]) -> None:
    if not command:
        raise InputError("No script was given. Name it after the flags.")
    if not (script := Path(command[0])).is_file():
        nearby = suggest(str(script), map(str, script.parent.glob("*.py")))
        raise InputError(f"There is no script {printable(command[0])}.{printable(nearby)}")
    check_integer("--num_workers", _FLAGS.num_workers, 1, MOST_PROCESSES)
    check_integer("--max_restarts", _FLAGS.max_restarts, 0)
    check_positive("--collective_timeout", _FLAGS.collective_timeout)
    if _FLAGS.threads_per_worker is not None:
        check_integer("--threads_per_worker", _FLAGS.threads_per_worker, 1, MOST_PROCESSES)

    import_torch()
    from alf_ddp.adaptive.joining import launch_script

    settings = _FLAGS.threads_per_worker, _FLAGS.collective_timeout, _FLAGS.max_restarts
    launch_script(command, _FLAGS.num_workers, *settings)


def main(argv: Sequence[str]) -> int:
    # The script's name and everything after it belong to the script, even --help. Each of the
    # launcher's flags takes a value, which is how the script's name is found.
    ours = 0
    while ours < len(argv) and argv[ours].startswith("-"):
        ours += 1 if "=" in argv[ours] or argv[ours] == "--" else 2
    return run_command(partial(_launch, argv[ours:]), _FLAGS, __doc__, argv[:ours])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
if __name__ == "__mp_main__":  # in a worker, before all else
    import_torch()
