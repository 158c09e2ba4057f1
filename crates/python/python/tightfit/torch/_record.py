"""`tightfit.json`: which weights an adapter was trained against, and how they were quantized."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

from torch import nn

from .. import _native
from .._arrays import view
from .._packed import PackedTensor
from ._linear import QLoRALinear
from ._models import dense_layers, packed_layers

_ADVICE = "or pass allow_other_base=True"


def own_name(model: nn.Module) -> str:
    """Returns the folder or hub id that transformers loaded the model from. Other models have an empty name."""
    return str(getattr(model, "name_or_path", ""))


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Finds a hub id's folder in the local cache, which is named after its commit. Nothing is downloaded."""
    if os.path.isdir(name):
        return None
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except (ImportError, ValueError):
        return None
    return Path(config).parent if isinstance(config, str) else None


def _packed(layer: QLoRALinear) -> PackedTensor:
    return PackedTensor(view(layer.packed_weight, "the model"))


def _layers_not_in(weight_format: str, model: nn.Module) -> list[str]:
    """Lists the linear layers that stayed dense, or were packed in another format."""
    others = [name for name, layer in packed_layers(model).items() if _packed(layer).format != weight_format]
    return sorted([*dense_layers(model), *others])


def write_record(model: nn.Module, folder: str | os.PathLike[str], base_model: str, revision: str | None) -> None:
    """Records the base in the format that most of its layers have, and lists the other layers as exceptions."""
    weights = [_packed(layer) for layer in packed_layers(model).values()]
    usual_format, _ = Counter(weight.format for weight in weights).most_common(1)[0]
    usual_weight = next(weight for weight in weights if weight.format == usual_format)
    snapshot = _cached_snapshot(base_model, revision)
    _native.write_record(
        folder,
        base_model,
        revision=snapshot.name if snapshot else revision,
        base_files=snapshot or base_model,
        weight=usual_weight.data,
        unpacked_modules=_layers_not_in(usual_format, model),
    )


def _require_same_format(model: nn.Module, folder: Path, weight_format: str, unpacked: list[str]) -> None:
    """Refuses a model whose layers are not packed as they were in training.

    An adapter also corrects the errors of the quantization that it was trained on, and so suits no other.
    """
    differing = set(_layers_not_in(weight_format, model)) ^ set(unpacked)
    if not differing:
        return
    name = min(differing)
    module = dict(model.named_modules()).get(name)
    own = _packed(module).format if isinstance(module, QLoRALinear) else "not packed"
    trained = f"not {weight_format}" if name in unpacked else weight_format
    raise ValueError(
        f"{folder} was trained on a base whose `{name}` was {trained}, and this model's is {own}. "
        f"Convert the model as it was in training, {_ADVICE}"
    )


def require_same_base(model: nn.Module, folder: Path) -> None:
    """Raises ValueError if the folder has a record, and that shows that it was trained on another model."""
    record = _native.read_record(folder)
    if record is None:
        return
    if record["weight_format"]:
        _require_same_format(model, folder, record["weight_format"], record["unpacked_modules"])
    base_model = record["base_model"]
    name = own_name(model)
    snapshot = _cached_snapshot(name, None)
    if snapshot and name == base_model:
        # A model does not say which revision of a hub id it is, so the same id has to pass.
        return
    if _native.has_other_weights(snapshot or name, folder):
        raise ValueError(f"{name} has other weights than {folder} was trained on. Load {base_model}, {_ADVICE}")
