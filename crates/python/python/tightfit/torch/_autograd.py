"""The native passes over a packed weight, as functions that autograd differentiates."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _native
from .._arrays import view
from .._packed import Precision
from ._recompute import Product, compute_or_replay


class PassSettings(NamedTuple):
    """What a pass needs beside tensors. `scale` multiplies B·A, and `seed` decides the dropout's masks."""

    scale: float
    precision: Precision = "f32"
    dropout: float = 0.0
    seed: int = 0


class Operands(NamedTuple):
    """A layer's tensors and a pass's settings. The native module reads these fields by name."""

    weight: NDArray[np.uint8]
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    magnitudes: NDArray[np.float32] | None
    scale: float
    dropout: float
    seed: int
    precision: Precision
    threads: int


class Gradients(NamedTuple):
    """The arrays that a backward pass puts each tensor's gradient in. The native module reads these fields by name."""

    x: NDArray[np.float32] | None
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    magnitudes: NDArray[np.float32] | None


def _operands(weight: Tensor, a: Tensor, b: Tensor, magnitudes: Tensor | None, settings: PassSettings) -> Operands:
    return Operands(
        weight=view(weight, "the layer"),
        a=view(a, "the layer"),
        b=view(b, "the layer"),
        magnitudes=None if magnitudes is None else view(magnitudes, "the layer"),
        scale=settings.scale,
        dropout=settings.dropout,
        seed=settings.seed,
        precision=settings.precision,
        threads=torch.get_num_threads(),
    )


def _as_matrix(tensor: Tensor) -> NDArray[np.float32]:
    """Merges the leading axes into rows. The result shares the tensor's memory unless its strides forbid that."""
    rows = math.prod(tensor.shape[:-1])
    return tensor.detach().numpy().reshape(rows, tensor.shape[-1])


def row_lengths(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Computes the length of each row of W + scale·B·A, without forming that matrix."""
    lengths = b.new_empty(b.shape[0])  # [outputs]
    _native.row_lengths(_operands(weight, a, b, None, PassSettings(scale)), lengths.numpy())
    return lengths


class PackedProduct(torch.autograd.Function):
    """Computes x·Wᵀ or x·W, which has `columns` values in its last axis. Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, columns: int, precision: Precision) -> Tensor:
        def compute() -> Product:
            y = x.new_empty(*x.shape[:-1], columns)
            data = view(weight, "the layer")
            _native.multiply(_as_matrix(x), data, transposed, _as_matrix(y), precision, torch.get_num_threads())
            return Product(y)

        y, _ = compute_or_replay(compute)
        ctx.save_for_backward(weight)
        ctx.transposed = transposed
        ctx.precision = precision
        ctx.x_columns = x.shape[-1]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        dx = PackedProduct.apply(dy, weight, not ctx.transposed, ctx.x_columns, ctx.precision)
        return dx, None, None, None, None


class AdaptedProduct(torch.autograd.Function):
    """Computes the product with the weight and with its adapter, in one pass over the output."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, magnitudes: Tensor | None, settings: PassSettings
    ) -> Tensor:
        def compute() -> Product:
            y = x.new_empty(*x.shape[:-1], b.shape[0])  # [..., outputs]
            saved = _native.forward(_operands(weight, a, b, magnitudes, settings), _as_matrix(x), _as_matrix(y))
            return Product(y, torch.from_numpy(saved))

        y, saved = compute_or_replay(compute)
        ctx.save_for_backward(x, saved, weight, a, b, magnitudes)
        ctx.settings = settings
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, saved, weight, a, b, magnitudes = ctx.saved_tensors
        # The native pass overwrites the gradient of x, and adds to the others.
        dx = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        da = a.new_zeros(a.shape)
        db = b.new_zeros(b.shape)
        d_magnitudes = None if magnitudes is None else magnitudes.new_zeros(magnitudes.shape)
        gradients = Gradients(
            x=None if dx is None else _as_matrix(dx),
            a=da.numpy(),
            b=db.numpy(),
            magnitudes=None if d_magnitudes is None else d_magnitudes.numpy(),
        )
        operands = _operands(weight, a, b, magnitudes, ctx.settings)
        _native.backward(operands, _as_matrix(x), saved.numpy(), _as_matrix(dy), gradients)
        # The weight and the settings have no gradient.
        return dx, None, da, db, d_magnitudes, None
