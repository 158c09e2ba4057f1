#!/usr/bin/env python3
"""Writes `fixtures/templates.json` with transformers, and `fixtures/tables/` with pyarrow.

The templates are written here, each with the habits of one family's. They have generation tags, from which
transformers gives the targets; the fixture has them without, as stock templates come.
"""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
CHATML = """
{%- set has_system = messages[0].role == 'system' -%}
{{- '<|start|>system\n' ~ (messages[0].content if has_system else 'Be kind.') -}}
TOOLS
{{- '<|end|>\n' -}}
{%- for m in (messages[1:] if has_system else messages) -%}
  {{- '<|start|>' ~ m.role ~ '\n' -}}
  {%- if m.role == 'assistant' -%}{%- generation -%}ANSWER{{- '<|end|>\n' -}}{%- endgeneration -%}
  {%- else -%}{{- m.content ~ '<|end|>\n' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>assistant\n' -}}{%- endif -%}"""
TOOL_LIST = r"{%- for tool in tools or [] -%}{{- '\n' ~ tool | tojson -}}{%- endfor -%}"
CALLS = """{%- for call in m.tool_calls or [] -%}
{{- '<call>' ~ call.function.name ~ ' ' ~ call.function.arguments | tojson ~ '</call>' -}}{%- endfor -%}"""
THOUGHTS = """{%- set state = namespace(last=0) -%}
{%- for other in messages[::-1] -%}
  {%- if other.role == 'user' and state.last == 0 -%}{%- set state.last = other.content -%}{%- endif -%}
{%- endfor -%}
{%- if loop.last or loop.previtem.content == state.last -%}
  {%- set thought = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' -%}
  {{- '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' -}}
{%- endif -%}
{{- m.content.split('</think>')[-1].lstrip('\n') -}}"""
LLAMA3 = """
{{- bos_token ~ '<|start|>system>\n\nToday: ' ~ strftime_now('%%') ~ '\n' -}}
{%- if tools is not none -%}{%- for tool in tools -%}{{- tool | tojson(indent=4) -}}{%- endfor -%}{%- endif -%}
{{- (messages[0]['content'] | trim if messages[0]['role'] == 'system' else '') ~ '<|end|>' -}}
{%- for m in messages | rejectattr('role', 'equalto', 'system') -%}
  {{- '<|start|>' ~ ('ipython' if m.role == 'tool' else m.role) ~ '>\n\n' -}}
  {%- if 'tool_calls' in m -%}
    {%- generation -%}{{- m.tool_calls[0].function | tojson ~ '<|end|>' -}}{%- endgeneration -%}
  {%- elif m.role == 'assistant' -%}{%- generation -%}{{- m.content | trim ~ '<|end|>' -}}{%- endgeneration -%}
  {%- elif m.role == 'tool' and m.content is iterable -%}{{- m.content | tojson ~ '<|end|>' -}}
  {%- else -%}{{- m.content | trim ~ '<|end|>' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>assistant>\n\n' -}}{%- endif -%}"""
MISTRAL = """
{%- set system = messages[0].content if messages[0].role == 'system' -%}
{{- bos_token -}}
{%- for m in (messages[1:] if system is defined else messages) -%}
  {%- if (m.role == 'user') != (loop.index0 % 2 == 0) -%}{{- raise_exception('Roles must alternate') -}}{%- endif -%}
  {%- if m.role == 'user' -%}
    {{- '[INST] ' ~ (system ~ '\n\n' if loop.last and system is defined else '') ~ m.content ~ '[/INST]' -}}
  {%- else -%}{%- generation -%}{{- ' ' ~ m.content | trim ~ eos_token -}}{%- endgeneration -%}{%- endif -%}
{%- endfor -%}"""
GEMMA = """
{{- bos_token -}}
{%- set lead = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' -%}
{%- for m in messages if m.role != 'system' -%}
  {{- '<|start|>' ~ ('model' if m.role == 'assistant' else m.role) ~ '\n' ~ (lead if loop.first else '') -}}
  {%- if m.role == 'assistant' -%}{%- generation -%}{{- m.content | trim ~ '<|end|>\n' -}}{%- endgeneration -%}
  {%- elif m.content is string -%}{{- m.content | trim ~ '<|end|>\n' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>model\n' -}}{%- endif -%}"""
# Each with whether it takes tools.
TEMPLATES = {
    "SmolLM2": (CHATML.replace("TOOLS", "").replace("ANSWER", "{{- m.content -}}"), False),
    "Qwen2.5": (CHATML.replace("TOOLS", TOOL_LIST).replace("ANSWER", "{{- m.content -}}" + CALLS), True),
    "Qwen3": (CHATML.replace("TOOLS", TOOL_LIST).replace("ANSWER", THOUGHTS + CALLS), True),
    "Llama 3": (LLAMA3, True),
    "Mistral": (MISTRAL, False),
    "Gemma 3": (GEMMA, False),
}


def turns(*texts: str) -> list[dict[str, Any]]:
    return [{"role": ["user", "assistant"][at % 2], "content": text} for at, text in enumerate(texts)]


CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich <b>", "days": [1, 2.5]}}}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"required": [], "strict": True}}}
SEVERAL = turns("A fruit?", "<think>\nSweet.\n</think>\n\nA pear. ", "More?", "A plum.", "Why?", "It is blue.")
ROWS: list[dict[str, Any]] = [
    {"messages": turns("2 + 2", "4")},
    {"messages": SEVERAL},
    {"messages": [{"role": "system", "content": "Be brief."}, *SEVERAL]},
    {
        "messages": [
            *turns("Rain?"),
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "dry"},
            {"role": "assistant", "content": "No."},
        ],
        "tools": [TOOL],
    },
]


def templates() -> None:
    tokenizer, cases = AutoTokenizer.from_pretrained(FIXTURES / "llama", bos_token="<|start|>"), []
    for style, (template, takes_tools) in TEMPLATES.items():
        expected = []
        for row in (row for row in ROWS if takes_tools or "tools" not in row):
            options = {"tools": row.get("tools"), "chat_template": template, "return_assistant_tokens_mask": True}
            result = tokenizer.apply_chat_template(row["messages"], return_dict=True, **options)
            expected.append({"row": row, "ids": result["input_ids"], "targets": result["assistant_masks"]})
        cases.append(
            {"style": style, "template": re.sub(r"\{%- (end)?generation -%\}", "", template), "rows": expected}
        )
    (FIXTURES / "templates.json").write_text(json.dumps(cases) + "\n")


def tables() -> None:
    (FIXTURES / "tables").mkdir(exist_ok=True)
    chats = [json.loads(line) for line in (FIXTURES / "chats.jsonl").read_text().splitlines()]
    for codec in ("snappy", "zstd", "gzip"):
        path = FIXTURES / f"tables/chats-{codec}.parquet"
        pq.write_table(pa.Table.from_pylist(chats), path, compression=codec, row_group_size=2)
    described = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["bad", "good"]}}}})}
    labelled = pa.table({"text": ["A pear.", "A plum."], "label": [1, 0]}, metadata=described)
    pq.write_table(labelled, FIXTURES / "tables/labels.parquet")


if __name__ == "__main__":
    templates()
    tables()
