"""The batch sizes that an iterator allows, and how a worker cuts its share of one into parts."""

from dataclasses import dataclass

from alf_ddp.adaptive.goodput import Ladder
from alf_ddp.errors import InputError, check_integer


@dataclass(frozen=True)
class Limits:
    batch_size: int
    max_batch_size: int | None
    local_bsz_bounds: tuple[int | None, int | None] | None

    def __post_init__(self) -> None:
        check_integer("batch_size", self.batch_size, 1)
        if self.max_batch_size is not None:
            check_integer("max_batch_size", self.max_batch_size, self.batch_size)
        if (bounds := self.local_bsz_bounds) is None:
            return
        if not isinstance(bounds, tuple | list) or len(bounds) != 2:
            raise InputError(
                f"local_bsz_bounds is {bounds!r}; it must be the least and the most that a worker "
                "takes at once, such as (8, 128). Either may be None."
            )
        if bounds[0] is not None:
            check_integer("The lower of local_bsz_bounds", bounds[0], 1)
        if bounds[1] is not None:
            check_integer("The upper of local_bsz_bounds", bounds[1], bounds[0] or 1)

    def parts(self, size: int, workers: int, measured: bool) -> int:
        """In how many parts each worker takes its share. The noise scale needs two in all."""
        least, most = self.local_bsz_bounds or (None, None)
        fewest = 2 if measured and workers == 1 and size >= 2 * (least or 1) else 1
        return max(-(-size // (workers * (most or size))), fewest)

    def ladder(self, workers: int, available: int) -> Ladder:
        """The sizes that fit: the first, doubled again and again, but not beyond the data."""
        top = max(min(self.max_batch_size or 0, available), self.batch_size)
        doublings = range((top // self.batch_size).bit_length())
        sizes = sorted({top, *(self.batch_size << doubling for doubling in doublings)})
        least = (self.local_bsz_bounds or (None, None))[0] or 0
        ladder = {size: self.parts(size, workers, measured=False) for size in sizes}
        fitting = {size: n for size, n in ladder.items() if size >= least * workers * n}
        if self.max_batch_size is not None and workers == 1:
            measurable = {size: n for size, n in fitting.items() if self.parts(size, 1, True) > 1}
            fitting = measurable or fitting
        if fitting:
            return fitting
        raise InputError(
            f"A batch of {top} over {workers} worker(s) cannot be cut into parts within "
            f"local_bsz_bounds={self.local_bsz_bounds}. Lower the first bound, raise the batch "
            "size, or use fewer workers."
        )
