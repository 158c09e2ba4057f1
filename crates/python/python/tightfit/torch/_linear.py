"""A linear layer with a packed weight and an adapter beside it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._arrays import require_cpu, view
from .._packed import PackedTensor, Precision
from ._autograd import AdaptedProduct, PackedProduct, PassSettings, row_lengths
from ._frozen import FrozenBytes
from ._heap import trim_near_peak


def check_settings(rank: int, alpha: float | None, dropout: float, precision: Precision) -> None:
    if not isinstance(rank, int) or rank < 0:
        raise ValueError(f"rank is {rank}, but must be a whole number from 0")
    if alpha is not None and not math.isfinite(alpha):
        raise ValueError(f"alpha is {alpha}, but must be finite")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}, but must be from 0 to below 1")
    _native.check_precision(precision)


def _forbid_fusing(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    """A hook that does nothing.

    In evaluation, `nn.TransformerEncoderLayer` reads its layers' dense weights, unless one of them has a hook.
    """


class QLoRALinear(nn.Module):
    """A frozen linear layer that stays packed in both passes, with a LoRA or DoRA adapter.

    It returns the type of its input. Its state is `packed_weight`, which is the `data` of a `PackedTensor`, and `bias`,
    `lora_A`, `lora_B` and `lora_magnitude_vector`, any of which may be None.
    """

    precision: Precision = "f32"
    """The arithmetic of the products with the frozen weight, which may be changed between passes. All else is f32."""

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
        precision: Precision = "f32",
    ) -> None:
        """`weight` is [outputs, inputs], and becomes NF4 unless it is packed already. Rank 0 gives no adapter.

        `alpha` is twice the rank by default, or 8 with `rslora`.
        """
        super().__init__()
        weight_shape = tuple(weight.shape)
        bias_shape = None if bias is None else tuple(bias.shape)
        if len(weight_shape) != 2 or bias_shape not in (None, weight_shape[:1]):
            raise ValueError(
                f"the weight and bias have shapes ({weight_shape}, {bias_shape}), "
                "and not [outputs, inputs] and [outputs]"
            )
        check_settings(rank, alpha, dropout, precision)
        if alpha is None:
            alpha = 8.0 if rslora else 2.0 * rank
        self.rank = rank
        self.alpha = alpha
        self.dropout = dropout
        self.rslora = rslora
        self.precision = precision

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
        # The adapter starts as PEFT starts one, so that it changes nothing yet.
        bound = max(self.in_features, 1) ** -0.5
        a = torch.empty(rank, self.in_features, dtype=torch.float32, device="cpu").uniform_(-bound, bound)
        b = a.new_zeros(self.out_features, rank)
        self.lora_A = nn.Parameter(a)
        self.lora_B = nn.Parameter(b)
        if dora:
            self.lora_magnitude_vector = nn.Parameter(row_lengths(self.packed_weight, a, b, self.scale))

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> QLoRALinear:
        """Packs a layer's weight as NF4. The options are the constructor's."""
        return cls(linear.weight, linear.bias, **options).train(linear.training)

    @property
    def scale(self) -> float:
        """The factor that multiplies B·A."""
        if self.rank == 0:
            return 0.0
        if self.rslora:
            return self.alpha / math.sqrt(self.rank)
        return self.alpha / self.rank

    def dequantize(self) -> Tensor:
        """Decodes the frozen weight into a new dense tensor."""
        return torch.from_numpy(PackedTensor(view(self.packed_weight, "the layer")).dequantize())

    def forward(self, x: Tensor) -> Tensor:
        require_cpu(x, "the input")
        if x.shape[-1:] != (self.in_features,) or not x.is_floating_point():
            raise ValueError(f"the input is {x.dtype} {list(x.shape)}, but must be floats of [..., {self.in_features}]")
        trim_near_peak()
        y = self._product(x.float())  # [..., outputs]
        if self.bias is not None:
            y = y + self.bias
        return y.to(x.dtype)

    def _product(self, x: Tensor) -> Tensor:
        """Computes the output without the bias, in float32."""
        if self.lora_A is None or self.lora_B is None:
            transposed = True
            frozen: Tensor = PackedProduct.apply(x, self.packed_weight, transposed, self.out_features, self.precision)
            return frozen
        settings = PassSettings(self.scale, self.precision)
        if self.training and self.dropout:
            # Checkpointing rewinds PyTorch's generator, so a recomputed pass draws the same seed and masks.
            seed = int(torch.randint(1 << 62, (), device="cpu"))
            settings = PassSettings(self.scale, self.precision, self.dropout, seed)
        magnitudes = None if self.lora_magnitude_vector is None else self.lora_magnitude_vector.float()
        adapted: Tensor = AdaptedProduct.apply(
            x, self.packed_weight, self.lora_A.float(), self.lora_B.float(), magnitudes, settings
        )
        return adapted

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            # Tools that save or stage a state take only ordinary tensors.
            key = prefix + "packed_weight"
            destination[key] = destination[key].as_subclass(Tensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Pickling turns the packed weight into an ordinary parameter.
        if not isinstance(self.packed_weight, FrozenBytes):
            self.packed_weight = FrozenBytes(self.packed_weight.data)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError("a QLoRALinear has no dense `weight`. If the model reads it, name the layer in `skip`")
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        shape = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{shape}, rank={self.rank}, alpha={self.alpha}, dora={self.lora_magnitude_vector is not None}"
