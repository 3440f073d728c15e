"""The options for OpenVINO Model Server."""

import pytest

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.model_server import serving
from gguf2ir.tokenizer.chat.answers import AnswerSamples
from gguf2ir.tokenizer.chat.engines import Jinja
from gguf2ir.tokenizer.chat.parsers import server_parsers
from tests.support.command import succeed

JSON = '{"name": "NAME", "arguments": ARGUMENTS}'


def template(call, thinks=False):
    call = call.replace("NAME", "{{ call.function.name }}").replace("ARGUMENTS", "{{ call.function.arguments|tojson }}")
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}" * thinks
    return (
        f"{{% for m in messages %}}<{{{{ m.role }}}}>{thought}{{{{ m.content }}}}"
        f"{{% for call in m.tool_calls or [] %}}{{{{ '' }}}}{call}{{% endfor %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )


@pytest.mark.parametrize(
    ("call", "thinks", "ids", "expected"),
    [
        (f"<tool_call>\n{JSON}\n</tool_call>", False, {}, ("hermes3", "none")),
        (f"<tool_call>{JSON}</tool_call>", True, {}, ("hermes3", "qwen3")),
        ("<tool_call><function=NAME><parameter=all>ARGUMENTS", True, {}, ("qwen3coder", "qwen3")),
        ("<tool_call>NAME<arg_value>ARGUMENTS</arg_value></tool_call>", True, {}, ("none", "qwen3")),
        (JSON.replace("arguments", "parameters"), False, {}, ("llama3", "none")),
        (f"[TOOL_CALLS][{JSON}]", False, {}, ("mistral", "none")),
        ("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", True, {"[TOOL_CALLS]": 9, "[ARGS]": 32}, ("devstral", "none")),
        ("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", False, {"[TOOL_CALLS]": 5, "[ARGS]": 32}, ("none", "none")),
        ("<|tool_call_start|>[NAME(ARGUMENTS)]", True, {"<|tool_call_start|>": 10}, ("lfm2", "none")),
        ("", True, {}, None),
    ],
)
def test_the_parsers_follow_the_call_that_the_template_writes(call, thinks, ids, expected):
    source = template(call, thinks)
    samples = AnswerSamples(Jinja(source, {}), ["</s>"])
    parsers = server_parsers(samples.tool_call(), samples.markup(source), ids)
    assert (parsers and (parsers["tools"], parsers["reasoning"])) == expected


def test_a_new_template_changes_the_printed_command(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.jinja").write_text(template(f"<tool_call>{JSON}</tool_call>", thinks=True))
    assert "--tool_parser" not in gguf2ir.export(tiny_gguf, "my out", verify=False).serving["options"]
    succeed("export", tiny_gguf, "my out", "--tokenizer-only", "--overwrite", "--chat-template=tools.jinja")
    summary = succeed("inspect", "my out")
    options = "--task text_generation --target_device CPU --tool_parser hermes3 --reasoning_parser qwen3"
    server = "ovms --rest_bind_address 127.0.0.1 --rest_port 8000"
    assert f'{server} --model_name model --model_path "my out" {options}\n' in summary.stdout
    assert options in (tmp_path / "my out" / "README.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("change", "backends", "expected"),
    [
        ({}, {"pa": {"supported": False}}, "CPU --pipeline_type LM"),
        ({"projector": {}}, {"pa": {"supported": False}}, "CPU --pipeline_type VLM"),
        ({}, {"pa": {"needs_prefix_cache_off": True}}, "CPU --enable_prefix_caching false"),
        ({}, {"pa": {"needs_whole_images": True}}, "CPU --dynamic_split_fuse false --max_num_batched_tokens 1024"),
        ({"device": "NPU"}, {"npu": {"supported": True, "properties": {"A": 1}}}, 'config {"A": 1}'),
        ({"device": "NPU"}, {"npu": {"supported": True}}, "NPU --enable_prefix_caching false"),
        ({"task": "embedding", "pooling": "LAST_TOKEN"}, {}, "--task embeddings --target_device CPU --pooling LAST"),
    ],
)
def test_the_options_follow_the_task_and_the_backends(tiny_export, change, backends, expected):
    manifest = read_manifest(tiny_export) | change
    for name, facts in backends.items():
        manifest["backends"][name] |= facts
    assert " ".join(serving(Export(tiny_export, manifest))["options"]).endswith(expected)


@pytest.mark.parametrize("pairs", ["same", "different", "unformatted", None])
def test_there_is_no_command_for_a_reranker_whose_texts_the_server_would_join_wrongly(tiny_export, pairs):
    manifest = read_manifest(tiny_export) | {"task": "rerank", "backends": {}}
    manifest["tokenizer"]["served_pairs"] = pairs
    assert (serving(Export(tiny_export, manifest)) is None) == (pairs != "same")


def test_the_server_is_given_the_npu_without_a_number(tiny_gguf, tmp_path):
    options = gguf2ir.export(tiny_gguf, tmp_path, device="npu.0", quality="fast", verify=False).serving["options"]
    assert options[options.index("--target_device") + 1] == "NPU"
