import os
from collections.abc import Sequence
from typing import TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from ._distributed import Group
from .torch._linear import Operands

__all__ = [
    "Moments",
    "__version__",
    "backward",
    "describe",
    "forward",
    "has_other_weights",
    "multiply",
    "pack",
    "read_adapters",
    "read_record",
    "row_lengths",
    "run",
    "step",
    "unpack",
    "write_adapters",
    "write_record",
]
__version__: str

_Path: TypeAlias = str | os.PathLike[str]
_Bytes: TypeAlias = NDArray[np.uint8]
_Floats: TypeAlias = NDArray[np.float32]
_Values: TypeAlias = _Floats | NDArray[np.uint16]
_Adapter: TypeAlias = tuple[_Floats, _Floats, _Floats | None, float, bool, float]

@final
class Moments:
    def __new__(cls, bytes: bytes) -> Moments: ...
    @staticmethod
    def zeros(name: str, size: int, bits: int, seed: int) -> Moments: ...
    def to_bytes(self) -> bytes: ...
    @property
    def size(self) -> int: ...
    @property
    def steps(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

def run(arguments: Sequence[str], group: Group | None) -> int: ...
def pack(values: _Values, is_bf16: bool, options: str, threads: int) -> _Bytes: ...
def describe(data: _Bytes) -> tuple[list[int], str, int]: ...
def unpack(data: _Bytes, threads: int) -> _Floats: ...
def multiply(x: _Floats, data: _Bytes, transposed: bool, out: _Floats, threads: int) -> None: ...
def forward(layer: Operands, x: _Floats, y: _Floats) -> _Floats: ...
def backward(
    layer: Operands, x: _Floats, saved: _Floats, dy: _Floats, gradients: tuple[_Floats | None, ...]
) -> None: ...
def row_lengths(layer: Operands, out: _Floats) -> None: ...
def step(updates: Sequence[tuple[Moments, tuple[_Values, _Values], Sequence[float]]], threads: int) -> None: ...
def write_adapters(folder: _Path, base: str, modules: Sequence[tuple[str, _Adapter]]) -> None: ...
def read_adapters(folder: _Path) -> list[tuple[str, _Adapter]]: ...
def write_record(
    folder: _Path, base: tuple[str, str | None, _Path], weight: _Bytes, unpacked_modules: Sequence[str]
) -> None: ...
def read_record(folder: _Path) -> tuple[str, str | None, list[str]] | None: ...
def has_other_weights(base: _Path, folder: _Path) -> bool: ...
