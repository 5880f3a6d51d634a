"""Training loops as users write them, and plain PyTorch loops that do the same work."""

import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from alf_ddp.adaptive import AdaptiveBPTTIterator, AdaptiveDataIterator, AdaptiveDataParallel

EPOCHS = 3


def rows(count=43):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, inputs.sin().sum(1), torch.arange(count))


def regression(seed=0, kind=torch.optim.AdamW, dropout=0.0):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Dropout(dropout), nn.Linear(9, 1)).double()
    optimizer = kind(net.parameters(), lr=0.02)
    return net, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9, 15], 0.6)


def learn(model, optimizer, scheduler, inputs, targets):
    # The second term reaches a parameter without passing through the model's call.
    loss = F.mse_loss(model(inputs)[:, 0], targets) + 0.1 * next(model.parameters()).square().sum()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    return loss


def plain_regression(batches):
    """The weights, and each epoch's mean loss, from the indices of each batch of each epoch."""
    parts, means = regression(), []
    for epoch in batches:
        sums = [learn(*parts, *rows()[batch][:2]).item() * len(batch) for batch in epoch]
        means.append(sum(sums) / len(rows()))
    return parts[0].state_dict(), means


def note(model, epoch, step, values):
    """Records what this worker has trained on, in a file that a kill leaves whole."""
    with Path(f"seen-{model.num_workers}-{model.rank}.txt").open("a") as file:
        file.write(" ".join(map(str, [epoch, step, *values])) + "\n")


def noted(*starts):
    """By epoch and step, all workers' values. A later start's steps replace an earlier one's."""
    steps = {}
    for workers in starts:
        files = [
            Path(f"seen-{workers}-{rank}.txt").read_text().splitlines() for rank in range(workers)
        ]
        assert len(set(map(len, files))) == 1, "the workers took different numbers of batches"
        mine = {}
        for epoch, step, *values in (map(int, line.split()) for file in files for line in file):
            mine.setdefault((epoch, step), []).extend(values)
        steps |= mine
    return [[steps[key] for key in sorted(steps) if key[0] == epoch] for epoch in range(EPOCHS)]


def die_at(model, step, number=signal.SIGKILL):
    if model.steps == step:
        model.gather(None)
        if number == signal.SIGKILL or model.rank == model.num_workers - 1:
            os.kill(os.getpid(), number)


def adaptive_regression(
    kill=None, number=signal.SIGKILL, data=None, dropout=0.0, wrap=None, **options
):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    net, optimizer, scheduler = regression(seed=rank, dropout=dropout)
    options = {"root_dir": "run", "checkpoint_interval": 2} | options
    model = AdaptiveDataParallel(net, optimizer, scheduler, **options)
    datasets = {"train": wrap(rows()) if wrap else rows(), "eval": rows(4)}
    data = AdaptiveDataIterator(datasets, 7, **data or {})
    history = model.register("history", {"means": []})
    for epoch in model.epochs(EPOCHS):
        model.metrics.clear()  # a resumed loop must get back what this drops
        for inputs, targets, _ in data.switch("train"):
            note(model, epoch, model.steps, data.indices)
            model.metrics.add_mean("loss", learn(model, optimizer, scheduler, inputs, targets))
            die_at(model, kill, number)
        for *_, index in data.switch("eval"):
            model.metrics.add("index", index)
        assert model.metrics.sums()["index"] == 0 + 1 + 2 + 3
        history["means"].append(model.metrics.means()["loss"])
    model.close()
    return net.state_dict(), history["means"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lstm, self.head = nn.Embedding(5, 3), nn.LSTM(3, 4), nn.Linear(4, 5)
        self.double()

    def forward(self, text, hidden):
        features, hidden = self.lstm(self.embedding(text % 5), hidden)
        return self.head(features).flatten(0, 1), hidden


TOKENS = torch.arange(63)  # 21 windows of 3, the last of them short


def classes(targets):
    return torch.where(targets < 0, targets, targets**2 % 5).flatten()


def plain_language_model():
    """Five rows: the first has five windows, and the others four."""
    net = Recurrent()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.9)
    starts = [0, 15, 27, 39, 51]
    for _ in range(EPOCHS):
        hidden = [None] * 5
        for step in range(5):
            logits, targets = [], []
            for row in range(5 if step < 4 else 1):
                window = TOKENS[starts[row] + 3 * step :][:4]
                output, state = net(window[:-1, None], hidden[row])
                hidden[row] = tuple(each.detach() for each in state)
                logits.append(output)
                targets.append(classes(window[1:]))
            optimizer.zero_grad()
            F.cross_entropy(torch.cat(logits), torch.cat(targets)).backward()
            optimizer.step()
    return net.state_dict()


def adaptive_language_model(kill=None, batch_size=5, bounds=None):
    net = Recurrent()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5, momentum=0.9)
    model = AdaptiveDataParallel(net, optimizer, root_dir="run", checkpoint_interval=1)
    data = AdaptiveBPTTIterator(TOKENS, batch_size, 3, local_bsz_bounds=bounds)
    for epoch in model.epochs(EPOCHS):
        for batch in data:
            die_at(model, kill)
            note(model, epoch, model.steps, batch.target[batch.mask].tolist())
            logits, hidden = model(batch.text, batch.hidden)
            F.cross_entropy(logits, classes(batch.target)).backward()  # NaN, if all is padding
            optimizer.step()
            optimizer.zero_grad()
            data.keep(hidden)
    return net.state_dict()
