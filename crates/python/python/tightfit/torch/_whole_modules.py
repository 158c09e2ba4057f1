"""PEFT's `modules_to_save`: the modules that were trained apart from the adapters, and so are saved whole."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

from ._linear import QLoRALinear
from ._models import packed_layers

# In PEFT's file, a tensor's key is this prefix and its path in the model.
_PREFIX = "base_model.model."
_ADAPTER_TENSORS = ("lora_A", "lora_B", "lora_magnitude_vector")


def is_adapter_key(key: str) -> bool:
    """Whether the tensor at `key` in PEFT's file is part of an adapter, rather than of a whole module."""
    return any(part in _ADAPTER_TENSORS for part in key.split("."))


def _task_head(model: nn.Module) -> set[nn.Parameter]:
    """Finds the weights of a head such as a classifier's. It starts at random, so it is saved even if it is frozen."""
    if not hasattr(type(model), "get_output_embeddings"):
        return set()
    is_language_model = model.get_output_embeddings() is not None  # type: ignore[operator]
    if is_language_model:
        return set()
    body = getattr(model, "base_model", model)
    return set(model.parameters()) - set(body.parameters())


def _trained_tensors(module: nn.Module, head: set[nn.Parameter]) -> list[str]:
    """Names the module's own tensors, other than an adapter's, that the base model cannot supply."""
    parameters = dict(module.named_parameters(recurse=False))
    if isinstance(module, QLoRALinear):
        return [key for key, weight in parameters.items() if weight.requires_grad and key not in _ADAPTER_TENSORS]
    trained = [key for key, weight in parameters.items() if weight.requires_grad or weight in head]
    # Batch normalization learns its statistics even while it is frozen.
    if getattr(module, "running_mean", None) is not None:
        trained.append("running_mean")
    return trained


def _can_be_saved_whole(name: str, module: nn.Module) -> bool:
    is_root = name == ""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
    return not is_root and not is_container and not packed_layers(module)


def modules_to_save(model: nn.Module) -> list[str]:
    """Names the modules that training may have changed apart from the adapters. PEFT replaces each as a whole."""
    head = _task_head(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    names: list[str] = []
    for name, module in modules.items():
        trained = _trained_tensors(module, head)
        if not trained:
            continue
        is_covered = any(name == saved or name.startswith(f"{saved}.") for saved in names)
        if is_covered:
            continue
        # To PEFT, a name stands for every module whose path ends in it.
        namesakes = [other for other in modules if other == name or other.endswith(f".{name}")]
        if not all(_can_be_saved_whole(other, modules[other]) for other in namesakes):
            weight = f"{name}.{trained[0]}".lstrip(".")
            raise ValueError(
                f"`{weight}` is trained, but an adapter can hold other weights only as whole modules that have no "
                "packed layer. Nothing was saved. Keep it with torch.save(model.state_dict(), FILE)"
            )
        names += [other for other in namesakes if other not in names]
    return names


def add_to_file(path: Path, model: nn.Module, names: list[str]) -> None:
    """Adds the tensors of the modules at `names` to the safetensors file at `path`."""
    from safetensors.torch import load, save

    copies = {}
    for name in names:
        for key, tensor in model.get_submodule(name).state_dict(prefix=f"{_PREFIX}{name}.").items():
            if not tensor.isfinite().all():
                raise ValueError(f"`{key.removeprefix(_PREFIX)}` holds NaN or infinity. Nothing was saved")
            # The file cannot hold tensors that share memory, as a head does with the embedding that it is tied to.
            copies[key] = tensor.clone(memory_format=torch.contiguous_format)
    adapters = load(path.read_bytes())
    path.write_bytes(save(adapters | copies, {"format": "pt"}))


def find_destinations(model: nn.Module, tensors: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """Finds the model's own tensor for each of the `tensors` from `folder`. One that does not fit is an error."""
    own = model.state_dict(prefix=_PREFIX, keep_vars=True)
    # For each of the model's tensors that is loaded, this has the first key that it is loaded from.
    source_keys: dict[Tensor, str] = {}
    for key, tensor in tensors.items():
        name = key.removeprefix(_PREFIX)
        if key not in own or own[key].shape != tensor.shape:
            raise ValueError(f"{folder} holds `{name}` with shape {list(tensor.shape)}, which this model does not have")
        if not tensor.isfinite().all():
            raise ValueError(f"`{name}` in {folder} holds NaN or infinity")
        source_keys.setdefault(own[key], key)

    # A tied tensor has several keys, and the folder must give it the same values under all of them.
    for key, destination in own.items():
        source_key = source_keys.get(destination)
        if source_key is None or source_key == key:
            continue
        if key not in tensors or not torch.equal(tensors[key], tensors[source_key]):
            names = f"`{source_key.removeprefix(_PREFIX)}` and `{key.removeprefix(_PREFIX)}`"
            raise ValueError(f"{names} are one tensor in this model, but {folder} trained them apart. Untie them first")
    return {key: own[key] for key in tensors}
