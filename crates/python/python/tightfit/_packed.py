"""Packed tensors. NumPy is imported only when it is needed, to keep it out of the command's memory."""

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
Precision: TypeAlias = Literal["f32", "bf16", "int8"]
Symmetry: TypeAlias = Literal["symmetric", "zero-point", "affine"]


class PackedTensor:
    """A quantized tensor. All of it is in `data`, an array of bytes that describes itself and can be stored.

    `shape` is that of the values, `format` is their format in words, and `nbytes` is what their codes and scales take.
    """

    def __init__(self, data: NDArray[np.uint8]) -> None:
        """Takes the `data` of another packed tensor, without copying it. Damaged bytes raise ValueError."""
        import numpy as np

        if not (isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim == 1):
            raise TypeError("PackedTensor takes the `data` of another. To pack values, call tightfit.quantize")
        description = _native.describe(data)
        self.data = data
        self.shape = tuple(description["shape"])
        self.format = description["format"]
        self.nbytes = description["nbytes"]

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
            "symmetry": None if symmetry is None else symmetry.replace("-", "_"),
            "no_double_quant": no_double_quant,
        }
        floats = _arrays.floats(values, "the tensor")
        return cls(_native.pack(floats.array, floats.is_bf16, json.dumps(options), _arrays.threads()))

    @property
    def bits_per_weight(self) -> float:
        """The bits that each value takes, with its share of the scales."""
        return 8 * self.nbytes / max(math.prod(self.shape), 1)

    def dequantize(self) -> NDArray[np.float32]:
        """Decodes the values into a new array."""
        return _native.unpack(self.data, _arrays.threads())

    def linear(self, x: NDArray[Any], *, precision: Precision = "f32") -> NDArray[np.float32]:
        """Computes `x @ W.T` with no dense copy of this matrix. W is [outputs, inputs], and `x` is [..., inputs].

        `precision` is the arithmetic of the product.
        """
        import numpy as np

        x = np.require(x, np.float32, "A")
        if len(self.shape) != 2 or x.shape[-1:] != self.shape[1:]:
            raise ValueError(f"an input of shape {x.shape} does not fit a weight of shape {self.shape}")
        outputs, inputs = self.shape
        leading_axes = x.shape[:-1]
        rows = math.prod(leading_axes)
        y = np.empty((rows, outputs), np.float32)
        x = x.reshape(rows, inputs)
        _native.multiply(x, self.data, transposed=True, out=y, precision=precision, threads=_arrays.threads())
        return y.reshape(*leading_axes, outputs)

    def __repr__(self) -> str:
        return f"PackedTensor({self.shape}, {self.format}, {self.nbytes} bytes)"
