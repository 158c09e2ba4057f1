"""Whole models: converting their layers, and their adapters as PEFT's folders."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import _native
from .._arrays import require_cpu, view
from .._packed import BlockSize, PackedTensor, Quant, Symmetry
from ._linear import QLoRALinear, check_settings

Model = TypeVar("Model", bound=nn.Module)


def _weight(module: nn.Module) -> Tensor | None:
    """As [outputs, inputs]. A subclass of Linear may do more than its weight says, and so is left alone."""
    if type(module) is nn.Linear:
        return module.weight
    is_conv1d = type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
    return module.get_parameter("weight").t() if is_conv1d else None


def _linear_layers(model: nn.Module) -> list[str]:
    """Their names. A transformers model's head lies outside its `base_model`, and stays as it is."""
    body = getattr(model, "base_model", model)
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None  # type: ignore[operator]
    inside = {id(module) for module in body.modules() if module is not head and _weight(module) is not None}
    return [name for name, module in model.named_modules() if name and id(module) in inside]


def _chosen(names: list[str], targets: str | Iterable[str]) -> set[str]:
    chosen = set()
    for target in targets.split(",") if isinstance(targets, str) else targets:
        pattern = ".*" if target == "all-linear" else rf"(.*\.)?({target.strip()})"
        if not (matches := {name for name in names if re.fullmatch(pattern, name)}):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise ValueError(f"the target {target!r} matches no layer. The layers are {known}")
        chosen |= matches
    if not chosen:
        raise ValueError("`targets` is empty, so nothing would be trained")
    return chosen


def convert(
    model: Model,
    *,
    rank: int = 16,
    alpha: float | None = None,
    targets: str | Iterable[str] = "all-linear",
    dropout: float = 0.0,
    dora: bool = False,
    rslora: bool = False,
    quant: Quant = "nf4",
    block_size: BlockSize | None = None,
    symmetry: Symmetry | None = None,
    no_double_quant: bool = False,
) -> Model:
    """Packs a model's linear layers, gives the `targets` adapters, and freezes everything else. Returns the model.

    It works in place and a layer at a time, so each dense weight is freed as it goes. Targets are names or regular
    expressions for the ends of the layers' paths.
    """
    if not (names := _linear_layers(model)):
        raise ValueError("the model has no nn.Linear layer. Load it unquantized, and convert it only once")
    adapted = _chosen(names, targets)
    options: dict[str, Any] = {"rank": rank, "alpha": alpha, "dropout": dropout, "dora": dora, "rslora": rslora}
    # Nothing is changed until all is known to be good.
    check_settings(rank, alpha, dropout)
    for name in names:
        weight = model.get_submodule(name).get_parameter("weight")
        require_cpu(weight, f"`{name}`")
        if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise ValueError(f"the weight of `{name}` holds NaN or infinity")
    for name in names:
        old = model.get_submodule(name)
        dense = _weight(old)
        assert dense is not None
        packed = PackedTensor.pack(dense, quant, block_size, symmetry, no_double_quant)
        layer = QLoRALinear(packed, getattr(old, "bias", None), **(options if name in adapted else {"rank": 0}))
        model.set_submodule(name, layer.train(old.training))
    for module in model.modules():
        if not isinstance(module, QLoRALinear):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
    return model


def _layers(model: nn.Module) -> dict[str, QLoRALinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QLoRALinear)}


def save_adapter(model: nn.Module, folder: str | os.PathLike[str], base_model: str | None = None) -> None:
    """Writes the adapters as a folder that PEFT and the command load. `base_model` defaults to the model's own name."""

    def array(tensor: Tensor) -> NDArray[Any]:
        return view(tensor.float(), "the model")

    modules = []
    for name, layer in _layers(model).items():
        if layer.lora_A is not None and layer.lora_B is not None:
            magnitudes = None if layer.lora_magnitude_vector is None else array(layer.lora_magnitude_vector)
            matrices = array(layer.lora_A), array(layer.lora_B)
            modules.append((name, (*matrices, magnitudes, layer.alpha, layer.rslora, layer.dropout)))
    if not modules:
        raise ValueError("the model has no adapter. Call tightfit.torch.convert first")
    os.makedirs(folder, exist_ok=True)
    _native.write_adapters(folder, base_model or str(getattr(model, "name_or_path", "")), modules)


def load_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Replaces a converted model's adapters with those of a PEFT folder. Make the optimizer afterwards."""
    layers, adapters = _layers(model), dict(_native.read_adapters(folder))
    for name, (a, b, *_) in adapters.items():
        if name not in layers:
            raise ValueError(f"{folder} adapts `{name}`, which is not a converted layer of this model")
        shapes = (b.shape[0], a.shape[1]), (layers[name].out_features, layers[name].in_features)
        if shapes[0] != shapes[1]:
            raise ValueError(f"{folder} adapts `{name}` with shape {shapes[0]}, and the model's is {shapes[1]}")
    for name, layer in layers.items():
        *tensors, layer.alpha, layer.rslora, layer.dropout = adapters.get(name, (None, None, None, 0.0, False, 0.0))
        trained = [None if values is None else nn.Parameter(torch.from_numpy(values)) for values in tensors]
        layer.lora_A, layer.lora_B, layer.lora_magnitude_vector = trained
        layer.rank = 0 if layer.lora_A is None else len(layer.lora_A)
