"""Exports with a draft, in GenAI's pipelines and in the commands."""

import json
import re
import shutil

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

import gguf2ir
from gguf2ir.draft import eagle3
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.progress import Reporter
from gguf2ir.reference.drafts import head_logits, layer_inputs
from gguf2ir.source import open_gguf
from gguf2ir.verification.backends import Backend
from tests.draft.heads import LAYERS, write_head, write_model
from tests.support.command import refuse, succeed
from tests.support.gguf_bytes import read_files
from tests.support.tiny_architectures import VOCABULARY, WIDTH
from tests.support.tiny_models import _noise

F32 = Backend("pa").properties
IN_F32 = [word for name, value in F32.items() for word in ("--property", f"{name}={value}")]
PROMPT = np.arange(40, 200, 7)


def generate(pipeline, count, **settings):
    config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, **settings)
    return pipeline.generate(ov.Tensor(PROMPT[None].copy()), config)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return write_model(folder / "model.gguf"), write_head(folder / "eagle3-model.gguf")


@pytest.fixture(scope="module")
def with_head(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("with-head")
    return folder, succeed("export", files[0], folder, "--draft", "auto").stdout


def test_genai_accepts_exactly_the_tokens_that_llama_cpps_head_guesses(files, with_head, tmp_path):
    folder, count = with_head[0], 60
    drafted = genai.LLMPipeline(folder, "CPU", draft_model=genai.draft_model(folder / "draft", "CPU"), **F32)
    result = generate(drafted, count, num_assistant_tokens=1)
    assert result.tokens == generate(genai.LLMPipeline(folder, "CPU", **F32), count).tokens

    text = np.concatenate([PROMPT, result.tokens[0]])
    with open_gguf(files[0]) as model, open_gguf(files[1]) as head:
        eagle3.completed(head, model, tmp_path / "head", Reporter(), lambda size: None).close()
    with LlamaProcess([files[0]]) as model, LlamaProcess([tmp_path / "head"]) as head:
        states = model.call(layer_inputs, ({}, {}), text[:-1], LAYERS, 0)
        guesses = head.call(head_logits, ({}, {}), text[1:], states).argmax(1)  # of the tokens from the third on
    place, accepted = len(PROMPT) + 1, 0
    while place < len(text) - 1:  # After a right guess, the model adds a token of its own.
        is_right = int(guesses[place - 2] == text[place])
        place, accepted = place + 1 + is_right, accepted + is_right
    assert 5 < accepted < count // 2 - 5
    assert result.extended_perf_metrics.get_num_accepted_tokens() == accepted


def test_the_summarys_python_uses_the_draft(with_head, capsys):
    folder, summary = with_head
    assert re.search(r"Draft +eagle3-model.gguf, an EAGLE-3 head .* supplied [1-9]\d* of 24 tokens", summary)
    summary = succeed("inspect", folder).stdout
    program = summary[summary.index("import openvino_genai") :]
    assert f'genai.draft_model("{folder.as_posix()}/draft", "CPU")' in program.encode().decode("unicode_escape")
    exec(program.replace("=config", "=config, max_new_tokens=8"))
    assert capsys.readouterr().out.strip()


def test_writing_the_tokenizer_again_keeps_the_draft(files, with_head, tmp_path):
    copy = shutil.copytree(with_head[0], tmp_path / "copy")
    succeed("export", files[0], copy, "--tokenizer-only", "--overwrite")
    assert read_files(copy) == read_files(with_head[0])


def test_chat_gives_the_same_answers_however_it_drafts(with_head):
    arguments = "chat", with_head[0], "--max-new-tokens", "30", "--stats", *IN_F32
    plain, drafted, looked_up = (
        succeed(*arguments, *option, typed="one two one two\nand three\n")
        for option in (["--no-draft"], [], ["--prompt-lookup"])
    )
    assert plain.stdout == drafted.stdout == looked_up.stdout
    assert "accepted" not in plain.stderr
    counts = list(map(int, re.findall(r"(\d+) of them accepted from the draft", drafted.stderr)))
    assert len(counts) == 2
    assert 0 < max(counts) < 30


def test_a_small_model_drafts_in_bench(files, tmp_path):
    small = write_model(tmp_path / "small.gguf", repeat=1, file_type="Q8_0")
    result = gguf2ir.export(files[0], tmp_path / "out", draft=small)
    assert (result.draft["kind"], result.draft["source"]) == ("model", "small.gguf")
    assert 0 < result.draft["trial"]["accepted_tokens"] < result.draft["trial"]["tokens"]
    printed = succeed("bench", result.output, "--prompt-tokens", "16", "--new-tokens", "24", "--runs", "1", "--json")
    assert 0 < json.loads(printed.stdout)["results"][0]["accepted_tokens"] < 24


def test_a_head_that_borrows_the_output_matrix_reads_states_after_experts_that_are_scaled_into_f16(tmp_path):
    table = _noise("token_embd.weight", (VOCABULARY, WIDTH), 0)
    table[:, 0] = 40_000
    model = write_model(tmp_path / "model.gguf", "qwen3moe", tensors={"token_embd.weight": table})
    head = write_head(tmp_path / "head.gguf", tensors={"d2t": None, "output.weight": None})
    result = gguf2ir.export(model, tmp_path / "out", device="GPU", draft=head)
    assert read_manifest(result.output)["activation_divisors"]["l_out-1"] > 1
    assert result.draft["trial"]


def test_a_head_that_reads_the_wrong_layers_is_not_kept(files, tmp_path, monkeypatch):
    right = eagle3.find_states
    monkeypatch.setattr(eagle3, "find_states", lambda *arguments: right(*arguments)[::-1])
    with pytest.raises(gguf2ir.VerificationError, match="the model's hidden states differ"):
        gguf2ir.export(files[0], tmp_path / "out", draft=files[1])


def test_chat_samples_without_the_head_and_says_so(with_head):
    done = succeed("chat", with_head[0], "--prompt", "Hello", "--max-new-tokens", "4", "--temperature", "0.7")
    assert "The draft is not used" in done.stderr


def test_chat_names_a_draft_that_is_missing(with_head, tmp_path):
    folder = shutil.copytree(with_head[0], tmp_path / "copy", ignore=shutil.ignore_patterns("draft"))
    assert "--no-draft" in refuse("chat", folder, "--prompt", "Hello")


def test_inspect_and_max_size_count_the_draft(files, tmp_path):
    plain, drafted = (gguf2ir.inspect(files[0], max_size="1GB", **more) for more in ({}, {"draft": files[1]}))
    assert drafted.size_bytes > plain.size_bytes + drafted.draft["size_bytes"]
    result = gguf2ir.export(files[0], tmp_path, draft=files[1], max_size=drafted.size_bytes, quality="fast")
    assert 0.9 * drafted.size_bytes < result.size_bytes <= drafted.size_bytes
    assert result.draft["trial"]["accepted_tokens"]
