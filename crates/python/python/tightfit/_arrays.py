"""NumPy's views of other people's buffers."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray


def is_tensor(values: object) -> bool:
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def require_cpu(tensor: torch.Tensor, what: str) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"{what} is on {tensor.device}, and tightfit runs on the CPU only. Move it with .cpu()")


def view(tensor: torch.Tensor, what: str) -> NDArray[Any]:
    """The tensor's own memory. NumPy has no bfloat16, so that is viewed as its bits."""
    import torch

    require_cpu(tensor, what)
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def floats(values: Any, what: str) -> tuple[NDArray[Any], bool]:
    """Any strides of float32, or the bits of 16-bit floats in row-major order, and whether those are bfloat16.

    What is in such a form already is not copied.
    """
    import numpy as np

    is_bf16 = is_tensor(values) and values.dtype == sys.modules["torch"].bfloat16
    array = view(values, what) if is_tensor(values) else np.asarray(values)
    if is_bf16 or array.dtype == np.float16:
        return np.require(array, requirements=["C", "A"]).view(np.uint16), is_bf16
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{what} must hold real numbers, not {array.dtype}")
    return np.require(array, np.float32, "A"), False


def threads() -> int:
    """As many as PyTorch uses if it is loaded. Otherwise 0, which is one for each core."""
    return int(sys.modules["torch"].get_num_threads()) if "torch" in sys.modules else 0
