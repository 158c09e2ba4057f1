"""Checks that GGUF exports give the same tokens and answers in llama.cpp and Ollama as in tightfit."""

import json
from typing import Any

import torch
from families import FOUR_LAYER_MODELS, MODELS, YARN, make
from interop_tools import REPOSITORY, SMOL, Server, Tools, require_close, require_equal
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

VOCAB = 700
# The pattern with which Llama 3 and Qwen split text into words. They differ only in the part for DIGITS.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXT = "It's 12345 km,  isn't it?\n\n  Déjà vu: 你好 🙂 the Licensor's work\t(2004)."
TICKETS = REPOSITORY / "examples/tickets-test.jsonl"
# These replace the fixtures' settings that llama.cpp does not support. It ignores the windows of Mistral and Qwen.
CHANGES: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 256},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"attention_bias": False},
    "qwen3_5_text": {
        "attention_bias": False,
        "layer_types": None,
        "full_attention_interval": 3,
        "linear_value_head_dim": 5,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "phi3": {"sliding_window": None, "original_max_position_embeddings": 512, "max_position_embeddings": 2048},
    "olmo3": {
        "rope_parameters": {
            "full_attention": YARN | {"attention_factor": 1.3},
            "sliding_attention": {"rope_theta": YARN["rope_theta"]},
        }
    },
    "smollm3": {"no_rope_layer_interval": 4, "use_sliding_window": False},
    "gemma2": {"query_pre_attn_scalar": 6},
    "ministral3": {"sliding_window": None},
    "olmo2": {"attention_bias": False},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "mixtral": {"sliding_window": None},
}


def training_texts() -> list[str]:
    return [(REPOSITORY / "LICENSE-APACHE").read_text(), TEXT[:30]]


def bpe_trainer(**options: Any) -> Any:
    return trainers.BpeTrainer(special_tokens=["<s>", "</s>", "<unk>"], show_progress=False, **options)


def train_sentencepiece(starts_with_space: bool) -> Tokenizer:
    """A tokenizer that writes a space as "▁", and falls back to bytes for an unknown character."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(training_texts(), bpe_trainer(vocab_size=VOCAB - 260))
    trained = json.loads(learner.to_str())["model"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {token: index for index, token in enumerate([*trained["vocab"], *byte_tokens])}
    merges = [tuple(pair) for pair in trained["merges"]]

    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    start = [normalizers.Prepend("▁")] if starts_with_space else []
    core.normalizer = normalizers.Sequence([*start, normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return core


def train_byte_level(name: str) -> Tokenizer:
    """A tokenizer over bytes that splits text into words as the family `name` does."""
    if name == "gpt2":
        # GPT-2's pattern is built into the byte-level step.
        steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=True)]
    else:
        digits = r"\p{N}" if name.startswith("qwen") else r"\p{N}{1,3}"
        words = pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", digits)), "isolated")
        steps = [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(steps)
    core.decoder = decoders.ByteLevel()
    trainer = bpe_trainer(vocab_size=VOCAB - 4, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator(training_texts(), trainer)
    return core


def make_tokenizer(name: str) -> Any:
    """A small tokenizer of the kind that the family `name` has."""
    if name in ("mistral", "mixtral") or name.startswith("gemma"):
        core = train_sentencepiece(starts_with_space=not name.startswith("gemma"))
    else:
        core = train_byte_level(name)
    if not name.startswith(("qwen", "gpt2")):
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def compare_log_probabilities(what: str, server: Server, tokens: list[int], logits: torch.Tensor) -> None:
    """Compares the server's 100 likeliest next tokens with our `logits`, at four places in `tokens`."""
    ours = []
    theirs = []
    for end in (1, 2, len(tokens) // 2, len(tokens)):
        # The grammar keeps the one token from being half a character. The probabilities are from before it applies.
        request = {"prompt": tokens[:end], "n_predict": 1, "n_probs": 100, "grammar": 'root ::= "a"'}
        answer = server.ask("/completion", request)
        for entry in answer["completion_probabilities"][0]["top_logprobs"]:
            ours.append(logits[end - 1].log_softmax(0)[entry["id"]].item())
            theirs.append(entry["logprob"])
    require_close(what, ours, theirs, 0.01)


def check_family(tools: Tools, name: str, model_type: str, settings: dict[str, Any]) -> None:
    """Compares a tiny model's exports in llama.cpp with the model itself, and reads one of them back."""
    tokens = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    make(model_type, settings | CHANGES.get(name, {}), tokens).save_pretrained(tools.folder / name)
    make_tokenizer(name).save_pretrained(tools.folder / name)
    module = {"gpt2": "c_fc", "phi3": "qkv_proj"}.get(name, "q_proj")
    flags = f"--steps 3 --lr 0.01 --seq-len 96 --rslora --rank 4 --rank-pattern {module}=2"
    tools.tightfit(f"train {name} --out {name}-adapter {flags} --data", TICKETS)
    tools.tightfit(f"export {name}-adapter --out {name}.gguf --dtype f32")
    tools.tightfit(f"export {name}-adapter --out {name}-lora.gguf --to gguf-adapter")
    tools.tightfit(f"export {name} --adapter {name}-adapter --no-merge --out {name}-base.gguf --dtype f32")
    ids = tools.tightfit(f"generate {name} --raw --max-tokens 1 --prompt", TEXT)["prompt_token_ids"]
    logits = tools.logits(name, f"{name}-adapter", ids)
    with tools.llama_server("--model", f"{name}.gguf") as server:
        their_ids = server.ask("/tokenize", {"content": TEXT, "add_special": True})["tokens"]
        require_equal(f"{name}, tokens", ids, their_ids)
        compare_log_probabilities(f"{name}, merged", server, ids, logits)
        ours = tools.tightfit(f"generate {name}-adapter --max-tokens 1 --prompt", "the work")["prompt_token_ids"]
        require_equal(f"{name}, chat", ours, chat_tokens(server, [{"role": "user", "content": "the work"}]))
    with tools.llama_server("--model", f"{name}-base.gguf", "--lora", f"{name}-lora.gguf") as server:
        compare_log_probabilities(f"{name}, --lora", server, ids, logits)

    require_close(f"{name}, read back", tools.logits(f"{name}-base.gguf", f"{name}-adapter", ids), logits, 1e-4)
    read_back = tools.tightfit(f"generate {name}.gguf --raw --max-tokens 1 --prompt", TEXT)["prompt_token_ids"]
    require_equal(f"{name}, tokens read back", read_back, ids)


def every_family_runs_in_llama_cpp(tools: Tools) -> None:
    failed = []
    for name, (model_type, settings) in (MODELS | FOUR_LAYER_MODELS).items():
        try:
            check_family(tools, name, model_type, settings)
        except (AssertionError, RuntimeError) as error:
            print(f"   {name}: {error}")
            failed.append(name)
    require_equal("families that failed", failed, [])


def chat_tokens(server: Server, messages: list[dict[str, str]]) -> Any:
    """The token ids of the prompt that llama.cpp makes from `messages`."""
    prompt = server.ask("/apply-template", {"messages": messages})["prompt"]
    return server.ask("/tokenize", {"content": prompt, "add_special": True})["tokens"]


def llama_answer(server: Server, text: str) -> tuple[str, str]:
    """llama.cpp's greedy answer to `text`, and the reason why it ended."""
    request = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 48}
    choice = server.ask("/v1/chat/completions", request)["choices"][0]
    return choice["message"]["content"], choice["finish_reason"]


def the_example_answers_in_llama_cpp_and_ollama(tools: Tools) -> None:
    train = REPOSITORY / "examples/tickets-train.jsonl"
    result = tools.tightfit(f"train {SMOL} --out tickets --data", train, "--eval-data", TICKETS)
    before = result["accuracy_before"]["exact_match"]
    after = result["accuracy_after"]["exact_match"]
    print(f"   exact match: {before:.3f} before, {after:.3f} after")
    require_equal("at least 75% right", after >= 0.75, True)
    files = {
        kind: tools.tightfit(f"export tickets --out {kind}.gguf --dtype {kind}") for kind in ("f16", "bf16", "q8_0")
    }
    tools.tightfit("export tickets --out lora.gguf --to gguf-adapter")
    tools.tightfit(f"export {SMOL} --out base.gguf")

    texts = [json.loads(line)["text"] for line in TICKETS.read_text().splitlines()[:8]]
    ours = [tools.tightfit("generate tickets --max-tokens 48 --prompt", text) for text in texts]
    awkward = tools.tightfit("generate tickets --max-tokens 1 --system", "Be brief.", "--prompt", TEXT)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]
    for arguments in (["f16.gguf"], ["bf16.gguf"], ["q8_0.gguf"], ["base.gguf", "--lora", "lora.gguf"]):
        with tools.llama_server("--model", *arguments) as server:
            require_equal("tokens", awkward["prompt_token_ids"], chat_tokens(server, messages))
            for text, answer in zip(texts, ours, strict=True):
                require_equal(f"{arguments}, {text}", (answer["text"], "stop"), llama_answer(server, text))
        print(f"   {' '.join(arguments)}: the same tokens, and {len(texts)} equal answers")
    with tools.llama_server("--model", "base.gguf") as server:
        story = tools.tightfit(f"generate {SMOL} --precision f32 --max-tokens 48 --prompt", "Why is the sky blue?")
        require_equal("a long answer", story["text"], llama_answer(server, "Why is the sky blue?")[0])

    with tools.ollama_serving() as server:
        tools.ollama_create(server, "tickets", files["f16"]["modelfile"])
        request = {"model": "tickets", "stream": False}
        for text, answer in zip(texts, ours, strict=True):
            theirs = server.ask("/api/generate", request | {"prompt": text})
            require_equal(text, (answer["text"], "stop"), (theirs["response"], theirs["done_reason"]))
            require_equal("tokens", answer["prompt_token_ids"], theirs["context"][: theirs["prompt_eval_count"]])
        turns = [*messages, {"role": "assistant", "content": "billing"}, {"role": "user", "content": "And now?"}]
        rendered = server.ask("/api/chat", request | {"messages": turns, "_debug_render_only": True})
    with tools.llama_server("--model", "f16.gguf") as server:
        expected = server.ask("/apply-template", {"messages": turns})["prompt"]
    require_equal("several turns", expected, rendered["_debug_info"]["rendered_template"])
    print(f"   Ollama: the same tokens, and {len(texts)} equal answers")


CHECKS = [every_family_runs_in_llama_cpp]
SLOW_CHECKS = [the_example_answers_in_llama_cpp_and_ollama]
