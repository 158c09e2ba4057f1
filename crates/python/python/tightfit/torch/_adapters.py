"""A converted model's adapters as PEFT's folders, with all else that was trained and a record of the base."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import _native
from .._arrays import view
from ._linear import QLoRALinear
from ._models import packed_layers
from ._record import own_name, require_same_base, write_record

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_ADAPTER_TENSORS = ("lora_A", "lora_B", "lora_magnitude_vector")


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and `torch.compile`, which would become part of every layer's path."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in dict(model.named_children()) else model


def _task_type(model: nn.Module) -> str | None:
    """What PEFT wraps the model as."""
    if not hasattr(model, "prepare_inputs_for_generation"):
        return None
    return "SEQ_2_SEQ_LM" if getattr(getattr(model, "config", None), "is_encoder_decoder", False) else "CAUSAL_LM"


def _task_head(model: nn.Module) -> set[nn.Parameter]:
    """The weights of a head such as a classifier's. It starts at random, so its adapter needs it even if frozen."""
    body = getattr(model, "base_model", model)
    if not hasattr(type(model), "get_output_embeddings") or model.get_output_embeddings() is not None:  # type: ignore[operator]
        return set()
    return set(model.parameters()) - set(body.parameters())


def _can_be_saved_whole(name: str, module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
    return bool(name) and not is_container and not packed_layers(module)


def _trained_weights(module: nn.Module, head: set[nn.Parameter]) -> list[str]:
    """The names of the module's own tensors, other than an adapter, that the base model cannot supply."""
    parameters = dict(module.named_parameters(recurse=False))
    if isinstance(module, QLoRALinear):
        return [key for key, weight in parameters.items() if weight.requires_grad and key not in _ADAPTER_TENSORS]
    # Batch normalization learns its statistics even while it is frozen.
    statistics = [] if getattr(module, "running_mean", None) is None else ["running_mean"]
    return [key for key, weight in parameters.items() if weight.requires_grad or weight in head] + statistics


def _modules_to_save(model: nn.Module) -> list[str]:
    """The modules that training may have changed apart from the adapters. PEFT replaces each as a whole."""
    head = _task_head(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    names: list[str] = []
    for name, module in modules.items():
        weights = _trained_weights(module, head)
        if not weights or any(name == saved or name.startswith(f"{saved}.") for saved in names):
            continue
        # To PEFT, a name stands for every module whose path ends in it.
        namesakes = [other for other in modules if other == name or other.endswith(f".{name}")]
        if not all(_can_be_saved_whole(other, modules[other]) for other in namesakes):
            weight = f"{name}.{weights[0]}".lstrip(".")
            raise ValueError(
                f"`{weight}` is trained, but an adapter can hold other weights only as whole modules that have no "
                "packed layer. Nothing was saved. Keep it with torch.save(model.state_dict(), FILE)"
            )
        names += [other for other in namesakes if other not in names]
    return names


def _whole_tensors(model: nn.Module, names: list[str]) -> dict[str, Tensor]:
    """Those modules' own tensors, by their keys in PEFT's file."""
    states = (model.get_submodule(name).state_dict(prefix=f"{_PREFIX}{name}.") for name in names)
    return {key: tensor for state in states for key, tensor in state.items()}


def _array(tensor: Tensor) -> NDArray[Any]:
    return view(tensor.float(), "the model")


def _add_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    from safetensors.torch import load, save

    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"`{key.removeprefix(_PREFIX)}` holds NaN or infinity. Nothing was saved")
    # The file cannot hold tensors that share memory, as a head does with the embedding that it is tied to.
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    path.write_bytes(save(load(path.read_bytes()) | copies, {"format": "pt"}))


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
    layers = packed_layers(model)
    adapters = []
    for name, layer in layers.items():
        if layer.lora_A is not None and layer.lora_B is not None:
            magnitudes = None if layer.lora_magnitude_vector is None else _array(layer.lora_magnitude_vector)
            matrices = _array(layer.lora_A), _array(layer.lora_B)
            adapters.append((name, (*matrices, magnitudes, layer.alpha, layer.rslora, layer.dropout)))
    if not adapters:
        raise ValueError("the model has no adapter. Call tightfit.torch.convert first")
    base_model = base_model or own_name(model)
    whole_modules = _modules_to_save(model)

    os.makedirs(folder, exist_ok=True)
    # Both files are finished before either replaces an older adapter's.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        _native.write_adapters(staging, base_model, adapters)
        config_path = Path(staging, _CONFIG_FILE)
        config = json.loads(config_path.read_bytes()) | {"task_type": _task_type(model), "revision": revision}
        if whole_modules:
            config["modules_to_save"] = whole_modules
            _add_tensors(Path(staging, _WEIGHTS_FILE), _whole_tensors(model, whole_modules))
        config_path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        write_record(model, folder, base_model, revision)
        for file in (_WEIGHTS_FILE, _CONFIG_FILE):
            _move_durably(Path(staging, file), Path(folder, file))


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The adapters by their layers' paths, and the tensors of `modules_to_save` by their keys."""
    config = json.loads((folder / _CONFIG_FILE).read_bytes())
    if not (isinstance(config, dict) and config.pop("modules_to_save", None)):
        return dict(_native.read_adapters(folder)), {}
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / _WEIGHTS_FILE)
    of_adapters = {key: tensors.pop(key) for key in list(tensors) if set(key.split(".")) & set(_ADAPTER_TENSORS)}
    # The reader takes adapters alone, and checks the rest of the config.
    with tempfile.TemporaryDirectory() as adapters_alone:
        Path(adapters_alone, _CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
        save_file(of_adapters, Path(adapters_alone, _WEIGHTS_FILE))
        return dict(_native.read_adapters(adapters_alone)), tensors


def _destinations(model: nn.Module, tensors: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """The model's own tensor for each of `tensors`."""
    own = model.state_dict(prefix=_PREFIX, keep_vars=True)
    first_keys: dict[Tensor, str] = {}
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX)
        if key not in own or own[key].shape != tensor.shape:
            raise ValueError(f"{folder} holds `{name}` with shape {list(tensor.shape)}, which this model does not have")
        if not tensor.isfinite().all():
            raise ValueError(f"`{name}` in {folder} holds NaN or infinity")
        first_keys.setdefault(own[key], key)
    for key, destination in own.items():
        first = first_keys.get(destination, key)
        if first != key and not (key in tensors and torch.equal(tensors[key], tensors[first])):
            names = f"`{first.removeprefix(_PREFIX)}` and `{key.removeprefix(_PREFIX)}`"
            raise ValueError(f"{names} are one tensor in this model, but {folder} trained them apart. Untie them first")
    return {key: own[key] for key in tensors}


def load_adapter(model: nn.Module, folder: str | os.PathLike[str], *, allow_other_base: bool = False) -> None:
    """Replaces a converted model's adapters with those of a PEFT folder. Make the optimizer afterwards.

    The folder's `modules_to_save` are loaded too, and become trainable. If it records a base with other weights
    or another quantization, that raises ValueError unless `allow_other_base` is set. A refusal changes nothing.
    """
    model = _unwrapped(model)
    folder = Path(folder)
    layers = packed_layers(model)
    adapters, whole_tensors = _read(folder)
    for name, (a, b, *_) in adapters.items():
        if name not in layers:
            raise ValueError(f"{folder} adapts `{name}`, which is not a converted layer of this model")
        shapes = (b.shape[0], a.shape[1]), (layers[name].out_features, layers[name].in_features)
        if shapes[0] != shapes[1]:
            raise ValueError(f"{folder} adapts `{name}` with shape {shapes[0]}, and the model's is {shapes[1]}")
    destinations = _destinations(model, whole_tensors, folder)
    if not allow_other_base:
        require_same_base(model, folder)

    for name, layer in layers.items():
        *tensors, layer.alpha, layer.rslora, layer.dropout = adapters.get(name, (None, None, None, 0.0, False, 0.0))
        trained = [None if values is None else nn.Parameter(torch.from_numpy(values)) for values in tensors]
        layer.lora_A, layer.lora_B, layer.lora_magnitude_vector = trained
        layer.rank = 0 if layer.lora_A is None else len(layer.lora_A)
    for key, destination in destinations.items():
        destination.detach().copy_(whole_tensors[key])
        if isinstance(destination, nn.Parameter):
            destination.requires_grad_()
