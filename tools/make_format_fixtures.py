#!/usr/bin/env python3
"""Writes the fixtures of GGUF and FP8, with the `gguf` package and transformers. Run `make_fixtures.py` first."""

import json
import shutil
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from make_fixtures import FIXTURES, TEMPLATE, load, observe, save, stored_batch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

# Where a block of each type has its f16 scales.
SCALES = {
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q8_0: [0],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.IQ4_NL: [0],
}


def random_blocks() -> None:
    """Three rows of random bytes in each type, with the values that they decode to."""
    random = np.random.default_rng(0)
    tensors = {}
    for kind, scales in SCALES.items():
        values, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (3 * 512 // values, size), dtype=np.uint8)
        for start in scales:
            # The smallest of these are subnormal.
            scale = random.normal(size=(len(blocks), 1)) * 10 ** random.uniform(-6, -1, (len(blocks), 1))
            blocks[:, start : start + 2] = scale.astype(np.float16).view(np.uint8)
        tensors[f"{kind.name}.bytes"] = torch.from_numpy(blocks)
        tensors[f"{kind.name}.values"] = torch.from_numpy(gguf.dequantize(blocks.reshape(3, -1), kind))
    save(tensors, "gguf-blocks.safetensors")


def write_llama(path: Path, tensors_in_a_part: int) -> None:
    """Writes the tiny Llama as llama.cpp's converter would, with its matrices in many types."""
    config = json.loads((FIXTURES / "llama/config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_in_a_part)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_vocab_size(config["vocab_size"])

    vocabulary = json.loads((FIXTURES / "llama/tokenizer.json").read_text())["model"]
    tokens = sorted(vocabulary["vocab"], key=vocabulary["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in token else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    writer.add_eos_token_id(tokens.index("<|end|>"))
    writer.add_chat_template(TEMPLATE)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    types = cycle([Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.F16, Type.BF16, Type.Q4_0])
    for name, tensor in load_file(FIXTURES / "llama/model.safetensors").items():
        values = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbours, where transformers pairs the halves of a head.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = next(types) if values.ndim == 2 else Type.F32
        writer.add_tensor(str(names.get_name(name, [".weight"])), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_in_gguf() -> None:
    """That Llama in one file and in two, and what PEFT computes on the weights that transformers decodes from it."""
    folder = FIXTURES / "llama-gguf"
    folder.mkdir(exist_ok=True)
    write_llama(folder / "tiny.gguf", 0)
    write_llama(folder / "split.gguf", 12)
    base = AutoModelForCausalLM.from_pretrained(folder, gguf_file="tiny.gguf", dtype=torch.float32)
    expected = {"base.loss": base(**stored_batch()).loss}
    model = PeftModel.from_pretrained(base, FIXTURES / "llama-adapter", is_trainable=True)
    save(expected | observe(model, stored_batch(), "lora"), "llama-gguf-expected.safetensors")


def ministral_in_fp8() -> None:
    """The tiny Ministral with its projections in FP8, as Mistral publishes them, and what transformers makes of it."""
    folder = FIXTURES / "ministral3-fp8"
    shutil.copytree(FIXTURES / "ministral3", folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scale
        tensors[name.replace("weight", "activation_scale")] = scale.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    config["quantization_config"]["modules_to_not_convert"] = ["lm_head"]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    base = load("ministral3")
    base.load_state_dict(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict())
    model = PeftModel.from_pretrained(base, FIXTURES / "ministral3-adapter", is_trainable=True)
    save(observe(model, stored_batch(), "lora"), "ministral3-fp8-expected.safetensors")


if __name__ == "__main__":
    random_blocks()
    llama_in_gguf()
    ministral_in_fp8()
