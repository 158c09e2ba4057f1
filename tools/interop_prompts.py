"""Checks that transformers, llama.cpp and Ollama build the trained prompt from nothing but tightfit's output."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from chat_styles import STYLES, SYSTEM, TOOL, Row, Style, turns, with_call
from families import MODELS, make
from interop_gguf import VOCAB, chat_tokens, make_tokenizer
from interop_tools import REPOSITORY, Tools, require_equal
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

# This system prompt has characters that a Modelfile's parser, a Jinja string or a shell could lose.
AWKWARD_SYSTEM = 'Be\u00a0brief:\t"""{{ a }}{% b %}""" \\n it\'s 🙂\nNow.'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
OLD_DATE = "2025-03-05T10:00:00"


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(tools: Tools, base: str, style: Style, *options: str) -> None:
    """Gives `base` the style's template, and trains it for one step into the folder `out`."""
    (tools.folder / base / "chat_template.jinja").write_text(style.stock)
    data = write_rows(tools.folder / "one.jsonl", [{"messages": turns("the work", "the License")}])
    tools.tightfit(f"train {base} --out out --overwrite --steps 1 --threads 1 --data", data, *options)


def update_json(path: Path, changes: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def copy_tiny_model(tools: Tools) -> None:
    """Copies the tiny Llama fixture to the folder `base`, and gives it a start token."""
    shutil.copytree(REPOSITORY / "fixtures/llama", tools.folder / "base")
    update_json(tools.folder / "base/tokenizer_config.json", {"bos_token": "<|start|>"})


def trained_prompts(tools: Tools, rows: list[Row]) -> list[str]:
    """The text before each row's last answer, as the model in `out` would see it in training."""
    data = write_rows(tools.folder / "rows.jsonl", rows)
    shown = tools.tightfit(f"data out --seq-len 2048 --rows {len(rows)} --data", data)["samples"]
    return ["".join(span["text"] for span in spans[:-1]) for spans in shown]


def transformers_prompts_as_in_training(tools: Tools) -> None:
    copy_tiny_model(tools)
    for name, style in STYLES.items():
        thinking = ["--template-option", "enable_thinking=false"] if name == "Qwen3" else []
        for options in ([], ["--system", AWKWARD_SYSTEM, *thinking]):
            train(tools, "base", style, *options)
            tools.tightfit("export out --out merged --overwrite")
            rows = [row for row in style.rows if "<think>" not in row["messages"][-1]["content"]]
            trained = trained_prompts(tools, rows)
            generated = tools.tightfit("generate out --max-tokens 1 --prompt", "a <|end|>")["prompt_token_ids"]
            for folder in ("out", "merged"):
                tokenizer = AutoTokenizer.from_pretrained(tools.folder / folder)
                for row, ours in zip(rows, trained, strict=True):
                    theirs = tokenizer.apply_chat_template(
                        row["messages"][:-1], tools=row.get("tools"), add_generation_prompt=True, tokenize=False
                    )
                    require_equal(f"{name}, {folder}", ours, theirs)
                theirs = tokenizer.apply_chat_template(turns("a <|end|>"), add_generation_prompt=True)["input_ids"]
                require_equal(f"{name}, {folder}, tokens", generated, theirs)
    print(f"   {len(STYLES)} styles: the same prompts")


def peft_answers_and_stops_from_the_adapters_folder(tools: Tools) -> None:
    """Here the template ends an answer with a token that the base does not list as a stop token."""
    copy_tiny_model(tools)
    (tools.folder / "base/tokenizer_config.json").write_text(json.dumps({"eos_token": "<|start|>"}))
    data = write_rows(tools.folder / "rows.jsonl", [{"messages": turns("the sky", "blue")}])
    tools.tightfit("train base --out out --steps 60 --lr 0.01 --threads 1 --system Hi --data", data)
    ours = tools.tightfit("generate out --prompt", "the sky")
    require_equal("our answer", (ours["text"], ours["finish_reason"]), ("blue", "stop"))

    with tools.inside():
        model = AutoPeftModelForCausalLM.from_pretrained("out", dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained("out")
        settings = GenerationConfig.from_pretrained("out")
    prompt = tokenizer.apply_chat_template(turns("the sky"), add_generation_prompt=True, return_tensors="pt")
    expected = ours["prompt_token_ids"] + ours["token_ids"] + [tokenizer.eos_token_id]
    for stopping in ({"generation_config": settings}, {"eos_token_id": tokenizer.eos_token_id}):
        require_equal("tokens", expected, model.generate(**prompt, max_new_tokens=20, **stopping)[0].tolist())


def make_base(tools: Tools, name: str, tokenizer: Any) -> None:
    """Writes a tiny random Llama with this tokenizer to the folder `name`."""
    model_type, settings = MODELS["llama"]
    tokens = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    make(model_type, settings, tokens).save_pretrained(tools.folder / name)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.save_pretrained(tools.folder / name)


def backdate(tools: Tools) -> None:
    """Makes `out` look like a run from an earlier day, with a template that still asks for the date."""
    record = json.loads((tools.folder / "out/tightfit.json").read_text())
    record["prompting"]["date"] = OLD_DATE
    (tools.folder / "out/tightfit.json").write_text(json.dumps(record))
    shutil.copy(tools.folder / "base/chat_template.jinja", tools.folder / "out")


def ollama_prompts_as_in_training(tools: Tools) -> None:
    make_base(tools, "base", make_tokenizer("llama"))
    called = with_call({"city": 'Zürich <b>, "x": {}', "days": [1, 2.5, []]})
    spaced = turns(" A fruit?\n", "<think>\nSweet.\n</think>\n\nA pear. ", "\u3000More? é\u00a0", "x")
    with tools.ollama_serving() as server:
        for number, (name, style) in enumerate(STYLES.items()):
            train(tools, "base", style, "--system", AWKWARD_SYSTEM if number % 2 else "Be brief,\nnow.")
            backdate(tools)
            tools.ollama_create(server, "model", tools.tightfit("export out --out m.gguf --overwrite")["modelfile"])
            rows: list[Row] = [{"messages": spaced[2:]}, {"messages": spaced}, {"messages": [SYSTEM, *spaced]}]
            if style.takes_tools:
                rows += [{"messages": chat, "tools": [TOOL, TOOL]} for chat in (spaced[2:], called, called + spaced)]
            for row, ours in zip(rows, trained_prompts(tools, rows), strict=True):
                request = row | {"model": "model", "messages": row["messages"][:-1], "stream": False}
                answer = server.ask("/api/chat", request | {"_debug_render_only": True})
                require_equal(name, ours.removeprefix("<s>"), answer["_debug_info"]["rendered_template"])
            capabilities = server.ask("/api/show", {"model": "model"})["capabilities"]
            require_equal(f"{name}, tools", style.takes_tools, "tools" in capabilities)
            require_equal(f"{name}, thinking", name == "Qwen3", "thinking" in capabilities)
    print(f"   {len(STYLES)} styles: the same prompts")


def ollama_reads_the_calls_and_thoughts_of_a_trained_model(tools: Tools) -> None:
    make_base(tools, "base", make_tokenizer("llama"))
    (tools.folder / "base/chat_template.jinja").write_text(STYLES["Qwen3"].stock)
    question, call = with_call({"city": "the"})[:2]
    tool = {"type": "function", "function": {"name": "weather", "description": "", "parameters": CITY}}
    rows: list[Row] = [{"messages": [question, call], "tools": [tool]}, {"messages": turns("the work", "the License")}]
    flags = "--method full --steps 100 --lr 0.005 --batch-size 2 --threads 1"
    tools.tightfit(f"train base --out out {flags} --data", write_rows(tools.folder / "rows.jsonl", rows))
    with tools.ollama_serving() as server:
        tools.ollama_create(server, "model", tools.tightfit("export out --out m.gguf")["modelfile"])
        request = {"model": "model", "stream": False, "options": {"num_predict": 99, "num_thread": 1}}
        called = server.ask("/api/chat", request | {"messages": [question], "tools": [tool]})
        answered = server.ask("/api/chat", request | {"messages": turns("the work")})
    function = called["message"]["tool_calls"][0]["function"]
    require_equal("the call", ("weather", {"city": "the"}), (function["name"], function["arguments"]))
    require_equal("the answer", "the License", answered["message"]["content"])


def llama_cpp_prompts_as_in_training(tools: Tools) -> None:
    """The tokenizer is SentencePiece, and adds a space only at the very start of the text.

    The file's name contains "phi3", because llama.cpp tokenizes differently if it finds that in a model's name.
    """
    make_base(tools, "base", make_tokenizer("mistral"))
    update_json(tools.folder / "base/tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    for name, options in (
        ("Llama 3.2", ["--system", AWKWARD_SYSTEM]),
        ("Mistral v0.3", ["--system", "Be brief."]),
        ("Qwen3", ["--template-option", "enable_thinking=false"]),
        ("Phi", []),
    ):
        train(tools, "base", STYLES[name], *options)
        backdate(tools)
        ours = tools.tightfit("generate out --max-tokens 1 --prompt", "the work")["prompt_token_ids"]
        tools.tightfit("export out --out delphi3.gguf --overwrite")
        with tools.llama_server("--model", "delphi3.gguf") as server:
            require_equal(name, ours, chat_tokens(server, turns("the work")))


CHECKS = [
    transformers_prompts_as_in_training,
    peft_answers_and_stops_from_the_adapters_folder,
    ollama_prompts_as_in_training,
    ollama_reads_the_calls_and_thoughts_of_a_trained_model,
    llama_cpp_prompts_as_in_training,
]
