"""Tracks which plain attributes of an object have changed, to save them and to bring them back."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from torch import nn

from alf_ddp.attributes.plain import (
    GENERATOR_KINDS,
    SMALL,
    NotPlain,
    TooLarge,
    checksum,
    is_ordinary_object,
    plain_copy,
    rebuilt,
)
from alf_ddp.torch_internals import MODULE_BOOKKEEPING, has_hooks

_log = logging.getLogger(__name__)

Changes = dict[str, Any]  # by the attribute's path, such as "curriculum.level"
Snapshot = dict[str, tuple[Any, bool]]  # a copy of each value, and whether it is the first object

FOR_MODEL_FILE = 2**14  # the budget of an attribute that goes into a model's metadata: 4 MB
_DEEPEST = 4  # objects within objects, whose attributes are tracked one by one
_CHANGED, _TOO_LARGE = "changed", "too large"


class _First(NamedTuple):
    """An attribute's value when tracking began. Of a large value, only the checksum is kept."""

    value: Any
    checksum: int | None
    small_copy: Any = NotPlain
    length: int | None = None


class AttributeTracker:
    """An attribute that has changed since the object was made is state. Any other is a setting.

    For example, `self.epsilon *= 0.99` makes `epsilon` state, and a resumed run goes on from its
    last value. But if the resumed run's constructor gives `epsilon` another first value than the
    earlier run's did, then the user has changed the setting, and the new value stays.

    Args:
        skipped: the names of the owner's attributes that are saved in another way, or not at all.
        limit: the budget of one attribute, as for `plain_copy`.

    Attributes:
        large: the paths that `snapshot` leaves out.
        lost: the paths that `load` could not bring back.
    """

    def __init__(
        self, owner: object, skipped: Collection[str] = (), limit: float = math.inf
    ) -> None:
        self._owner, self._skipped, self._limit = owner, skipped, limit
        self.large: set[str] = set()
        self._loaded: set[str] = set()
        self._first: dict[str, _First] = {}
        self.lost: set[str] = set()
        self.restart()
        self._as_made = {path: first.checksum for path, first in self._first.items()}

    def restart(self) -> None:
        """Takes the present values as the first ones, so that only later changes are state."""
        self._first = {}
        for path, value in self._attributes(enters=lambda path, value: True, with_objects=True):
            self._first[path] = _first_of(value, self._limit)

    def snapshot(self) -> Snapshot:
        """Copies the small attributes, quickly enough to be done before every episode."""
        found = {}
        for path, value in self._attributes(enters=self._is_first_object):
            if path not in self.large:
                try:
                    found[path] = plain_copy(value, SMALL), self._is_first_object(path, value)
                except TooLarge:
                    self.large.add(path)
                except NotPlain:
                    pass
        return found

    def changes(self, snapshot: Snapshot | None = None, budget: float = math.inf) -> Changes:
        """What a checkpoint keeps: the state in a `snapshot`, or else the present state.

        An attribute that has changed and exceeds the `budget` is only named.
        """
        found: Changes = {}
        if snapshot is None:
            snapshot = self.snapshot()
            for path, value in self._attributes(enters=self._is_first_object):
                try:
                    if path in self.large:
                        plain = plain_copy(value, min(budget, self._limit))
                        snapshot[path] = plain, self._is_first_object(path, value)
                except TooLarge:
                    if self._has_changed_unseen(path, value):
                        found[path] = [_TOO_LARGE, None]
                except NotPlain:
                    pass
        for path, (plain, is_first_object) in snapshot.items():
            first = self._first.get(path)
            if first is None or first.checksum != checksum(plain) or path in self._loaded:
                found[path] = [_CHANGED, [plain, self._as_made.get(path), is_first_object]]
        return found

    @staticmethod
    def drop_too_large(changes: Changes) -> list[str]:
        """Removes the attributes that `changes` only names, and gives their paths."""
        paths = [path for path, change in changes.items() if change[0] == _TOO_LARGE]
        for path in paths:
            del changes[path]
        return paths

    def load(self, changes: Changes, device: Any = "cpu") -> None:
        """Gives the attributes the values in `changes`, but for those whose setting has changed.

        Args:
            device: for tensors that were not on the CPU.
        """
        for path, change in changes.items():
            kind = change[0] if isinstance(change, list) else None
            if kind == _TOO_LARGE:
                self.lost.add(path)
            elif kind != _CHANGED:  # a bare copy, as format 1 may also hold it
                self._set(path, change, in_place=False, device=device)
            elif not self._is_changed_setting(path, *change[1][:2]):
                self._set(path, change[1][0], in_place=change[1][2], device=device)

    def forget(self) -> None:
        """Gives the small attributes their first values back."""
        for path, (_, is_first_object) in self.snapshot().items():
            if (first := self._first.get(path)) and first.small_copy is not NotPlain:
                self._set(path, first.small_copy, is_first_object, device="cpu")
        self._loaded.clear()

    def _is_changed_setting(self, path: str, plain: Any, as_made: int | None) -> bool:
        now = self._as_made.get(path)
        if None in (now, as_made) or now == as_made:
            return False
        if now == checksum(plain):  # this very object has served the run's earlier start
            self._as_made[path] = as_made
            return False
        # A generator that was made without a seed starts from another state each time.
        return not (isinstance(plain, list) and plain[0] in GENERATOR_KINDS)

    def _set(self, path: str, plain: Any, in_place: bool, device: Any) -> None:
        *parents, name = path.split(".")
        try:
            holder = self._owner
            for parent in parents:
                holder = vars(holder)[parent]
            current = vars(holder).get(name, getattr(type(holder), name, None))
            if name not in vars(holder) or _checksum_of(current, self._limit) != checksum(plain):
                vars(holder)[name] = rebuilt(plain, current, in_place=in_place, device=device)
            self._loaded.add(path)
        except (NotPlain, KeyError, TypeError, ValueError):  # the user's classes have changed
            self.lost.add(path)

    def _has_changed_unseen(self, path: str, value: Any) -> bool:
        """For a value that is too large to copy. Beyond the limit, only its length can tell."""
        first = self._first.get(path)
        if first is None or (isinstance(value, Sized) and len(value) != first.length):
            return True
        return first.checksum is not None and first.checksum != _checksum_of(value, self._limit)

    def _is_first_object(self, path: str, value: Any) -> bool:
        return path in self._first and self._first[path].value is value

    def _attributes(
        self, enters: Callable[[str, Any], bool], with_objects: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Each path with its value. An ordinary object that `enters` accepts gives its own."""
        holders, seen = [("", self._owner)], {id(self._owner)}
        for prefix, holder in holders:
            for name, value in list(vars(holder).items()):
                if "." in name or (not prefix and name in self._skipped):
                    continue
                path = prefix + name
                if is_ordinary_object(value) and enters(path, value):
                    if id(value) not in seen and path.count(".") < _DEEPEST:
                        seen.add(id(value))
                        holders.append((f"{path}.", value))
                    if not with_objects:
                        continue
                yield path, value


def _first_of(value: Any, limit: float) -> _First:
    if is_ordinary_object(value):  # its attributes answer for it, until it is replaced
        return _First(value, _checksum_of(value, budget=SMALL))
    try:
        small_copy = plain_copy(value, SMALL)
    except NotPlain:
        return _First(value, checksum=None)
    except TooLarge:
        return _First(value, _checksum_of(value, limit), length=len(value))
    return _First(value, checksum(small_copy), small_copy)


def _checksum_of(value: Any, budget: float = math.inf) -> int | None:
    try:
        return checksum(plain_copy(value, budget))
    except (NotPlain, TooLarge):
        return None


def warn_of_lost(names: Collection[str], remedy: str) -> None:
    """`remedy` names the methods by which the attributes' owner can save itself."""
    if names:
        _log.warning(
            "%s could not be brought back, so this run may differ from an unbroken one. The value "
            "was too large to save, or its class is not defined yet. Define the methods %s.",
            ", ".join(names),
            remedy,
        )


class ModuleTracker:
    """The same for a module and all modules in it, and which of their parameters are frozen.

    A module that defines torch's `get_extra_state` saves its attributes by itself.

    Args:
        skipped: the names, as in a `state_dict`, of attributes that are saved in another way.
    """

    def __init__(self, root: nn.Module, skipped: Collection[str] = ()) -> None:
        self._root, self._trackers = root, {}
        for prefix, module in root.named_modules():
            if type(module).get_extra_state is nn.Module.get_extra_state:
                own = {x.rpartition(".")[2] for x in skipped if x.rpartition(".")[0] == prefix}
                if has_hooks(module):  # weight_norm's hook computes it anew in each call
                    own.add("weight")
                self._trackers[prefix] = AttributeTracker(module, MODULE_BOOKKEEPING | own)
        self._were_trained = self._are_trained()

    @property
    def lost(self) -> list[str]:
        """The attributes that `load_state_dict` could not bring back."""
        trackers = self._trackers.items()
        return [f"{prefix}.{path}".lstrip(".") for prefix, x in trackers for path in sorted(x.lost)]

    def state_dict(self) -> dict[str, Any]:
        """Empty if nothing has changed."""
        changes = {prefix: tracker.changes() for prefix, tracker in self._trackers.items()}
        state = {
            "attributes": {prefix: own for prefix, own in changes.items() if own},
            "requires_grad": dict(sorted(self._are_trained().items() - self._were_trained.items())),
        }
        return {key: part for key, part in state.items() if part}

    def for_model_file(self) -> tuple[dict[str, Any], list[str]]:
        """A `state_dict` for a policy, and the names of the attributes too large for it."""
        attributes, too_large = {}, []
        for prefix, tracker in self._trackers.items():
            changes = tracker.changes(budget=FOR_MODEL_FILE)
            too_large += [f"{prefix}.{x}".lstrip(".") for x in tracker.drop_too_large(changes)]
            if changes:
                attributes[prefix] = changes
        return {"attributes": attributes} if attributes else {}, too_large

    def load_state_dict(self, state: Mapping[str, Any], device: Any = "cpu") -> None:
        for prefix, changes in state.get("attributes", {}).items():
            if prefix in self._trackers:
                self._trackers[prefix].load(changes, device=device)
        for name, parameter in self._root.named_parameters():
            parameter.requires_grad_(
                state.get("requires_grad", {}).get(name, parameter.requires_grad)
            )

    def _are_trained(self) -> dict[str, bool]:
        return {name: x.requires_grad for name, x in self._root.named_parameters()}
