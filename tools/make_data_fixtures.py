#!/usr/bin/env python3
"""Writes `fixtures/templates.json` and `fixtures/tokenizer-settings.json` with transformers."""

import json
import tempfile
from pathlib import Path
from typing import Any

from chat_styles import STYLES, Row, Style
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
# The test gives tightfit this day as its date.
DATE = "05 Mar 2025"


def expected_row(tokenizer: Any, style: Style, row: Row) -> Row:
    """The prompt for the last answer with its earlier answers marked, and the tokens that should follow it."""
    *earlier, last = row["messages"]
    options = {"tools": row.get("tools"), "chat_template": style.template, "date_string": DATE}
    prompt = tokenizer.apply_chat_template(
        earlier, add_generation_prompt=True, return_assistant_tokens_mask=True, **options
    )
    ids = prompt["input_ids"]
    whole = tokenizer.apply_chat_template(row["messages"], **options)["input_ids"]
    if whole[: len(ids)] == ids:
        answer = whole[len(ids) :]
    else:
        assert style.answer, row
        answer = tokenizer.encode(style.answer(last["content"]), add_special_tokens=False)
    return {"row": row, "prompt": ids, "targets": prompt["assistant_masks"], "answer": answer}


def templates() -> list[Row]:
    """A chat template in each family's style, with the tokens that transformers gives for its rows."""
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "llama", bos_token="<|start|>")
    return [
        {"style": name, "template": style.stock, "rows": [expected_row(tokenizer, style, row) for row in style.rows]}
        for name, style in STYLES.items()
    ]


def tokenizer_settings() -> list[Row]:
    """Folders whose other files change what `tokenizer.json` does, with the ids that transformers gives."""
    text = "the sky is     30 km<|end|>the <new> sky<b> [pad]"
    decoder = {"31": {"content": "<b>", "lstrip": True}, "30": {"content": "<new>", "special": True, "rstrip": True}}
    cases = []
    for model_type, is_byte_level, config, other_files in (
        ("mistral", False, {"tokenizer_class": "LlamaTokenizer"}, {}),
        ("gemma3_text", False, {"bos_token": "<|end|>", "mask_token": "<|end|>", "pad_token": "<|end|>"}, {}),
        ("qwen2", True, {"tokenizer_class": "LlamaTokenizerFast"}, {}),
        ("qwen3", True, {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
        ("gpt2", True, {}, {}),
        ("llama", True, {"tokenizer_class": "LlamaTokenizerFast", "added_tokens_decoder": decoder}, {}),
        ("llama", True, {"pad_token": "[pad]", "additional_special_tokens": ["<b>"]}, {}),
        ("llama", True, {}, {"added_tokens.json": {"<new>": 30}, "special_tokens_map.json": {"pad_token": "[pad]"}}),
    ):
        core = Tokenizer(models.BPE())
        if is_byte_level:
            steps = [pre_tokenizers.Split("k", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
            core.pre_tokenizer = pre_tokenizers.Sequence(steps)
            core.decoder = decoders.ByteLevel()
        else:
            core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.train_from_iterator(text.split("<|end|>"), trainers.BpeTrainer(vocab_size=30, special_tokens=["<|end|>"]))
        files = {
            "tokenizer.json": json.loads(core.to_str()),
            "tokenizer_config.json": {"eos_token": "<|end|>", "unk_token": "<|end|>"} | config,
            "config.json": {"model_type": model_type},
        } | other_files
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in files.items():
                Path(folder, name).write_text(json.dumps(contents))
            ids = AutoTokenizer.from_pretrained(folder)(text, add_special_tokens=False).input_ids
        cases.append({"files": files, "text": text, "ids": ids})
    return cases


if __name__ == "__main__":
    for name, cases in (("templates", templates()), ("tokenizer-settings", tokenizer_settings())):
        (FIXTURES / f"{name}.json").write_text(json.dumps(cases, separators=(",", ":")) + "\n")
