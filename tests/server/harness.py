"""A server in this process, and a model that is sure of its answers."""

from contextlib import contextmanager
from dataclasses import dataclass

import anthropic
import gguf
import httpx2 as httpx
import openai

import gguf2ir
from gguf2ir.generation.generator import Generator
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.machine import recipe_here
from gguf2ir.runtime.reply_format import reply_format
from gguf2ir.server.listening import listen, serving, url_of
from tests.support.scripted import END, write_scripted

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
HELLO = [{"role": "user", "content": "Hello"}]
COUNTED = "12鑫3456789"
CONTEXT = 2048
_ONE_THREAD = {"INFERENCE_NUM_THREADS": 1}  # Tiny steps only wait for a second one.

# The prompt's last character chooses the script: A to call a tool, B after its result, ~ for an endless answer.
_TEMPLATE = """\
{%- macro cue(last) %}
{{- 'B' if last.role == 'tool' else '~' if last.content == 'More' else 'J' if last.content == 'JSON'
    else 'A' if tools and tools[0].function.description == 'Weather' else ':' }}
{%- endmacro %}
{%- if tools %}Tools {% for tool in tools %}{{ tool.function.name }} {% endfor %}{% endif %}
{%- for m in messages %}
{%- if m.role == 'assistant' %}assistant{{ cue(messages[loop.index0 - 1]) }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments|tojson }}}
</tool_call>{% endfor %}{{ eos_token }}
{%- else %}{{ m.role }} {{ m.content }} {% endif %}
{%- endfor %}
{%- if add_generation_prompt %}assistant{{ cue(messages[-1]) }}{% endif %}"""
_WORDS = ["<think>", "</think>", "<tool_call>", '\n{"name": "get_weather", "arguments": {"city": ', '"Bern"}}\n']
_WORDS += ["</tool_call>"]


def export_scripted(place, **options):
    first = END - 2 - len(_WORDS)
    think, thought, *call = range(first, first + len(_WORDS))
    scripts = [*b":", *COUNTED.encode(), END], ["A", think, *"Hm", thought, *call, END], [*"BSun!", END], "J{"
    source = write_scripted(place / "m.gguf", *scripts, special=_WORDS, settings={"context_length": CONTEXT})
    types = gguf.GGUFReader(source, "r+").fields["tokenizer.ggml.token_type"]
    for token in range(first, first + len(_WORDS)):
        types.parts[types.data[token]][0] = gguf.TokenType.USER_DEFINED
    del types
    (place / "template.jinja").write_text(_TEMPLATE, encoding="utf-8")
    settings = {"chat_template": place / "template.jinja", "verify": False, "quality": "fast"} | options
    return gguf2ir.export(source, place / "out", **settings).output


@dataclass
class Server:
    url: str
    generator: Generator
    key: str

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, http_client=self.http)

    @property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self.key, max_retries=0, http_client=self.http)

    @property
    def http(self):
        return httpx.Client(base_url=self.url, trust_env=False, timeout=120)

    def chat(self, messages=HELLO, **fields):
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def says(self, messages=HELLO, **fields):
        return self.chat(messages, **fields).choices[0].message.content


@contextmanager
def running(folder, properties=None, key=None, max_prompt=None):
    export = Export.open(folder)
    recipe = recipe_here(export, None, _ONE_THREAD | (properties or {}), drafting=None, max_prompt=max_prompt)
    generator = Generator(recipe, reply_format(export), batches=True)
    with listen("127.0.0.1", 0, key) as listener, serving(listener, generator, "tiny", key):
        generator.loaded.result()
        yield Server(url_of(listener), generator, key or "none")
