"""Checks llama.cpp's quantized files: those that tightfit writes, and those that it trains on."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from interop_gguf import TEXT, TICKETS, VOCAB, chat_tokens, llama_answer, make_tokenizer
from interop_tools import REPOSITORY, SMOL, Tools, require_equal
from transformers import LlamaConfig, LlamaForCausalLM


def quantize_with_llama_cpp(tools: Tools, source: str, kind: str) -> str:
    """Returns the name of the new file."""
    tools.run(tools.llama_cpp / "llama-quantize", source, f"{kind}.gguf", kind)
    return f"{kind}.gguf"


def tensors_of(path: Path) -> dict[str, tuple[str, np.ndarray]]:
    """Each tensor's type and values."""
    tensors = gguf.GGUFReader(path).tensors
    return {own.name: (own.tensor_type.name, gguf.dequantize(own.data, own.tensor_type)) for own in tensors}


def compare_quantizers(tools: Tools, model: str, kinds: list[str]) -> None:
    tools.tightfit(f"export {model} --out f32.gguf --dtype f32 --overwrite")
    original = tensors_of(tools.folder / "f32.gguf")
    for kind in kinds:
        tools.tightfit(f"export {model} --out ours.gguf --dtype {kind.lower()} --overwrite")
        files = [
            tensors_of(tools.folder / name) for name in ("ours.gguf", quantize_with_llama_cpp(tools, "f32.gguf", kind))
        ]
        our_types, their_types = ({name: kind for name, (kind, _) in tensors.items()} for tensors in files)
        require_equal(f"{kind}, types", our_types, their_types)
        ratios = []
        for name, (_, values) in original.items():
            ours, theirs = (np.square(tensors[name][1] - values).sum(dtype=np.float64) for tensors in files)
            require_equal(f"{kind}, {name} has no more error", bool(ours <= theirs), True)
            ratios += [np.sqrt(ours / theirs)] if theirs > 0 else []
        print(f"   {model}, {kind}: {min(ratios):.3f} to {max(ratios):.3f} times llama.cpp's error")


def exports_have_llama_cpps_types_and_no_more_error(tools: Tools) -> None:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = LlamaConfig.from_dict(sizes | {"vocab_size": VOCAB, "num_hidden_layers": 8})
    LlamaForCausalLM(config).save_pretrained(tools.folder / "wide")
    make_tokenizer("llama").save_pretrained(tools.folder / "wide")
    compare_quantizers(tools, "wide", ["Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0"])
    # Most of its rows are not whole blocks of 256, so other types stand in.
    compare_quantizers(tools, SMOL, ["Q4_K_M"])


def clear_answers(tools: Tools, base: str) -> dict[str, Any]:
    """Our answers to ten tickets, without any whose two likeliest labels are close.

    llama.cpp rounds the inputs of a quantized matrix, which moves a log-probability by some tenths.
    """
    answers = {}
    for line in TICKETS.read_text().splitlines()[:10]:
        text = json.loads(line)["text"]
        answer = tools.tightfit("generate tickets --max-tokens 48 --prompt", text)
        first, second = tools.logits(base, "tickets", answer["prompt_token_ids"])[-1].topk(2).values
        if first - second > 1:
            answers[text] = answer
    require_equal("most answers are clear", len(answers) > 5, True)
    return answers


def check_example_on(tools: Tools, kind: str) -> None:
    """Trains the README's example on a model in Ollama's store, and puts the adapter on it there and in llama.cpp."""
    tools.tightfit(f"export {SMOL} --out f16.gguf")
    base = quantize_with_llama_cpp(tools, "f16.gguf", kind)
    (tools.folder / "Base").write_text(f"FROM ./{base}\n")
    with tools.ollama_serving() as server:
        tools.ollama_create(server, "base", "Base")
        result = tools.tightfit(
            "train ollama:base --out tickets --data",
            REPOSITORY / "examples/tickets-train.jsonl",
            "--eval-data",
            TICKETS,
        )
        print(f"   exact match: {result['accuracy_after']['exact_match']:.3f}")
        require_equal("at least 70% right", result["accuracy_after"]["exact_match"] >= 0.7, True)
        require_equal("under its plan", result["peak_rss_bytes"] <= result["planned_peak_bytes"], True)
        answers = clear_answers(tools, base)
        tools.ollama_create(
            server, "tickets", tools.tightfit("export tickets --to gguf-adapter --out lora.gguf")["modelfile"]
        )
        for text, answer in answers.items():
            theirs = server.ask("/api/generate", {"model": "tickets", "stream": False, "prompt": text})
            require_equal(text, (answer["text"], "stop"), (theirs["response"], theirs["done_reason"]))

    long_text = (REPOSITORY / "LICENSE-APACHE").read_text()[:5000] + TEXT
    raw = tools.tightfit(f"generate {base} --raw --max-tokens 1 --prompt", long_text)["prompt_token_ids"]
    with tools.llama_server("--model", base, "--lora", "lora.gguf") as server:
        require_equal("tokens", raw, server.ask("/tokenize", {"content": long_text, "add_special": True})["tokens"])
        for text, answer in answers.items():
            require_equal(
                "tokens", answer["prompt_token_ids"], chat_tokens(server, [{"role": "user", "content": text}])
            )
            require_equal(text, (answer["text"], "stop"), llama_answer(server, text))
    print(f"   the same tokens, and {len(answers)} equal answers in Ollama and in llama.cpp")


def the_example_trains_on_q4_k_m(tools: Tools) -> None:
    check_example_on(tools, "Q4_K_M")


def the_example_trains_on_q4_0(tools: Tools) -> None:
    check_example_on(tools, "Q4_0")


def the_example_trains_on_q8_0(tools: Tools) -> None:
    check_example_on(tools, "Q8_0")


SLOW_CHECKS = [
    exports_have_llama_cpps_types_and_no_more_error,
    the_example_trains_on_q4_k_m,
    the_example_trains_on_q4_0,
    the_example_trains_on_q8_0,
]
