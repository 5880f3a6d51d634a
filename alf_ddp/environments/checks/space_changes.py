"""Compares the spaces that a policy was trained on with those of another environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from alf_ddp.environments.nested_spaces import Path, is_nested, leaves
from alf_ddp.errors import InputError


def require_spaces_of_training(trained: Sequence[Space[Any]], given: Sequence[Space[Any]]) -> None:
    """Raises if a policy's observations or actions would mean something else in a new environment.

    Args:
        trained: the observation space and the action space that the policy was trained on.
        given: the same two spaces of the new environment.
    """
    (observations, actions), (new_observations, new_actions) = trained, given
    pairs = zip(leaves(observations), leaves(new_observations), strict=False)
    has_other_categories = any(
        path == new_path and not isinstance(old, spaces.Box) and other_bounds(old, new)
        for (path, old), (new_path, new) in pairs
    )
    if other_layout(observations, new_observations, by_key=True) or has_other_categories:
        raise InputError(
            f"The policy was trained on {describe_space(observations)}, but the environment has "
            f"{describe_space(new_observations)}. Use the environment and wrappers of the training."
        )
    if other_layout(actions, new_actions) or other_bounds(actions, new_actions):
        raise InputError(
            f"The policy was trained on the action space {describe_space(actions)}, but the "
            f"environment has {describe_space(new_actions)}. Give the environment the same "
            "bounds, for example with Gymnasium's RescaleAction, or fine-tune the policy on it "
            "with --init_from."
        )


def describe_space(space: Space[Any]) -> str:
    """Describes a space in one line, with its keys in order, its shapes and its bounds.

    Unlike `repr(space)`, the text does not depend on the versions of Gymnasium and NumPy.
    """
    parts = [(_key(path), _leaf(leaf, with_bounds=True)) for path, leaf in leaves(space)]
    return ", ".join(f"{key}: {text}" if key else text for key, text in parts)


def other_layout(old: Space[Any], new: Space[Any], by_key: bool = False) -> str | None:
    """Describes a difference that changes the meaning of a network's inputs or outputs.

    Returns None if there is no such difference. The bounds of a `Box` and the precision of its
    floats do not count.

    Args:
        by_key: if True, the order of the parts does not matter, because the caller looks them up by
            their keys.
    """
    before, after = ({path: _leaf(x) for path, x in leaves(side)} for side in (old, new))
    if before.keys() != after.keys() or not (by_key or list(before) == list(after)):
        keys = [", ".join(_key(path) or "one array" for path in side) for side in (before, after)]
        what = "the keys were in the order" if before.keys() == after.keys() else "the parts were"
        return f"{what} {keys[0]}, and are now {keys[1]}"
    for path, text in before.items():
        if after[path] != text:
            return f"{_key(path) or 'the space'} was a {text}, and is now a {after[path]}"
    return None


def other_bounds(old: Space[Any], new: Space[Any]) -> bool:
    """Returns whether two spaces with the same layout differ in their bounds or their `start`."""
    if is_nested(old):
        pairs = zip(leaves(old), leaves(new), strict=False)
        return any(other_bounds(before, after) for (_, before), (_, after) in pairs)
    if isinstance(old, spaces.Box) and isinstance(new, spaces.Box):
        return not np.allclose([old.low, old.high], [new.low, new.high], rtol=1e-4)
    return not np.array_equal(getattr(old, "start", 0), getattr(new, "start", 0))


def _key(path: Path) -> str:
    return ".".join(str(key) for key in path)


def _leaf(space: Space[Any], with_bounds: bool = False) -> str:
    def brief(values: Any) -> Any:
        values = np.ravel(values).astype(np.float32)
        numbers = [f"{x:g}" for x in (values[:1] if (values == values[:1]).all() else values)]
        return numbers[0] if len(numbers) == 1 else f"[{', '.join(numbers)}]"

    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        start = f", start={brief(space.start)}" if with_bounds and np.any(space.start) else ""
        return f"{type(space).__name__}({np.asarray(count).tolist()}{start})"
    bounds = ""
    if with_bounds and isinstance(space, spaces.Box):
        bounds = f"{brief(space.low)}, {brief(space.high)}, "
    kind = {"f": "floats", "b": "flags"}.get(np.dtype(space.dtype).kind, "integers")
    return f"{type(space).__name__}({bounds}{space.shape}) of {kind}"
