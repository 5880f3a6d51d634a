"""Trains an LSTM on the characters or words of a text file, and reports its perplexity.

    python examples/language_model.py book.txt --root_dir runs/lm
    python -m alf_ddp.launch --num_workers 2 examples/language_model.py book.txt --root_dir runs/lm

Stop it at any time. The same command resumes it, on any number of workers.
"""

import argparse
import math
import sys
import zlib
from collections import Counter
from pathlib import Path

import torch
from bs4 import UnicodeDammit
from torch import Tensor, nn
from torch.nn import functional as F

from alf_ddp import InputError, TrainingError
from alf_ddp.adaptive import AdaptiveBPTTIterator, AdaptiveDataParallel, BPTTBatch

HELD_OUT = 0.05  # the end of the text
VOCABULARY = 10_000  # rarer tokens become one


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width // 2)
        self.lstm = nn.LSTM(width // 2, width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, text: Tensor, hidden: object) -> tuple[Tensor, object]:
        """Tokens `[T, B]` to the logits `[T, B, vocabulary]` of those that follow."""
        features, hidden = self.lstm(self.embedding(text), hidden)
        return self.head(features), hidden


def train(flags: argparse.Namespace) -> None:
    tokens = read_tokens(flags.text, flags.words)
    split = len(tokens) - round(len(tokens) * HELD_OUT)
    data = AdaptiveBPTTIterator(
        {"train": tokens[:split], "eval": tokens[split:]},
        flags.batch_size,
        flags.bptt_len,
        max_batch_size=flags.max_batch_size,
    )
    torch.manual_seed(0)
    network = LanguageModel(int(tokens.max()) + 1, flags.width)
    optimizer = torch.optim.Adam(network.parameters(), lr=flags.lr)
    model = AdaptiveDataParallel(
        network,
        optimizer,
        root_dir=flags.root_dir,
        device=flags.device,
        checkpoint_interval=flags.checkpoint_interval,
    )
    checksum = zlib.crc32(tokens.numpy().data)
    if model.register("text", {"checksum": checksum})["checksum"] != checksum:
        raise InputError(f"{flags.root_dir} was trained on other text. Choose another --root_dir.")

    def mean_loss(batch: BPTTBatch) -> Tensor:
        logits, hidden = model(batch.text, batch.hidden)
        data.keep(hidden)
        return F.cross_entropy(logits.flatten(0, 1), batch.target.flatten())

    def report(title: str) -> None:
        with torch.no_grad():
            for batch in data.switch("eval"):
                model.metrics.add_mean("held-out", mean_loss(batch))
        means = model.metrics.means()
        model.metrics.clear()
        if model.rank == 0:
            values = ", ".join(f"{math.exp(min(x, 700)):.3f} {name}" for name, x in means.items())
            print(f"{title}: perplexity {values}", flush=True)

    epoch = None
    for epoch in model.epochs(flags.epochs):
        for batch in data.switch("train"):
            loss = mean_loss(batch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            model.metrics.add_mean("training", loss)
        report(f"epoch {epoch + 1}, batch size {model.batch_size}")
    if epoch is None:
        report("no epoch is left to train")


def read_tokens(path: Path, words: bool) -> Tensor:
    """The text as numbers, the commonest tokens first."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name a text file.") from None
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not plain text. Save it as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    units = text.split() if words else text
    if len(units) < 100:
        raise InputError(f"{path} has {len(units)} tokens. Give a text with at least 100.")
    common = Counter(units).most_common(VOCABULARY - 1)
    numbers = {unit: number for number, (unit, _) in enumerate(common)}
    return torch.tensor([numbers.get(unit, len(numbers)) for unit in units])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("--root_dir", required=True, help="for the checkpoints")
    parser.add_argument("--words", action="store_true", help="predict words, not characters")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch_size", type=int, default=32, help="rows, over all workers")
    parser.add_argument("--max_batch_size", type=int, help="let the batch size grow up to this")
    parser.add_argument("--bptt_len", type=int, default=64)
    parser.add_argument("--width", type=int, default=256, help="of the LSTM")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--checkpoint_interval", type=int, default=0, help="steps; 0 for 5 minutes")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:0,2")
    flags = parser.parse_args()
    if flags.width < 2 or not flags.lr > 0:
        parser.error("--width must be at least 2, and --lr above 0")
    try:
        train(flags)
    except (InputError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
