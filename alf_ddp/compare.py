"""Draw the learning curves of runs, and say how they differ. The first run is the baseline.

usage: python -m alf_ddp.compare RUN_OR_GROUP... [--metric KEY] [--sheet] [--output FILE]

A run is the --root_dir of a training. A group is a folder of runs, one for each seed.
"""

import sys
from collections.abc import Sequence

from absl import flags

from alf_ddp.command import run_command, show
from alf_ddp.comparison.comparing import check_picture, compare
from alf_ddp.errors import InputError, printable

_FLAGS = flags.FlagValues()
flags.DEFINE_string("output", "comparison.png", "The picture to write: .png, .svg or .pdf.", _FLAGS)
flags.DEFINE_string(
    "metric",
    None,
    "The metric to compare, as a key of metrics.jsonl. Default: the mean return of the last "
    "100 episodes.",
    _FLAGS,
)
flags.DEFINE_bool("sheet", False, "Draw all main metrics, each in a small panel.", _FLAGS)
flags.DEFINE_string("json", None, "Write the comparison to this file too, for scripts.", _FLAGS)
flags.DEFINE_list(
    "labels",
    None,
    "Names to show in place of the folders' names, with commas between them: 'PPO,Our method'.",
    _FLAGS,
)


def _compare(paths: list[str]) -> None:
    check_picture(_FLAGS.output)
    if _FLAGS.json == "":
        raise InputError("--json is empty. Name a file, or leave it out.")
    comparison = compare(paths, _FLAGS.metric, _FLAGS.labels)
    (comparison.sheet if _FLAGS.sheet else comparison.plot)(_FLAGS.output)
    if _FLAGS.json:
        comparison.write_json(_FLAGS.json)
    show(f"{comparison}\n\nThe curves are in {printable(_FLAGS.output)}")


def main(argv: Sequence[str]) -> int:
    return run_command(_compare, _FLAGS, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
