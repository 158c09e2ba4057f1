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
    lines = (ROOT / "crates/model/src/outline/catalog.txt").read_text().splitlines()
    return {model: json.loads(config) for model, config in (line.split(" ", 1) for line in lines)}


def count(fields: dict[str, Any]) -> dict[str, int | None]:
    fields = {key: value for key, value in fields.items() if key != "quantization_config"}
    with torch.device("meta"):
        network = (AutoModel if fields["model_type"] == "bert" else AutoModelForCausalLM).from_config(
            AutoConfig.for_model(**fields)
        )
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
