"""Plain transformers and PEFT on a converted model's decoded weights, which several tests compare with."""

import tempfile
import warnings

import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tightfit.torch import QLoRALinear, save_adapter


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def move_adapters(model):
    """Moves the adapters away from their start, at which half of their gradients are zero. Returns the model."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.data.normal_(std=0.05)
    return model


def in_peft(model, folder):
    """Loads the model in `folder` again, with the decoded weights of `model` and its adapters as PEFT's."""
    reference = load(folder)
    for name, layer in model.named_modules():
        if isinstance(layer, QLoRALinear):
            dense = reference.get_submodule(name)
            dense.weight.data = layer.dequantize() if isinstance(dense, torch.nn.Linear) else layer.dequantize().T
    with tempfile.TemporaryDirectory() as adapter, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        save_adapter(model, adapter)
        return PeftModel.from_pretrained(reference, adapter, is_trainable=True).train(model.training)


def gradients(model):
    """Copies the gradient of each trained tensor, under the name that it has in a converted model."""
    return {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): parameter.grad.clone()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def assert_near(ours, theirs, share=1e-4):
    """Checks that each tensor is within a `share` of the largest value in its counterpart, which is not zero."""
    assert theirs and ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        largest = expected.abs().max().item()
        assert largest > 0, name
        assert_close(ours[name], expected, rtol=0, atol=share * largest, msg=lambda text, name=name: f"{name}: {text}")
