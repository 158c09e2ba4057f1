#!/usr/bin/env python3
"""Writes `fixtures/parameter-counts.json`: what transformers and PEFT count for each built-in model.

The models are built on the meta device, so this needs no weights.
"""

import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parent.parent


def built_in_configs() -> dict[str, Any]:
    """The config of each built-in model. A line of the catalog is a model's name and then its config."""
    configs = {}
    for line in (ROOT / "crates/model/src/outline/catalog.txt").read_text().splitlines():
        model, config = line.split(" ", 1)
        configs[model] = json.loads(config)
    return configs


def count(fields: dict[str, Any]) -> dict[str, int | None]:
    """Counts a model's parameters, and those of rank-16 adapters on all its linear layers."""
    fields = {key: value for key, value in fields.items() if key != "quantization_config"}
    model_class = AutoModel if fields["model_type"] == "bert" else AutoModelForCausalLM
    with torch.device("meta"):
        network = model_class.from_config(AutoConfig.for_model(**fields))
        params = sum(parameter.numel() for parameter in network.parameters())
        if fields["model_type"] == "nemotron_h":
            # PEFT refuses all-linear for Mamba layers.
            return {"params": params, "lora_r16": None}
        adapted = get_peft_model(network, LoraConfig(r=16, target_modules="all-linear"))
    return {"params": params, "lora_r16": adapted.get_nb_trainable_parameters()[0]}


def main() -> None:
    rows = [f"{json.dumps(model)}: {json.dumps(count(fields))}" for model, fields in built_in_configs().items()]
    (ROOT / "fixtures/parameter-counts.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
