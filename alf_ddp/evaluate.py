"""Play episodes with a run's policy, and report the mean return.

usage: python -m alf_ddp.evaluate --root_dir DIR [--num_episodes N] [--video FILE] [--opponent WHO]
"""

import sys
from collections.abc import Sequence

from absl import flags

from alf_ddp.command import (
    define_checkpoint_flag,
    find_users_modules,
    import_torch,
    require_root_dir,
    run_command,
)
from alf_ddp.errors import MOST_EPISODES, check_integer, printable

_FLAGS = flags.FlagValues()
flags.DEFINE_string("root_dir", None, "The run's folder.", _FLAGS)
define_checkpoint_flag(_FLAGS)
flags.DEFINE_integer("num_episodes", 100, "How many episodes to play.", flag_values=_FLAGS)
flags.DEFINE_bool(
    "sampled", False, "Sample actions as in training, in place of acting greedily.", _FLAGS
)
flags.DEFINE_integer(
    "seed", None, "The seed of the episodes. Default: the run's seed.", flag_values=_FLAGS
)
flags.DEFINE_string(
    "video", None, "Record the first episode into this file: .mp4, .webm or .gif.", _FLAGS
)
flags.DEFINE_string(
    "opponent",
    None,
    "The opponent in a game: random, or the folder of a run whose policy is the opponent.",
    _FLAGS,
)
flags.DEFINE_string(
    "side",
    None,
    "In a game, an agent of the team that the policy plays for. Default: any team.",
    _FLAGS,
)


def _evaluate(arguments: list[str]) -> None:
    require_root_dir(arguments, _FLAGS.root_dir)
    check_integer("--num_episodes", _FLAGS.num_episodes, 1, MOST_EPISODES)
    find_users_modules()

    # Imported late, so that --help and a wrong flag do not wait for torch.
    import_torch()
    from alf_ddp.policies import load_policy

    policy, greedy = load_policy(_FLAGS.root_dir, checkpoint=_FLAGS.checkpoint), not _FLAGS.sampled
    opponent = _FLAGS.opponent
    if opponent not in (None, "random"):
        opponent = load_policy(opponent)
    options = {"greedy": greedy, "seed": _FLAGS.seed, "opponent": opponent, "side": _FLAGS.side}
    # The video comes first, so that a problem with it shows before the long evaluation.
    if _FLAGS.video is not None:
        policy.record(_FLAGS.video, **options)
        print(f"The video is in {printable(_FLAGS.video)}", flush=True)
    print(policy.evaluate(_FLAGS.num_episodes, **options))


def main(argv: Sequence[str]) -> int:
    return run_command(_evaluate, _FLAGS, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
