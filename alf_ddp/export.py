"""Write a run's policy as an ONNX model that maps raw observations to valid greedy actions.

usage: python -m alf_ddp.export --root_dir DIR --output FILE.onnx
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
from alf_ddp.errors import InputError, printable

_FLAGS = flags.FlagValues()
flags.DEFINE_string("root_dir", None, "The run's folder.", _FLAGS)
define_checkpoint_flag(_FLAGS)
flags.DEFINE_string("output", None, "The file to write, ending in .onnx.", _FLAGS)
flags.DEFINE_string(
    "agent",
    None,
    "If the run has a policy for each group of agents, the agent whose policy is written.",
    _FLAGS,
)


def _export(arguments: list[str]) -> None:
    require_root_dir(arguments, _FLAGS.root_dir)
    if not _FLAGS.output:
        raise InputError("No --output was given. Try --output policy.onnx.")
    find_users_modules()

    # Imported late, so that --help and a wrong flag do not wait for torch.
    import_torch()
    from alf_ddp.policies import load_policy

    policy = load_policy(_FLAGS.root_dir, checkpoint=_FLAGS.checkpoint)
    signature = policy.export(_FLAGS.output, agent=_FLAGS.agent)
    print(f"{signature}\n\nThe policy is in {printable(_FLAGS.output)}")


def main(argv: Sequence[str]) -> int:
    return run_command(_export, _FLAGS, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
