"""Converting the linear layers of a whole model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._arrays import require_cpu
from .._packed import BlockSize, PackedTensor, Precision, Quant, Symmetry
from ._linear import QLoRALinear, check_settings

Model = TypeVar("Model", bound=nn.Module)


def _dense_weight(module: nn.Module) -> Tensor | None:
    """Returns a linear layer's weight as [outputs, inputs], and None for any other module.

    A subclass of Linear may do more than its weight says, and so counts as another module.
    """
    if type(module) is nn.Linear:
        return module.weight
    kind = type(module)
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return module.get_parameter("weight").t()
    return None


def _read_by_parents(model: nn.Module) -> set[nn.Module]:
    """Finds the layers that PyTorch's own modules never call, but whose weights they read."""
    attention = {module.out_proj for module in model.modules() if type(module) is nn.MultiheadAttention}
    # Older versions of PyTorch lack this class, and nothing is an instance of the empty tuple.
    fused_loss = getattr(nn, "LinearCrossEntropyLoss", ())
    return attention | {module.linear for module in model.modules() if isinstance(module, fused_loss)}


def dense_layers(model: nn.Module) -> dict[str, list[str]]:
    """Finds the layers that can be packed, and maps each one's first path to all of its paths.

    A head is not among them: it lies outside `base_model`, or has the embedding's weight.
    """
    left_alone = _read_by_parents(model)
    if hasattr(type(model), "get_output_embeddings"):
        left_alone.add(model.get_output_embeddings())  # type: ignore[operator]
    embedding_weights = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}

    paths_by_id: dict[int, list[str]] = {}
    for module in getattr(model, "base_model", model).modules():
        if module in left_alone or _dense_weight(module) is None:
            continue
        if id(module.weight) not in embedding_weights:
            paths_by_id[id(module)] = []
    for path, module in model.named_modules(remove_duplicate=False):
        # The model itself has an empty path, and cannot be replaced.
        if path and id(module) in paths_by_id:
            paths_by_id[id(module)].append(path)
    return {paths[0]: paths for paths in paths_by_id.values() if paths}


def packed_layers(model: nn.Module) -> dict[str, QLoRALinear]:
    """Finds the layers that have been converted, by their paths."""
    return {name: module for name, module in model.named_modules() if isinstance(module, QLoRALinear)}


def _matching(layers: dict[str, list[str]], patterns: str | Iterable[str]) -> set[str]:
    """Returns the names of the `layers` that have a path which ends in one of the patterns."""
    if isinstance(patterns, str):
        patterns = patterns.split(",")
    matching = set()
    for pattern in patterns:
        regex = re.compile(".*" if pattern == "all-linear" else rf"(.*\.)?({pattern.strip()})")
        matches = {name for name, paths in layers.items() if any(regex.fullmatch(path) for path in paths)}
        if not matches:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise ValueError(f"{pattern!r} matches no layer. The layers are {known}")
        matching |= matches
    return matching


def check_weight(model: nn.Module, name: str) -> None:
    """Raises ValueError if the weight of the layer at `name` cannot be packed."""
    weight = model.get_submodule(name).get_parameter("weight")
    require_cpu(weight, f"`{name}`")
    # The extremes show any NaN or infinity, and take no tensor of the weight's size.
    if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"the weight of `{name}` holds NaN or infinity")


def _freeze_all_but_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if not isinstance(module, QLoRALinear):
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)


class Selection(NamedTuple):
    """The `layers` to pack, as `dense_layers` gives them, and the names of those that are `adapted`."""

    layers: dict[str, list[str]]
    adapted: set[str]


@dataclass
class Conversion:
    """The options of `convert`, and its steps, which loading takes at different times."""

    rank: int
    alpha: float | None
    targets: str | Iterable[str]
    skip: str | Iterable[str]
    dropout: float
    dora: bool
    rslora: bool
    quant: Quant
    block_size: BlockSize | None
    symmetry: Symmetry | None
    no_double_quant: bool
    precision: Precision

    def check(self) -> None:
        """Raises ValueError for an option that no model could be converted with."""
        check_settings(self.rank, self.alpha, self.dropout, self.precision)
        self._quantize(torch.zeros(1, 1, device="cpu"))

    def select(self, model: nn.Module) -> Selection:
        layers = dense_layers(model)
        if not layers:
            raise ValueError("the model has no nn.Linear layer. Load it unquantized, and convert it only once")
        skipped = _matching(layers, self.skip)
        layers = {name: paths for name, paths in layers.items() if name not in skipped}
        adapted = _matching(layers, self.targets)
        if not adapted:
            raise ValueError("`targets` is empty, so nothing would be trained")
        return Selection(layers, adapted)

    def _quantize(self, weight: Tensor) -> PackedTensor:
        return PackedTensor.pack(weight, self.quant, self.block_size, self.symmetry, self.no_double_quant)

    def pack(self, model: nn.Module, name: str) -> PackedTensor:
        """Packs the weight of the dense layer at `name`."""
        weight = _dense_weight(model.get_submodule(name))
        assert weight is not None
        return self._quantize(weight)

    def replace_layers(self, model: nn.Module, selection: Selection, packed: Callable[[str], PackedTensor]) -> None:
        """Gives each selected layer the weight that `packed` has for its name, and freezes all but the adapters."""
        for name, paths in selection.layers.items():
            original = model.get_submodule(name)
            layer = self._layer(packed(name), getattr(original, "bias", None), name in selection.adapted)
            layer.train(original.training)
            for path in paths:
                model.set_submodule(path, layer)

        _freeze_all_but_adapters(model)
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder):
                # In evaluation it would read its layers' dense weights, and give them nested tensors.
                module.use_nested_tensor = False

    def _layer(self, weight: PackedTensor, bias: Tensor | None, is_adapted: bool) -> QLoRALinear:
        if not is_adapted:
            return QLoRALinear(weight, bias, rank=0, precision=self.precision)
        return QLoRALinear(
            weight,
            bias,
            rank=self.rank,
            alpha=self.alpha,
            dropout=self.dropout,
            dora=self.dora,
            rslora=self.rslora,
            precision=self.precision,
        )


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
    precision: Precision = "f32",
) -> Model:
    """Packs a model's linear layers, gives the `targets` adapters, and freezes everything else. Returns the model.

    It works in place and a layer at a time, so each dense weight is freed as it goes. Targets are names or regular
    expressions for the ends of the layers' paths. Layers that `skip` names in that way stay dense. `precision` is the
    arithmetic of the products with the packed weights.
    """
    conversion = Conversion(
        rank, alpha, targets, skip, dropout, dora, rslora, quant, block_size, symmetry, no_double_quant, precision
    )
    selection = conversion.select(model)
    # Nothing is changed until all is known to be good.
    conversion.check()
    for name in selection.layers:
        check_weight(model, name)
    conversion.replace_layers(model, selection, partial(conversion.pack, model))
    return model
