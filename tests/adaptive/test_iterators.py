"""The iterators alone. In the property tests, one process plays each worker in turn."""

import itertools
import random
import tracemalloc
from collections import Counter, UserDict
from contextlib import contextmanager
from dataclasses import make_dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from alf_ddp import InputError
from alf_ddp.adaptive import AdaptiveBPTTIterator, AdaptiveDataIterator, streams
from alf_ddp.adaptive.orders import shuffled


@contextmanager
def as_worker(rank, workers):
    answers = {"is_initialized": True, "get_rank": rank, "get_world_size": workers}
    functions = {name: lambda answer=answer: answer for name, answer in answers.items()}
    with mock.patch.multiple(torch.distributed, **functions):
        yield


# Each start: its workers, its batch size, its bound on a part, and the steps that it takes.
starts = st.lists(
    st.tuples(
        st.integers(1, 5), st.integers(1, 12), st.none() | st.integers(1, 4), st.integers(1, 4)
    ),
    min_size=1,
    max_size=5,
)


def one_epoch(make, read, plan):
    """What all workers read, restarting as `plan` says; the last start goes on to the end."""
    seen, state = [], None
    for number, (workers, size, most, steps) in enumerate(plan, start=1):
        counts, states = [], []
        for rank in range(workers):
            data = make(size, (None, most))
            with as_worker(rank, workers):
                if state:
                    data.load_state_dict(state)
                batches = taken = 0
                for batch in data:
                    seen += read(data, batch)
                    batches += 1
                    taken += data.ends_step
                    if taken == steps and number < len(plan):
                        break
            counts.append(batches)
            states.append(data.state_dict())
        assert counts == [counts[0]] * workers
        state = states[0]
        assert states == [state] * workers
        if state["cursor"] is None:
            break
    return seen


@settings(max_examples=150)
@given(st.integers(1, 60), starts, st.booleans())
def test_each_sample_comes_once_with_equal_steps_through_any_restarts(length, plan, shuffle):
    def make(size, bounds):
        return AdaptiveDataIterator(
            np.arange(length), size, shuffle=shuffle, local_bsz_bounds=bounds
        )

    def read(data, batch):
        assert 1 <= len(batch) <= (data._limits.local_bsz_bounds[1] or length)
        assert data.indices == ([] if data.is_padding else batch.tolist())
        return data.indices

    assert sorted(one_epoch(make, read, plan)) == list(range(length))


@settings(max_examples=150)
@given(st.integers(2, 300), st.integers(1, 7), starts)
def test_each_target_comes_once_with_equal_steps_through_any_restarts(length, window, plan):
    def make(size, bounds):
        return AdaptiveBPTTIterator(np.arange(length), size, window, local_bsz_bounds=bounds)

    def read(data, batch):
        assert batch.text.shape == batch.target.shape == (window, len(batch.continues))
        assert (batch.target[batch.mask] == batch.text[batch.mask] + 1).all()
        assert (batch.target[~batch.mask] == (0 if data.is_padding else -100)).all()
        assert data.is_padding == (not batch.mask.any())
        return batch.target[batch.mask].tolist()

    assert sorted(one_epoch(make, read, plan)) == list(range(1, length))


def test_windows_by_hand():
    data = AdaptiveBPTTIterator(list(range(10, 20)), 2, 2, batch_first=True)
    batches = list(data)
    assert len(data) == 3
    assert [b.text.tolist() for b in batches] == [
        [[10, 11], [16, 17]],
        [[12, 13], [18, 0]],
        [[14, 15], [0, 0]],
    ]
    assert batches[1].target.tolist() == [[13, 14], [19, -100]]
    assert [b.continues.tolist() for b in batches] == [[False, False], [True, True], [True, False]]


@given(st.integers(30, 200), st.integers(1, 6), st.integers(1, 6), st.none() | st.integers(1, 3))
def test_hidden_state_follows_its_row_and_is_zero_where_the_text_jumps(length, before, after, most):
    state, went_on = None, 0
    for size, steps in ((before, 2), (after, None)):
        data = AdaptiveBPTTIterator(np.arange(length), size, 2, local_bsz_bounds=(1, most))
        if state:
            data.load_state_dict(state)
        for batch in itertools.islice(data, steps and steps * -(-size // (most or size))):
            if batch.hidden is None:
                assert not batch.continues.any()
            else:
                assert (batch.hidden["next"] == batch.text[0] * batch.continues).all()
            went_on += batch.continues.sum()
            data.keep({"next": batch.target[-1]}, dim=0)
        state = data.state_dict()
    assert went_on > 0


@given(st.integers(1, 3000), st.integers(0, 5), st.data())
def test_any_stretch_of_the_order_is_that_of_one_permutation(length, seed, data):
    whole = shuffled(range(length), length, seed)
    assert sorted(whole) == list(range(length))
    start = data.draw(st.integers(0, length))
    assert (shuffled(range(start, length), length, seed) == whole[start:]).all()


def test_every_sample_is_as_likely_at_every_place():
    counts = np.zeros((6, 6))
    for seed in range(600):
        counts[np.arange(6), shuffled(range(6), 6, seed)] += 1
    assert abs(counts - 100).max() < 37  # four deviations


def test_only_the_training_set_is_shuffled_and_anew_in_each_epoch():
    data = AdaptiveDataIterator({"train": np.arange(20), "eval": np.arange(100, 105)}, 8)
    first, second = (torch.cat(list(data)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first not in (second, sorted(first))
    assert (len(data), len(data.switch("eval"))) == (3, 1)
    held_out, training = data.switch("eval"), data.switch("train")
    assert torch.cat(list(held_out)).tolist() == [100, 101, 102, 103, 104]
    with torch.no_grad():
        assert torch.cat(list(training)).tolist() == list(range(20))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_short_last_batch_is_not_cut_down_to_single_samples(rank):
    with as_worker(rank, 2):
        sizes = [len(batch) for batch in AdaptiveDataIterator(np.arange(19), 16)]
    assert sizes == [8, [3, 2][rank]]  # the second worker's two are padding


@pytest.mark.parametrize(
    ("data", "read", "epoch"),
    [
        (AdaptiveDataIterator(np.arange(7), 3, repeat=True), lambda b: b, range(7)),
        (
            AdaptiveBPTTIterator(np.arange(12), 2, 2, repeat=True),
            lambda b: b.target[b.mask],
            range(1, 12),
        ),
    ],
)
def test_repeating_goes_on_into_the_next_epoch_and_from_loop_to_loop(data, read, epoch):
    batches = [read(batch) for _ in range(3) for batch in itertools.islice(data, 2)]
    assert sorted(torch.cat(batches[:3])) == sorted(torch.cat(batches[3:])) == list(epoch)


class Augmented:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return index + torch.rand(()).item() / 2 + np.random.rand() / 2


def test_loader_processes_give_the_same_batches_and_the_same_augmentation():
    before = torch.get_rng_state()
    alone, loaded = (
        list(AdaptiveDataIterator(Augmented(), 4, collate_fn=tuple, loader_processes=processes))
        for processes in (0, 2)
    )
    assert alone == loaded
    assert len({value % 1 for batch in alone for value in batch}) == 11
    assert torch.equal(torch.get_rng_state(), before)


def test_tensors_are_batched_as_a_data_loader_does():
    dataset = TensorDataset(torch.rand(7, 2), torch.arange(7))
    ours = list(AdaptiveDataIterator(dataset, 3, shuffle=False))
    torch.testing.assert_close(ours, list(DataLoader(dataset, 3)), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [AdaptiveDataIterator, AdaptiveBPTTIterator])
def test_a_memory_map_is_not_loaded(kind):
    np.memmap("data", np.uint16, "w+", shape=2**31).flush()  # 4 GB, nearly all of it a hole
    mapped = np.memmap("data", np.uint16, "r")
    sizes = (16,) if kind is AdaptiveDataIterator else (16, 32)
    tracemalloc.start()
    data = kind(mapped, *sizes)
    assert len(list(itertools.islice(data, 5))) == 5
    state, data = data.state_dict(), kind(mapped, 7, *sizes[1:])
    data.load_state_dict(state)
    next(iter(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


class Watched:
    def __init__(self, length):
        self.values, self.read = np.arange(length), set()

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        self.read.update(np.ravel(self.values[index]).tolist())
        return self.values[index]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda source: AdaptiveDataIterator(source, 10), lambda b: b),
        (lambda source: AdaptiveBPTTIterator(source, 2, 5), lambda b: b.text[b.mask]),
    ],
)
def test_resuming_late_reads_only_what_is_left(make, read):
    data = make(Watched(1000))
    for _ in itertools.islice(data, 98):
        pass
    resumed = make(source := Watched(1000))
    source.read.clear()
    resumed.load_state_dict(data.state_dict())
    left = set(torch.cat([read(batch) for batch in resumed]).tolist())
    assert len(left) in (19, 20)
    assert left <= source.read
    assert len(source.read) <= 22  # each row also reads its last target


def other_data():
    data = AdaptiveDataIterator(range(9), 2)
    next(iter(data))
    AdaptiveDataIterator(range(8), 2).load_state_dict(data.state_dict())


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: AdaptiveDataIterator(range(9), 0), "batch_size is 0"),
        (lambda: AdaptiveDataIterator(range(9), 8, max_batch_size=4), "is 4.*at least 8"),
        (lambda: AdaptiveDataIterator(range(9), 8, local_bsz_bounds=8), r"such as \(8, 128\)"),
        (lambda: list(AdaptiveDataIterator(range(9), 4, local_bsz_bounds=(5, 9))), "batch of 4"),
        (lambda: AdaptiveDataIterator([], 2), "empty"),
        (lambda: AdaptiveDataIterator(DataLoader(range(3)), 2), r"give its \.dataset"),
        (lambda: AdaptiveDataIterator({"eval": [1]}, 2).switch("evl"), "Did you mean eval"),
        (lambda: AdaptiveBPTTIterator("some text", 2, 2), "Turn the text into numbers"),
        (lambda: AdaptiveBPTTIterator(torch.rand(9), 2, 2), "float32"),
        (lambda: AdaptiveBPTTIterator([[1, 2], [3]], 2, 2), "flat"),
        (lambda: AdaptiveBPTTIterator([1], 2, 2), "at least 2"),
        (other_data, "over 9 samples .* now given 8 samples"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(InputError, match=message):
        action()


class Shuffling(IterableDataset):
    """Draws from the global generator as it goes."""

    def __init__(self, length):
        self._length = length

    def __iter__(self):
        left = list(range(self._length))
        while left:
            yield left.pop(random.randrange(len(left)))


def samples_of(data, batch):
    return [] if data.is_padding else batch.tolist()


@settings(max_examples=60)
@given(st.integers(1, 60), starts, st.sampled_from(["stream", "draws", "no replacement"]))
def test_streams_and_weighted_draws_are_the_same_through_any_restarts(length, plan, kind):
    dataset, options = np.arange(length), {"weights": np.arange(length) + 1.0}
    if kind == "stream":
        dataset, options = Shuffling(length), {"shuffle": False}
    elif kind == "no replacement":
        options = {"weights": WeightedRandomSampler(options["weights"], -(-length // 2), False)}

    def make(size, bounds):
        return AdaptiveDataIterator(dataset, size, local_bsz_bounds=bounds, **options)

    with mock.patch.object(streams, "all_gather", lambda value, _: [value]):
        seen = one_epoch(make, samples_of, plan)
    expected = [sample for batch in make(1, None) for sample in batch.tolist()]
    assert sorted(seen) == sorted(expected)
    assert len(expected) == (-(-length // 2) if kind == "no replacement" else length)
    assert kind == "draws" or len(set(expected)) == len(expected)


@pytest.mark.parametrize("dataset", [np.arange(23), Shuffling(23)], ids=["indexed", "stream"])
def test_drop_last_leaves_whole_batches_in_training_and_all_samples_otherwise(dataset):
    def make(size, bounds):
        return AdaptiveDataIterator(dataset, size, drop_last=True, local_bsz_bounds=bounds)

    with mock.patch.object(streams, "all_gather", lambda value, _: [value]):
        seen = one_epoch(make, samples_of, [(3, 5, None, 2), (2, 4, 1, 1)])
    assert len(seen) == len(set(seen)) == 2 * 5 + 3 * 4
    data = make(5, None)
    first, second = (torch.stack(list(iter(data))) for _ in range(2))
    assert first.shape == second.shape == (4, 5)
    assert not first.equal(second)
    assert isinstance(dataset, Shuffling) or len(data) == 4
    with torch.no_grad():
        assert [len(batch) for batch in data] == [5, 5, 5, 5, 3]


def test_draws_follow_the_weights():
    weights, draws = np.array([0, 1, 2, 0, 5, 0]), 40_000
    sampler = WeightedRandomSampler(weights, draws)
    counts = np.bincount(next(iter(AdaptiveDataIterator(np.arange(6), draws, weights=sampler))))
    assert counts.nonzero()[0].tolist() == [1, 2, 4]
    assert stats.chisquare(counts[[1, 2, 4]], np.array([1, 2, 5]) * draws / 8).pvalue > 0.01


def test_draws_without_replacement_follow_the_weights_that_are_left():
    sampler = WeightedRandomSampler([1, 0, 3, 4], 2, replacement=False)
    data = AdaptiveDataIterator(np.arange(4), 2, weights=sampler, repeat=True)
    pairs = Counter(tuple(batch.tolist()) for batch in itertools.islice(data, 2000))
    chances = {(0, 2): 3 / 56, (0, 3): 4 / 56, (2, 0): 3 / 40, (2, 3): 12 / 40}
    chances |= {(3, 0): 1 / 8, (3, 2): 3 / 8}
    assert pairs.keys() == chances.keys()
    expected = [2000 * chance for chance in chances.values()]
    assert stats.chisquare([pairs[pair] for pair in chances], expected).pvalue > 0.01


@pytest.mark.parametrize(
    "form",
    [
        int,
        lambda n: make_dataclass("Sample", ["number"])(n),
        lambda n: UserDict(image=Image.new("L", (1, 1), n)),
        lambda n: torch.full((1, 2), n, dtype=torch.bfloat16).T[0],
    ],
)
def test_a_stream_that_begins_otherwise_is_not_resumed(form):
    class Formed(Shuffling):
        def __iter__(self):
            return map(form, super().__iter__())

    data, other = (AdaptiveDataIterator(Formed(n), 4, collate_fn=list) for n in (50, 51))
    next(iter(data))
    other.load_state_dict(data.state_dict())
    with pytest.raises(InputError, match="begins otherwise"):
        next(iter(other))


def test_a_stream_says_that_it_is_not_shuffled(caplog):
    AdaptiveDataIterator(Shuffling(5), 2)
    assert "cannot be shuffled" in caplog.text


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (range(3), {"weights": [1, 2]}, "one for each sample"),
        (range(3), {"weights": [1, -1, 1]}, "at least 0"),
        (range(3), {"weights": "abc"}, "must be numbers"),
        (range(3), {"weights": RandomSampler(range(3))}, "draws for itself"),
        (range(3), {"weights": WeightedRandomSampler([1, 0, 0], 2, False)}, "only 1 have"),
        (range(3), {"drop_last": True}, "leaves no batch"),
        (Shuffling(3), {"drop_last": True}, "too few for a step"),
        (Shuffling(3), {"weights": [1, 1, 1]}, "gives dataset"),
        (Shuffling(3), {"loader_processes": 1}, "loader_processes=0"),
    ],
)
def test_a_promise_that_cannot_be_kept_is_named(dataset, options, words):
    with pytest.raises(InputError, match=words):
        next(iter(AdaptiveDataIterator(dataset, 4, **options)))
