"""Draw the curves of runs, and say how they differ. The first is the baseline.

usage: python -m alf_ddp.compare RUN_OR_GROUP... [--output FILE]

A run is the --root_dir of a training. A group is a folder of runs, one for each seed.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from alf_ddp.command import run_command
from alf_ddp.errors import InputError

_FLAGS = flags.FlagValues()
flags.DEFINE_string("output", "comparison.png", "The picture to write: .png or .svg.", _FLAGS)


def _compare(paths: list[str]) -> None:
    output = Path(_FLAGS.output).expanduser()
    if not paths:
        raise InputError("No run was given. Name the folders of runs, or of groups of runs.")
    if output.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--output is {_FLAGS.output!r}; it must end in .png or .svg.")

    # Imported late, so that --help does not wait for matplotlib and SciPy.
    from alf_ddp.comparison.plot import plot
    from alf_ddp.comparison.report import report
    from alf_ddp.comparison.runs import read_groups

    groups = read_groups(paths)
    plot(groups, output)
    print(f"{report(groups)}\n\nThe curves are in {output}")


def main(argv: Sequence[str]) -> int:
    return run_command(_compare, _FLAGS, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
