"""Jinja for the chat formats that llama.cpp has built in. A GGUF may hold one of their names in place of a template."""

import re

from gguf2ir.tokenizer.chat.printer import string_literal

_FIELDS = {
    "{role}": "message.role",
    "{Role}": "message.role.capitalize()",
    "{ROLE}": "message.role.upper()",
    "{text}": "(message.content or '')",
    "{trimmed}": "(message.content or '').strip()",
    "{system}": "(held.system + '\\n\\n' if held.system else '')",
}


def _format(
    other: str = "",
    prompt: str = "",
    *,
    start: str = "",
    after_answer: str = "",
    between: str = "",
    no_system: str = "",
    held_system: str = "",
    **roles: str,
) -> str:
    """A message is written by the pattern of its role, or else by `other`. `prompt` starts an answer.

    `after_answer` and `between` go before a later message, and `no_system` before a first that is no system prompt.
    `held_system` is the pattern of a system prompt that waits for the next `{system}`.
    """
    branches = {role: _output(pattern) for role, pattern in roles.items()}
    if held_system:
        branches["system"] = f"{{%- set held.system = held.system + {_FIELDS[held_system]} %}}"
    extras = {
        "not loop.first and loop.previtem.role not in ['system', 'user']": after_answer,
        "not loop.first": between,
        "loop.first and message.role != 'system'": no_system,
    }
    body = [f"{{%- if {test} %}}{_output(text)}{{%- endif %}}" for test, text in extras.items() if text]
    body += [f"{{%- if message.role == '{role}' %}}{text}{{%- endif %}}" for role, text in branches.items()]
    if other:
        body.append(f"{{%- if message.role not in {list(branches)} %}}{_output(other)}{{%- endif %}}")
    lines = ["{%- set held = namespace(system='') %}"] if held_system else []
    lines += [_output(start), "{%- for message in messages %}", *(f" {line}" for line in body), "{%- endfor %}"]
    lines += [f"{{%- if add_generation_prompt %}}{_output(prompt)}{{%- endif %}}"] if prompt else []
    return "\n".join(filter(None, lines))


def _output(pattern: str) -> str:
    parts = [_FIELDS.get(part) or string_literal(part) for part in re.split(r"(\{\w+\})", pattern) if part]
    release = "{%- set held.system = '' %}" if "{system}" in pattern else ""
    return "{{- " + " + ".join(parts) + " }}" + release if parts else ""


def _headed(header: str, body: str, start: str = "") -> str:
    """Every message has the same header, which also starts the answer."""
    return _format(header + body, header.replace("{role}", "assistant"), start=start)


def _llama2(system: str = "<<SYS>>\n{text}\n<</SYS>>\n\n", bos: str = "", text: str = "{text}") -> str:
    system, user = system.replace("{text}", text), f"{text} [/INST]"
    return _format(f"{text}</s>", start="[INST] ", after_answer=f"{bos}[INST] ", system=system, user=user)


def _early_mistral(opening: str, closing: str, answer: str) -> str:
    return _format(f"{answer}</s>", start=opening, after_answer=opening, system="{text}\n\n", user="{text}" + closing)


def _mistral7(space: str) -> str:
    text = space + "{text}"
    return _format(f"{text}</s>", system=f"[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", user=f"[INST]{text}[/INST]")


def _vicuna(system: str) -> str:
    return _format(prompt="ASSISTANT:", system=system, user="USER: {text}\n", assistant="ASSISTANT: {text}</s>\n")


def _exaone(*roles: str) -> str:
    closed = dict.fromkeys(("system", "assistant", *roles), "[|{role}|]{trimmed}[|endofturn|]\n")
    return _format(prompt="[|assistant|]", user="[|user|]{trimmed}\n", **closed)


def _bailing(end: str = "", think: str = "", no_system: str = "") -> str:
    other, user = (f"<role>{role}</role>{{text}}{end}" for role in ("{ROLE}", "HUMAN"))
    return _format(other, f"<role>ASSISTANT</role>{think}", no_system=no_system, user=user)


def _by_role(pattern: str, prompt: str, no_system: str = "", **names: str) -> str:
    """Each role has a name of its own, which stands for `{name}`."""
    roles = {role: pattern.replace("{name}", name) for role, name in names.items()}
    return _format(prompt=prompt, no_system=no_system, **roles)


_GRANITE = _headed("<|start_of_role|>{role}<|end_of_role|>", "{text}<|end_of_text|>\n")
_DEEPSEEK_END = "<｜end▁of▁sentence｜>"
_HUNYUAN_SYSTEM = "{text}<｜hy_place▁holder▁no▁3｜>"

# fmt: off
FORMATS = {
    "chatml": _headed("<|im_start|>{role}\n", "{text}<|im_end|>\n"),
    "phi3": _headed("<|{role}|>\n", "{text}<|end|>\n"),
    "phi4": _headed("<|im_start|>{role}<|im_sep|>", "{text}<|im_end|>"),
    "falcon3": _headed("<|{role}|>\n", "{text}\n"),
    "zephyr": _headed("<|{role}|>\n", "{text}<|endoftext|>\n"),
    "llama3": _headed("<|start_header_id|>{role}<|end_header_id|>\n\n", "{trimmed}<|eot_id|>"),
    "llama4": _headed("<|header_start|>{role}<|header_end|>\n\n", "{trimmed}<|eot|>"),
    "chatglm4": _headed("<|{role}|>\n", "{text}", start="[gMASK]<sop>"),
    "exaone-moe": _headed("<|{role}|>\n", "{trimmed}<|endofturn|>\n"),
    "megrez": _headed("<|role_start|>{role}<|role_end|>", "{text}<|turn_end|>"),
    "solar-open": _headed("<|begin|>{role}", "<|content|>{text}<|end|>"),
    **dict.fromkeys(("granite", "granite-4.0", "granite-4.1"), _GRANITE),
    "llama2": _llama2(system="{text}\n"),
    "llama2-sys": _llama2(),
    "llama2-sys-bos": _llama2(bos="<s>"),
    "llama2-sys-strip": _llama2(text="{trimmed}"),
    "mistral-v1": _early_mistral(" [INST] ", " [/INST]", " {text}"),
    "mistral-v3": _early_mistral("[INST] ", "[/INST]", " {trimmed}"),
    "mistral-v3-tekken": _early_mistral("[INST]", "[/INST]", "{text}"),
    "mistral-v7": _mistral7(" "),
    "mistral-v7-tekken": _mistral7(""),
    "vicuna": _vicuna("{text}\n\n"),
    "vicuna-orca": _vicuna("SYSTEM: {text}\n"),
    "exaone3": _exaone(),
    "exaone4": _exaone("tool"),
    "bailing": _bailing(),
    "bailing-think": _bailing(think="<think>"),
    "bailing2": _bailing("<|role_end|>", no_system="<role>SYSTEM</role>detailed thinking off<|role_end|>"),
    "chatglm3": _format("<|{role}|>\n {text}", "<|assistant|>", start="[gMASK]sop"),
    "glmedge": _format("<|{role}|>\n{text}", "<|assistant|>"),
    "monarch": _format("{role}\n{text}</s>\n", "<s>assistant\n", between="<s>"),
    "minicpm": _format("{trimmed}", user="<用户>{trimmed}<AI>"),
    "deepseek-ocr": _format("{text}"),
    "orion": _format("{text}</s>", held_system="{text}", user="Human: {system}{text}\n\nAssistant: </s>"),
    "gemma": _format(
        "<start_of_turn>{role}\n{system}{trimmed}<end_of_turn>\n", "<start_of_turn>model\n", held_system="{trimmed}",
        assistant="<start_of_turn>model\n{trimmed}<end_of_turn>\n",
    ),
    "openchat": _format(
        "GPT4 Correct {Role}: {text}<|end_of_turn|>", "GPT4 Correct Assistant:", system="{text}<|end_of_turn|>"
    ),
    "deepseek": _format(
        prompt="### Response:\n", system="{text}", user="### Instruction:\n{text}\n",
        assistant="### Response:\n{text}\n<|EOT|>\n",
    ),
    "deepseek2": _format(
        prompt="Assistant:", system="{text}\n\n", user="User: {text}\n\n", assistant="Assistant: {text}" + _DEEPSEEK_END
    ),
    "deepseek3": _format(
        prompt="<｜Assistant｜>", system="{text}\n\n", user="<｜User｜>{text}",
        assistant="<｜Assistant｜>{text}" + _DEEPSEEK_END,
    ),
    "gigachat": _format(
        prompt="assistant<|role_sep|>", start="<s>", system="{text}<|message_sep|>",
        user="user<|role_sep|>{text}<|message_sep|>available functions<|role_sep|>[]<|message_sep|>",
        assistant="assistant<|role_sep|>{text}<|message_sep|>",
    ),
    "smolvlm": _format(
        "Assistant: {text}<end_of_utterance>\n", "Assistant:", start="<|im_start|>", system="{text}\n\n",
        user="User: {text}<end_of_utterance>\n",
    ),
    "hunyuan-moe": _format(
        "<|startoftext|>{text}<|extra_0|>", system="<|startoftext|>{text}<|extra_4|>", assistant="{text}<|eos|>"
    ),
    "hunyuan-dense": _format(
        system=_HUNYUAN_SYSTEM, user="<｜hy_User｜>{text}<｜hy_Assistant｜>",
        assistant="<｜hy_Assistant｜>{text}<｜hy_place▁holder▁no▁2｜>",
    ),
    "hunyuan-vl": _format(
        start="<｜hy_begin▁of▁sentence｜>", system=_HUNYUAN_SYSTEM, user="{text}<｜hy_User｜>",
        assistant="{text}<｜hy_Assistant｜>",
    ),
    "gpt-oss": _format(
        "<|start|>{role}<|message|>{text}<|end|>", "<|start|>assistant",
        assistant="<|start|>assistant<|message|>{text}<|return|>",
    ),
    "seed_oss": _format(
        "<seed:bos>{role}\n{text}<seed:eos>", "<seed:bos>assistant\n",
        assistant="<seed:bos>assistant\n{trimmed}<seed:eos>",
    ),
    "grok-2": _format(
        prompt="Assistant:", system="System: {trimmed}<|separator|>\n\n", user="Human: {trimmed}<|separator|>\n\n",
        assistant="Assistant: {text}<|separator|>\n\n",
    ),
    "rwkv-world": _by_role("{name}: {trimmed}\n\n", "Assistant:", system="System", user="User", assistant="Assistant"),
    "yandex": _by_role(" {name}: {text}\n\n", " Ассистент:[SEP]", user="Пользователь", assistant="Ассистент"),
    "command-r": _by_role(
        "<|START_OF_TURN_TOKEN|><|{name}_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>", system="SYSTEM", user="USER", assistant="CHATBOT",
    ),
    "kimi-k2": _by_role(
        "<|im_{name}|>{role}<|im_middle|>{text}<|im_end|>", "<|im_assistant|>assistant<|im_middle|>",
        system="system", user="user", assistant="assistant", tool="system",
    ),
    "pangu-embedded": _by_role(
        "[unused9]{name}：{text}[unused10]", "[unused9]助手：", no_system="[unused9]系统：[unused10]",
        system="系统", user="用户", assistant="助手", tool="工具", function="方法",
    ),
}
# fmt: on
