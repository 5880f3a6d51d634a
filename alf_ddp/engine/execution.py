"""How the engine's stages run: as Python, recorded, native, as CUDA graphs or compiled."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    first_weight,
    learns_through_unroll,
)
from alf_ddp.common.torch_internals import has_hooks, lacking
from alf_ddp.engine.settings import EngineSettings
from alf_ddp.errors import InputError, describe
from alf_ddp.networks.encoding import Encoder
from alf_ddp.recording.backends.native.large_products import LargeProducts
from alf_ddp.recording.backends.native.library import compiler_lack
from alf_ddp.recording.declarations import find_obstacle
from alf_ddp.recording.recording import Backend
from alf_ddp.recording.stage import Quiet, Stage, StageOptions

_log = logging.getLogger(__name__)

_STEPS = "forward", "__call__", "rollout_step", "train_step", "calc_loss"

_FIRST_MINOR_UPDATE = 128
_LARGE = 1_000_000  # parameters; smaller networks spend their time waiting for Python


def is_large(algorithm: Algorithm) -> bool:
    """Returns whether the networks are so large that arithmetic outweighs Python's overhead."""
    return sum(parameter.numel() for parameter in algorithm.parameters()) >= _LARGE


def has_much_arithmetic(algorithm: Algorithm, rows: int, least_work: float) -> bool:
    """Returns whether an update on `rows` rows needs much arithmetic.

    That holds for convolutions, for large networks, and if the number of parameters times `rows`
    reaches `least_work`.
    """
    weights = sum(parameter.numel() for parameter in algorithm.parameters())
    has_convolution = any(
        isinstance(x, nn.Conv1d | nn.Conv2d | nn.Conv3d) for x in algorithm.modules()
    )
    return has_convolution or weights >= _LARGE or weights * rows >= least_work


def why_unmarked(algorithm: Algorithm) -> str | None:
    """Names code in the algorithm's steps that is not marked `@recordable`, or returns None."""
    steps: tuple[str, ...] = _STEPS
    if isinstance(algorithm, OffPolicyAlgorithm):
        steps += "preprocess_experience", "calc_priority"
    elif learns_through_unroll(algorithm):
        steps += ("preprocess_experience",)
    return find_obstacle(algorithm, steps)


def why_python(algorithm: Algorithm) -> str | None:
    """Returns why the algorithm's steps cannot be recorded at present, or None if they can."""
    hooked = next(filter(has_hooks, algorithm.modules()), None)
    return why_unmarked(algorithm) or (hooked and f"{type(hooked).__name__} has a hook") or None


class Execution:
    """Chooses the fastest way to run an algorithm's stages, and creates those stages.

    The algorithm's parameters must already be on their device.

    Args:
        blocks: the run's number of blocks. 0 means that each worker is one block.
        saved: this object's `state_dict` from the checkpoint, if the run is resumed.
        others_lack: the reason why another worker cannot compile native code, or None.

    Attributes:
        is_marked: whether all code in the algorithm's steps is marked `@recordable`.
        is_native: whether the C library plays the recordings, steps Adam and computes large matrix
            products.
        around_kernels: makes the context manager in which networks run outside a stage.
        quiet: tracks whether user code has run. All stages share this object.
        first_minor_update: the update from which minor stages are recorded.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        settings: EngineSettings,
        blocks: int,
        saved: Mapping[str, Any] | None = None,
        others_lack: str | None = None,
    ) -> None:
        self._algorithm, self._settings, self._saved = algorithm, settings, saved
        self._stages: dict[str, Stage] = {}
        self.quiet, self.first_minor_update = Quiet(), _FIRST_MINOR_UPDATE
        # Caches the result of `describe`, with the quiet period in which it was computed.
        self._described: tuple[object, dict[str, str]] = None, {}
        self._obstacle = why_python(algorithm) or lacking("recording")
        self.is_marked = self._obstacle is None
        if not settings.record_steps:
            self._obstacle = "TrainerConfig.record_steps is off"
        for module in algorithm.modules():
            if isinstance(module, Encoder):
                module.in_bfloat16 = settings.bfloat16
        like = first_weight(algorithm)
        if settings.compile:
            _check_compiler(like.device)
            for network in _networks(algorithm) if self._obstacle else ():
                network.compile()
        # With fixed blocks torch has one thread, so large products need native code to use more.
        gains = self.is_marked or (blocks and is_large(algorithm) and not lacking("recording"))
        may_be_native = gains and like.is_cpu and settings.record_steps and not settings.compile
        self._not_native = self._find_why_not_native(others_lack) if may_be_native else None
        self.is_native = bool(may_be_native and not self._not_native)
        takes_products = self.is_native and is_large(algorithm)
        self.around_kernels: Any = LargeProducts if takes_products else nullcontext
        backend: Backend = "native" if self.is_native else "recorded"
        if not like.is_cpu and settings.cuda_graphs:
            backend = "cuda_graph"
        self._options = StageOptions(
            backend=None if self._obstacle else "compiled" if settings.compile else backend,
            # A recordable step must give the same numbers whether it is recorded or not.
            like=like if self.is_marked else None,
            around_kernels=self.around_kernels,
            find_obstacle=partial(why_unmarked, algorithm),
            count_updates=lambda: algorithm.num_updates,
            quiet=self.quiet,
        )

    def _find_why_not_native(self, others_lack: str | None) -> str | None:
        is_kept = self._saved is not None and self._settings.native is None
        if self._settings.native is False:
            return "TrainerConfig.native is off"
        if is_kept and not (self._saved or {})["native"]:
            return "the run began without native code; to use it, set TrainerConfig.native = True"
        reason = others_lack or compiler_lack()
        if reason and is_kept and self._settings.exact_blocks:
            raise InputError(
                f"The run began with native code, and {reason}, so it cannot go on exactly. To "
                "continue with different rounding, set TrainerConfig.native = False."
            )
        return reason

    def stage(
        self, kind: str, name: str, function: Callable[..., Any], module: nn.Module | None = None
    ) -> Stage:
        """Wraps `function` in a `Stage`.

        Args:
            kind: a key that no other stage has, such as "acting" or "learning".
            name: the name of the stage in messages.
            module: the module that `function` uses. The default is the algorithm.
        """
        options = self._options
        # Without a CUDA graph, torch's multi-tensor kernels are faster on a GPU than a recording.
        is_on_gpu = not first_weight(self._algorithm).is_cpu
        is_slower = kind in ("step", "after_update") and is_on_gpu and options.backend == "recorded"
        if is_slower or (self._settings.compile and kind not in ("acting", "learning")):
            options = replace(options, backend=None)
        return self._add_stage(kind, name, function, module, options)

    def minor_stage(
        self, kind: str, name: str, function: Callable[..., Any], module: nn.Module | None = None
    ) -> Stage:
        """Wraps `function` in a stage whose recording pays off only in a long run.

        The stage is recorded from `first_minor_update` on, and only as native code or as a CUDA
        graph. The arguments are those of `stage`.
        """
        # A sampler chooses its rows on the host, which a CUDA graph cannot capture.
        is_graph = self._options.backend == "cuda_graph" and kind != "sampler"
        backend = self._options.backend if self.is_native or is_graph else None
        options = replace(self._options, backend=backend, first_update=self.first_minor_update)
        return self._add_stage(kind, name, function, module, options)

    def _add_stage(
        self,
        kind: str,
        name: str,
        function: Callable[..., Any],
        module: nn.Module | None,
        options: StageOptions,
    ) -> Stage:
        module = self._algorithm if module is None else module
        self._stages[kind] = stage = Stage(name, function, module, options)
        if self._saved and self.is_native and kind in self._saved["stages"]:
            stage.load_state_dict(self._saved["stages"][kind])
        return stage

    def state_dict(self) -> dict[str, Any]:
        """Returns what runs as native code, so that a resumed run rounds in the same way."""
        was_native = self._saved and self._settings.native is None and self._saved["native"]
        stages = {kind: stage.state_dict() for kind, stage in self._stages.items()}
        return {"native": self.is_native or bool(was_native), "stages": stages}

    def check_soon(self) -> None:
        for stage in self._stages.values():
            stage.check_soon()

    @property
    def is_broken(self) -> bool:
        """Whether a step has broken the promise that its `@recordable` mark makes."""
        return any(stage.is_broken for stage in self._stages.values())

    def describe(self) -> dict[str, str]:
        """Returns the entry `execution` of `run.json`.

        The answer can change during a run, because a stage may fall back to Python at any call.
        """
        period = self.quiet.period
        if not period or period is not self._described[0]:
            self._described = period, self._describe()
        return self._described[1]

    def _describe(self) -> dict[str, str]:
        if self._obstacle and self._settings.compile:
            reason = f"{self._obstacle}, so each network is compiled alone"
            return {"acting": "compiled", "learning": "compiled", "reason": reason}
        ways, reasons = {}, [self._obstacle]
        for kind, stage in self._stages.items():
            ways[kind], remarks = stage.describe()
            reasons += remarks
        reason = "; ".join(dict.fromkeys(filter(None, [*reasons, self._not_native])))
        return {"acting": ways["acting"], "learning": ways["learning"], "reason": reason}


def _networks(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost submodules that define `forward` and have parameters."""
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
            f"{describe(error).splitlines()[0]}. Install a C++ compiler, or set "
            "TrainerConfig.compile = False."
        ) from error
