"""Fine-tunes language models on the CPU in the memory you have, and tells you the number before you start.

`tightfit.torch` has layers and an optimizer for PyTorch.
"""

from ._commands import Error, UsageError, WillNotFit, plan, quantize, train
from ._native import __version__
from ._packed import PackedTensor

__all__ = ["Error", "PackedTensor", "UsageError", "WillNotFit", "__version__", "plan", "quantize", "train"]
