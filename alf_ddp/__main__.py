"""usage: alf-ddp COMMAND [FLAGS]

  train     train from a recipe or a gin file, on one worker or several
  compare   draw the curves of runs, and say how they differ
  evaluate  play episodes with a run's policy, and film one
  export    write a run's policy as an ONNX model
  convert   print a gin file of ALF's in our names
  launch    run a training script of your own on several workers

`alf-ddp COMMAND --help` lists a command's flags.
"""

import sys
from importlib import import_module

import alf_ddp
from alf_ddp.errors import suggest

_COMMANDS = ("train", "compare", "evaluate", "export", "convert", "launch")


def main() -> int:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in _COMMANDS:
        return int(import_module(f"alf_ddp.{command}").main(arguments))
    if command in ("-h", "--help", "--version"):
        print(alf_ddp.__version__ if command == "--version" else __doc__.strip())
        return 0
    remedy = suggest(command, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
    print(f"error: There is no command {command!r}.{remedy}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
