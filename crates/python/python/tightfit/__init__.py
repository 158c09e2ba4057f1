"""Fine-tunes language models in the memory you have, and tells you the number before you start.

`tightfit.torch` has layers and an optimizer for PyTorch.
"""

from ._errors import Diverged, Error, Stopped, UsageError, WillNotFit
from ._jobs import devices, evaluate, export, generate, plan, quantize, train
from ._native import __version__
from ._options import EvalOptions, ExportOptions, GenerateOptions, PlanOptions, QuantizeOptions, TrainOptions
from ._packed import PackedTensor
from ._process import Event

__all__ = [
    "Diverged",
    "Error",
    "EvalOptions",
    "Event",
    "ExportOptions",
    "GenerateOptions",
    "PackedTensor",
    "PlanOptions",
    "QuantizeOptions",
    "Stopped",
    "TrainOptions",
    "UsageError",
    "WillNotFit",
    "__version__",
    "devices",
    "evaluate",
    "export",
    "generate",
    "plan",
    "quantize",
    "train",
]
