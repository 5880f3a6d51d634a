"""A position in one pass over a dataset. It is the same on all workers, whatever their number."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

from alf_ddp.errors import InputError


class Portion(NamedTuple):
    """One part of a step, for one worker.

    Attributes:
        origin: where in the data `batch` is from.
        size, total, is_first, is_last: as in `Part`.
    """

    batch: Any
    origin: Any
    size: float
    total: float
    is_first: bool
    is_last: bool


class Cursor(ABC):
    """Stands before the next step, until that is `taken` and then `commit`ted.

    Attributes:
        epoch: tells this pass from the others, and so picks its order.
        taken: the size of a step whose last part has been handed out; else 0.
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
    def portions(self, size: int, parts: Iterator[int]) -> Generator[Portion, None, None]:
        """This worker's, from here to the end. Each step is committed before the next is taken.

        `parts` says for each step how many a worker may have.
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
