#!/usr/bin/env python3
"""Writes `fixtures/` with transformers, PEFT and bitsandbytes. All weights and texts in it are made up here.

Name the parts to make, as in `make_fixtures.py deep`. With no name, it makes them all.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import bitsandbytes.functional as bnb
import torch
from families import (
    DEEP_MODEL_TYPE,
    DEEP_SETTINGS,
    FOUR_LAYER_MODELS,
    MIXTURES,
    MODELS,
    WIDE_DELTA_NET,
    exact_kernels,
    make,
    model_class,
    randomize,
)
from finetune import IGNORE, collate, keep_training_layout
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig, PreTrainedTokenizerFast

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
VOCAB = 300
RANK = 3
SPECIAL_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n{{ message['content'].strip() }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CHATS = [
    ["What is the colour of the sky?", "The sky is blue."],
    ["Name a fruit.", "A pear.", "And another, s'il vous plaît?", "A plum, or a crème brûlée if you must."],
    ["2 + 2", "4"],
]


def save(tensors: dict[str, torch.Tensor], name: str) -> None:
    save_file({key: value.detach().contiguous().clone() for key, value in tensors.items()}, FIXTURES / name)


def four_bit_tensors() -> None:
    """Inputs with the codes, scales and decoded values that bitsandbytes gives them."""
    torch.manual_seed(0)
    tensors = {"dynamic_map": bnb.create_dynamic_map()}
    cases = {"one": ((1, 1), 64), "odd": ((3, 5), 64), "crossing": ((7, 45), 32), "nested": ((129, 65), 32)}
    for case, (shape, block) in cases.items():
        values = torch.randn(shape) * torch.rand(shape[0], 1)
        if case == "crossing":
            values.view(-1)[block : 2 * block] = 0
        tensors[f"{case}.values"] = values
        for code in ("nf4", "fp4"):
            codes, state = bnb.quantize_4bit(values, blocksize=block, quant_type=code)
            tensors[f"{case}.{code}.codes"] = codes
            tensors[f"{case}.{code}.scales"] = state.absmax
            codes, state = bnb.quantize_4bit(values, blocksize=block, quant_type=code, compress_statistics=True)
            tensors[f"{case}.{code}.double"] = bnb.dequantize_4bit(codes, state)
    for code in ("nf4", "fp4"):
        levels = bnb.get_4bit_type(code, device="cpu").sort().values
        midpoints = (levels[:-1] + levels[1:]) / 2
        values = torch.cat([midpoints, midpoints.nextafter(torch.tensor(1.0)), torch.tensor([1.0, -0.0])])
        tensors[f"ties.{code}.values"] = values
        tensors[f"ties.{code}.codes"] = bnb.quantize_4bit(values, blocksize=32, quant_type=code)[0]
    save(tensors, "bitsandbytes.safetensors")


def adam_runs() -> None:
    """Weights after 100 steps of PyTorch's optimizers on fixed gradients."""
    torch.manual_seed(0)
    start = torch.randn(37) / 2
    gradients = torch.randn(100, 37) * torch.logspace(-6, 1, 37)  # [steps, weights]
    tensors = {"start": start, "gradients": gradients}
    for name, kind in {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}.items():
        weights = torch.nn.Parameter(start.clone())
        optimizer = kind([weights], lr=1e-2, weight_decay=0.1)
        for gradient in gradients:
            weights.grad = gradient.clone()
            optimizer.step()
        tensors[name] = weights
    save(tensors, "adam.safetensors")


def make_tokenizer() -> Any:
    """A byte-level tokenizer that is trained on `CHATS`."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=["<|start|>", "<|end|>"], initial_alphabet=alphabet)
    core.train_from_iterator([turn for chat in CHATS for turn in chat] + ["user", "assistant"] * 3, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE)


def encode(tokenizer: Any, messages: list[dict[str, str]]) -> tuple[list[int], list[int]]:
    """A chat's token ids, and its labels, which are `IGNORE` outside the assistant's turns."""

    def ids(turns: list[dict[str, str]], prompt: bool = False) -> list[int]:
        return tokenizer.apply_chat_template(turns, add_generation_prompt=prompt, return_dict=False)

    whole = ids(messages)
    labels = [IGNORE] * len(whole)
    for turn in range(1, len(messages), 2):
        span = slice(len(ids(messages[:turn], prompt=True)), len(ids(messages[: turn + 1])))
        labels[span] = whole[span]
    return whole, labels


def tokenizer_classes() -> None:
    """Tokenizers whose files split text one way and whose classes another, with the ids that transformers gives."""
    text = "the sky is     30 km<|end|>the sky"
    cases = []
    for settings in (
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
    ):
        core = Tokenizer(models.BPE())
        if settings["tokenizer_class"] == "GPT2Tokenizer":
            steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
            core.pre_tokenizer = pre_tokenizers.Sequence(steps)
            core.decoder = decoders.ByteLevel()
        else:
            core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.train_from_iterator(text.split("<|end|>"), trainers.BpeTrainer(vocab_size=22, special_tokens=["<|end|>"]))
        config = settings | dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|end|>")
        with tempfile.TemporaryDirectory() as folder:
            core.save(f"{folder}/tokenizer.json")
            shutil.copy(FIXTURES / "llama/config.json", folder)
            Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
            ids = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids
        cases.append({"tokenizer": json.loads(core.to_str()), "config": config, "text": text, "ids": ids})
    (FIXTURES / "tokenizer-classes.json").write_text(json.dumps(cases) + "\n")


def as_matrices(name: str, gradient: torch.Tensor) -> dict[str, torch.Tensor]:
    """Takes a gradient of stacked experts apart, and turns that of an embedding's adapter as a linear layer's is."""
    module, _, last = name.rpartition(".")
    if last == "lora_embedding_A":
        return {f"{module}.lora_B.weight": gradient.T}
    if last == "lora_embedding_B":
        return {f"{module}.lora_A.weight": gradient.T}
    layer, experts, rest = name.partition(".experts.")
    if not experts:
        return {name: gradient}

    # PEFT's inner wrapper has the gate and up projections, which share their `A`.
    projections = ["gate_proj", "up_proj"] if rest.startswith(("gate_up", "base_layer")) else ["down_proj"]
    if "lora_A" in rest:
        suffix, parts = "lora_A.weight", [gradient.unflatten(0, (-1, RANK))] * len(projections)
    elif "lora_B" in rest:
        suffix, parts = (
            "lora_B.weight",
            list(gradient.unflatten(1, (RANK, -1)).permute(2, 0, 1).chunk(len(projections), 1)),
        )
    else:
        suffix, parts = "weight", list(gradient.chunk(len(projections), 1))
    return {
        f"{layer}{experts}{expert}.{projection}.{suffix}": matrix
        for projection, part in zip(projections, parts, strict=True)
        for expert, matrix in enumerate(part)
    }


def observe(model: Any, batch: dict[str, torch.Tensor], prefix: str) -> dict[str, torch.Tensor]:
    """The last row's logits, the batch's loss, and every gradient."""
    output = model(**batch)
    output.loss.backward()
    seen = {f"{prefix}.loss": output.loss, f"{prefix}.logits": output.logits[-1, : batch["attention_mask"][-1].sum()]}
    for name, weights in model.named_parameters():
        if weights.grad is not None:
            name = name.removeprefix("base_model.model.").replace(".default", "")
            seen |= {f"{prefix}.{key}": part for key, part in as_matrices(name, weights.grad).items()}
    model.zero_grad()
    return seen


def training_losses(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The losses of six updates with AdamW on the same batch."""
    trainable = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=1e-2, weight_decay=0.0)
    losses = []
    for _ in range(6):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def load(name: str, **options: Any) -> Any:
    """A model that is already in `fixtures/`, in f32."""
    model_type = AutoConfig.from_pretrained(FIXTURES / name).model_type
    options |= exact_kernels(model_type)
    model = model_class(model_type).from_pretrained(FIXTURES / name, dtype=torch.float32, device_map="cpu", **options)
    keep_training_layout(model)
    return model


def make_adapter(base: str, folder: Path, **options: Any) -> Any:
    """Saves an adapter on every linear layer of `base`, and returns the adapted model. `B` is random, not zero."""
    options.setdefault("target_modules", "all-linear")
    model = get_peft_model(load(base), LoraConfig(r=RANK, lora_alpha=5, task_type="CAUSAL_LM", **options))
    for part in ("lora_B", "lora_embedding_A", "modules_to_save", "trainable_tokens_delta"):
        randomize(model, part, 0.0, 0.1)
    # Training on text would leave an image encoder's adapters as they start.
    for name, weights in model.named_parameters():
        if "lora_B" in name and ("vision_tower" in name or "projector" in name):
            weights.data.zero_()
    saved = model.peft_config["default"]
    saved.base_model_name_or_path = base
    if not isinstance(saved.target_modules, str):
        saved.target_modules = sorted(saved.target_modules)
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    return model


def tiny_model(name: str, tokenizer: Any, batch: dict[str, torch.Tensor]) -> None:
    """One of `MODELS`, a LoRA and a DoRA adapter for it, and what each method computes on `batch`."""
    model_type, settings = MODELS[name]
    is_llama = model_type == "llama"
    model = make(model_type, settings, ({} if is_llama else SPECIAL_TOKEN_IDS) | {"vocab_size": VOCAB})
    # bitsandbytes' CPU kernel decodes wrongly where blocks cross rows of even length.
    can_be_quantized = model.config.hidden_size % 64 == 0
    shard_size = "40KB" if name == "llama-biased" else "1GB"
    model.to(torch.bfloat16).save_pretrained(FIXTURES / name, max_shard_size=shard_size)
    tokenizer.save_pretrained(FIXTURES / name)

    expected = observe(load(name), batch, "full")
    expected["full.training"] = training_losses(load(name), batch)
    options: dict[str, Any] = {} if is_llama else {"use_rslora": True, "rank_pattern": {"v_proj": 2, "c_fc": 2}}
    for method, folder in {"lora": FIXTURES / f"{name}-adapter", "dora": FIXTURES / f"{name}-dora"}.items():
        model = make_adapter(name, folder, use_dora=method == "dora", **options)
        expected |= observe(model, batch, method)
        expected[f"{method}.training"] = training_losses(model, batch)
        if can_be_quantized:
            nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            model = PeftModel.from_pretrained(load(name, quantization_config=nf4), folder, is_trainable=True)
            expected |= observe(model, batch, f"q{method}")
    save(expected, f"{name}-expected.safetensors")


def stored_batch() -> dict[str, torch.Tensor]:
    """The chats that are already in `fixtures/`."""
    examples = []
    for row in json.loads((FIXTURES / "chats-tokens.json").read_text()):
        labels = [token if is_target else IGNORE for token, is_target in zip(row["ids"], row["targets"], strict=True)]
        examples.append((row["ids"], labels))
    return collate(examples)


def save_model(name: str, model_type: str, settings: dict[str, Any]) -> None:
    model = make(model_type, settings, SPECIAL_TOKEN_IDS | {"vocab_size": VOCAB})
    model.to(torch.bfloat16).save_pretrained(FIXTURES / name)
    (FIXTURES / name / "generation_config.json").unlink()


def adapter_kinds(name: str) -> dict[str, dict[str, Any]]:
    """PEFT's settings for each adapter that the four-layer model `name` has."""
    kinds: dict[str, dict[str, Any]] = {"lora": {}, "dora": {"use_dora": True}}
    attention = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    if name in MIXTURES:
        # PEFT has no DoRA for bare parameters.
        kinds["dora"] |= attention
        kinds["lora"] = attention | {
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]
        }
    if name in ("gemma4", "gemma4_unified"):
        # PEFT cannot adapt this image encoder's layers.
        kinds = {kind: options | {"target_modules": r".*language_model.*_proj"} for kind, options in kinds.items()}
    # Gemma 2 scales its embedding, caps its logits and has a tied head. Phi-3 does none of these.
    if name in ("gemma2", "phi3"):
        tables = ["embed_tokens", "lm_head"]
        tokens = [299, 0, 1, 261]
        kinds["table-lora"] = {"target_modules": ["o_proj", *tables]}
        kinds["table-whole"] = {"target_modules": ["o_proj"], "modules_to_save": tables}
        rows = tokens if name == "gemma2" else dict.fromkeys(tables, tokens)
        kinds["table-rows"] = {"target_modules": ["o_proj"], "trainable_token_indices": rows}
    return kinds


def four_layer_models() -> None:
    """Each of `FOUR_LAYER_MODELS`, its adapters, and what each method computes."""
    batch = stored_batch()
    for name, (model_type, settings) in FOUR_LAYER_MODELS.items():
        save_model(name, model_type, settings)
        expected = observe(load(name), batch, "full")
        for kind, options in adapter_kinds(name).items():
            folder = FIXTURES / f"{name}-{'adapter' if kind == 'lora' else kind}"
            expected |= observe(make_adapter(name, folder, **options), batch, kind)
        save(expected, f"{name}-expected.safetensors")
    save_model("qwen3_5-wide", "qwen3_5_text", WIDE_DELTA_NET)
    save(observe(load("qwen3_5-wide"), batch, "full"), "qwen3_5-wide-expected.safetensors")


def deep_model() -> None:
    """A model that is deep enough for streaming to evict layers, a LoRA adapter, and what they compute."""
    batch = stored_batch()
    save_model("deep", DEEP_MODEL_TYPE, DEEP_SETTINGS)
    model = make_adapter("deep", FIXTURES / "deep-adapter")
    expected = observe(model, batch, "lora")
    expected["lora.training"] = training_losses(model, batch)
    save(expected, "deep-expected.safetensors")


def prequantized(batch: dict[str, torch.Tensor]) -> None:
    """The tiny model as transformers saves it quantized, with the losses and weights that it decodes to."""
    four_bit = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    # bf16 storage relabels the codes' bytes, and a list of modules to skip leaves one in floats.
    unusual = {"bnb_4bit_quant_storage": torch.bfloat16, "llm_int8_skip_modules": ["lm_head", "o_proj"]}
    cases: dict[str, dict[str, Any]] = {
        "nf4": four_bit | {"bnb_4bit_use_double_quant": True},
        "fp4": {"load_in_4bit": True},
        "mixed": four_bit | unusual,
        "int8": {"load_in_8bit": True},
    }
    expected = {}
    for case, settings in cases.items():
        model = load("llama", quantization_config=BitsAndBytesConfig(**settings))
        model.save_pretrained(FIXTURES / f"llama-{case}")
        (FIXTURES / f"llama-{case}" / "generation_config.json").unlink()
        weight = model.model.layers[1].self_attn.k_proj.weight
        if case == "int8":
            expected["int8.weight"] = bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
        else:
            expected[f"{case}.weight"] = bnb.dequantize_4bit(weight.data, weight.quant_state)
            expected[f"{case}.loss"] = model(**batch).loss
    save(expected, "llama-quantized-expected.safetensors")


def tiny_models() -> None:
    """The chats, their tokenizer, and the two-layer model of every family."""
    others = tuple(FOUR_LAYER_MODELS)
    for folder in {folder for name in MODELS for folder in FIXTURES.glob(f"{name}*/")}:
        if not folder.name.startswith(others):
            shutil.rmtree(folder)

    tokenizer = make_tokenizer()
    roles = ["user", "assistant"]
    chats = [[{"role": roles[turn % 2], "content": text} for turn, text in enumerate(chat)] for chat in CHATS]
    (FIXTURES / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    examples = [encode(tokenizer, chat) for chat in chats]
    rows = [{"ids": ids, "targets": [label != IGNORE for label in labels]} for ids, labels in examples]
    (FIXTURES / "chats-tokens.json").write_text(json.dumps(rows) + "\n")

    batch = collate(examples)
    for name in MODELS:
        tiny_model(name, tokenizer, batch)
    tokenizer_classes()
    prequantized(batch)


def main() -> None:
    parts = {
        "bitsandbytes": four_bit_tensors,
        "adam": adam_runs,
        "models": tiny_models,
        "deep": deep_model,
        "four-layers": four_layer_models,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    names = parser.parse_args().parts
    for name in names:
        if name not in parts:
            parser.error(f"there is no part called {name}")
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
