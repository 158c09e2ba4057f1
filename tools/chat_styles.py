"""Chat templates that imitate those of several model families, and conversations to try them on.

The templates mark each answer with generation tags, from which transformers works out the trained tokens. Published
templates have no such tags, so `Style.stock` gives a template without them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]

CHATML = """
{%- set has_system = messages[0].role == 'system' -%}
{{- '<|start|>system\n' ~ (messages[0].content if has_system else 'Be kind.') -}}
TOOLS
{{- '<|end|>\n' -}}
{%- set state = namespace(last_question=0) -%}
{%- for m in messages -%}{%- if m.role == 'user' -%}{%- set state.last_question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for m in messages -%}
  {%- if m.role == 'assistant' -%}
    {{- '<|start|>assistant\n' -}}{%- generation -%}ANSWER{{- '<|end|>\n' -}}{%- endgeneration -%}
  {%- elif m.role == 'tool' -%}
    {{- '<|start|>user' if messages[loop.index0 - 1].role != 'tool' else '' -}}
    {{- '\n<result>' ~ m.content ~ '</result>' -}}
    {{- '<|end|>\n' if loop.last or messages[loop.index0 + 1].role != 'tool' else '' -}}
  {%- elif m.role == 'user' -%}{{- '<|start|>user\n' ~ m.content ~ '<|end|>\n' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>assistant\n' -}}PROMPT{%- endif -%}"""
TOOL_LIST = r"{%- for tool in tools or [] -%}{{- '\n' ~ tool | tojson -}}{%- endfor -%}"
CALLS = """{%- for call in m.tool_calls or [] -%}
{{- '\n' if m.content or not loop.first else '' -}}
{{- '<call>{"name": "' ~ call.function.name ~ '", "arguments": ' ~ call.function.arguments | tojson ~ '}</call>' -}}
{%- endfor -%}"""
THOUGHTS = """{%- set has_thought = '</think>' in m.content -%}
{%- if loop.index0 > state.last_question and (loop.last or has_thought) -%}
  {%- set thought = m.content.split('</think>')[0].split('<think>')[-1] if has_thought else '' -%}
  {{- '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' -}}
{%- endif -%}
{{- m.content.split('</think>')[-1].lstrip('\n') if has_thought else m.content -}}"""
NO_THINKING = """{%- if enable_thinking is defined and not enable_thinking -%}
{{- '<think>\n\n</think>\n\n' -}}{%- endif -%}"""
LLAMA = """
{%- if date_string is not defined -%}{%- set date_string = strftime_now('%d %b %Y') -%}{%- endif -%}
{{- bos_token ~ '<|start|>system>\n\nToday: ' ~ date_string ~ '\n' -}}
{{- (messages[0]['content'] | trim if messages[0]['role'] == 'system' else '') ~ '<|end|>' -}}
{%- for m in messages | rejectattr('role', 'equalto', 'system') -%}
  {{- '<|start|>' ~ ('ipython' if m.role == 'tool' else m.role) ~ '>\n\n' -}}
  {%- if loop.first and tools -%}{%- for tool in tools -%}{{- tool | tojson(indent=4) ~ '\n\n' -}}{%- endfor -%}
  {%- endif -%}
  {%- if 'tool_calls' in m -%}
    {%- generation -%}{{- m.tool_calls[0].function | tojson ~ '<|end|>' -}}{%- endgeneration -%}
  {%- elif m.role == 'assistant' -%}{%- generation -%}{{- m.content | trim ~ '<|end|>' -}}{%- endgeneration -%}
  {%- elif m.role == 'tool' and m.content is iterable -%}{{- m.content | tojson ~ '<|end|>' -}}
  {%- else -%}{{- m.content | trim ~ '<|end|>' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start|>assistant>\n\n' -}}{%- endif -%}"""
MISTRAL = """
{%- set has_system = messages[0].role == 'system' -%}
{%- set questions = messages | selectattr('role', 'equalto', 'user') | list -%}
{%- set state = namespace(spoken=0) -%}
{{- bos_token -}}
{%- for m in (messages[1:] if has_system else messages) -%}
  {%- if m.role != 'tool' and m.tool_calls is not defined -%}
    {%- if (m.role == 'user') != (state.spoken % 2 == 0) -%}{{- raise_exception('Roles must alternate') -}}{%- endif -%}
    {%- set state.spoken = state.spoken + 1 -%}
  {%- endif -%}
  {%- if m.role == 'user' -%}
    {{- '[TOOLS] ' ~ tools | tojson ~ '[/TOOLS]' if tools and m == questions[-1] else '' -}}
    {{- '[INST] ' ~ (messages[0].content ~ '\n\n' if loop.last and has_system else '') ~ m.content ~ '[/INST]' -}}
  {%- elif m.role == 'tool' -%}{{- '[RESULT] ' ~ m.content ~ ' for ' ~ m.tool_call_id ~ '[/RESULT]' -}}
  {%- elif m.tool_calls is defined -%}{%- generation -%}{{- '[CALLS]' -}}
    {%- for call in m.tool_calls -%}{{- ' ' ~ call.function | tojson ~ call.id -}}{%- endfor -%}
    {{- eos_token -}}{%- endgeneration -%}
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
PHI = """
{%- for m in messages -%}
  {{- '<|' ~ m.role ~ '|>\n' -}}
  {%- if m.role == 'assistant' -%}{%- generation -%}{{- m.content ~ '<|end|>\n' -}}{%- endgeneration -%}
  {%- else -%}{{- m.content ~ '<|end|>\n' -}}{%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|assistant|>\n' -}}{%- else -%}{{- eos_token -}}{%- endif -%}"""
DEEPSEEK = """
{{- bos_token ~ (messages[0].content if messages[0].role == 'system' else '') -}}
{%- for m in messages -%}
  {%- if m.role == 'user' -%}{{- '<User>' ~ m.content -}}
  {%- elif m.role == 'assistant' -%}
    {{- '<Assistant>' -}}{%- generation -%}{{- m.content.split('</think>')[-1] ~ eos_token -}}{%- endgeneration -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<Assistant><think>\n' -}}{%- endif -%}"""


def chatml(tools: str = "", answer: str = "{{- m.content -}}", prompt: str = "") -> str:
    """The ChatML template, with these fragments for its tools, its answers and the end of its prompt."""
    return CHATML.replace("TOOLS", tools).replace("ANSWER", answer).replace("PROMPT", prompt)


@dataclass
class Style:
    """A template that has the habits of one family's."""

    template: str
    takes_tools: bool = False
    # Gives the text that the model should write for an answer. Only a template whose rendering of a whole
    # conversation does not start with its rendering of the prompt needs this.
    answer: Callable[[str], str] | None = None

    @property
    def stock(self) -> str:
        """The template as a model would publish it, without generation tags."""
        return re.sub(r"\{%- (end)?generation -%\}", "", self.template)

    @property
    def rows(self) -> list[Row]:
        """The conversations that this template can write."""
        return [row for row in ROWS if self.takes_tools or "tools" not in row]


STYLES = {
    "SmolLM2": Style(chatml()),
    "Qwen2.5": Style(chatml(TOOL_LIST, "{{- m.content -}}" + CALLS), takes_tools=True),
    "Qwen3": Style(chatml(TOOL_LIST, THOUGHTS + CALLS, NO_THINKING), takes_tools=True),
    "Llama 3.2": Style(LLAMA, takes_tools=True),
    "Mistral v0.3": Style(MISTRAL, takes_tools=True, answer=lambda text: f" {text.strip()}<|end|>"),
    "Gemma 3": Style(GEMMA),
    "Phi": Style(PHI),
    "DeepSeek-R1": Style(DEEPSEEK, answer=lambda text: text.removeprefix("<think>\n") + "<|end|>"),
}


def turns(*texts: str) -> list[Row]:
    """Messages that alternate between the user and the assistant, starting with the user."""
    roles = ["user", "assistant"]
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def with_call(arguments: Row) -> list[Row]:
    """A conversation in which the assistant calls a tool with these arguments, and then answers."""
    call = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        *turns("Rain?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": '{"dry": true}', "tool_call_id": "abc123xyz"},
        {"role": "assistant", "content": "No."},
    ]


SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": 'As in "A & B": {x}, <y>\\'}, "days": {"type": "array"}},
    "required": ["city"],
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Heute", "parameters": SCHEMA}}
SYSTEM = {"role": "system", "content": "Be brief."}
THOUGHT = "<think>\nSweet.\n</think>\n\nA pear. "
CALLED = with_call({"city": "Zürich <b>", "days": [1, 2.5, 1e-05, 1e22]})
ROWS: list[Row] = [
    {"messages": [*system, *messages], **tools}
    for messages, tools in (
        (turns("2 + 2", "4"), {}),
        (turns("A fruit?", THOUGHT), {}),
        (turns("A fruit?", THOUGHT, "More?", "A plum.", "Why?", "It is blue."), {}),
        (CALLED, {"tools": [TOOL]}),
        (CALLED + turns("Sure?", "Yes."), {"tools": [TOOL]}),
    )
    for system in ([], [SYSTEM])
]
