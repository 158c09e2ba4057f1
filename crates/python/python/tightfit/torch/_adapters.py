"""Saving and loading a converted model's adapters as a PEFT folder."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import _native
from .._arrays import view
from . import _whole_modules
from ._linear import QLoRALinear
from ._models import packed_layers
from ._record import own_name, require_same_base, write_record

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"


class LayerAdapter(NamedTuple):
    """The adapter of the layer at the path `module`. The native module reads and writes these fields by name."""

    module: str
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    magnitudes: NDArray[np.float32] | None
    alpha: float
    rslora: bool
    dropout: float


def _unwrapped(model: nn.Module) -> nn.Module:
    """Takes off the wrappers of DDP and `torch.compile`, which would become part of every layer's path."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if "_orig_mod" in dict(model.named_children()):
        return _unwrapped(model.get_submodule("_orig_mod"))
    return model


def _task_type(model: nn.Module) -> str | None:
    """Names the kind of model that PEFT should wrap this one as."""
    if not hasattr(model, "prepare_inputs_for_generation"):
        return None
    config = getattr(model, "config", None)
    return "SEQ_2_SEQ_LM" if getattr(config, "is_encoder_decoder", False) else "CAUSAL_LM"


def _as_float32(tensor: Tensor) -> NDArray[np.float32]:
    return view(tensor.float(), "the model")


def _adapters_of(model: nn.Module) -> list[LayerAdapter]:
    adapters = []
    for name, layer in packed_layers(model).items():
        if layer.lora_A is None or layer.lora_B is None:
            continue
        adapter = LayerAdapter(
            module=name,
            a=_as_float32(layer.lora_A),
            b=_as_float32(layer.lora_B),
            magnitudes=None if layer.lora_magnitude_vector is None else _as_float32(layer.lora_magnitude_vector),
            alpha=layer.alpha,
            rslora=layer.rslora,
            dropout=layer.dropout,
        )
        adapters.append(adapter)
    return adapters


def _move_durably(source: Path, destination: Path) -> None:
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    source.replace(destination)


def save_adapter(
    model: nn.Module, folder: str | os.PathLike[str], base_model: str | None = None, *, revision: str | None = None
) -> None:
    """Writes the adapters as a folder that PEFT and the command load. `base_model` defaults to the model's own name.

    Other modules with trainable weights are saved whole, as PEFT's `modules_to_save`; where that cannot be done, it
    raises ValueError and writes nothing. `tightfit.json` records the base and how it was quantized. Give the `revision`
    of a hub id if you loaded another than `main`.
    """
    model = _unwrapped(model)
    adapters = _adapters_of(model)
    if not adapters:
        raise ValueError("the model has no adapter. Call tightfit.torch.convert first")
    base_model = base_model or own_name(model)
    modules_to_save = _whole_modules.modules_to_save(model)

    os.makedirs(folder, exist_ok=True)
    # Both files are finished before either replaces an older adapter's.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        _native.write_adapters(staging, base_model, adapters)
        config_path = Path(staging, _CONFIG_FILE)
        config = json.loads(config_path.read_bytes()) | {"task_type": _task_type(model), "revision": revision}
        if modules_to_save:
            config["modules_to_save"] = modules_to_save
            _whole_modules.add_to_file(Path(staging, _WEIGHTS_FILE), model, modules_to_save)
        config_path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        write_record(model, folder, base_model, revision)
        for file in (_WEIGHTS_FILE, _CONFIG_FILE):
            _move_durably(Path(staging, file), Path(folder, file))


def _read_adapters(folder: str | Path) -> dict[str, LayerAdapter]:
    """Reads a folder that holds adapters alone, and returns them by their layers' paths."""
    return {fields["module"]: LayerAdapter(**fields) for fields in _native.read_adapters(folder)}


def _read_folder(folder: Path) -> tuple[dict[str, LayerAdapter], dict[str, Tensor]]:
    """Returns the adapters by their layers' paths, and the tensors of any `modules_to_save` by their keys."""
    config = json.loads((folder / _CONFIG_FILE).read_bytes())
    if not isinstance(config, dict) or not config.get("modules_to_save"):
        return _read_adapters(folder), {}
    from safetensors.torch import load_file, save_file

    adapter_tensors = {}
    whole_tensors = {}
    for key, tensor in load_file(folder / _WEIGHTS_FILE).items():
        if _whole_modules.is_adapter_key(key):
            adapter_tensors[key] = tensor
        else:
            whole_tensors[key] = tensor
    # The native reader checks the rest of the config, but takes adapters alone. So it gets a folder with only those.
    del config["modules_to_save"]
    with tempfile.TemporaryDirectory() as adapters_alone:
        Path(adapters_alone, _CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
        save_file(adapter_tensors, Path(adapters_alone, _WEIGHTS_FILE))
        return _read_adapters(adapters_alone), whole_tensors


def _require_fitting_layer(adapter: LayerAdapter, layers: dict[str, QLoRALinear], folder: Path) -> None:
    name = adapter.module
    if name not in layers:
        raise ValueError(f"{folder} adapts `{name}`, which is not a converted layer of this model")
    adapter_shape = (adapter.b.shape[0], adapter.a.shape[1])
    layer_shape = (layers[name].out_features, layers[name].in_features)
    if adapter_shape != layer_shape:
        raise ValueError(f"{folder} adapts `{name}` with shape {adapter_shape}, and the model's is {layer_shape}")


def _to_parameter(values: NDArray[np.float32]) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(values))


def _set_adapter(layer: QLoRALinear, adapter: LayerAdapter) -> None:
    layer.lora_A = _to_parameter(adapter.a)
    layer.lora_B = _to_parameter(adapter.b)
    layer.lora_magnitude_vector = None if adapter.magnitudes is None else _to_parameter(adapter.magnitudes)
    layer.rank = adapter.a.shape[0]
    layer.alpha = adapter.alpha
    layer.rslora = adapter.rslora
    layer.dropout = adapter.dropout


def _remove_adapter(layer: QLoRALinear) -> None:
    layer.lora_A = None
    layer.lora_B = None
    layer.lora_magnitude_vector = None
    layer.rank = 0
    layer.alpha = 0.0
    layer.rslora = False
    layer.dropout = 0.0


def load_adapter(model: nn.Module, folder: str | os.PathLike[str], *, allow_other_base: bool = False) -> None:
    """Replaces a converted model's adapters with those of a PEFT folder. Make the optimizer afterwards.

    The folder's `modules_to_save` are loaded too, and become trainable. If it records a base with other weights
    or another quantization, that raises ValueError unless `allow_other_base` is set. A refusal changes nothing.
    """
    model = _unwrapped(model)
    folder = Path(folder)
    layers = packed_layers(model)
    adapters, whole_tensors = _read_folder(folder)
    for adapter in adapters.values():
        _require_fitting_layer(adapter, layers, folder)
    destinations = _whole_modules.find_destinations(model, whole_tensors, folder)
    if not allow_other_base:
        require_same_base(model, folder)

    # Every check has passed, so the model may change.
    for name, layer in layers.items():
        if name in adapters:
            _set_adapter(layer, adapters[name])
        else:
            _remove_adapter(layer)
    for key, destination in destinations.items():
        destination.detach().copy_(whole_tensors[key])
        if isinstance(destination, nn.Parameter):
            destination.requires_grad_()
