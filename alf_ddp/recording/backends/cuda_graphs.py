"""Captures a recording's kernels as CUDA graphs, so that the host launches them all at once.

A recording already keeps every tensor in one place, which is all that a graph needs. A kernel that
needs the host, such as a sum over workers, stays outside, between two graphs.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import groupby

import torch

from alf_ddp.common.torch_internals import clear_cublas_workspaces
from alf_ddp.errors import describe
from alf_ddp.recording.backends.torch_kernels import Call, one_after_another


class CaptureFailed(Exception):
    """A CUDA graph could not be captured. The kernels can still be launched one by one."""


def capture(calls: Sequence[Call]) -> Callable[[], None]:
    """Returns a function that replays `calls` as CUDA graphs. Capturing also runs each call once.

    The calls' tensors must be on the current device, which is the worker's own.
    """
    steps: list[Callable[[], object]] = []
    try:
        for needs_host, group in groupby(calls, key=lambda call: call.needs_host):
            run = one_after_another([call.run for call in group])
            if needs_host:
                run()  # the next graph's warm-up run may read what this call writes
            steps.append(run if needs_host else _as_graph(run))
    except RuntimeError as error:
        raise CaptureFailed(describe(error).splitlines()[0].rstrip(".")) from error
    return one_after_another(steps)


def _as_graph(run: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    # CUDA captures only on a side stream. Waiting on both sides keeps that in order with the rest.
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            # A warm-up run lets cuBLAS and cuDNN initialize, which they must not do during a
            # capture. It also finds any kernel that synchronizes with the host. Capturing such a
            # kernel would fail in a way that is hard to undo.
            with _refusing_waits():
                run()
            # torch frees a stream's cuBLAS workspace when any graph from that stream is destroyed.
            # So each graph must allocate a workspace in its own memory, and leave none behind.
            torch.cuda.synchronize()
            clear_cublas_workspaces()
            # NCCL's watchdog and the simulators' threads must be free to call CUDA meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
                clear_cublas_workspaces()
    finally:
        torch.cuda.synchronize()
    return graph.replay


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Returns the stream that all graphs share, because torch caches memory for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
