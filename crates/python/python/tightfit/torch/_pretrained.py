"""Loading a model of transformers straight into packed layers."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from ._causal_loss import obstacle, use_chunked_loss
from ._models import Conversion, convert
from ._recompute import checkpoint_options, use_recomputation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The keywords of transformers that decide where a model's config is found.
_LOCATION_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# Loading swaps a function of transformers, so two threads must not load at once.
_LOADING = threading.Lock()


@contextmanager
def _reading_instead_of_mapping() -> Iterator[None]:
    """Makes transformers read each tensor from its file, as it does on Windows.

    Mapped pages stay resident until loading ends, and would add up to the float copy that packing avoids. transformers
    has no option for this: `disable_mmap` reads whole files at once.
    """
    modeling_utils: Any = import_module("transformers.modeling_utils")
    original = modeling_utils.safe_open

    def open_for_reading(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **(kwargs | {"backend": "pread"}))

    modeling_utils.safe_open = open_for_reading
    try:
        yield
    finally:
        modeling_utils.safe_open = original


def _require_float_weights(name: str | os.PathLike[str], options: dict[str, Any]) -> None:
    from transformers import PreTrainedConfig

    if "quantization_config" in options:
        raise ValueError("`quantization_config` does not apply here. Choose the format with `quant`")
    if os.path.isfile(os.path.join(name, "adapter_config.json")):
        raise ValueError(f"{name} holds an adapter. Load its base model, and then call `load_adapter`")
    location = {key: options[key] for key in _LOCATION_OPTIONS if key in options}
    config, _ = PreTrainedConfig.get_config_dict(name, **location)
    quantization = config.get("quantization_config")
    if quantization:
        method = quantization.get("quant_method", "another tool")
        raise ValueError(f"{name} is already quantized, by {method}. Load the model that it was made from")


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    model_class: Any = None,
    dtype: torch.dtype | str = torch.float32,
    chunked_loss: bool = True,
    recompute: bool = True,
    saved_dtype: torch.dtype = torch.float32,
    **options: Any,
) -> PreTrainedModel:
    """Loads a folder or hub id as a converted model. Each weight is packed as it is read, so no float copy exists.

    `options` are those of `convert`, such as `rank`, and of transformers' `from_pretrained`, such as `revision`.
    `model_class` is `AutoModelForCausalLM` by default. `chunked_loss` and `recompute` apply `use_chunked_loss` and
    `use_recomputation` to a model that can have them.
    """
    from transformers import AutoModelForCausalLM

    from ._quantizer import PackingConfig

    defaults = convert.__kwdefaults__ or {}
    conversion = Conversion(**{key: options.pop(key, default) for key, default in defaults.items()})
    # transformers takes this name for `dtype` too.
    dtype = options.pop("torch_dtype", dtype)
    # Bad options are refused before anything is downloaded.
    conversion.check()
    checkpoint_options(saved_dtype)
    _require_float_weights(name, options)

    with _LOADING, _reading_instead_of_mapping():
        model: PreTrainedModel = (model_class or AutoModelForCausalLM).from_pretrained(
            name, dtype=dtype, quantization_config=PackingConfig(conversion), **options
        )
    if chunked_loss and obstacle(model) is None:
        use_chunked_loss(model)
    if recompute and model.supports_gradient_checkpointing:
        use_recomputation(model, saved_dtype=saved_dtype)
    return model
