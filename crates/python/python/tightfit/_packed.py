"""Packed tensors. NumPy is imported only when it is needed, as the command's memory would include it."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from . import _arrays, _native

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    Array: TypeAlias = NDArray[Any] | torch.Tensor

Quant: TypeAlias = Literal["nf4", "fp4", "int4", "int8"]
BlockSize: TypeAlias = int | Literal["channel", "tensor"]
Symmetry: TypeAlias = Literal["symmetric", "zero-point", "affine"]


class PackedTensor:
    """A quantized tensor over `data`, an array of bytes that describes itself and can be stored like any other."""

    def __init__(self, data: NDArray[np.uint8]) -> None:
        """Checks `data`, and shares it."""
        import numpy as np

        if not (isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim == 1):
            raise TypeError("PackedTensor takes the `data` of another. To pack values, call tightfit.quantize")
        shape, self.format, self.nbytes = _native.describe(data)
        self.data, self.shape = data, tuple(shape)

    @classmethod
    def pack(
        cls,
        values: Array,
        quant: Quant = "nf4",
        block_size: BlockSize | None = None,
        symmetry: Symmetry | None = None,
        no_double_quant: bool = False,
    ) -> PackedTensor:
        """Quantizes an array or a tensor. The options and their defaults are the command's."""
        options = {
            "quant": quant,
            "block_size": {"block": block_size} if isinstance(block_size, int) else block_size,
            "symmetry": symmetry and symmetry.replace("-", "_"),
            "no_double_quant": no_double_quant,
        }
        return cls(_native.pack(*_arrays.floats(values, "the tensor"), json.dumps(options), _arrays.threads()))

    @property
    def bits_per_weight(self) -> float:
        """With the scales."""
        return 8 * self.nbytes / max(math.prod(self.shape), 1)

    def dequantize(self) -> NDArray[np.float32]:
        return _native.unpack(self.data, _arrays.threads())

    def linear(self, x: NDArray[Any]) -> NDArray[np.float32]:
        """`x @ W.T` for a matrix of [outputs, inputs], with no dense copy of it."""
        import numpy as np

        x = np.require(x, np.float32, "A")
        if len(self.shape) != 2 or x.shape[-1:] != self.shape[1:]:
            raise ValueError(f"an input of shape {x.shape} does not fit a weight of shape {self.shape}")
        rows = math.prod(x.shape[:-1])
        y = np.empty((rows, self.shape[0]), np.float32)
        _native.multiply(x.reshape(rows, self.shape[1]), self.data, True, y, _arrays.threads())
        return y.reshape(*x.shape[:-1], self.shape[0])

    def __repr__(self) -> str:
        return f"PackedTensor({self.shape}, {self.format}, {self.nbytes} bytes)"
