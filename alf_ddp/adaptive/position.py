"""Where a script stands: in its epochs, and in each pass over training data."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

from alf_ddp.errors import InputError

_EPOCH, _OUTSIDE, _REPEAT = "epoch", "outside", "repeat"


class LocalBatch(NamedTuple):
    """One part of a step, for one worker.

    Attributes:
        origin: where in the data `batch` is from.
        size: its samples; 0 if it is only padding.
        total: the samples of the whole step, over all parts and workers.
    """

    batch: Any
    origin: Any
    size: float
    total: float
    is_first: bool
    is_last: bool


class Cursor(ABC):
    """A position in a pass over data. It advances when a step is `taken` and then committed.

    Attributes:
        epoch: identifies this pass, and so decides the order of its samples.
        taken: the size of the step whose last part has been handed out; otherwise 0.
    """

    def __init__(self, epoch: tuple[int, int]) -> None:
        self.epoch = epoch
        self.taken = 0

    def commit(self) -> None:
        if self.taken:
            self._advance(self.taken)
            self.taken = 0

    def next_pass(self) -> None:
        self.epoch = self.epoch[0] + 1, self.epoch[1]
        self._rewind()

    def state_dict(self) -> dict[str, Any]:
        """Every worker calls this."""
        return {"data": self._describe(), "epoch": self.epoch, "position": self._position()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["data"] != self._describe():
            raise InputError(
                f"The run stopped in a pass over {state['data']}, and is now given "
                f"{self._describe()}. Go back to the same data, or choose another root_dir."
            )
        self.epoch, self.taken = tuple(state["epoch"]), 0
        self._seek(state["position"])

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @abstractmethod
    def local_batches(self, size: int, parts: Iterator[int]) -> Generator[LocalBatch, None, None]:
        """Yields this worker's batches, from the current position to the end of the pass.

        The caller commits each step before it takes the next. `parts` gives, for each step, the
        number of parts into which a worker may split its share.
        """

    @abstractmethod
    def _advance(self, size: int) -> None: ...

    @abstractmethod
    def _rewind(self) -> None: ...

    @abstractmethod
    def _describe(self) -> str:
        """All that must stay the same for a position to mean the same."""

    @abstractmethod
    def _position(self) -> Any: ...

    @abstractmethod
    def _seek(self, position: Any) -> None: ...


class ScriptPosition:
    """How far the user's script has come through its epochs and loops. All workers agree on it.

    Attributes:
        epochs: how many epochs are done.
        latest: the name of the loop that took the last step, until that loop's epoch ends.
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
