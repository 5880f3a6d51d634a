"""GFLOP/s of the native products and torch's, on one thread, beside the core's peak.

python benchmarks kernel_rates
"""

import ctypes
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from alf_ddp.recording.backends.native.program import Program
from alf_ddp.recording.backends.native.translation import translate

aten = torch.ops.aten

# Multiply-adds that wait neither for memory nor for each other.
PEAK = """
typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
volatile Vector seed;
long flops(void) {
  Vector x = seed, sums[12];
  for (int j = 0; j < 12; j++) sums[j] = seed;
  for (int i = 0; i < 1000000; i++)
    _Pragma("GCC unroll 12") for (int j = 0; j < 12; j++) sums[j] = sums[j] * x + x;
  for (int j = 0; j < 12; j++) seed = sums[j];
  return 2L * 12 * 1000000 * (sizeof(Vector) / sizeof(float));
}
"""
DENSE = [(200, 64, 64), (128, 128, 128), (250, 256, 256), (8, 3136, 512), (64, 3136, 512)]
CONVOLUTIONS = [(4, 84, 32, 8, 4), (32, 20, 64, 4, 2), (64, 9, 64, 3, 1)]  # Atari's


def rate(flops: float, call: Callable[[], Any]) -> float:
    return flops / min(timeit.repeat(call, number=5, repeat=12)) * 5 / 1e9


def peak() -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-march=native", "-shared", "-fPIC", "-xc", "-", "-o", "peak.so"]
        subprocess.run(command, input=PEAK, text=True, check=True, cwd=folder)
        flops = ctypes.CDLL(f"{folder}/peak.so").flops
    flops.restype = ctypes.c_long
    return rate(flops(), flops)


def layers() -> Iterator[tuple[str, int, list[Any], list[Any]]]:
    """A name, the FLOPs of the forward pass, its calls, and those of the backward pass."""
    for rows, inputs, outputs in DENSE:
        x, weight, y = map(torch.randn, [(rows, inputs), (outputs, inputs), (rows, outputs)])
        backward = [(aten.mm.default, (y, weight)), (aten.mm.default, (y.T, x))]
        name = f"Dense, {inputs} to {outputs}, {rows} rows"
        yield name, 2 * rows * weight.numel(), [(aten.mm.default, (x, weight.T))], backward
    for channels, side, filters, size, stride in CONVOLUTIONS:
        x = torch.randn(64, side, side, channels).permute(0, 3, 1, 2)
        y = F.conv2d(x, weight := torch.randn(filters, channels, size, size), stride=stride)
        options = None, [stride] * 2, [0, 0], [1, 1], False, [0, 0], 1
        wanted = [channels > 4, True, False]  # frames need no gradient
        forward = aten.convolution.default, (x, weight, *options)
        backward = [(aten.convolution_backward.default, (y, x, weight, *options, wanted))]
        name = f"Convolution, {size}x{size}, {channels} to {filters}, 64 images"
        yield name, 2 * y[:, 0].numel() * weight.numel(), [forward], backward


def rates(flops: int, calls: list[Any]) -> str:
    def in_torch() -> list[list[Any]]:
        results = [kernel(*args) for kernel, args in calls]
        return [list(each) if isinstance(each, tuple) else [each] for each in results]

    results = in_torch()
    writer, left_to_torch = translate(
        [(*call, {}, each) for call, each in zip(calls, results, strict=True)]
    )
    if left_to_torch:
        raise RuntimeError(f"There is no native code to time for {', '.join(left_to_torch)}.")
    program = Program(writer.instructions, temporary=writer.scratch)
    products = sum(x is not None for each in results for x in each)
    return " | ".join(
        f"{x:.0f}" for x in map(partial(rate, flops * products), (program.run, in_torch))
    )


def main() -> None:
    torch.set_num_threads(1)
    print(f"The peak is {peak():.0f} GFLOP/s.\n")
    print("| Layer | Forward | torch's | Backward | torch's |\n" + "|---" * 5 + "|")
    for name, flops, forward, backward in layers():
        print(f"| {name} | {rates(flops, forward)} | {rates(flops, backward)} |", flush=True)


if __name__ == "__main__":
    main()
