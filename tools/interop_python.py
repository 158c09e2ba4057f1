"""Compares losses, adapters and merged models with those of transformers and PEFT."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from families import FOUR_LAYER_MODELS, MODELS, exact_kernels, model_class
from interop_tools import REPOSITORY, SMOL, Tools, require_close, require_equal
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

SMOL_BASE = "HuggingFaceTB/SmolLM2-135M"
FIXTURES = REPOSITORY / "fixtures"
TOKENS = json.loads((FIXTURES / "chats-tokens.json").read_text())[1]["ids"]
TRAIN = ["--data", FIXTURES / "chats.jsonl", "--steps", 3, "--lr", 0.01, "--overwrite"]


def load(model: object) -> Any:
    """Loads a model in transformers, and checks that none of its tensors is missing."""
    model_type = AutoConfig.from_pretrained(str(model)).model_type
    options = {"dtype": torch.float32, "output_loading_info": True, **exact_kernels(model_type)}
    loaded, report = model_class(model_type).from_pretrained(str(model), **options)
    require_equal(f"tensors missing from {model}", list(report["missing_keys"]), [])
    return loaded


def logits(model: Any) -> torch.Tensor:
    with torch.no_grad():
        return model.eval()(torch.tensor([TOKENS])).logits[0]


def real_models_give_the_same_loss_and_text(tools: Tools) -> None:
    text = (REPOSITORY / "LICENSE-APACHE").read_text()[:6000]
    (tools.folder / "text.txt").write_text(text)
    for name in (SMOL, "distilbert/distilgpt2"):
        ours = tools.tightfit(f"eval {name} --data text.txt --seq-len 128 --eval-rows 3")["loss"]
        model = load(name)
        tokenizer = AutoTokenizer.from_pretrained(name)
        ids = torch.tensor(tokenizer(text).input_ids[: 3 * 128]).view(3, 128)
        require_close(f"{name}, loss", ours, model(ids, labels=ids).loss.item(), 1e-3)
        flags = "--precision f32 --raw --max-tokens 20"
        answer = tools.tightfit(f"generate {name} {flags} --prompt", "The tallest mountain is")
        prompt = tokenizer("The tallest mountain is", return_tensors="pt")
        theirs = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt.input_ids.shape[1] :]
        require_equal(f"{name}, text", answer["text"], tokenizer.decode(theirs, skip_special_tokens=True))


def adapters_go_both_ways_and_merge(tools: Tools) -> None:
    for name in MODELS:
        base = FIXTURES / name
        module = "c_fc" if name == "gpt2" else "v_proj"
        exceptions = f"--rslora --rank-pattern {module}=2 --alpha-pattern {module}=3 --dropout 0.1"
        for kind, flags, start in (
            ("rsLoRA", f"--rank 4 {exceptions}", []),
            ("DoRA", "--method dora --layers 1", []),
            ("PEFT's DoRA, trained on", "", ["--adapter", FIXTURES / f"{name}-dora"]),
        ):
            tools.tightfit(f"train --out adapter {flags}", base, *TRAIN, *start)
            ours = tools.logits(base, "adapter", TOKENS)
            adapted = PeftModel.from_pretrained(load(base), tools.folder / "adapter")
            require_close(f"{name}, {kind}, in PEFT", ours, logits(adapted), 1e-4)
            tools.tightfit("export adapter --out merged --overwrite")
            require_close(f"{name}, {kind}, merged", ours, logits(load(tools.folder / "merged")), 1e-4)
        theirs = logits(PeftModel.from_pretrained(load(base), FIXTURES / f"{name}-adapter"))
        require_close(f"{name}, PEFT's adapter", tools.logits(base, FIXTURES / f"{name}-adapter", TOKENS), theirs, 1e-4)
        tools.tightfit("train --out adapter --method qlora", base, *TRAIN)
        tools.tightfit("export adapter --out merged --overwrite")
        merged = logits(load(tools.folder / "merged"))
        require_close(f"{name}, QLoRA, merged", tools.logits(base, "adapter", TOKENS), merged, 1e-4)


def with_tokenizer(tools: Tools, name: str) -> Path:
    """A copy of a fixture's model that has the tiny Llama's tokenizer."""
    folder = Path(shutil.copytree(FIXTURES / name, tools.folder / name))
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(FIXTURES / "llama" / file, folder)
    return folder


def check_in_peft_and_merged(tools: Tools, base: Path, flags: str) -> None:
    """Trains an adapter, and compares its logits with those in PEFT and those of the merged model in transformers."""
    tools.tightfit(f"train --out adapter {flags}", base, *TRAIN)
    ours = tools.logits(base, "adapter", TOKENS)
    model = load(base)
    model.resize_token_embeddings(ours.shape[1])
    adapted = PeftModel.from_pretrained(model, tools.folder / "adapter")
    require_close(f"{base.name}, {flags}, in PEFT", ours, logits(adapted), 1e-4)
    tools.tightfit("export adapter --out merged --overwrite")
    require_close(f"{base.name}, {flags}, merged", ours, logits(load(tools.folder / "merged")), 1e-4)


def adapters_of_the_later_families_load_in_peft_and_merge(tools: Tools) -> None:
    for name in FOUR_LAYER_MODELS:
        base = with_tokenizer(tools, name)
        for flags in ("--rank 4 --rslora", "--method dora --layers 2"):
            check_in_peft_and_merged(tools, base, flags)
    check_in_peft_and_merged(tools, tools.folder / "qwen3_moe", "--targets down_proj,gate --rank-pattern down_proj=2")


def trained_tables_load_in_peft_and_merge(tools: Tools) -> None:
    for name in ("gemma2", "phi3", "gemma3-images"):
        base = with_tokenizer(tools, name)
        for flags in (
            "--targets o_proj,embed_tokens,lm_head",
            "--targets o_proj,embed_tokens",
            "--modules-to-save embed_tokens,lm_head",
            "--modules-to-save lm_head",
            "--new-tokens fruit,<|end|>",
        ):
            check_in_peft_and_merged(tools, base, flags)


def a_base_model_learns_to_end_its_turns_in_chatml(tools: Tools) -> None:
    data = ["--data", REPOSITORY / "examples/tickets-train.jsonl"]
    tools.tightfit(f"train {SMOL_BASE} --chat-template {SMOL} --out chat", *data)
    model = AutoPeftModelForCausalLM.from_pretrained(tools.folder / "chat", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tools.folder / "chat")
    settings = GenerationConfig.from_pretrained(tools.folder / "chat")
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    rows = (REPOSITORY / "examples/tickets-test.jsonl").read_text().splitlines()[:8]
    for text in [json.loads(row)["text"] for row in rows]:
        ours = tools.tightfit("generate chat --precision f32 --max-tokens 16 --prompt", text)
        require_equal(f"the end of the answer to {text}", ours["finish_reason"], "stop")
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        theirs = model.generate(**prompt, generation_config=settings, max_new_tokens=16)[0].tolist()
        require_equal("tokens", [*ours["prompt_token_ids"], *ours["token_ids"], end], theirs)
    print(f"   {len(rows)} equal answers, each ended by <|im_end|>")


def loftq_is_near_the_best_correction(tools: Tools) -> None:
    base = FIXTURES / "llama"
    key = "model.layers.0.mlp.up_proj.weight"
    tools.tightfit("train --out adapter --loftq --rank 8 --alpha 50", base, *TRAIN, "--lr", 1e-12)
    tools.tightfit("export adapter --out corrected")
    tools.tightfit("export --out quantized --quant nf4", base)
    original = load_file(base / "model.safetensors")[key].float()
    corrected = load_file(tools.folder / "corrected/model.safetensors")[key].float()
    quantized = load_file(tools.folder / "quantized/model.safetensors")[key].float()
    error_before = (original - quantized).square().sum()
    error_after = (original - corrected).square().sum()
    # No correction of rank 8 can remove more of the error than its eight largest singular values hold.
    best_reduction = torch.linalg.svdvals(original - quantized)[:8].square().sum()
    require_close("share of the best correction", (error_before - error_after) / best_reduction, 1.0, 0.05)


CHECKS = [
    real_models_give_the_same_loss_and_text,
    adapters_go_both_ways_and_merge,
    adapters_of_the_later_families_load_in_peft_and_merge,
    trained_tables_load_in_peft_and_merge,
    loftq_is_near_the_best_correction,
]
SLOW_CHECKS = [a_base_model_learns_to_end_its_turns_in_chatml]
