"""Runs a benchmark by its name.

    python benchmarks                    lists them
    python benchmarks NAME [ARGUMENTS]   runs one; add --help for its arguments
    python benchmarks timings FOLDER     runs all that measure speed or memory, one after another

`timings` takes a few hours, during which nothing else should run. It keeps each one's output in
FOLDER, and when it is given again, it goes on with those that have not ended. One of them reads
runs/fortunes.txt; docs/benchmarks.md says how to make that file.
"""

import ast
import subprocess
import sys
from pathlib import Path

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
PEERS = "SB3", "SBX", "RLtools", "rejax"
SMALL = "ppo_cartpole", "dqn_cartpole", "sac_pendulum"

# With the arguments that the manual's figures were measured with. FOLDER is replaced.
TIMINGS = (
    ("speed", "--libraries", *PEERS, "--rounds", "3", "--results", "FOLDER/speed.json"),
    ("recording_gain", *SMALL),
    ("kernel_rates",),
    ("busy_machine", "ppo_cartpole", "sac_pendulum", "ppo_halfcheetah", "ac_breakout"),
    ("start_up",),
    ("scale",),
    ("collectives",),
    ("time_to_score",),
    ("robots",),
    ("priority_cost",),
    ("exact_cost",),
    ("atari_emulation",),
    ("replay_memory",),
    ("checkpoint_cost", "FOLDER/checkpoint_cost"),
    ("callback_cost",),
    ("partitioned_optimizer",),
    ("adaptive_batch_size", "--optimizer", "adam"),
    ("adaptive_batch_size", "--optimizer", "sgd"),
    ("adaptive_batch_size", "--text", "runs/fortunes.txt", "--limit", "15"),
    ("adaptive_unrolls", "FOLDER/adaptive_unrolls"),
)


def run_timings(folder: Path) -> int:
    """Gives 1 if any has failed. The others run all the same."""
    folder.mkdir(parents=True, exist_ok=True)
    failed = []
    for number, (name, *arguments) in enumerate(TIMINGS):
        if (output := folder / f"{number:02}-{name}.txt").exists():
            continue
        print(f"Running {name}, into {output}", flush=True)
        arguments = [each.replace("FOLDER", str(folder.absolute())) for each in arguments]
        result = subprocess.run([sys.executable, SCRIPTS[name], *arguments], stdout=subprocess.PIPE)
        if result.returncode:
            failed.append(name)
        else:
            output.write_bytes(result.stdout)
    if failed:
        print(f"These have failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def main(words: list[str]) -> int:
    if words and words[0] in SCRIPTS:
        return subprocess.run([sys.executable, SCRIPTS[words[0]], *words[1:]]).returncode
    if len(words) == 2 and words[0] == "timings":
        return run_timings(Path(words[1]))
    print(__doc__)
    for name, path in SCRIPTS.items():
        purpose = ast.get_docstring(ast.parse(path.read_text())).splitlines()[0]
        print(f"{name:22} {purpose}")
    return 0 if words in ([], ["--help"], ["-h"]) else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
