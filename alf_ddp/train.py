"""Train from a recipe or from a gin file, on one worker or several.

usage: python -m alf_ddp.train --algo ppo --env LunarLander-v3 [--num_workers 2] [--root_dir DIR]
       python -m alf_ddp.train --gin_file ac_cartpole.gin [--num_workers 2] [--root_dir DIR]
"""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from alf_ddp.command import find_users_modules, import_torch, run_command, show
from alf_ddp.errors import MOST_SEEDS, InputError, check_integer

_BUNDLED = sorted(path.name for path in Path(__file__).parent.glob("configs/*_*.gin"))

_FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "algo", None, "Train from a recipe: ac, ppo, dqn, qrdqn, pqn, sac, td3, td7 or crossq.", _FLAGS
)
flags.DEFINE_string(
    "env",
    None,
    "The environment for --algo: a Gymnasium id, or module:Id to import a module first.",
    _FLAGS,
)
flags.DEFINE_bool(
    "show_recipe",
    False,
    "Print the recipe for --algo and --env as a gin file; without those, list all recipes.",
    _FLAGS,
)
flags.DEFINE_multi_string(
    "gin_file",
    [],
    f"A gin file of yours or of ALF's, or a bundled one: {', '.join(_BUNDLED)}. "
    "May be repeated; later files win.",
    _FLAGS,
)
flags.DEFINE_multi_string(
    "gin_param",
    [],
    "A setting that overrides the files, such as 'Adam.lr=3e-4'. May be repeated.",
    _FLAGS,
)
flags.DEFINE_string(
    "root_dir",
    None,
    "The run's folder. If the folder already holds the run, training resumes from its last "
    "checkpoint. Default: a new folder under runs/.",
    _FLAGS,
)
flags.DEFINE_string(
    "seeds",
    None,
    "Train one run for each of these seeds, written as 1,2,3 or 1-5. The runs go into "
    "ROOT_DIR/seed-1 and so on. For a single run, set TrainerConfig.random_seed instead.",
    _FLAGS,
)
flags.DEFINE_integer(
    "parallel_seeds",
    None,
    "How many of the --seeds train at once. Default: as many as the cores and GPUs allow.",
    flag_values=_FLAGS,
)
flags.DEFINE_integer(
    "num_workers",
    None,
    "How many processes share the work. Default: 1, which trains without DDP. Under torchrun, "
    "the default is the number of processes that torchrun started.",
    flag_values=_FLAGS,
)
flags.DEFINE_integer(
    "threads_per_worker",
    None,
    "How many CPU threads torch uses in each worker. Default: the usable cores, divided among "
    "this machine's workers.",
    flag_values=_FLAGS,
)
flags.DEFINE_string(
    "device",
    "auto",
    "Where to train: auto, cpu, cuda, or a list with one GPU for each worker, such as cuda:0,2.",
    _FLAGS,
)
flags.DEFINE_enum(
    "distributed",
    None,
    ["none", "multi-gpu"],
    "ALF's way to choose the workers: multi-gpu starts a worker for each GPU, and none uses "
    "a single worker.",
    _FLAGS,
)
flags.DEFINE_float(
    "collective_timeout",
    300,
    "How many seconds a worker waits for a frozen worker before the run fails.",
    flag_values=_FLAGS,
)
flags.DEFINE_integer(
    "max_restarts",
    0,
    "How many times the run resumes by itself after a failure.",
    flag_values=_FLAGS,
)
flags.DEFINE_string(
    "init_from", None, "Start a new run from the weights of the run in this folder.", _FLAGS
)
flags.DEFINE_string(
    "init_checkpoint",
    None,
    "Which model of --init_from to take: latest (the default), best, or the iteration number of "
    "a kept checkpoint.",
    _FLAGS,
)
flags.DEFINE_string(
    "init_networks",
    None,
    "Take only these networks from --init_from, with commas between them: encoder,actor.",
    _FLAGS,
)
flags.DEFINE_bool(
    "allow_config_change",
    False,
    "Resume the run even if settings that affect learning have changed since its checkpoint.",
    _FLAGS,
)
flags.DEFINE_bool(
    "profile",
    False,
    "Write a torch.profiler trace of three iterations into profile/ in the run's folder.",
    _FLAGS,
)


def _train(arguments: list[str]) -> None:
    if arguments:
        raise InputError(
            f"{arguments[0]!r} follows no flag. Write --gin_file before a file, and put each "
            "--gin_param in quotes. A list, as of --seeds, has commas and no spaces."
        )
    if (_FLAGS.algo is None) != (_FLAGS.env is None):
        raise InputError("--algo and --env go together, as in --algo ppo --env CartPole-v1.")
    if not (_FLAGS.gin_file or _FLAGS.algo is not None or _FLAGS.show_recipe):
        raise InputError(
            "No --gin_file was given, and no --algo. Try --gin_file ac_cartpole.gin, or "
            "--algo ppo --env CartPole-v1."
        )
    if _FLAGS.show_recipe and (_FLAGS.gin_file or _FLAGS.gin_param):
        raise InputError(
            "--show_recipe prints a recipe as it is. Leave out --gin_file and --gin_param."
        )
    seeds = None if _FLAGS.seeds is None else _parse_seeds(_FLAGS.seeds)
    if _FLAGS.parallel_seeds is not None and seeds is None:
        raise InputError("--parallel_seeds has no effect without --seeds. Give both, or neither.")
    find_users_modules()
    if "OMP_WAIT_POLICY" not in os.environ:
        # OpenMP reads this as torch loads. By default torch's idle threads spin for milliseconds,
        # on cores that the emulators need.
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")

    # Imported late, so that --help and a wrong flag do not wait for torch.
    import_torch()
    from alf_ddp.distributed.processes.hardware import workers_for_mode
    from alf_ddp.distributed.processes.leaving import noting_failure
    from alf_ddp.settings.cookbook import choose_recipe, list_recipes
    from alf_ddp.settings.gin_run import read_source
    from alf_ddp.training.launch.job import Placement
    from alf_ddp.training.launch.start import start, start_seeds

    recipe = (
        None if _FLAGS.algo is None else choose_recipe(_FLAGS.algo, _FLAGS.env, _FLAGS.gin_param)
    )
    if _FLAGS.show_recipe:
        return show(recipe.text.rstrip() if recipe else list_recipes())
    workers = workers_for_mode(_FLAGS.distributed, _FLAGS.num_workers, _FLAGS.device)
    placement = Placement(
        root_dir=_FLAGS.root_dir,
        num_workers=workers,
        threads_per_worker=_FLAGS.threads_per_worker,
        device=_FLAGS.device,
        collective_timeout=_FLAGS.collective_timeout,
        max_restarts=_FLAGS.max_restarts,
        init_from=_FLAGS.init_from,
        init_checkpoint=_FLAGS.init_checkpoint,
        init_networks=_FLAGS.init_networks,
        allow_config_change=_FLAGS.allow_config_change,
        profile=_FLAGS.profile,
    )
    with noting_failure():
        source = read_source(_FLAGS.gin_file, _FLAGS.gin_param, recipe=recipe)
        if seeds is None:
            start(source, placement)
        else:
            start_seeds(source, placement, seeds, _FLAGS.parallel_seeds)


def _parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in re.split(r"[,\s]+", text.strip("[], \t")):
        match = re.fullmatch(r"(\d{1,40})(?:-(\d{1,40}))?", part)
        if not match or (count := int(match[2] or match[1]) - int(match[1]) + 1) < 1:
            raise InputError(f"--seeds is {text!r}. Write whole numbers, as in 1,2,3 or 1-5.")
        check_integer("The number of seeds", len(seeds) + count, 1, MOST_SEEDS)
        seeds += range(int(match[1]), int(match[1]) + count)
    return seeds


def main(argv: Sequence[str]) -> int:
    return run_command(_train, _FLAGS, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
if __name__ == "__mp_main__":  # in a worker, before all else
    import_torch()
