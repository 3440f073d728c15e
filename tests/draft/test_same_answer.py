"""A draft changes the speed and never the answer, for a model whose answer is known."""

import json
import shutil

import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.folder.manifest import write_json
from gguf2ir.npu.properties import ON_THE_CPU
from tests.support.command import refuse, succeed
from tests.support.scripted import END, write_scripted

ANSWER = "123456789"
ON_THE_NPU = ["--max-prompt=64", *(f"--property={name}={value}" for name, value in ON_THE_CPU.items())]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The draft skips the 4. After the end token, both would go on with letters."""
    place = tmp_path_factory.mktemp("scripted")
    model = write_scripted(place / "model.gguf", [":", *ANSWER, END, *"abcdefg"])
    draft = write_scripted(place / "draft.gguf", [*":12356789", END, *"abcdefg"])
    return {
        device: gguf2ir.export(model, place / device, device=device, draft=draft, quality="fast", verify=False).output
        for device in ("CPU", "NPU")
    }


def with_settings(folder, place, **settings):
    path = shutil.copytree(folder, place / "copy") / "generation_config.json"
    write_json(path, json.loads(path.read_bytes()) | settings)
    return path.parent


def chat(folder, *options):
    return succeed("chat", folder, "--prompt", "12356789", "--stats", *options)


def printed_answer(folder, capsys):
    summary = succeed("inspect", folder).stdout
    exec(summary[summary.index("import openvino_genai") :], {})
    return capsys.readouterr().out.strip()


def test_it_answers_with_the_draft_and_without_a_token_limit(exports, capsys):
    result = chat(exports["CPU"])
    assert result.stdout.strip() == printed_answer(exports["CPU"], capsys) == ANSWER
    assert "accepted from the draft" in result.stderr


def test_the_npu_does_without_the_draft_and_refuses_to_load_it(exports):
    """Its pipeline would write the letters too."""
    folder, sized = exports["NPU"], ON_THE_CPU | {"MAX_PROMPT_LEN": 64}
    result = chat(folder, *ON_THE_NPU)
    assert result.stdout.strip() == ANSWER
    assert "The draft is not used" in result.stderr
    assert "draft_model" not in succeed("inspect", folder).stdout
    with pytest.raises(RuntimeError, match="exported for the CPU"):
        genai.LLMPipeline(folder, "NPU", draft_model=genai.draft_model(folder / "draft", "NPU", **sized), **sized)
    assert "accepted from the draft" in chat(folder, "--device", "CPU").stderr
    assert "no prompt lookup on the NPU" in refuse("chat", folder, *ON_THE_NPU, "--prompt-lookup")


def test_sampling_does_without_the_draft(exports, tmp_path, capsys):
    assert chat(exports["CPU"], "--temperature", "0.7").stdout.strip() == ANSWER
    sampling = with_settings(exports["CPU"], tmp_path, do_sample=True, temperature=0.7)
    assert chat(sampling).stdout.strip() == printed_answer(sampling, capsys) == ANSWER
    assert "accepted from the draft" in chat(sampling, "--temperature", "0").stderr


def test_the_folders_stop_string_stops(exports, tmp_path, capsys):
    folder = with_settings(exports["CPU"], tmp_path, stop_strings=["6"])
    assert chat(folder).stdout.strip() == chat(folder, "--prompt-lookup").stdout.strip() == "12345"
    assert printed_answer(folder, capsys) == "12345"


def test_the_folders_other_settings_hold_with_a_draft_and_with_prompt_lookup(exports, tmp_path, capsys):
    folder = with_settings(exports["CPU"], tmp_path, max_new_tokens=3)
    assert chat(folder).stdout.strip() == chat(folder, "--prompt-lookup").stdout.strip() == "123"
    assert printed_answer(folder, capsys) == "123"


def test_a_loaded_pipeline_refuses_what_the_draft_would_answer_differently(exports):
    pipeline = gguf2ir.load(exports["CPU"])
    assert pipeline.generate("Count") == pipeline("Count", max_new_tokens=20) == ANSWER
    with pytest.raises(gguf2ir.OptionError, match=r"samples wrongly.*draft=False"):
        pipeline.generate("Count", do_sample=True, temperature=0.7)
    with pytest.raises(gguf2ir.OptionError, match="stop string"):
        pipeline.generate("Count", genai.GenerationConfig(max_new_tokens=20, stop_strings={"6"}))
    assert gguf2ir.load(exports["CPU"], draft=False).generate("Count", do_sample=True, temperature=0.7) == ANSWER
