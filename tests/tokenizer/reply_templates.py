"""A small template for each way that models write reasoning and tool calls, with a reply as such a model writes it."""

STOPS = ("</s>", "<|call|>", "<|return|>")
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments|tojson }}"
_BARE_VALUE = "{{ v if v is string else v|tojson }}"
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"


def template(calls="", reasoning="", prompt="", text="{{ m.content }}", tools="{{ tools|tojson }}", top=""):
    """Line ends are kept, wherever they are."""
    source = (
        top + "{% if tools %}(system)" + tools + "</s>{% endif %}{% for m in messages %}({{ m.role }})"
        "{% if m.role == 'assistant' %}{% if m.reasoning_content %}" + reasoning + "{% endif %}"
        "{% if m.content %}" + text + "{% endif %}{% if m.tool_calls %}" + calls + "{% endif %}"
        "{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}(assistant)" + prompt + "{% endif %}"
    )  # fmt: skip
    return source.replace("\n", "{{ '\\n' }}")


def each(call, between="", over="c in m.tool_calls"):
    return "{% for " + over + " %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


def pairs(argument, between=""):
    return each(argument, between, "k, v in c.function.arguments.items()")


_NAMED_JSON = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "}"
_QUOTED = (
    '{% macro q(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    + each("{{ k }}:{{ q(x) }}", ",", "k, x in v|dictsort")
    + "}{% elif v is sequence %}["
    + each("{{ q(x) }}", ",", "x in v")
    + "]{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    "{{ tools|tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{{ raise_exception('not both') if m.tool_calls and m.content and m.thinking }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{{ ' ' }}to=functions." + _NAME
    + "<|channel|>commentary json<|message|>" + _JSON + "<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)  # fmt: skip
_KIMI = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>"
_SAYS_TYPE = '<arg name="{{ k }}" string="{{ (v is string)|tojson }}">' + _BARE_VALUE + "</arg>\n"

# Each reply reasons "Hmm" if it can, and calls files.write-one with the path "a" and the mode 7.
FAMILIES = {
    "json in tags": (
        template(each(f"<tool_call>\n{_NAMED_JSON}\n</tool_call>", "\n"), _THINK),
        '<think>Hmm</think><tool_call>{"arguments":{"path":"a","mode":7},"name":"files.write-one"}</tool_call>',
    ),
    "bare json": (
        template("{% set c = m.tool_calls[0] %}" + _NAMED_JSON.replace('"arguments"', '"parameters"')),
        '{"type": "function", "name": "files.write-one", "parameters": {"path": "a", "mode": "7"}}',
    ),
    "list of json": (
        template("[TOOL_CALLS][" + each(_NAMED_JSON[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]"),
        '[TOOL_CALLS] [{"name": "files.write-one", "arguments": {"path": "a", "mode": 7}}]',
    ),
    "name, then json": (
        template(each(f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}"), top="{# [/THINK] #}"),
        '[THINK]Hmm[/THINK][TOOL_CALLS]files.write-one[CALL_ID]k3J9aaB01[ARGS]{"path": "a", "mode": 7}',
    ),
    "tagged arguments": (
        template(
            each(
                f"<tool_call>\n<function={_NAME}>\n"
                + pairs(f"<parameter={{{{ k }}}}>\n{_BARE_VALUE}\n</parameter>\n")
                + "</function>\n</tool_call>",
                "\n",
            ),
            _THINK,
            prompt="<think>\n",
        ),
        "Hmm\n</think>\n\n<tool_call>\n<function=files.write-one>\n<parameter=path>\na\n</parameter>\n"
        "<parameter=mode>7</parameter></function>\n</tool_call>",
    ),
    "keys and values": (
        template(each(f"<call>{_NAME}" + pairs(f"<k>{{{{ k }}}}</k><v>{_BARE_VALUE}</v>") + "</call>")),
        "<call>files.write-one\n<k>path</k>\n<v>a</v>\n<k>mode</k>\n<v>7</v>\n</call>",
    ),
    "typed tags": (
        template("<calls>\n" + each(f'<invoke name="{_NAME}">\n' + pairs(_SAYS_TYPE) + "</invoke>\n") + "</calls>"),
        '<calls>\n<invoke name="files.write-one">\n<arg name="path" string="true">a</arg>\n'
        '<arg name="mode" string="false">7</arg>\n</invoke>\n</calls>',
    ),
    "python": (
        template("<|go|>[" + each(f"{_NAME}(" + pairs("{{ k }}={{ v|tojson }}", ", ") + ")", ", ") + "]<|stop|>"),
        "<|go|>[files.write-one(path='a', mode=7)]<|stop|>",
    ),
    "quote token": (
        template(
            each(f"<|tool_call>call:{_NAME}{{{{ q(c.function.arguments) }}}}<tool_call|>"),
            "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
            top=_QUOTED,
        ),
        '<|channel>thought\nHmm<channel|><|tool_call>call:files.write-one{mode:7,path:<|"|>a<|"|>}<tool_call|>',
    ),
    "wrapped text": (
        template(f"<|do|>[{each(_NAMED_JSON, ',')}]<|done|>", "<|r|>{{ m.reasoning_content }}<|/r|>", "",
                 "<|say|>{{ m.content }}<|said|>"),
        '<|r|>Hmm<|/r|><|do|>[{"name": "files.write-one", "arguments": {"path": "a", "mode": 7}}]<|done|>',
    ),
    "harmony": (
        _HARMONY,
        "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>commentary to=functions.files.write-one "
        '<|constrain|>json<|message|>{"path": "a", "mode": 7}',
    ),
    "name in the id": (
        template(f"<|tool_calls_section_begin|>{each(_KIMI)}<|tool_calls_section_end|>"),
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.files.write-one:12<|tool_call_argument_begin|>"
        '{"path": "a", "mode": 7}<|tool_call_end|><|tool_calls_section_end|>',
    ),
    "python, unwritten": (
        template(tools="List of tools: {{ tools|tojson }}"),
        '<|tool_call_start|>[files.write-one(path="a", mode=7)]<|tool_call_end|>',
    ),
    "json, unwritten": (
        template(tools="<|start_of_role|>available_tools<|end_of_role|>{{ tools|tojson }}"),
        '<|tool_call|>[{"name": "files.write-one", "arguments": {"path": "a", "mode": 7}}]',
    ),
    "no tools": (
        "{% for m in messages %}{{ raise_exception('alternate') if not loop.first and m.role == loop.previtem.role }}"
        "({{ m.role }}){{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}(assistant){% endif %}",
        '{"tool_calls": [{"name": "files.write-one", "arguments": {"path": "a", "mode": 7}}]}',
    ),
}  # fmt: skip
