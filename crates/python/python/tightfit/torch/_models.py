"""Converting the linear layers of a whole model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._arrays import require_cpu
from .._packed import BlockSize, PackedTensor, Quant, Symmetry
from ._linear import QLoRALinear, check_settings

Model = TypeVar("Model", bound=nn.Module)


def _weight(module: nn.Module) -> Tensor | None:
    """As [outputs, inputs]. A subclass of Linear may do more than its weight says, and so is left alone."""
    if type(module) is nn.Linear:
        return module.weight
    is_conv1d = type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
    return module.get_parameter("weight").t() if is_conv1d else None


def _read_by_parents(model: nn.Module) -> set[nn.Module]:
    """The layers that PyTorch's own modules never call, but whose weights they read."""
    attention = {module.out_proj for module in model.modules() if type(module) is nn.MultiheadAttention}
    fused_loss = getattr(nn, "LinearCrossEntropyLoss", ())
    return attention | {module.linear for module in model.modules() if isinstance(module, fused_loss)}


def dense_layers(model: nn.Module) -> dict[str, list[str]]:
    """The layers that can be packed: each one's first path, with all its paths.

    A head is not among them. It lies outside `base_model`, or has the embedding's weight.
    """
    body = getattr(model, "base_model", model)
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None  # type: ignore[operator]
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    left_alone = {head, *_read_by_parents(model)}
    linear = [module for module in body.modules() if module not in left_alone and _weight(module) is not None]
    paths: dict[int, list[str]] = {id(module): [] for module in linear if id(module.weight) not in embeddings}
    for name, module in model.named_modules(remove_duplicate=False):
        if name and id(module) in paths:
            paths[id(module)].append(name)
    return {names[0]: names for names in paths.values() if names}


def packed_layers(model: nn.Module) -> dict[str, QLoRALinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QLoRALinear)}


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
    if not (names := dense_layers(model)):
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
        if isinstance(module, nn.TransformerEncoder):
            # In evaluation it would read its layers' dense weights, and give them nested tensors.
            module.use_nested_tensor = False
    return model
