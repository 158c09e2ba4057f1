"""The parameter that holds a packed weight.

It is a parameter so that DistributedDataParallel sends it to every rank once, and checkpoints hold it. But its bytes
are not numbers, and tools that average a model's parameters would round them into other codes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Averages are made of these operations: arithmetic in place, and interpolation.
_AVERAGING = frozenset({"add_", "sub_", "mul_", "div_", "addcdiv_", "lerp_", "lerp"})
_FOREACH_AVERAGING = frozenset(f"_foreach_{name}" for name in _AVERAGING if name.endswith("_"))
# These return the same memory, so their results must be frozen too.
_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class FrozenBytes(nn.Parameter):
    """Bytes that an average leaves as they are, since a frozen weight's average is the weight itself."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> FrozenBytes:
        return Tensor._make_subclass(cls, data, requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles it as an ordinary parameter, which `torch.load` accepts."""
        ordinary: object = nn.Parameter(self.as_subclass(Tensor), requires_grad=False)
        return ordinary.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """PyTorch calls this in place of any operation that has frozen bytes among its arguments."""
        name = getattr(function, "__name__", "")
        if args and isinstance(args[0], cls):
            target = args[0]
            if name in _AVERAGING:
                target.check_averaged_with(args[1:])
                return target
            is_assignment = name == "copy_" or function == Tensor.data.__set__  # type: ignore[attr-defined]
            if is_assignment and isinstance(args[1], Tensor) and args[1].is_floating_point():
                # The average was computed in floats, so it equals the bytes only after rounding.
                target.require_same(args[1].round())
                return target
        elif name in _FOREACH_AVERAGING:
            args = _without_frozen(args)
            if not args[0]:
                return None
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return cls(result) if function in _ALIASES else result

    def check_averaged_with(self, operands: Sequence[object]) -> None:
        """Stands in for one step of an average: it changes nothing, and refuses any other packed weight."""
        for operand in operands:
            if isinstance(operand, FrozenBytes):
                self.require_same(operand)

    def require_same(self, other: Tensor) -> None:
        if other.shape != self.shape or not (other == self).all():
            raise ValueError("a packed weight is frozen, and cannot be averaged with another. Convert the same base")


def _without_frozen(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Takes the packed weights that a `_foreach_` operation would change, and their operands, out of its arguments."""
    lists = [argument for argument in args if isinstance(argument, list | tuple)]
    kept = []
    for index, (target, *operands) in enumerate(zip(*lists, strict=True)):
        if isinstance(target, FrozenBytes):
            target.check_averaged_with(operands)
        else:
            kept.append(index)

    def filtered(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [argument[index] for index in kept]
        return argument

    return tuple(filtered(argument) for argument in args)
