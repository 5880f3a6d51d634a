"""How acting and learning run: as Python, recorded, native or compiled. Only this file knows."""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    context,
    first_weight,
    learns_through_unroll,
)
from alf_ddp.data.records import separated
from alf_ddp.distributed.blocks import Blocks, block_index, run_alone
from alf_ddp.distributed.summaries import Entry, Summaries, entry
from alf_ddp.engine.plan import Plan
from alf_ddp.errors import InputError, describe
from alf_ddp.native.large_products import LargeProducts
from alf_ddp.native.library import Unavailable, library
from alf_ddp.nesting import map_tensors
from alf_ddp.networks.encoding import Encoder
from alf_ddp.randomness import Noise
from alf_ddp.recording.declarations import find_obstacle
from alf_ddp.recording.recorded import Recorded
from alf_ddp.recording.tape import step_with
from alf_ddp.torch_internals import lacking

_log = logging.getLogger(__name__)

_STEPS = "forward", "__call__", "rollout_step", "train_step", "calc_loss"

_LARGE = 1_000_000  # parameters; smaller networks spend their time waiting for Python
_NATIVE_PARTS = "acting", "learning", "kernels"


class Call(NamedTuple):
    """One block's call of a step.

    Attributes:
        noise: what the algorithm samples from.
        argument: a nest of tensors.
        constants: the first says whether the rows are padding, which has no summaries.
        rows: the block's, in a nest that all blocks share.
    """

    noise: Noise
    argument: Any
    constants: tuple[Any, ...]
    rows: slice = slice(0, 0)


class Execution:
    """Chooses the fastest way that the algorithm allows, for one whose parameters are in place.

    Args:
        was_native: for a run that is resumed, its `native_parts`.
        others_lack: the `compiler_lack` of another worker.

    Attributes:
        is_marked: all code in the algorithm's steps is marked `@recordable`.
        is_large: its time goes to the arithmetic, and not to Python.
        is_native: the C library takes the optimizers' steps and the large products.
        around_kernels: gives a block for the networks' work outside the wrapped steps.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        plan: Plan,
        summaries: Summaries,
        was_native: Sequence[str] | None = None,
        others_lack: str | None = None,
    ) -> None:
        self._algorithm, self._plan, self._summaries = algorithm, plan, summaries
        self._recorded: dict[str, Recorded] = {}
        is_off_policy = isinstance(algorithm, OffPolicyAlgorithm)
        steps = (*_STEPS, "preprocess_experience", "calc_priority") if is_off_policy else _STEPS
        self._obstacle = find_obstacle(algorithm, steps) or lacking("recording")
        self.is_marked = self._obstacle is None
        # A step that could be recorded computes in the same way when it is not.
        self._as_if_recorded: Any = nullcontext
        if learns_through_unroll(algorithm):
            self._obstacle = f"{type(algorithm).__name__} learns through the graph of its unroll"
        elif self.is_marked:
            self._as_if_recorded = partial(step_with, like=first_weight(algorithm))
        if not plan.record_steps:
            self._obstacle = "TrainerConfig.record_steps is off"
        for module in algorithm.modules():
            if isinstance(module, Encoder):
                module.in_bfloat16 = plan.bfloat16
        if plan.compile:
            _check_compiler(first_weight(algorithm).device)
            for network in _networks(algorithm) if self._obstacle else ():
                network.compile()
        self.is_large = sum(p.numel() for p in algorithm.parameters()) >= _LARGE
        self._is_kept = was_native is not None and plan.native is None
        self._native_parts = list(was_native or () if self._is_kept else _NATIVE_PARTS)
        self._not_native = self._find_why_not_native(others_lack)
        self.is_native = self._not_native is None
        self.around_kernels: Any = (
            LargeProducts if self.is_native and self.is_large else nullcontext
        )

    def native_parts(self) -> list[str]:
        """What a resumed run must keep native, and no more, to round as this one goes on to."""
        parts = self._native_parts if self.is_native or self._is_kept else []
        return [x for x in parts if not (x in self._recorded and self._recorded[x].is_ending())]

    def _find_why_not_native(self, others_lack: str | None) -> str | None:
        """An empty text where there is nothing to gain."""
        plan = self._plan
        is_possible = plan.record_steps and self.is_marked and first_weight(self._algorithm).is_cpu
        if not is_possible or plan.compile or (self._obstacle and not self.is_large):
            return ""
        if plan.native is False:
            return "TrainerConfig.native is off"
        if not self._native_parts:
            return "the run began without native code; to change that, set TrainerConfig.native"
        reason = others_lack or compiler_lack()
        if reason and self._is_kept and plan.exact_blocks:
            raise InputError(
                f"The run began with native code, and {reason}, so it cannot go on exactly. To go "
                "on with other rounding, set TrainerConfig.native = False."
            )
        return reason

    def wrap(
        self,
        function: Callable[..., Any],
        kind: str,
        name: str,
        blocks: Blocks,
        copies: bool = False,
    ) -> Callable[..., list[Any]]:
        """Wraps `function(argument, *constants)`, which has no side effects.

        The result takes a `Call` for each block, and gives their results. If it is also given a
        `shared` nest, each argument becomes a pair: the block's rows of that, and its own.

        Args:
            kind: "acting" or "learning".
            name: for messages.
            copies: the results must outlast the next call.
        """

        def with_summaries(nest: Any, is_padding: bool, *constants: Hashable) -> Any:
            entries: list[Entry] = []

            def report(name: str, values: Tensor | float) -> None:
                if not (is_padding and isinstance(values, Tensor) and values.dim()):
                    entries.append(entry(name, values))

            with context(report=report), self._as_if_recorded():
                return function(nest, is_padding, *constants), tuple(entries)

        recorded = None
        if not self._obstacle:
            is_native = self.is_native and kind in self._native_parts
            options = self._algorithm, self._plan.compile, run_alone, is_native, self.around_kernels
            keys = self._plan.exact_blocks or 1
            forgets = self._plan.priority_replay  # by which a worker's share takes many sizes
            recorded = self._recorded[kind] = Recorded(
                name, with_summaries, *options, keys, forgets
            )

        def in_block(call: Call, argument: Any) -> Any:
            with context(noise=call.noise):
                if recorded:  # a block has its own, whose results the next block leaves alone
                    return finished(recorded(argument, *call.constants, key=block_index()))
                with self.around_kernels():
                    return finished(with_summaries(argument, *call.constants))

        def finished(result_and_entries: tuple[Any, Sequence[Entry]]) -> Any:
            result, entries = result_and_entries
            if entries:
                self._summaries.add_entries(entries)
            return map_tensors(Tensor.clone, result) if recorded and copies else result

        def step(calls: Sequence[Call], shared: Any = None) -> list[Any]:
            if recorded and blocks.take_turns:
                plays = [(context(noise=call.noise), *call[1:]) for call in calls]
                if results := recorded.play_in_turn(plays, shared):
                    return list(map(finished, results))
            arguments = [call.argument for call in calls]
            if shared is not None:
                sizes = [call.rows.stop - call.rows.start for call in calls]
                parts = separated(shared, sizes) if blocks.total else [shared]
                arguments = list(zip(parts, arguments, strict=True))
            return blocks.map(in_block, calls, arguments)

        return step

    def check_soon(self) -> None:
        for recorded in self._recorded.values():
            recorded.check_soon()

    @property
    def is_broken(self) -> bool:
        """Whether a step has done what its `@recordable` had ruled out."""
        return any(each.is_broken for each in self._recorded.values())

    def describe(self) -> dict[str, str]:
        """The entry `execution` of `run.json`. A step may turn to Python at any call."""
        if self._obstacle and self._plan.compile:
            reason = f"{self._obstacle}, so each network is compiled alone"
            return {"acting": "compiled", "learning": "compiled", "reason": reason}
        ways, reasons = {"acting": "python", "learning": "python"}, [self._obstacle]
        for kind, each in self._recorded.items():
            if not (each.refusal or each.too_large):
                played = "native" if each.is_native and not each.lack else "recorded"
                ways[kind] = "compiled" if self._plan.compile else played
            reasons.append(each.refusal or each.too_large or each.lack)
        return ways | {"reason": "; ".join(filter(None, [*reasons, self._not_native]))}


def compiler_lack() -> str | None:
    """Why this process has no native library; None if it has."""
    try:
        library()
    except Unavailable as error:
        return str(error)
    return None


def _networks(module: nn.Module) -> list[nn.Module]:
    """The outermost modules within `module` that can be called, and have parameters."""
    networks = []
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            networks += _networks(child)
        elif list(child.parameters()):
            networks.append(child)
    return networks


def _check_compiler(device: torch.device) -> None:
    _log.info("torch.compile needs up to a few minutes in the first iterations.")
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=device))
    except Exception as error:
        raise InputError(
            "TrainerConfig.compile is on, but torch.compile does not work here: "
            f"{describe(error).splitlines()[0]}. Install a C++ compiler, or set it to False."
        ) from error
