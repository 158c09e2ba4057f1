"""Logits that are computed only if something reads their values.

A model scales or caps its logits in its own way, and then hands them to its loss and to its caller. These logits note
such steps in place of doing them, so the loss can start again from the hidden state, and whoever else reads them gets
the true values with their gradients.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_map_only

from ._loss import Head, LogitTransform

aten = torch.ops.aten


class Recipe:
    """How to compute logits of `dtype`, and their `values` once that has been done."""

    def __init__(self, hidden: Tensor, head: Head, dtype: torch.dtype) -> None:
        self.hidden = hidden
        self.head = head
        self.dtype = dtype
        self.values: Tensor | None = None
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        tensors = (self.hidden, self.head.weight, self.head.bias)
        return [tensor._version for tensor in tensors if tensor is not None and not tensor.is_inference()]

    def is_pending(self) -> bool:
        """Whether the values are still to be computed. Raises RuntimeError if it is too late for that."""
        if self.values is None and self._versions != self._current_versions():
            raise RuntimeError("the head has changed since these logits were made. Read them before the update")
        return self.values is None

    def compute(self) -> Tensor:
        if self.is_pending():
            weight, bias, transform = self.head
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                self.values = transform.apply(torch.nn.functional.linear(self.hidden, weight, bias)).to(self.dtype)
        assert self.values is not None
        return self.values

    def then(self, operation: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Recipe | None:
        """The recipe for the result of an operation on these logits, or None if that needs their values."""
        transform = self.head.transform
        dtype = self.dtype
        number = operands[0] if operands and isinstance(operands[0], int | float) else None
        if operation in (aten.mul.Tensor, aten.mul.Scalar) and number is not None:
            transform = transform.times(number)
        elif operation in (aten.div.Tensor, aten.div.Scalar) and number:
            transform = transform.times(1 / number)
        elif operation is aten.tanh.default and transform.cap is None:
            transform = LogitTransform(transform.inner, cap=1.0)
        elif operation is aten._to_copy.default and _only_widens(options):
            dtype = torch.float32
        else:
            return None
        return Recipe(self.hidden, self.head._replace(transform=transform), dtype)


def _only_widens(options: dict[str, Any]) -> bool:
    """Whether a copy with these options is to float32 on the CPU."""
    return options.get("dtype") == torch.float32 and options.get("device") in (None, torch.device("cpu"))


class LazyLogits(Tensor):
    """A tensor of [..., classes] that takes no memory until its values are read."""

    recipe: Recipe

    def __new__(cls, recipe: Recipe) -> LazyLogits:
        shape = (*recipe.hidden.shape[:-1], len(recipe.head.weight))
        logits: LazyLogits = Tensor._make_wrapper_subclass(cls, shape, dtype=recipe.dtype, device=recipe.hidden.device)
        logits.recipe = recipe
        return logits

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """PyTorch calls this, below autograd, in place of any operation that has lazy logits among its arguments."""
        kwargs = kwargs or {}
        first = args[0]
        if isinstance(first, cls):
            if torch.Tag.inplace_view in operation.tags:
                raise RuntimeError(f"{operation} cannot change the shape of lazy logits in place. Use its plain form")
            # Autograd saves an operation's result by detaching it.
            if operation is aten.detach.default:
                return cls(first.recipe)
            recipe = first.recipe.then(operation, args[1:], kwargs) if first.recipe.is_pending() else None
            if recipe is not None:
                return cls(recipe)
        args, kwargs = tree_map_only(cls, lambda logits: logits.recipe.compute(), (args, kwargs))
        return operation(*args, **kwargs)

    # The methods below read a tensor's memory directly, or give it to code that will.

    def detach(self) -> Tensor:
        return self.recipe.compute().detach()

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return self.detach().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.detach())


class _LazyLinear(torch.autograd.Function):
    """A linear layer with lazy outputs. Its backward pass runs only if a loss was computed from their values."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return LazyLogits(Recipe(hidden, Head(weight, bias, LogitTransform()), weight.dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_logits is None:
            return None, None, None
        hidden, weight = ctx.saved_tensors
        d_rows = d_logits.reshape(-1, len(weight))  # [tokens, classes]
        d_hidden = d_logits @ weight if ctx.needs_input_grad[0] else None
        d_weight = d_rows.T @ hidden.reshape(len(d_rows), -1) if ctx.needs_input_grad[1] else None
        d_bias = d_rows.sum(0) if ctx.needs_input_grad[2] else None
        return d_hidden, d_weight, d_bias


def lazy_linear(head: torch.nn.Linear, hidden: Tensor) -> Tensor:
    """Does what `head(hidden)` does, lazily and in the weight's type."""
    logits: Tensor = _LazyLinear.apply(hidden.to(head.weight.dtype), head.weight, head.bias)
    return logits
