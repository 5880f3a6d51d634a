"""Tracks which plain attributes of an object have changed, to save them and to bring them back."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from torch import nn

from alf_ddp.common.plain_values import (
    GENERATOR_KINDS,
    SMALL,
    NotPlain,
    TooLarge,
    checksum,
    is_ordinary_object,
    plain_copy,
    rebuilt,
)
from alf_ddp.common.torch_internals import MODULE_BOOKKEEPING, has_hooks

_log = logging.getLogger(__name__)

Changes = dict[str, Any]  # by the attribute's path, such as "curriculum.level"
Snapshot = dict[str, tuple[Any, bool]]  # a copy of each value, and whether it is the first object

FOR_MODEL_FILE = 2**14  # the budget of an attribute that goes into a model's metadata: 4 MB
_DEEPEST = 4  # objects within objects, whose attributes are tracked one by one
_CHANGED, _TOO_LARGE, _OF_A_HANDLE = "changed", "too large", "of a handle"
_MEMBER = "member"  # in place of a copy: the name of a container beside it, and a place in that
_MOST_MEMBERS = 10_000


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
                    plain = self._as_member(path, value) or plain_copy(value, SMALL)
                    found[path] = plain, self._is_first_object(path, value)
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
        # With `self.is_open = True` and no open file, the owner would never open one.
        opened = self._holders_of_new_handles()
        for path, (plain, _) in snapshot.items():
            if plain is True and path in found and path.rpartition(".")[0] in opened:
                found[path] = [_OF_A_HANDLE, None]
        return found

    @staticmethod
    def drop_too_large(changes: Changes) -> list[str]:
        """Removes the attributes that `changes` only names, and gives their paths."""
        paths = [path for path, change in changes.items() if change[0] == _TOO_LARGE]
        for path in paths:
            del changes[path]
        return paths

    def load(self, changes: Changes, device: Any = "cpu", keeps_new_settings: bool = True) -> None:
        """Gives the attributes the values in `changes`.

        Args:
            device: for tensors that were not on the CPU.
            keeps_new_settings: leave an attribute as it is if its first value is now another.
        """
        for path, change in sorted(changes.items(), key=lambda item: _names_a_member(item[1])):
            kind = change[0] if isinstance(change, list) else None
            if kind in (_TOO_LARGE, _OF_A_HANDLE):
                self.lost.add(path)
            elif kind != _CHANGED:  # a bare copy, as format 1 may also hold it
                self._set(path, change, in_place=False, device=device)
            elif not (keeps_new_settings and self._is_changed_setting(path, *change[1][:2])):
                self._set(path, change[1][0], in_place=change[1][2], device=device)

    def forget(self) -> None:
        """Gives the small attributes their first values back."""
        for path, (_, is_first_object) in self.snapshot().items():
            if (first := self._first.get(path)) and first.small_copy is not NotPlain:
                self._set(path, first.small_copy, is_first_object, device="cpu")
            elif first and is_ordinary_object(first.value):
                vars(self._holder_of(path))[path.rpartition(".")[2]] = first.value
        self._loaded.clear()

    def _holder_of(self, path: str) -> Any:
        holder = self._owner
        for parent in path.split(".")[:-1]:
            holder = vars(holder)[parent]
        return holder

    def _as_member(self, path: str, value: Any) -> list[Any] | None:
        """After `self.task = self.tasks[2]`, the task must come back as that very object."""
        if not is_ordinary_object(value):
            return None
        holder = self._holder_of(path)
        for name, container in (dict(vars(type(holder))) | vars(holder)).items():
            if isinstance(container, list | tuple | dict) and len(container) <= _MOST_MEMBERS:
                for place, member in enumerate(_members_of(container)):
                    if member is value:
                        return [_MEMBER, [name, place]]
        return None

    def _holders_of_new_handles(self) -> set[str]:
        """The paths of the objects that have opened a file or the like since tracking began."""
        found = set()
        for path, value in self._attributes(enters=self._is_first_object):
            if path not in self._first or self._first[path].value is None:
                try:
                    self._as_member(path, value) or plain_copy(value, SMALL)
                except NotPlain:
                    found.add(path.rpartition(".")[0])
                except TooLarge:
                    pass
        return found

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
        name = path.rpartition(".")[2]
        try:
            holder = self._holder_of(path)
            current = vars(holder).get(name, getattr(type(holder), name, None))
            if isinstance(plain, list) and plain[0] == _MEMBER:
                container, place = plain[1]
                vars(holder)[name] = _members_of(getattr(holder, container))[place]
            elif name not in vars(holder) or _checksum_of(current, self._limit) != checksum(plain):
                vars(holder)[name] = rebuilt(plain, current, in_place=in_place, device=device)
            self._loaded.add(path)
        except (NotPlain, AttributeError, LookupError, TypeError, ValueError):  # a changed class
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


def _members_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _names_a_member(change: Any) -> bool:
    """Such a change is loaded last, since its container may have changed too."""
    plain = change[1][0] if isinstance(change, list) and change[0] == _CHANGED else None
    return isinstance(plain, list) and plain[0] == _MEMBER


def _first_of(value: Any, limit: float) -> _First:
    if is_ordinary_object(value):  # its attributes answer for it, until it is replaced
        return _First(value, _checksum_of(value, budget=SMALL))
    try:
        small_copy = plain_copy(value, SMALL)
    except NotPlain:
        return _First(value, checksum=None)
    except TooLarge:
        return _First(
            value,
            _checksum_of(value, limit),
            length=len(value) if isinstance(value, Sized) else None,
        )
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
            "%s could not be brought back from the checkpoint, so this run may differ from one "
            "that was never interrupted. That happens to a value that is too large, to a value "
            "whose class is not defined yet, and to a flag that was set beside a newly opened "
            "file or connection. To save such state yourself, define the methods %s.",
            ", ".join(names),
            remedy,
        )


class ModuleTracker:
    """Tracks the changed attributes of a module and its submodules, and the frozen parameters.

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
