"""Gives each slot its own random numbers, whichever generators its environment draws from."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.utils import seeding
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from alf_ddp.common.randomness import derive_seed
from alf_ddp.environments.wrappers import layers


class GlobalGenerators:
    """Holds one state of the global generators of NumPy, `random` and torch.

    A `with` block installs that state. Leaving the block saves the advanced state for the next
    time, but does not restore the state from before the block. In a loop over slots, that restoring
    would be wasted, because the next slot installs its own state at once. Wrap the whole loop in
    `kept` instead.

    Args:
        with_torch: if False, torch's generator is left alone. Pass False if another thread may draw
            from that generator at the same time.
    """

    def __init__(self, with_torch: bool) -> None:
        self._with_torch = with_torch
        self._note_states()
        self._numpy: np.random.BitGenerator = np.random.MT19937(0)

    def __enter__(self) -> None:
        set_bit_generator(self._numpy)
        random.setstate(self._python)
        if self._with_torch:
            torch.default_generator.set_state(self._torch)

    def __exit__(self, *_: object) -> None:
        self._note_states()

    def _note_states(self) -> None:
        self._numpy = get_bit_generator()
        self._python = random.getstate()
        if self._with_torch:
            self._torch = torch.default_generator.get_state()

    def seed(self, seed: int, purpose: str, *indices: int) -> None:
        """Call this within the `with` block."""
        random.seed(number := derive_seed(seed, purpose, *indices))
        np.random.seed(derive_seed(seed, purpose, *indices, bits=32))
        if self._with_torch:
            torch.default_generator.manual_seed(number)

    @staticmethod
    def as_if_entered_again() -> None:
        """Discards NumPy's cached normal number, as entering a `with` block does.

        NumPy draws normal numbers in pairs, and caches the second. In training, each step enters a
        new block, which discards that number. A replay takes many steps within one block, so it
        must call this method before each step to get the same numbers.
        """
        set_bit_generator(get_bit_generator())

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Saves the global generators' state, and restores it at the end of the `with` block.

        The saved state overwrites this instance's own, so do not call this on a slot's instance.
        """
        self._note_states()
        try:
            yield
        finally:
            self.__enter__()


class EnvironmentGenerators:
    """Seeds the generators that an environment owns: its `np_random`, and those of its spaces.

    A space is often a class attribute, which all slots share, so each slot gets a copy. The
    original space is seeded too, because the environment may have passed it to a helper object.
    """

    def __init__(self) -> None:
        self._pairs: list[tuple[Space[Any], Space[Any]]] = []  # an original, and the slot's copy

    def seed(self, env: gymnasium.Env[Any, Any], seed: int) -> None:
        known = {id(space): pair for pair in self._pairs for space in pair}
        pairs = {}
        for layer in reversed(list(layers(env))):
            kind: Any = type(layer)
            inherited = {name: getattr(layer, name) for name in _class_spaces(kind)}
            for name, space in (inherited | vars(layer)).items():
                if isinstance(space, Space):
                    if id(space) not in known:
                        known[id(space)] = space, unshared(space)
                    original, own = pairs[id(known[id(space)][0])] = known[id(space)]
                    vars(layer)[name] = own
        self._pairs = list(pairs.values())
        generator = np.random.default_rng(seed)
        for original, own in self._pairs:
            original.seed(int(generator.integers(2**31)))
            own.seed(int(generator.integers(2**31)))
        inner: Any = env.unwrapped
        if isinstance(inner.np_random, np.random.RandomState):  # whose methods have other names
            inner.np_random = np.random.RandomState(generator.bit_generator)
        else:
            inner.np_random = generator


@contextmanager
def seeding_new_generators(seed: int) -> Iterator[None]:
    """Makes the generators that Gymnasium creates without a seed take their seeds from `seed`.

    An environment or a space creates its generator when it first draws. That may happen in its
    constructor, before anyone could seed it, and the seed would then come from the operating
    system.
    """
    original, seeds = seeding.np_random, np.random.default_rng(seed)

    def np_random(seed: int | None = None) -> tuple[np.random.Generator, int]:
        return original(int(seeds.integers(2**63)) if seed is None else seed)

    seeding.np_random = np_random
    try:
        yield
    finally:
        seeding.np_random = original


@cache
def _class_spaces(kind: type) -> list[str]:
    return [name for name in dir(kind) if isinstance(getattr(kind, name, None), Space)]


def unshared(space: Space[Any]) -> Space[Any]:
    """Returns a copy of `space` that has its own generators once it is seeded.

    The copy shares the arrays of bounds with the original, because those can be large.
    """
    own: Any = copy.copy(space)
    if isinstance(space, spaces.Dict):
        own.spaces = {key: unshared(member) for key, member in space.spaces.items()}
    elif isinstance(space, spaces.Tuple | spaces.OneOf):
        own.spaces = tuple(map(unshared, space.spaces))
    elif isinstance(space, spaces.Sequence | spaces.Graph):
        own = copy.deepcopy(space)
    return own
