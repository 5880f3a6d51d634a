"""Exact mode: what it refuses, and how a worker is set up for it."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import torch

from alf_ddp.algorithms import Algorithm
from alf_ddp.distributed.blocks import Blocks
from alf_ddp.distributed.consistency import batch_dependent_layers, global_generator_states
from alf_ddp.errors import InputError
from alf_ddp.recording.fingerprints import changed, fingerprints

OFF = "or set TrainerConfig.exact_blocks = 0"
DRAWS = "Training draws from the global generator of {}, where an algorithm should use self.sample"

_WATCHED = 3  # iterations from the start, and again from the first update


def check_blocks(blocks: int, slots: int, workers: int) -> None:
    if blocks > slots:
        raise InputError(
            f"There are {blocks} blocks for {slots} environments, and each needs one. Lower "
            "TrainerConfig.exact_blocks, or raise create_environment.num_parallel_environments."
        )
    if 0 < blocks < workers:
        raise InputError(
            f"There are {workers} workers for {blocks} blocks, and each needs one. Use fewer "
            "workers, or for a new run, raise TrainerConfig.exact_blocks."
        )


def check_layers(algorithm: Algorithm, is_partitioned: bool) -> None:
    if is_partitioned and not all(p.is_contiguous() for p in algorithm.parameters()):
        raise InputError(
            "Partitioning rounds otherwise for weights that are not contiguous, as with "
            f"channels_last. Make them so, turn off TrainerConfig.partition_optimizer, {OFF}."
        )
    if layers := batch_dependent_layers(algorithm):
        raise InputError(
            f"Exact mode cannot take dropout or batch normalization, as in {layers[0]}: its draws "
            f"or its statistics depend on who runs which rows. Remove it, {OFF}."
        )


@contextmanager
def repeatable_kernels(device: torch.device, is_exact: bool) -> Iterator[None]:
    """Keeps kernels from rounding in another way on each call, and in exact mode on each worker."""
    with ExitStack() as stack:

        def change(owner: object, name: str, value: bool) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if device.type == "cuda":
            # By default cuDNN's convolutions add in any order, and with TF32's three digits.
            change(torch.backends.cudnn, "deterministic", True)
            with suppress(RuntimeError):  # the user has chosen, by the newer fp32_precision
                change(torch.backends.cudnn, "allow_tf32", False)
        if is_exact:  # kernels split their sums by the number of threads
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if is_exact and device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
            change(torch.backends.cudnn, "benchmark", False)
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)  # spares replay
        yield


@contextmanager
def without_global_draws(device: torch.device) -> Iterator[None]:
    before = global_generator_states(device)
    yield
    for name, state in global_generator_states(device).items():
        if state != before[name]:
            raise inexact_draws(name)


def inexact_draws(generator: str) -> InputError:
    return InputError(f"{DRAWS.format(generator)}. That cannot be exact. Change it, {OFF}.")


class ChangeWatch:
    """In the first iterations, looks for changes to the algorithm that exact mode cannot have."""

    def __init__(self, algorithm: Algorithm, blocks: Blocks) -> None:
        self._algorithm, self._blocks = algorithm, blocks
        self._changes: Counter[str] = Counter()
        self._iterations = self._learning_iterations = 0

    @contextmanager
    def iteration(self) -> Iterator[None]:
        algorithm, updates = self._algorithm, self._algorithm.num_updates
        is_early = self._iterations < _WATCHED or 0 < self._learning_iterations <= _WATCHED
        self._blocks.watch = self._in_blocks if self._blocks.total and is_early else nullcontext
        yield
        self._iterations += 1
        self._learning_iterations += algorithm.num_updates > updates

    @contextmanager
    def _in_blocks(self) -> Iterator[None]:
        """What a block changes in the algorithm, it changes as often as its worker has blocks."""
        before = fingerprints(self._algorithm)
        yield
        for name in changed(before, fingerprints(self._algorithm)):
            self._changes[name] += 1
            if self._changes[name] > 1:  # the first may have filled a cache
                raise InputError(
                    f"{type(self._algorithm).__name__} changes {name} while it works on a batch, "
                    "so it would depend on how many blocks a worker has. Make it a buffer that "
                    f"after_update changes, keep it in the recurrent state, {OFF}."
                )
