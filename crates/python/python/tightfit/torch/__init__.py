"""QLoRA layers and AdamW with 4-bit moments, for PyTorch on the CPU."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tightfit.torch needs PyTorch. Install it with `pip install torch`", name="torch")

from ._adapters import load_adapter, save_adapter
from ._linear import QLoRALinear
from ._models import convert
from ._optimizer import AdamW4bit

__all__ = ["AdamW4bit", "QLoRALinear", "convert", "load_adapter", "save_adapter"]
