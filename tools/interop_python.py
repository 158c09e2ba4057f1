"""Compares losses, adapters and merged models with those of transformers and PEFT."""

import json
from typing import Any

import torch
from families import MODELS
from interop_tools import REPOSITORY, SMOL, Tools, require_close, require_equal
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FIXTURES = REPOSITORY / "fixtures"
TOKENS = json.loads((FIXTURES / "chats-tokens.json").read_text())[1]["ids"]
TRAIN = ["--data", FIXTURES / "chats.jsonl", "--steps", 3, "--lr", 0.01, "--overwrite"]


def load(model: object) -> Any:
    """Loads a model in transformers, and checks that none of its tensors is missing."""
    loaded, report = AutoModelForCausalLM.from_pretrained(str(model), dtype=torch.float32, output_loading_info=True)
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


CHECKS = [real_models_give_the_same_loss_and_text, adapters_go_both_ways_and_merge, loftq_is_near_the_best_correction]
