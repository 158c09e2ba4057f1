import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict, final

import numpy as np
from numpy.typing import NDArray

from ._distributed import Group
from .torch._adapters import LayerAdapter
from .torch._autograd import Gradients, Operands
from .torch._optimizer import TensorUpdate

__all__ = [
    "Moments",
    "__version__",
    "backward",
    "check_precision",
    "describe",
    "forward",
    "has_other_weights",
    "multiply",
    "option_names",
    "pack",
    "read_adapters",
    "read_record",
    "row_lengths",
    "run",
    "run_job",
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

class _Description(TypedDict):
    shape: list[int]
    format: str
    nbytes: int

class _RecordedBase(TypedDict):
    base_model: str
    weight_format: str | None
    unpacked_modules: list[str]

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
def run_job(
    name: str, keywords: dict[str, object], on_event: Callable[[str], None], draws_progress: bool, group: Group | None
) -> str: ...
def option_names() -> list[tuple[str, list[str]]]: ...
def pack(values: _Values, is_bf16: bool, options: str, threads: int) -> _Bytes: ...
def describe(data: _Bytes) -> _Description: ...
def unpack(data: _Bytes, threads: int) -> _Floats: ...
def multiply(x: _Floats, data: _Bytes, transposed: bool, out: _Floats, precision: str, threads: int) -> None: ...
def check_precision(name: str) -> None: ...
def forward(layer: Operands, x: _Floats, y: _Floats) -> _Floats: ...
def backward(layer: Operands, x: _Floats, saved: _Floats, dy: _Floats, gradients: Gradients) -> None: ...
def row_lengths(layer: Operands, out: _Floats) -> None: ...
def step(updates: Sequence[TensorUpdate], threads: int) -> None: ...
def write_adapters(folder: _Path, base: str, adapters: Sequence[LayerAdapter]) -> None: ...
def read_adapters(folder: _Path) -> list[dict[str, Any]]: ...
def write_record(
    folder: _Path,
    base_model: str,
    revision: str | None,
    base_files: _Path,
    weight: _Bytes,
    unpacked_modules: Sequence[str],
) -> None: ...
def read_record(folder: _Path) -> _RecordedBase | None: ...
def has_other_weights(base: _Path, folder: _Path) -> bool: ...
