"""Has the BERT example tell Debian's fortunes by topic, with a SIGKILL in the first epoch.

    python benchmarks bert_fortunes runs/fortunes --fortunes /usr/share/games/fortunes

The texts come with `apt-get install fortunes`. The folder must be new.
"""

import argparse
import csv
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples/bert_classifier.py"
TOPICS = ("education", "food", "law", "love", "sports", "startrek")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
KILL_AT = 15  # steps; an epoch has about 30


def write_csv(fortunes: Path, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for topic in TOPICS:
            for entry in re.split(r"(?m)^%$", (fortunes / topic).read_text(encoding="utf-8")):
                # The attribution would give the topic away: `-- Spock, "Amok Time"`.
                text = " ".join(re.split(r"\n\s+-- ", entry)[0].split())
                if text:
                    writer.writerow([text, topic])


def command(folder: Path, workers: int) -> list[str]:
    return [
        *(sys.executable, "-m", "alf_ddp.launch", f"--num_workers={workers}", str(EXAMPLE)),
        *(f"--train_file={folder / 'fortunes.csv'}", f"--root_dir={folder / 'run'}"),
        *(f"--model={MODEL}", "--max_length=64", "--lr=1e-4", "--eval_fraction=0.2"),
        *(f"--checkpoint_interval={KILL_AT}", "--device=cpu"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--workers", type=int, nargs=2, default=(2, 1), metavar=("FIRST", "THEN"))
    flags = parser.parse_args()
    if missing := [topic for topic in TOPICS if not (flags.fortunes / topic).is_file()]:
        parser.error(f"{flags.fortunes} lacks {missing}. Install Debian's package fortunes.")
    if flags.folder.exists():
        parser.error(f"{flags.folder} exists. Name a new folder.")
    flags.folder.mkdir(parents=True)
    write_csv(flags.fortunes, flags.folder / "fortunes.csv")

    start = time.monotonic()
    first = subprocess.Popen(command(flags.folder, flags.workers[0]), start_new_session=True)
    try:
        while not list(flags.folder.glob("run/checkpoints/[0-9]*[0-9]")):
            if first.poll() is not None:
                sys.exit("The run ended before its first checkpoint.")
            time.sleep(0.1)
        time.sleep(1)  # so that there is work to lose
    finally:
        if first.poll() is None:
            os.killpg(first.pid, signal.SIGKILL)
        first.wait()
    print(f"Killed after {time.monotonic() - start:.0f} s", flush=True)
    subprocess.run(command(flags.folder, flags.workers[1]), check=True)
    print(f"{time.monotonic() - start:.0f} s in all")


if __name__ == "__main__":
    main()
