"""A program written against a release keeps working."""

import json
import re
from abc import ABC, abstractmethod
from collections import namedtuple
from dataclasses import make_dataclass

import pytest

from tests.commands import ROOT
from tests.releases.interface import breaches, describe, describe_interface

RELEASES = sorted(path.parent.name for path in ROOT.glob("tests/stored/*/interface.json"))
IN_THE_CHANGELOG = r"TrainerConfig.*exact_blocks.* changed from 0 to None$"
ADDITIONS = (
    r"action_spaces: .* to \(@Discrete, @MultiDiscrete, @MultiBinary, @Box, @Dict, @Tuple\)$"
)


def test_the_first_release_is_among_those_stored():
    assert "bf843a4" in RELEASES


@pytest.mark.parametrize("release", RELEASES)
def test_the_names_arguments_defaults_flags_and_gin_names_of_a_release_still_hold(release):
    released = json.loads((ROOT / "tests/stored" / release / "interface.json").read_text())
    # An override may go, if what is inherited in its place takes the same calls.
    found = breaches(released, describe_interface(with_foreign=True))
    found = [breach for breach in found if not re.search(f"{IN_THE_CHANGELOG}|{ADDITIONS}", breach)]
    assert not found, "\n".join(found)


def between(old, new):
    return breaches(describe({"x": old}), describe({"x": new}))


def kind(*bases, **members):
    return type("X", bases, {"__module__": __name__} | members)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3: 0),
        (lambda a: 0, lambda a=1: 0),
        (lambda *, a, b: 0, lambda b, a: 0),
        (lambda *args, **kwargs: 0, lambda *rest, a=1, **options: 0),
        (kind(f=lambda self: 0), kind(kind(f=lambda self: 0), g=lambda self, a: 0)),
        (make_dataclass("X", ["a"]), make_dataclass("X", ["a", ("b", int, 1)])),
    ],
)
def test_additions_and_moves_are_no_breach(old, new):
    assert between(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (lambda a, b: 0, lambda a: 0, "b is gone"),
        (lambda a, b: 0, lambda b, a: 0, "a has moved"),
        (lambda a=1: 0, lambda b=1, a=1: 0, "a has moved"),
        (lambda a=1: 0, lambda a=2: 0, "the default of a changed from 1 to 2"),
        (lambda a=1: 0, lambda a: 0, "a is now required"),
        (lambda a: 0, lambda a, *, b: 0, "b is new and required"),
        (lambda a: 0, lambda *, a: 0, "a is now keyword_only"),
        (lambda *args: 0, lambda a=1, *args: 0, "args has moved"),
        (lambda **options: 0, lambda: 0, "options is gone"),
        (kind(f=property(id)), kind(), "x.f is gone"),
        (kind(f=property(id)), kind(f=lambda self: 0), "its kind changed"),
        (kind(f=property(id, setattr)), kind(f=property(id)), "writable"),
        (kind(f=1), kind(f=2), "its value changed"),
        (kind(ValueError), kind(RuntimeError), "ValueError is no longer among its bases"),
        (kind(ABC), kind(ABC, f=abstractmethod(lambda self: 0)), "must now define f"),
        (namedtuple("X", "a"), namedtuple("X", "a b", defaults=[1]), "its tuple_fields changed"),
    ],
)
def test_what_would_break_a_caller_is_a_breach(old, new, message):
    assert message in "\n".join(between(old, new))
