"""usage: alf-ddp COMMAND [FLAGS]

  train     train what a gin file describes, on one worker or several
  compare   draw the curves of runs, and say how they differ

`alf-ddp COMMAND --help` lists a command's flags.
"""

import sys
from importlib import import_module

import alf_ddp
from alf_ddp.errors import suggest

_COMMANDS = ("train", "compare")


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in _COMMANDS:
        return int(import_module(f"alf_ddp.{command}").main(arguments))
    if command in ("-h", "--help", "--version"):
        print(alf_ddp.__version__ if command == "--version" else __doc__.strip())
        return 0
    remedy = suggest(command, _COMMANDS) or f" The commands are {' and '.join(_COMMANDS)}."
    print(f"error: There is no command {command!r}.{remedy}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
