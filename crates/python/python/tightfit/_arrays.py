"""Viewing arrays and tensors as NumPy arrays, without importing NumPy or PyTorch before they are needed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray


def is_tensor(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def require_cpu(tensor: torch.Tensor, what: str) -> None:
    """Raises ValueError for a tensor on another device. `what` names the tensor in the message."""
    if not tensor.is_cpu:
        raise ValueError(f"{what} is on {tensor.device}, and tightfit runs on the CPU only. Move it with .cpu()")


def view(tensor: torch.Tensor, what: str) -> NDArray[Any]:
    """Returns an array that shares the tensor's memory. NumPy has no bfloat16, so that is viewed as its bits."""
    import torch

    require_cpu(tensor, what)
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.numpy()


class Floats(NamedTuple):
    """Values in a form that the native module reads: float32 with any strides, or row-major bits of 16-bit floats."""

    array: NDArray[Any]
    is_bf16: bool


def floats(values: Any, what: str) -> Floats:
    """Brings an array or a tensor into such a form. What is in one already is not copied."""
    import numpy as np

    if is_tensor(values):
        array = view(values, what)
        is_bf16 = values.dtype == sys.modules["torch"].bfloat16
    else:
        array = np.asarray(values)
        is_bf16 = False
    if is_bf16 or array.dtype == np.float16:
        bits = np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"]).view(np.uint16)
        return Floats(bits, is_bf16)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{what} must hold real numbers, not {array.dtype}")
    return Floats(np.require(array, np.float32, "A"), is_bf16=False)


def threads() -> int:
    """Returns PyTorch's number of threads if it is loaded, and otherwise 0, which stands for one on each core."""
    if "torch" not in sys.modules:
        return 0
    return int(sys.modules["torch"].get_num_threads())
