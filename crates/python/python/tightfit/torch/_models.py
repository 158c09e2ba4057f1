"""Whole models: converting their layers, and their adapters as PEFT's folders."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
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


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of DDP and `torch.compile`, which would become part of every layer's path."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in dict(model.named_children()) else model


def _linear_layers(model: nn.Module) -> dict[str, list[str]]:
    """Each one's first path, with all its paths. A head lies outside `base_model`, or has the embedding's weight."""
    body = getattr(model, "base_model", model)
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None  # type: ignore[operator]
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    linear = [module for module in body.modules() if module is not head and _weight(module) is not None]
    paths: dict[int, list[str]] = {id(module): [] for module in linear if id(module.weight) not in embeddings}
    for name, module in model.named_modules(remove_duplicate=False):
        if name and id(module) in paths:
            paths[id(module)].append(name)
    return {names[0]: names for names in paths.values() if names}


def _chosen(layers: dict[str, list[str]], patterns: str | Iterable[str]) -> set[str]:
    chosen = set()
    for wanted in patterns.split(",") if isinstance(patterns, str) else patterns:
        pattern = re.compile(".*" if wanted == "all-linear" else rf"(.*\.)?({wanted.strip()})")
        if not (matches := {name for name, paths in layers.items() if any(map(pattern.fullmatch, paths))}):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise ValueError(f"{wanted!r} matches no layer. The layers are {known}")
        chosen |= matches
    return chosen


def convert(
    model: Model,
    *,
    rank: int = 16,
    alpha: float | None = None,
    targets: str | Iterable[str] = "all-linear",
    skip: str | Iterable[str] = (),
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
    expressions for the ends of the layers' paths. Layers that `skip` names in that way stay dense.
    """
    if not (names := _linear_layers(model)):
        raise ValueError("the model has no nn.Linear layer. Load it unquantized, and convert it only once")
    skipped = _chosen(names, skip)
    names = {name: paths for name, paths in names.items() if name not in skipped}
    if not (adapted := _chosen(names, targets)):
        raise ValueError("`targets` is empty, so nothing would be trained")
    options: dict[str, Any] = {"rank": rank, "alpha": alpha, "dropout": dropout, "dora": dora, "rslora": rslora}
    # Nothing is changed until all is known to be good.
    check_settings(rank, alpha, dropout)
    for name in names:
        weight = model.get_submodule(name).get_parameter("weight")
        require_cpu(weight, f"`{name}`")
        if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise ValueError(f"the weight of `{name}` holds NaN or infinity")
    for name, paths in names.items():
        old = model.get_submodule(name)
        dense = _weight(old)
        assert dense is not None
        packed = PackedTensor.pack(dense, quant, block_size, symmetry, no_double_quant)
        layer = QLoRALinear(packed, getattr(old, "bias", None), **(options if name in adapted else {"rank": 0}))
        for path in paths:
            model.set_submodule(path, layer.train(old.training))
    for module in model.modules():
        if not isinstance(module, QLoRALinear):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
    return model


def _layers(model: nn.Module) -> dict[str, QLoRALinear]:
    return {name: module for name, module in _unwrapped(model).named_modules() if isinstance(module, QLoRALinear)}


def _correct_task(model: nn.Module, path: Path) -> None:
    """The file says that the model is a causal language model, and PEFT would wrap any other wrongly."""
    is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    can_generate = hasattr(model, "prepare_inputs_for_generation")
    if is_seq2seq or not can_generate:
        task = "SEQ_2_SEQ_LM" if can_generate else None
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(json.loads(path.read_bytes()) | {"task_type": task}, indent=2), encoding="utf-8")
        partial.replace(path)


def save_adapter(model: nn.Module, folder: str | os.PathLike[str], base_model: str | None = None) -> None:
    """Writes the adapters as a folder that PEFT and the command load. `base_model` defaults to the model's own name."""

    def array(tensor: Tensor) -> NDArray[Any]:
        return view(tensor.float(), "the model")

    model, modules = _unwrapped(model), []
    for name, layer in _layers(model).items():
        if layer.lora_A is not None and layer.lora_B is not None:
            magnitudes = None if layer.lora_magnitude_vector is None else array(layer.lora_magnitude_vector)
            matrices = array(layer.lora_A), array(layer.lora_B)
            modules.append((name, (*matrices, magnitudes, layer.alpha, layer.rslora, layer.dropout)))
    if not modules:
        raise ValueError("the model has no adapter. Call tightfit.torch.convert first")
    os.makedirs(folder, exist_ok=True)
    _native.write_adapters(folder, base_model or str(getattr(model, "name_or_path", "")), modules)
    _correct_task(model, Path(folder, "adapter_config.json"))
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if others := [name for name in trained if not name.rpartition(".")[2].startswith("lora_")]:
        advice = "Save them yourself, with torch.save for instance"
        warnings.warn(f"an adapter does not hold these trained weights: {', '.join(others)}. {advice}", stacklevel=2)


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
