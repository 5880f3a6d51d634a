"""Streams tensors to and from safetensors files, with no second copy of them in memory.

The safetensors package copies or maps a whole file, and takes no tensor that lies in pieces.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_BY_NAME = {name: dtype for dtype, name in _DTYPES.items()}


@dataclass(frozen=True)
class Pieces:
    """Stands for `torch.cat(tensors)`, which is never made."""

    tensors: Sequence[Tensor]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in its file. Slicing its first dimension reads nothing."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "StoredTensor":
        start, stop, _ = rows.indices(len(self))
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return StoredTensor(self.path, offset, self.dtype, (stop - start, *self.shape[1:]))

    def read(self) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype))

    def read_into(self, target: Tensor) -> Tensor:
        """`target` is contiguous, and of this shape and type."""
        if (target.shape, target.dtype) != (self.shape, self.dtype) or not target.is_contiguous():
            raise ValueError(
                f"{self.path} has {self.dtype} {list(self.shape)}, which does not fit."
            )
        if not target.is_cpu:
            return target.copy_(self.read())
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(_memory(target)) != target.nbytes:
                raise EOFError(f"{self.path} is cut short.")
        return target


def file_content(tensors: Mapping[str, Tensor | Pieces]) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file, in order. They are the tensors' own where that can be."""
    pieces = {k: v.tensors if isinstance(v, Pieces) else [v] for k, v in tensors.items()}
    # Wide types first, so that each tensor is aligned for readers that map the file.
    names = sorted(pieces, key=lambda name: -pieces[name][0].itemsize)
    header, end = {}, 0
    for name in names:
        first, *rest = pieces[name]
        shape = [sum(map(len, pieces[name])), *first.shape[1:]] if rest else list(first.shape)
        start, end = end, end + math.prod(shape) * first.itemsize
        header[name] = {"dtype": _DTYPES[first.dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        for piece in pieces[name]:
            yield _memory(piece.detach().cpu().contiguous())


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    return {
        name: StoredTensor(
            path,
            8 + size + entry["data_offsets"][0],
            _BY_NAME[entry["dtype"]],
            tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


def is_storable(tensor: Tensor) -> bool:
    return tensor.dtype in _DTYPES and tensor.layout == torch.strided


def _memory(tensor: Tensor) -> memoryview:
    # Not view(-1), which keeps the stride of a tensor with one element.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
