"""Where a script stands: its epoch, and the position of each loop over training data.

A restarted script runs from its top, and opens its loops in the same order. So a loop is known by
how many came before it, in its epoch or outside any; an iterator that repeats, by how many of those
were used before it.
"""

from collections.abc import Mapping
from typing import Any

from alf_ddp.adaptive.cursor import Cursor

_EPOCH, _OUTSIDE, _REPEAT = "epoch", "outside", "repeat"


class Places:
    """The same on all workers.

    Attributes:
        epochs: how many are done.
        latest: the loop that took the last step, until its epoch ends.
    """

    def __init__(self) -> None:
        self.epochs = 0
        self.in_epoch = False
        self.latest: str | None = None
        self._opened = dict.fromkeys((_EPOCH, _OUTSIDE), 0)
        self._calls = 0
        self._broken: list[int] = []  # calls of `epochs` that a `break` ended
        self._repeating: list[Cursor] = []
        self._trained: set[str] = set()
        self._positions: dict[str, Cursor | Mapping[str, Any]] = {}

    def open(self, cursor: Cursor, repeats: bool) -> str | None:
        """Names a loop, and moves its cursor to where it stood. None if the loop is done."""
        if repeats:
            if cursor not in self._repeating:
                self._repeating.append(cursor)
            name = f"{_REPEAT}/{self._repeating.index(cursor)}"
        else:
            scope = _EPOCH if self.in_epoch else _OUTSIDE
            name = f"{scope}/{self._opened[scope]}"
            if self.in_epoch:
                cursor.epoch = self.epochs, self._opened[scope]
            self._opened[scope] += 1
        if isinstance(saved := self._positions.get(name), Mapping):
            cursor.load_state_dict(saved)
            self._positions[name] = cursor
        return None if saved is None and name in self._trained else name

    def note_step(self, name: str, cursor: Cursor) -> None:
        if name != self.latest:
            self._leave_latest()
            self.latest = name
            self._trained.add(name)
            self._positions[name] = cursor

    def open_epochs(self) -> bool:
        """Whether this call of `epochs` has anything left to do."""
        if self._opened[_EPOCH]:  # the call before it was left in the middle of an epoch
            self._broken.append(self._calls)
            self.end_epoch()
        self._calls += 1
        return self._calls not in self._broken

    @property
    def stopped_in_epoch(self) -> bool:
        return self.latest is not None and not self.latest.startswith(_OUTSIDE)

    def end_epoch(self) -> None:
        self._leave_latest()
        self.epochs += 1
        self._opened[_EPOCH] = 0
        self._trained = {name for name in self._trained if not name.startswith(_EPOCH)}

    def _leave_latest(self) -> None:
        if self.latest and not self.latest.startswith(_REPEAT):
            del self._positions[self.latest]
        self.latest = None

    def state_dict(self) -> dict[str, Any]:
        """Every worker calls this."""
        return {
            "epochs": self.epochs,
            "broken": self._broken,
            "latest": self.latest,
            "trained": sorted(self._trained),
            "positions": {
                name: each.state_dict() if isinstance(each, Cursor) else each
                for name, each in sorted(self._positions.items())
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epochs, self._broken, self.latest = state["epochs"], state["broken"], state["latest"]
        self._trained, self._positions = set(state["trained"]), dict(state["positions"])
