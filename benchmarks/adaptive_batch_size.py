"""The training time to a target loss: an adaptive batch size beside a sweep of fixed ones.

    python benchmarks adaptive_batch_size --optimizer sgd [--num_workers 2]
    python benchmarks adaptive_batch_size --optimizer adam --text FILE

Without a text, a network learns the noisy labels of a random one. With it, an LSTM learns its
bytes. The adaptive run starts from the smallest size, with its learning rate. Each fixed size gets
the best of three rates: that one, and that one times the square root or the whole of its growth.
"""

import argparse
import math
import statistics
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from alf_ddp.adaptive import AdaptiveBPTTIterator, AdaptiveDataIterator, AdaptiveDataParallel
from alf_ddp.distributed.processes.spawning import launch


class Labels:
    sizes = (8, 32, 128, 512, 2048)
    rates = (0.02, 1e-3)
    target = 1.42

    def __init__(self):
        torch.manual_seed(0)
        teacher = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10))
        inputs = torch.randn(504_000, 32)
        with torch.no_grad():
            labels = torch.distributions.Categorical(logits=4 * teacher(3 * inputs)).sample()
        self.train = TensorDataset(inputs[4000:], labels[4000:])
        self.held_out = inputs[:4000], labels[:4000]

    def network(self):
        return nn.Sequential(
            nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        )

    def iterator(self, size, most, seed):
        return AdaptiveDataIterator(self.train, size, max_batch_size=most, repeat=True, seed=seed)

    def loss(self, model, batch, data=None):
        return F.cross_entropy(model(batch[0]), batch[1])

    def score(self, model):
        return self.loss(model, self.held_out).item()


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(256, 32), nn.LSTM(32, 128)
        self.head = nn.Linear(128, 256)

    def forward(self, text, hidden=None):
        features, hidden = self.lstm(self.embedding(text), hidden)
        return self.head(features).flatten(0, 1), hidden


class Text:
    sizes = (2, 8, 32, 128, 512)
    rates = (0.5, 2e-3)
    target = 2.05
    network = Lstm

    def __init__(self, path):
        tokens = torch.tensor(list(path.read_bytes()))
        self.train, self.held_out = tokens[8193:], tokens[:8193]

    def iterator(self, size, most, seed):
        return AdaptiveBPTTIterator(self.train, size, 16, max_batch_size=most, repeat=True)

    def loss(self, model, batch, data):
        logits, hidden = model(batch.text, batch.hidden)
        data.keep(hidden)
        return F.cross_entropy(logits, batch.target.flatten())

    def score(self, model):
        text, target = (x.view(32, -1).T for x in (self.held_out[:-1], self.held_out[1:]))
        return F.cross_entropy(model(text)[0], target.flatten()).item()


@dataclass
class Trial:
    problem: Labels | Text
    kind: type
    limit: float

    def __call__(self, size, rate, seed, most=None, limit=math.inf):
        """The seconds until the held-out loss meets the target, without those spent on scoring."""
        torch.manual_seed(seed)
        network = self.problem.network()
        optimizer = self.kind(network.parameters(), lr=rate)
        model = AdaptiveDataParallel(network, optimizer)
        data = self.problem.iterator(size, most, seed)
        seconds, next_score, start = 0.0, 8, time.perf_counter()
        for batch in data:
            optimizer.zero_grad()
            self.problem.loss(model, batch, data).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
            if data.ends_step and model.steps >= next_score:
                seconds = model.gather(seconds + time.perf_counter() - start)[0]
                with torch.no_grad():
                    is_reached = self.problem.score(model) < self.problem.target
                if is_reached or seconds > min(limit, self.limit):
                    return (seconds if is_reached else math.inf), model.batch_size
                next_score, start = max(model.steps * 1.03, model.steps + 8), time.perf_counter()


def measure(flags):
    torch.set_num_threads(1)
    problem = Text(flags.text) if flags.text else Labels()
    problem.target = flags.target or problem.target
    is_adam = flags.optimizer == "adam"
    trial = Trial(problem, torch.optim.Adam if is_adam else torch.optim.SGD, flags.limit)
    first, rate = problem.sizes[0], problem.rates[is_adam]
    trial(first, rate, 0, problem.sizes[-1], limit=0.5)  # for the imports

    settings = {"adaptive": (first, rate, problem.sizes[-1])}
    for size in problem.sizes:
        best, chosen = math.inf, rate
        for each in dict.fromkeys(rate * (size / first) ** power for power in (0.5, 1, 0)):
            if size > first and (seconds := trial(size, each, 100, limit=best)[0]) < best:
                best, chosen = seconds, each
        settings[size] = size, chosen, None
    results = {name: [] for name in settings}
    for seed in range(flags.seeds):  # in turn, so that a slow spell of the machine hits all alike
        for name, (size, each, most) in settings.items():
            results[name].append(trial(size, each, seed, most))
    return settings, results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizer", choices=["sgd", "adam"], default="adam")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--target", type=float)
    parser.add_argument("--num_workers", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--limit", type=float, default=12, help="the seconds that a trial may take")
    flags = parser.parse_args()
    work = partial(measure, flags)
    settings, results = launch(work, flags.num_workers)[0] if flags.num_workers > 1 else work()

    medians = {name: statistics.median(s for s, _ in runs) for name, runs in results.items()}
    for name, runs in results.items():
        times = ", ".join(f"{seconds:.2f}" for seconds, _ in runs)
        ends = f"; ended at sizes {[size for _, size in runs]}" if name == "adaptive" else ""
        print(f"{name:>8}: {medians[name]:6.2f} s ({times}), rate {settings[name][1]:.3g}{ends}")
    adaptive, *fixed = medians.values()
    print(f"adaptive / smallest: {adaptive / fixed[0]:.2f}; / best: {adaptive / min(fixed):.2f}")


if __name__ == "__main__":
    main()
