"""QLoRA layers, a chunked loss and AdamW with 4-bit moments, for PyTorch on the CPU."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("tightfit.torch needs PyTorch. Install it with `pip install torch`", name="torch")

from ._adapters import load_adapter, save_adapter
from ._causal_loss import use_chunked_loss
from ._linear import QLoRALinear
from ._loss import chunked_cross_entropy
from ._models import convert
from ._optimizer import AdamW4bit
from ._pretrained import from_pretrained
from ._recompute import checkpoint, use_recomputation

__all__ = [
    "AdamW4bit",
    "QLoRALinear",
    "checkpoint",
    "chunked_cross_entropy",
    "convert",
    "from_pretrained",
    "load_adapter",
    "save_adapter",
    "use_chunked_loss",
    "use_recomputation",
]
