"""Plain attributes, on their way through the form in which a checkpoint holds them."""

import enum
import json
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from alf_ddp.common.attribute_changes import AttributeTracker, ModuleTracker
from alf_ddp.common.tensor_trees import join_state, split_state


class Stage(enum.Enum):
    EASY, HARD = "easy", "hard"


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclass(slots=True)
class Compact:
    count: int


Point = namedtuple("Point", "x y")


def stored(state):
    outline, tensors = split_state(state)
    readable = {name: SimpleNamespace(read=tensor.clone) for name, tensor in tensors.items()}
    return join_state(json.loads(json.dumps(outline)), readable)


def through_a_resume(make, change, make_again=None):
    """A new object, with the state of one that `change` has worked on."""
    old, new = make(), (make_again or make)()
    trackers = AttributeTracker(old), AttributeTracker(new)
    change(old)
    trackers[1].load(stored(trackers[0].changes()))
    assert not trackers[1].lost
    return new


def brought_back(value):
    return through_a_resume(lambda: Holder(x=0.5), lambda old: setattr(old, "x", value)).x


KEYS = st.integers() | st.text() | st.sampled_from(Stage) | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.binary() | KEYS,
    lambda members: st.one_of(
        st.lists(members),
        st.lists(members).map(tuple),
        st.lists(members).map(lambda x: deque(x, maxlen=99)),
        st.builds(Point, members, members),
        st.dictionaries(KEYS, members),
        st.dictionaries(KEYS, members).map(OrderedDict),
        st.lists(KEYS).map(Counter),
    ),
    max_leaves=8,
)


@given(VALUES)
def test_any_nest_of_plain_values_comes_back_with_its_types(value):
    assert repr(brought_back(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        np.float32(0.1),
        np.arange(6, dtype=np.int8).reshape(2, 3),
        np.zeros(100_000, bool),
        np.array(["a", "bé"]),
        torch.tensor([1.5], dtype=torch.bfloat16),
        {3, 1, 2},
        frozenset({"a"}),
        defaultdict(list, a=[1]),
        Path("levels/2"),
        SimpleNamespace(level=[2]),
        Compact(count=3),
        list(range(10_000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_arrays_and_other_containers_come_back_as_they_were(value):
    result = brought_back(value)
    assert (type(result), repr(result)) == (type(value), repr(value))


def test_a_class_is_found_beside_one_that_has_no_module():
    without_module = eval("type('Bare', (), {})", {})  # as SWIG makes them, for Box2D
    assert not hasattr(without_module, "__module__")
    assert brought_back(Compact(count=3)) == Compact(count=3)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda generator: generator.normal()),
        (np.random.RandomState, lambda generator: generator.normal()),
        (random.Random, lambda generator: generator.gauss()),
        (torch.Generator, lambda generator: torch.rand((), generator=generator).item()),
    ],
)
def test_a_generator_goes_on_with_its_stream_even_if_it_was_made_without_a_seed(make, draw):
    generators = []

    def change(old):
        draw(old.random)
        generators.append(old.random)

    new = through_a_resume(lambda: Holder(random=make()), change)
    assert [draw(new.random) for _ in "123"] == [draw(generators[0]) for _ in "123"]


def test_two_names_of_one_array_still_share_it():
    def make():
        counts = np.zeros(2)
        return Holder(counts=counts, helper=Holder(seen=counts))

    new = through_a_resume(make, lambda old: old.counts.fill(3))
    assert new.counts is new.helper.seen
    assert new.counts.tolist() == [3, 3]


def test_a_lock_beside_a_counter_neither_is_saved_nor_keeps_the_counter_from_being():
    new = through_a_resume(
        lambda: Holder(link=Holder(lock=threading.Lock(), sent=0)),
        lambda old: vars(old.link).update(lock=threading.Lock(), sent=4),
    )
    assert new.link.sent == 4
    assert new.link.lock.acquire(blocking=False)


@pytest.mark.parametrize("kind", [list, lambda tasks: dict(enumerate(tasks))])
def test_an_object_that_was_chosen_from_a_container_is_still_the_one_in_it(kind):
    def make():
        tasks = kind([Holder(wins=0) for _ in range(3)])
        return Holder(task=tasks[0], tasks=tasks)

    def change(old):
        old.task = old.tasks[2]
        old.task.wins += 1

    new = through_a_resume(make, change)
    assert new.task is new.tasks[2]
    assert [new.tasks[index].wins for index in range(3)] == [0, 0, 1]


def test_a_flag_does_not_come_back_without_the_handle_that_it_stands_for():
    old, new = (Holder(is_open=False, lock=None, lines=0) for _ in "12")
    trackers = AttributeTracker(old), AttributeTracker(new)
    vars(old).update(is_open=True, lock=threading.Lock(), lines=3)
    trackers[1].load(stored(trackers[0].changes()))
    assert vars(new) == {"is_open": False, "lock": None, "lines": 3}
    assert trackers[1].lost == {"is_open"}


def test_a_setting_that_the_user_has_changed_wins_and_the_other_state_stays():
    new = through_a_resume(
        make=lambda: Holder(epsilon=1.0, rate=0.9, steps=0),
        change=lambda old: vars(old).update(epsilon=0.25, steps=7),
        make_again=lambda: Holder(epsilon=0.5, rate=0.8, steps=0),
    )
    assert vars(new) == {"epsilon": 0.5, "rate": 0.8, "steps": 7}


def test_a_value_whose_class_is_gone_is_named_as_lost():
    tracker = AttributeTracker(old := Holder(stage=None))
    old.stage = Stage.HARD
    changes = json.loads(json.dumps(tracker.changes()).replace("Stage", "Renamed"))
    tracker = AttributeTracker(new := Holder(stage=None))
    tracker.load(changes)
    assert (new.stage, tracker.lost) == (None, {"stage"})


def test_modules_keep_their_attributes_and_which_parameters_are_frozen():
    old, new = (nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.5)) for _ in "12")
    trackers = ModuleTracker(old), ModuleTracker(new)
    assert trackers[0].state_dict() == {}
    old[0].bias.requires_grad_(False)
    old[1].p = 0.25
    trackers[1].load_state_dict(stored(trackers[0].state_dict()))
    assert [x.requires_grad for x in new.parameters()] == [True, False]
    assert new[1].p == 0.25
