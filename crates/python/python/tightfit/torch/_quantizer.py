"""A quantizer for transformers' `from_pretrained`, which packs each weight as soon as it has been read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._packed import PackedTensor
from ._heap import trim_near_peak
from ._models import Conversion, check_weight

_METHOD = "tightfit-on-load"


class PackingConfig(QuantizationConfigMixin):
    """Carries a conversion to the quantizer. The loaded model does not keep it."""

    def __init__(self, conversion: Conversion) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.conversion = conversion

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer(_METHOD)
class PackingQuantizer(HfQuantizer):
    """Loads packed bytes in place of the layers' weights, and replaces the layers once transformers is done."""

    quantization_config: PackingConfig

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self.conversion = self.quantization_config.conversion
        self.selection = self.conversion.select(model)
        self.layer_of_weight = {
            f"{path}.weight": name for name, paths in self.selection.layers.items() for path in paths
        }
        self.packed: dict[str, PackedTensor] = {}
        self.faults: dict[str, ValueError] = {}

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.layer_of_weight

    def get_quantize_ops(self) -> ConversionOps:
        return _Pack(self)

    def pack(self, model: PreTrainedModel, key: str, weight: Tensor) -> Tensor:
        """Packs the weight that was read for `key`, and returns what the model is to hold for the time being."""
        trim_near_peak()
        name = self.layer_of_weight[key]
        layer = model.get_submodule(name)
        expected = layer.get_parameter("weight").shape
        try:
            if weight.shape != expected:
                raise ValueError(f"`{key}` is {list(weight.shape)} in the files, but {list(expected)} by the config")
            layer.weight = nn.Parameter(weight, requires_grad=False)
            check_weight(model, name)
            self.packed[name] = self.conversion.pack(model, name)
        except ValueError as fault:
            # transformers would replace it with an error that names no cause.
            self.faults[name] = fault.with_traceback(None)
        # It has the weight's shape and type, as transformers expects, and takes the memory of one value.
        return torch.zeros((), dtype=weight.dtype).expand(expected)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        for name in self.selection.layers:
            if name in self.faults:
                raise self.faults[name]
            if name not in self.packed:
                raise ValueError(f"the model's files have no weight for `{name}`. If it is new, name it in `skip`")
        self.conversion.replace_layers(model, self.selection, self.packed.__getitem__)

        # From here on it is like any converted model. `Trainer` refuses a quantized one unless PEFT wraps it.
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
        return model

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True


class _Pack(ConversionOps):
    def __init__(self, quantizer: PackingQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Takes the tensors that one tensor of the files gave, which are several if transformers split it."""
        results = {}
        for key, value in input_dict.items():
            if key in self.quantizer.layer_of_weight:
                weight = value[0] if isinstance(value, list) else value
                value = self.quantizer.pack(kwargs["model"], key, weight)
            results[key] = value
        return results
