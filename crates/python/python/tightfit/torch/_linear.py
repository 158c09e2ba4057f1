"""A packed weight with an adapter beside it, and its passes for autograd."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .. import _native
from .._arrays import require_cpu, view
from .._packed import PackedTensor
from ._frozen import FrozenBytes


class Operands(NamedTuple):
    weight: NDArray[np.uint8]
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    magnitudes: NDArray[np.float32] | None
    scale: float
    dropout: float
    seed: int
    threads: int


def _operands(weight: Tensor, a: Tensor, b: Tensor, magnitudes: Tensor | None, *settings: Any) -> Operands:
    lengths = None if magnitudes is None else view(magnitudes, "the layer")
    scale, dropout, seed = settings
    matrices = view(weight, "the layer"), view(a, "the layer"), view(b, "the layer")
    return Operands(*matrices, lengths, scale, dropout, seed, torch.get_num_threads())


def _rows(tensor: Tensor) -> NDArray[np.float32]:
    """As a matrix. That is a view unless the leading axes cannot be merged."""
    return tensor.detach().numpy().reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class _Product(torch.autograd.Function):
    """x·Wᵀ or x·W. Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, transposed: bool, outputs: int) -> Tensor:
        y = x.new_empty(*x.shape[:-1], outputs)
        _native.multiply(_rows(x), view(weight, "the layer"), transposed, _rows(y), torch.get_num_threads())
        ctx.save_for_backward(weight)
        ctx.reverse = not transposed, x.shape[-1]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _Product.apply(dy, *ctx.saved_tensors, *ctx.reverse), None, None, None


class _Adapted(torch.autograd.Function):
    """The weight and the adapter in one pass over the output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, magnitudes: Any, *settings: Any) -> Tensor:
        y = x.new_empty(*x.shape[:-1], b.shape[0])
        saved = _native.forward(_operands(weight, a, b, magnitudes, *settings), _rows(x), _rows(y))
        ctx.save_for_backward(x, torch.from_numpy(saved), weight, a, b, magnitudes)
        ctx.settings = settings
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, saved, weight, *trained = ctx.saved_tensors
        dx = x.new_empty(x.shape) if ctx.needs_input_grad[0] else None
        gradients = [None if tensor is None else tensor.new_zeros(tensor.shape) for tensor in trained]
        arrays = (None if dx is None else _rows(dx), *(None if each is None else each.numpy() for each in gradients))
        _native.backward(_operands(weight, *trained, *ctx.settings), _rows(x), saved.numpy(), _rows(dy), arrays)
        return dx, None, *gradients, *[None] * len(ctx.settings)


def check_settings(rank: int, alpha: float | None, dropout: float) -> None:
    if not isinstance(rank, int) or rank < 0:
        raise ValueError(f"rank is {rank}, but must be a whole number from 0")
    if alpha is not None and not math.isfinite(alpha):
        raise ValueError(f"alpha is {alpha}, but must be finite")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}, but must be from 0 to below 1")


def _forbid_fusing(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    """In evaluation, `nn.TransformerEncoderLayer` reads its layers' dense weights, unless one of them has a hook."""


class QLoRALinear(nn.Module):
    """A frozen linear layer that stays packed in both passes, with a LoRA or DoRA adapter.

    It computes in float32, and returns the type of its input. Its state is `packed_weight`, which is the `data` of a
    `PackedTensor`, and `bias`, `lora_A`, `lora_B` and `lora_magnitude_vector`, any of which may be None.
    """

    def __init__(
        self,
        weight: PackedTensor | Tensor,
        bias: Tensor | None = None,
        *,
        rank: int = 16,
        alpha: float | None = None,
        dropout: float = 0.0,
        dora: bool = False,
        rslora: bool = False,
    ) -> None:
        """`weight` is [outputs, inputs], and becomes NF4 unless it is packed already. Rank 0 gives no adapter.

        `alpha` is twice the rank by default, or 8 with `rslora`.
        """
        super().__init__()
        if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            shapes = tuple(weight.shape), None if bias is None else tuple(bias.shape)
            raise ValueError(f"the weight and bias have shapes {shapes}, and not [outputs, inputs] and [outputs]")
        check_settings(rank, alpha, dropout)
        self.rank, self.dropout, self.rslora = rank, dropout, rslora
        self.alpha = (8.0 if rslora else 2.0 * rank) if alpha is None else alpha
        packed = weight if isinstance(weight, PackedTensor) else PackedTensor.pack(weight)
        self.out_features, self.in_features = packed.shape
        self.packed_weight = FrozenBytes(torch.from_numpy(packed.data))
        self.register_forward_pre_hook(_forbid_fusing)
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        self.lora_A: nn.Parameter | None = None
        self.lora_B: nn.Parameter | None = None
        self.lora_magnitude_vector: nn.Parameter | None = None
        if rank == 0:
            return
        bound, like = max(self.in_features, 1) ** -0.5, torch.empty(0, dtype=torch.float32, device="cpu")
        self.lora_A = nn.Parameter(like.new_empty(rank, self.in_features).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(like.new_zeros(self.out_features, rank))
        if dora:
            lengths = like.new_empty(self.out_features)
            operands = _operands(self.packed_weight, self.lora_A, self.lora_B, None, self.scale, 0.0, 0)
            _native.row_lengths(operands, lengths.numpy())
            self.lora_magnitude_vector = nn.Parameter(lengths)

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> QLoRALinear:
        """Packs a layer's weight as NF4. The options are the constructor's."""
        return cls(linear.weight, linear.bias, **options).train(linear.training)

    @property
    def scale(self) -> float:
        """What multiplies B·A."""
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank) if self.rank else 0.0

    def dequantize(self) -> Tensor:
        """The frozen weight, as a new dense tensor."""
        return torch.from_numpy(PackedTensor(view(self.packed_weight, "the layer")).dequantize())

    def forward(self, x: Tensor) -> Tensor:
        require_cpu(x, "the input")
        if x.shape[-1:] != (self.in_features,) or not x.is_floating_point():
            raise ValueError(f"the input is {x.dtype} {list(x.shape)}, but must be floats of [..., {self.in_features}]")
        if self.lora_A is None or self.lora_B is None:
            y = _Product.apply(x.float(), self.packed_weight, True, self.out_features)
        else:
            dropout = self.dropout if self.training else 0.0
            # From PyTorch's generator, which checkpointing rewinds, so a recomputed pass gets the same masks.
            seed = int(torch.randint(1 << 62, (), device="cpu")) if dropout else 0
            magnitudes = None if self.lora_magnitude_vector is None else self.lora_magnitude_vector.float()
            trained = self.lora_A.float(), self.lora_B.float(), magnitudes
            y = _Adapted.apply(x.float(), self.packed_weight, *trained, self.scale, dropout, seed)
        result: Tensor = (y if self.bias is None else y + self.bias).to(x.dtype)
        return result

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            # Tools that save or stage a state take only ordinary tensors.
            destination[prefix + "packed_weight"] = destination[prefix + "packed_weight"].as_subclass(Tensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Pickling makes an ordinary parameter of it.
        if not isinstance(self.packed_weight, FrozenBytes):
            self.packed_weight = FrozenBytes(self.packed_weight.data)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError("a QLoRALinear has no dense `weight`. If the model reads it, name the layer in `skip`")
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        shape = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{shape}, rank={self.rank}, alpha={self.alpha}, dora={self.lora_magnitude_vector is not None}"
