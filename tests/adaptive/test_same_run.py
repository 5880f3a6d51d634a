"""Real workers, killed and resumed, against a plain PyTorch loop."""

import logging
import signal
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from alf_ddp import InputError, TrainingError
from alf_ddp.adaptive import AdaptiveDataIterator, AdaptiveDataParallel
from alf_ddp.distributed.collectives import rank
from tests.adaptive import loops
from tests.adaptive.loops import adaptive_language_model, adaptive_regression, noted
from tests.workers import in_workers, outcomes

assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-9)


def killed(function, workers):
    assert outcomes(function, workers) == [-signal.SIGKILL] * workers


def assert_is_plain_regression(results, *starts):
    batches = noted(*starts)
    for epoch in batches:
        assert [len(batch) for batch in epoch] == [7] * 6 + [1]
        assert sorted(index for batch in epoch for index in batch) == list(range(43))
    for result in results:
        assert_close(result, loops.plain_regression(batches))


@pytest.mark.parametrize(("workers", "bounds"), [(1, None), (1, (1, 3)), (2, None), (3, (None, 2))])
def test_weights_and_metrics_are_those_of_a_plain_loop(workers, bounds):
    train = partial(adaptive_regression, data={"local_bsz_bounds": bounds})
    assert_is_plain_regression(in_workers(train, workers), workers)


@pytest.mark.parametrize(
    "partitioned", [(False, False, False), (False, True, True), (True, True, False)]
)
def test_a_run_killed_in_mid_epoch_goes_on_from_one_to_two_to_three_workers(partitioned):
    first, second, third = (
        partial(adaptive_regression, partition_optimizer=p) for p in partitioned
    )
    killed(partial(first, kill=5), 1)
    killed(partial(second, kill=12, data={"local_bsz_bounds": (1, 2)}), 2)
    results = in_workers(partial(third, data={"loader_processes": 1}), 3)
    assert Path("seen-3-0.txt").read_text().startswith("1 10 ")
    assert_is_plain_regression(results, 1, 2, 3)


def test_a_language_model_keeps_its_hidden_state_from_one_to_two_to_three_workers():
    killed(partial(adaptive_language_model, kill=2), 1)
    killed(partial(adaptive_language_model, kill=8, bounds=(1, 2)), 2)
    for weights in in_workers(adaptive_language_model, 3):
        assert_close(weights, loops.plain_language_model())


def test_each_target_comes_once_when_workers_and_batch_size_change_at_each_kill():
    killed(partial(adaptive_language_model, kill=2, batch_size=3), 1)
    killed(partial(adaptive_language_model, kill=4, batch_size=4), 2)
    in_workers(partial(adaptive_language_model, batch_size=2), 3)
    for epoch in noted(1, 2, 3):
        assert sorted(token for step in epoch for token in step) == list(range(1, 63))


def test_on_the_same_workers_a_resumed_run_has_the_same_bits_even_with_dropout():
    train = partial(adaptive_regression, dropout=0.3)
    killed(partial(train, kill=10), 2)
    unbroken, _ = in_workers(partial(train, root_dir=None), 2)[0]
    torch.testing.assert_close(in_workers(train, 2)[0][0], unbroken, rtol=0, atol=0)


def test_a_signal_to_one_worker_saves_and_stops_all():
    train = partial(adaptive_regression, checkpoint_interval=0)
    ends = outcomes(partial(train, kill=1, number=signal.SIGTERM), 2)
    assert [end.code for end in ends] == [128 + signal.SIGTERM] * 2
    results = in_workers(train, 3)
    assert Path("seen-3-0.txt").read_text().startswith("0 1 ")
    assert_is_plain_regression(results, 2, 3)


def test_workers_that_are_seeded_alike_draw_differently_only_in_a_training_loop():
    def draw():
        AdaptiveDataParallel(*loops.regression(seed=0))
        shared = torch.rand(()).item()
        for _ in AdaptiveDataIterator([1], 1):
            own = torch.rand(()).item()
        return (shared, torch.rand(()).item()), own

    first, second = in_workers(draw, 2)
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_a_loop_that_goes_around_the_wrapper_is_stopped():
    def train():
        net, optimizer, scheduler = loops.regression()
        AdaptiveDataParallel(net, optimizer, scheduler)
        for inputs, targets, _ in AdaptiveDataIterator(loops.rows(), 8):
            loops.learn(net, optimizer, scheduler, inputs, targets)

    for error in outcomes(train, 2):
        assert isinstance(error, TrainingError)
        assert "different values of 0.weight" in str(error)


def test_workers_that_would_shuffle_differently_are_stopped():
    def train():
        model = AdaptiveDataParallel(*(parts := loops.regression()))
        data = AdaptiveDataIterator(loops.rows(), 8)
        if model.rank == 0:
            next(iter(data))
        for inputs, targets, _ in data:
            loops.learn(model, *parts[1:], inputs, targets)

    for error in outcomes(train, 2):
        assert isinstance(error, InputError)
        assert "not opened the same loops" in str(error)


def test_a_plain_data_loader_on_several_workers_gets_one_warning_that_names_the_iterator():
    def warnings(adaptive):
        model = AdaptiveDataParallel(*(parts := loops.regression()))
        loader = (AdaptiveDataIterator if adaptive else DataLoader)(loops.rows(), 8)
        with patch.object(logging.Logger, "warning") as warning:
            for batch in loader:
                loops.learn(model, *parts[1:], *batch[:2])
        return ["AdaptiveDataIterator" in call.args[0] for call in warning.call_args_list]

    both = in_workers(lambda: (warnings(False), warnings(True)), 2)
    assert both == [([True], []), ([], [])]
    assert warnings(False) == []


class AsStream(IterableDataset):
    def __init__(self, rows, by_rank=False):
        self._rows, self._by_rank = rows, by_rank

    def __iter__(self):
        return map(self._rows.__getitem__, range(self._by_rank * rank(), len(self._rows)))


def test_a_stream_killed_in_mid_epoch_goes_on_from_two_to_three_workers():
    train = partial(adaptive_regression, wrap=AsStream, data={"shuffle": False})
    killed(partial(train, kill=11), 2)
    assert_is_plain_regression(in_workers(train, 3), 2, 3)


def test_a_stream_that_differs_between_workers_is_refused():
    for error in outcomes(partial(adaptive_regression, wrap=partial(AsStream, by_rank=True)), 2):
        assert isinstance(error, InputError)
        assert "read different samples" in str(error)
