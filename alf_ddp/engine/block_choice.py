"""Chooses a run's number of blocks, which keeps the results independent of the workers."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import nn

from alf_ddp.algorithms.base import Algorithm, defines
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.distributed.collectives import all_gather, rank
from alf_ddp.engine.execution import is_large, why_python
from alf_ddp.engine.settings import EngineSettings, Sizes
from alf_ddp.environments import EnvironmentRecipe
from alf_ddp.errors import InputError
from alf_ddp.recording.fingerprints import changed, fingerprints

_log = logging.getLogger(__name__)

OFF = "or set TrainerConfig.exact_blocks = 0"

_ASK_FOR_BLOCKS = (
    "for identical results, set TrainerConfig.exact_blocks to the largest number of workers that "
    "you will use"
)
_SIMULATOR = "create_environment.batched seeds each worker's simulator as a whole"

_MOST_BLOCKS = 8  # the most blocks that a run chooses by itself
# A run chooses more than two blocks only if each block gets this many slots when acting, and this
# many steps when learning.
_LEAST_SLOTS, _LEAST_STEPS = 8, 64
# Changes are looked for in this many iterations at the start, and again after the first update.
_WATCHED = 3
# These layers have no native code. torch runs them, on one thread if the run has fixed blocks.
_SLOW_LAYERS = nn.Conv1d, nn.Conv3d, nn.ConvTranspose2d, nn.RNNBase, nn.MultiheadAttention


class BlockChoice(NamedTuple):
    """The number of blocks that a run has, and whether the run can use them at present.

    Attributes:
        chosen: the number that `run.json` records and a resumed run keeps. 0 means that each worker
            is one block.
        why_not: the reason why each worker is one block in this launch, or None if the chosen
            blocks are in use.
    """

    chosen: int
    why_not: str | None

    @property
    def in_use(self) -> int:
        return 0 if self.why_not else self.chosen

    def describe(self) -> str:
        """Returns the console line that says how the number of workers affects the results."""
        if self.why_not == _SIMULATOR:
            return (
                "Other numbers of workers give other episodes, as another seed would, unless the "
                "simulator has separate random numbers for each environment. In that case, other "
                "numbers of workers give this run up to rounding."
            )
        if self.why_not:
            return f"Other numbers of workers give this run up to rounding, since {self.why_not}."
        if self.chosen == 1:
            return "With 1 block, a restart gives this run bit for bit."
        return f"With {self.chosen} blocks, 1 to {self.chosen} workers give this run bit for bit."


def choose_blocks(
    settings: EngineSettings,
    sizes: Sizes,
    algorithm: Algorithm,
    recipe: EnvironmentRecipe,
    is_recordable: bool,
    workers: int,
    device: str,
    earlier: int | None,
) -> BlockChoice:
    """Chooses the number of blocks. Raises if the user's `exact_blocks` cannot be honoured.

    Args:
        is_recordable: whether the environment is batched and marked `@recordable`.
        earlier: the number of blocks of the run that is resumed, or None for a new run.
    """
    slots = recipe.num_parallel_environments
    conflict = _find_conflict(settings, algorithm, recipe, is_recordable)
    if count := settings.exact_blocks:
        if count > slots:
            raise InputError(
                f"There are {count} blocks for {slots} environments, but each block needs at "
                "least one environment. Lower TrainerConfig.exact_blocks, or raise "
                "create_environment.num_parallel_environments."
            )
        if count < workers:
            raise InputError(
                f"There are {workers} workers for {count} blocks, but each worker needs at least "
                "one block. Use fewer workers, or for a new run, raise "
                "TrainerConfig.exact_blocks."
            )
        if conflict:
            raise InputError(f"{conflict}, so the run cannot be exact. Remove that setting, {OFF}.")
        return BlockChoice(count, why_not=None)
    if settings.exact_blocks == 0:
        return BlockChoice(0, why_not="TrainerConfig.exact_blocks is 0")
    count = min(_usual_count(sizes, algorithm, slots) if earlier is None else earlier, slots)
    if not count and earlier is None:
        return BlockChoice(
            0, f"{why_python(algorithm)}, so blocks would be slow; {_ASK_FOR_BLOCKS}"
        )
    if not count:
        return BlockChoice(0, "it began without blocks")
    if workers > count:
        remedy = "for a new run, raise TrainerConfig.exact_blocks"
        return BlockChoice(count, f"it has more workers than its {count} blocks; {remedy}")
    return BlockChoice(count, conflict or _find_cost(settings, algorithm, device))


def _usual_count(sizes: Sizes, algorithm: Algorithm, slots: int) -> int:
    """Returns the default number of blocks, or 0 if blocks would slow the run down.

    The number is a power of two, so that many worker counts divide it evenly.
    """
    if why_python(algorithm):  # without a recording, each block adds Python overhead
        return 2 if is_large(algorithm) else 0
    steps = sizes.minibatch * sizes.length or sizes.base_batch
    room = min(slots // _LEAST_SLOTS, steps // _LEAST_STEPS, _MOST_BLOCKS)
    return 1 << (max(room, 2).bit_length() - 1)


def _find_conflict(
    settings: EngineSettings, algorithm: Algorithm, recipe: EnvironmentRecipe, is_recordable: bool
) -> str | None:
    """Names a setting that makes the results depend on the workers even with fixed blocks."""
    is_contiguous = all(parameter.is_contiguous() for parameter in algorithm.parameters())
    conflicts = {
        "TrainerConfig.max_unrolls_per_update chooses the batch size from measured times": (
            settings.max_unrolls_per_update > 1
        ),
        "TrainerConfig.reduce_scatter_gradients adds in an order that depends on the workers": (
            settings.reduce_scatter_gradients
        ),
        "TrainerConfig.compile chooses kernels by the machine and by timing": settings.compile,
        "TrainerConfig.partition_optimizer changes the rounding of non-contiguous weights": (
            settings.partition_optimizer and not is_contiguous
        ),
        "create_environment.overlap splits each worker's environments in two": recipe.overlap,
        _SIMULATOR: recipe.batched and not is_recordable,
    }
    return next((text for text, applies in conflicts.items() if applies), None)


def _find_cost(settings: EngineSettings, algorithm: Algorithm, device: str) -> str | None:
    """Returns why automatic blocks would slow this run down, or None if they would not."""
    if device != "cpu":
        return f"it runs on a GPU; {_ASK_FOR_BLOCKS}"
    if defines(algorithm, "activate_ddp"):
        return f"{type(algorithm).__name__} defines activate_ddp; {_ASK_FOR_BLOCKS}"
    needs_torch = settings.native is False or not settings.record_steps or settings.bfloat16
    has_slow_layer = any(isinstance(layer, _SLOW_LAYERS) for layer in algorithm.modules())
    if is_large(algorithm) and (needs_torch or has_slow_layer):
        return f"its large networks need torch's threads; {_ASK_FOR_BLOCKS}"
    return None


@contextmanager
def repeatable_kernels(device: torch.device, is_exact: bool) -> Iterator[None]:
    """Makes torch's kernels deterministic, and with `is_exact` also the same on all workers."""
    with ExitStack() as stack:

        def change(owner: object, name: str, value: bool) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if device.type == "cuda":
            # By default cuDNN's convolutions add in any order.
            change(torch.backends.cudnn, "deterministic", True)
        if is_exact:  # torch's sums depend on the number of threads; our native sums do not
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if is_exact and device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
            change(torch.backends.cudnn, "benchmark", False)
            # Filling new tensors would make the whole replay buffer be written when it is
            # allocated.
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)
        yield


class ChangeWatch:
    """Detects, in a run's first iterations, whether running a block changes the algorithm.

    A worker would make such a change once for each of its blocks, so the results would depend on
    the number of workers. If the user has asked for blocks, the run then fails. Otherwise the run
    continues with one block for each worker.

    Args:
        refuses: whether a change raises an error instead of merging the blocks.
        threads: the number of threads that torch gets back when the blocks are merged.

    Attributes:
        why_merged: the reason why the run has given up its blocks, or None if it still has them.
    """

    def __init__(self, algorithm: Algorithm, blocks: Blocks, refuses: bool, threads: int) -> None:
        self._algorithm, self._blocks, self._refuses = algorithm, blocks, refuses
        self._threads = threads
        self._changes: Counter[str] = Counter()
        self._iterations = self._learning_iterations = 0
        self.why_merged: str | None = None

    @contextmanager
    def iteration(self) -> Iterator[None]:
        algorithm, updates = self._algorithm, self._algorithm.num_updates
        is_early = self._iterations < _WATCHED or 0 < self._learning_iterations <= _WATCHED
        watches = is_early and self._blocks.count > 1
        self._blocks.watch = self._in_blocks if watches else nullcontext
        yield
        self._iterations += 1
        self._learning_iterations += algorithm.num_updates > updates
        if watches and not self._refuses:
            found = all_gather(self._find_change(), "the other workers' changes")
            if change := next(filter(None, found), None):
                self.merge_blocks(change)

    def merge_blocks(self, reason: str, warns: bool = True) -> None:
        self.why_merged = reason
        self._blocks.merge()
        torch.set_num_threads(self._threads)
        if warns and rank() == 0:
            _log.warning("%s", BlockChoice(0, reason).describe())

    def _find_change(self) -> str | None:
        for name, count in self._changes.items():
            if count > 1:  # a single change may only have filled a cache
                return f"{type(self._algorithm).__name__} changes {name} while it works on a batch"
        return None

    @contextmanager
    def _in_blocks(self) -> Iterator[None]:
        before = fingerprints(self._algorithm)
        yield
        self._changes.update(changed(before, fingerprints(self._algorithm)))
        if self._refuses and (change := self._find_change()):
            raise InputError(
                f"{change}, so the results would depend on how many blocks a worker has. Make "
                f"that change in alf_ddp.distributed.update_once or in after_update, {OFF}."
            )
