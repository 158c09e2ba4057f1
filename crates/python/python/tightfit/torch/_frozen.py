"""The parameter that holds a packed weight.

It is a parameter so that DistributedDataParallel sends it to every rank once, and checkpoints hold it. But its bytes
are not numbers, and tools that average a model's parameters would round them into other codes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# What averages are made of: arithmetic in place, and interpolation.
_BLENDS = frozenset({"add_", "sub_", "mul_", "div_", "addcdiv_", "lerp_", "lerp"})
_ALIASES = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class FrozenBytes(nn.Parameter):
    """Bytes that an average leaves as they are, since a frozen weight's average is the weight itself."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> FrozenBytes:
        return Tensor._make_subclass(cls, data, requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is pickled as an ordinary parameter, which `torch.load` accepts."""
        ordinary: object = nn.Parameter(self.as_subclass(Tensor), requires_grad=False)
        return ordinary.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if args and isinstance(args[0], cls):
            is_assignment = name == "copy_" or function == Tensor.data.__set__  # type: ignore[attr-defined]
            if name in _BLENDS:
                return args[0].blend(args[1:])
            if is_assignment and isinstance(args[1], Tensor) and args[1].is_floating_point():
                args[0].require_same(args[1].round())
                return args[0]
        elif name.startswith("_foreach_") and name.endswith("_") and name.removeprefix("_foreach_") in _BLENDS:
            args = _without_frozen(args)
            if not args[0]:
                return None
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return cls(result) if function in _ALIASES else result

    def blend(self, operands: Sequence[object]) -> FrozenBytes:
        """The result of one step of an average."""
        for operand in operands:
            if isinstance(operand, FrozenBytes):
                self.require_same(operand)
        return self

    def require_same(self, other: Tensor) -> None:
        if other.shape != self.shape or not (other == self).all():
            raise ValueError("a packed weight is frozen, and cannot be averaged with another. Convert the same base")


def _without_frozen(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a `_foreach_` operation, with the places where it would change packed weights left out."""
    lists = [each for each in args if isinstance(each, list | tuple)]
    kept = []
    for place, (target, *operands) in enumerate(zip(*lists, strict=True)):
        if isinstance(target, FrozenBytes):
            target.blend(operands)
        else:
            kept.append(place)
    return tuple([each[place] for place in kept] if isinstance(each, list | tuple) else each for each in args)
