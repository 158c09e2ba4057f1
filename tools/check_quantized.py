#!/usr/bin/env python3
"""Checks that tightfit and transformers read each other's quantized checkpoints of a real model.

Each checkpoint is evaluated in both programs, and the script fails if their losses differ.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import int8_vectorwise_dequant
from finetune import keep_training_layout
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

WINDOW_TOKENS = 512
WINDOW_COUNT = 8
TOLERANCE = 0.003


def load(name: str, **options: Any) -> Any:
    """Loads a model in transformers, with all its floats in f32."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map="cpu", **options)
    # In a quantized checkpoint, transformers leaves the floats as they are stored, whatever `dtype` says.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()
    keep_training_layout(model)
    return model


def decoded(model: Any, name: str) -> Any:
    """The float model `name`, with the decoded weights of the LLM.int8 `model`.

    An LLM.int8 model also quantizes its activations, so its own loss is not comparable with tightfit's.
    """
    floats = load(name)
    for path, module in model.named_modules():
        if getattr(getattr(module, "weight", None), "SCB", None) is not None:
            floats.get_submodule(path).weight.data = int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    return floats


def bitsandbytes_config(code: str) -> BitsAndBytesConfig:
    """The settings that correspond to tightfit's `--quant CODE`."""
    if code == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=code, bnb_4bit_use_double_quant=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", required=True, help="a .txt file")
    parser.add_argument("--calibrated", help="a folder from `tightfit quantize --calibrate`, to check as well")
    parser.add_argument("--tightfit", default="target/release/tightfit")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(Path(args.text).read_text(encoding="utf-8"), add_special_tokens=False).input_ids
    windows = torch.tensor(ids[: WINDOW_TOKENS * WINDOW_COUNT]).view(WINDOW_COUNT, 1, WINDOW_TOKENS)

    def tightfit(*arguments: str) -> Any:
        return json.loads(subprocess.run([args.tightfit, *arguments, "--json"], check=True, capture_output=True).stdout)

    def compare(case: str, folder: str, model: Any) -> bool:
        if "int8" in case:
            model = decoded(model, args.model)
        with torch.no_grad():
            theirs = sum(model(window, labels=window).loss.item() for window in windows) / WINDOW_COUNT
        ours = tightfit("eval", folder, "--data", args.text, "--eval-rows", str(WINDOW_COUNT))["loss"]
        print(f"{case}: loss {ours:.5f} in tightfit, {theirs:.5f} in transformers")
        return abs(ours - theirs) <= TOLERANCE

    agreed = []
    if args.calibrated:
        agreed.append(compare("calibrated", args.calibrated, load(args.calibrated)))
    for code in ("nf4", "fp4", "int8"):
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            tightfit("quantize", args.model, "--quant", code, "--out", ours)
            agreed.append(compare(f"{code}, written by tightfit", ours, load(ours)))
            model = load(args.model, quantization_config=bitsandbytes_config(code))
            model.save_pretrained(theirs)
            tokenizer.save_pretrained(theirs)
            agreed.append(compare(f"{code}, written by transformers", theirs, model))
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
