"""Decides how the bundled networks read each part of an observation."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from alf_ddp.environments.nested_spaces import Path, leaves, map_leaves, part_name
from alf_ddp.errors import InputError, suggest

SETTING = "TrainerConfig.observation_format"
# A run keeps the rules that it began with. In version 1 an image has three dimensions, or two of
# pixels, and its channels are the shorter end. Before version 3, an algorithm's space has the
# environment's bounds even if the observations are standardized.
RULES_VERSION = 3

Setting = str | Mapping[str, str] | None

_MOST_COLOURS = 4
_SMALLEST_SIDE = 8  # of a matrix that is taken for an image, and not for stacked vectors


class Format(NamedTuple):
    """How one part is read.

    Attributes:
        layout: for an image, a letter for each axis: H, W, or C for those that become channels.
            Empty for a flat vector.
        values: "pixels", which are divided by 255; "raw"; or "categories", which become one-hot.
        is_guess: another layout would make sense too.
    """

    layout: str
    values: str
    is_guess: bool = False

    def image_shape(self, space: Space[Any]) -> tuple[int, int, int]:
        """Channels, height and width."""
        sizes = dict(zip(self.layout, shape := space.shape or (), strict=True))
        planes = int(space.nvec.max()) if isinstance(space, spaces.MultiDiscrete) else 1
        return planes * math.prod(shape) // (sizes["H"] * sizes["W"]), sizes["H"], sizes["W"]


@dataclass
class Reading:
    """The choices for one observation space, and what the networks built under it have made.

    Attributes:
        space: a copy in which each part is an object of its own, to build the networks from.
        formats: each part that a bundled network reads, in every way that one does.
    """

    space: Space[Any]
    version: int = RULES_VERSION
    given: dict[Path, dict[str, str]] = field(default_factory=dict)
    formats: dict[Path, list[Format]] = field(default_factory=dict)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _reading.set(self)
        try:
            yield
        finally:
            _reading.reset(token)

    def require_used(self) -> None:
        for path in self.given.keys() - self.formats.keys():
            raise InputError(
                f"{SETTING} is for the bundled networks, and none reads {part_name(path)}. Leave "
                "the setting out, because a network of your own gets the values as they are."
            )

    def lines(self, is_normalized: bool) -> Iterator[tuple[str, bool]]:
        """A sentence for each part, and whether it tells of a guess."""
        for path, part in leaves(self.space):
            subject = f"Reading {part_name(path)}, {list(part.shape or ())} {part.dtype},"
            is_standardized = is_normalized and np.dtype(part.dtype).kind == "f"
            if path not in self.formats and self.formats:
                yield f"No bundled network reads {part_name(path)}.", False
            elif path not in self.formats:
                yield f"{subject} as the algorithm's own networks do.", False
            for each in self.formats.get(path, ()):
                line = f"{subject} as {_in_words(each, part, is_standardized)}."
                if each.is_guess:
                    other = _other_layout(each.layout, part.shape or ())
                    yield f"{line} That is a guess. Otherwise {how_to_set(path, other)}.", True
                elif _looks_like_pixels(part, each) and not (is_standardized or path in self.given):
                    yield f"{line} If they are pixels, {how_to_set(path, 'pixels')}.", True
                else:
                    yield line, False

    def taken_for_pixels(self) -> list[Path]:
        return [
            path
            for path, formats in self.formats.items()
            if formats[0].values == "pixels" and "values" not in self.given.get(path, {})
        ]


_reading: ContextVar[Reading | None] = ContextVar("reading", default=None)


def plan_reading(space: Space[Any], setting: Setting, version: int) -> Reading:
    """Checks `setting` against `space`."""
    reading = Reading(map_leaves(space, lambda _, part: copy.copy(part)), version)
    parts = {path: x for path, x in leaves(reading.space) if not _has_categories(x)}
    keys = {_key(path): path for path, _ in leaves(space)}
    if isinstance(setting, str):
        setting = dict.fromkeys(map(_key, parts or keys.values()), setting)
    for key, words in (setting or {}).items():
        if key not in keys:
            known = ", ".join(map(repr, keys))
            remedy = f" Its parts are {known}." if "" not in keys else " Give the text alone."
            raise InputError(
                f"{SETTING} names {key!r}, which is no part of the observation."
                + (suggest(key, keys) or remedy)
            )
        reading.given[keys[key]] = _parse(words, keys[key], dict(leaves(space))[keys[key]])
    return reading


def check_setting(setting: object) -> None:
    texts = [*setting, *setting.values()] if isinstance(setting, Mapping) else [setting]
    if setting is not None and not all(isinstance(text, str) for text in texts):
        raise InputError(
            f"{SETTING} is {setting!r}; it must be a text such as 'raw', or one for each part: "
            "{'camera': 'HWC pixels'}."
        )


def how_to_set(path: Path, words: str) -> str:
    return f"set {SETTING} = { ({_key(path): words} if path else words)!r}"


def choose_formats(parts: Sequence[Space[Any]], smallest_side: int | None) -> list[Format]:
    """For a network's inputs. `smallest_side` is what its convolutions need; None without any."""
    reading = _reading.get() or Reading(spaces.Tuple(()))
    paths = {id(part): path for path, part in leaves(reading.space)}
    given = [reading.given.get(paths[id(part)], {}) if id(part) in paths else {} for part in parts]
    guess = _first_layout if reading.version == 1 else _layout
    layouts = [
        (own["layout"], False) if "layout" in own else guess(part, smallest_side or 0)
        for part, own in zip(parts, given, strict=True)
    ]
    if not any(layout for layout, _ in layouts):  # convolutions were asked for, so take any grid
        layouts = [
            x if "layout" in own or _is_narrow(part, smallest_side or 0) else _grid_layout(part)
            for x, part, own in zip(layouts, parts, given, strict=True)
        ]
    formats = []
    for part, own, (layout, is_guess) in zip(parts, given, layouts, strict=True):
        values = "categories" if _has_categories(part) else "pixels" if _has_pixels(part) else "raw"
        if smallest_side is None:
            layout, is_guess = "", False
        formats.append(chosen := Format(layout, own.get("values", values), is_guess))
        if id(part) in paths:
            seen = reading.formats.setdefault(paths[id(part)], [])
            seen += [] if chosen in seen else [chosen]
    return formats


def _layout(space: Space[Any], smallest_side: int) -> tuple[str, bool]:
    shape = space.shape or ()
    if _has_categories(space) or len(shape) < 2:
        return "", False
    if len(shape) > 2:
        return _grid_layout(space)
    if _has_pixels(space) and min(shape) >= min(smallest_side, _SMALLEST_SIDE):
        return "HW", min(shape) <= _MOST_COLOURS  # as stacked vectors are
    return ("HW", True) if min(shape) >= max(smallest_side, _SMALLEST_SIDE) else ("", False)


def _grid_layout(space: Space[Any]) -> tuple[str, bool]:
    """Axes before the last three are those of stacked frames."""
    shape = space.shape or ()
    if len(shape) < 3 or 0 in shape:
        return ("HW" if len(shape) == 2 and 0 not in shape else ""), False
    first, middle, last = shape[-3:]
    if (first == middle) != (middle == last):  # the two equal axes are the spatial ones
        is_first = middle == last
        is_guess = middle <= _MOST_COLOURS < max(first, last)
    else:
        is_first = first <= last
        is_guess = (first <= _MOST_COLOURS) == (last <= _MOST_COLOURS)
    if len(shape) > 3 and middle <= _MOST_COLOURS < max(shape):  # the frames may come last
        is_guess = True
    return "C" * (len(shape) - 3) + ("CHW" if is_first else "HWC"), is_guess


def _is_narrow(space: Space[Any], smallest_side: int) -> bool:
    return min(space.shape or (0,)) < max(smallest_side, 2) and len(space.shape or ()) < 3


def _first_layout(space: Space[Any], _: int) -> tuple[str, bool]:
    shape = space.shape or ()
    if len(shape) == 3 and not _has_categories(space):
        return ("CHW" if shape[0] <= shape[2] else "HWC"), False
    return ("HW" if len(shape) == 2 and _has_pixels(space) else ""), False


def _other_layout(layout: str, shape: tuple[int, ...]) -> str:
    if len(shape) == 2:
        return "flat"
    if len(shape) > 3 and shape[-2] <= _MOST_COLOURS < min(shape[:2]):
        return "HW".ljust(len(shape), "C")
    return layout[:-3] + ("HWC" if layout.endswith("CHW") else "CHW")


def _parse(text: str, path: Path, space: Space[Any]) -> dict[str, str]:
    given, axes = {}, len(space.shape or ())
    for word in text.replace(",", " ").split() or [text]:
        letters = word.upper()
        if word.lower() in ("pixels", "raw") and not _has_categories(space):
            given["values"] = word.lower()
        elif word.lower() == "flat":
            given["layout"] = ""
        elif len(letters) == axes and sorted(letters.replace("C", "")) == ["H", "W"]:
            given["layout"] = letters
        else:
            words = "'flat'" if _has_categories(space) else "'pixels' or 'raw', and 'flat'"
            layout = f" or a letter for each axis, as in '{'C' * (axes - 2)}HW'" * (axes > 1)
            raise InputError(
                f"{SETTING} has {word!r} for {part_name(path)}, of shape {space.shape}. That takes "
                f"{words}{layout}. For one part among several, write {{'key': '...'}}."
            )
    return given


def _in_words(chosen: Format, space: Space[Any], is_standardized: bool) -> str:
    values = {
        "pixels": "pixels, divided by 255",
        "raw": "standardized numbers" if is_standardized else "numbers, unscaled",
        "categories": "categories, one-hot",
    }[chosen.values]
    if not chosen.layout:
        return f"a vector of {values}"
    channels, height, width = chosen.image_shape(space)
    size = f"{height}x{width} with {channels} channel{'s' * (channels > 1)}"
    return f"an image of {size} ({chosen.layout}), of {values}"


def _looks_like_pixels(space: Space[Any], chosen: Format) -> bool:
    if chosen.values != "raw" or not isinstance(space, spaces.Box) or len(space.shape) < 2:
        return False
    return bool(space.low.size and (space.low == 0).all() and (space.high == 255).all())


def _has_pixels(space: Space[Any]) -> bool:
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return is_bytes and bool((space.high == 255).any())  # type: ignore[attr-defined]


def _has_categories(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def _key(path: Path) -> str:
    return ".".join(map(str, path))
