"""The printed Python and `gguf2ir.load`, for each kind of folder."""

import re
import shutil

import openvino_genai as genai
import pytest
from markdown_it import MarkdownIt
from PIL import Image

import gguf2ir
from gguf2ir.npu.properties import ON_THE_CPU
from tests.draft.heads import write_head, write_model, write_with_mtp
from tests.lower.harness import EXACT
from tests.support.command import refuse, succeed
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, write_tiny_encoder
from tests.support.tiny_models import write_tiny_model
from tests.vision.pairs import write_pair

CONTEXT = 288  # which ends the answers


def vision(place):
    Image.fromarray((pair := write_pair(place, "gemma3")).image(0)).save(place / "photo.jpg")
    return pair.model, {"mmproj": pair.mmproj}


KINDS = {
    "dense": lambda place: (write_tiny_model(place / "m.gguf"), {}),
    "npu": lambda place: (write_tiny_model(place / "m.gguf"), {"device": "NPU", "quality": "fast"}),
    "hybrid": lambda place: (write_tiny_model(place / "m.gguf", "lfm2"), {"paged_attention": True}),
    "draft": lambda place: (write_model(place / "m.gguf"), {"draft": write_model(place / "d.gguf", repeat=1)}),
    "eagle3": lambda place: (write_model(place / "m.gguf"), {"draft": write_head(place / "d.gguf")}),
    "mtp": lambda place: (write_with_mtp(place / "m.gguf", "qwen35"), {"draft": "auto", "paged_attention": True}),
    "vision": vision,
    "embedder": lambda place: (write_tiny_encoder(place / "m.gguf", EMBEDDERS["bert"]), {"context_length": None}),
    "reranker": lambda place: (
        write_tiny_encoder(place / "m.gguf", RERANKERS["qwen3-reranker"]),
        {"context_length": None},
    ),
}
# With the template, 256 tokens. The prefix cache holds all of such a prompt, and then corrupts a recurrent state.
QUESTION = "x" * 239


@pytest.mark.parametrize("kind", KINDS)
def test_the_printed_python_answers_the_same_twice_and_as_load_does(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source, options = KINDS[kind](tmp_path)
    result = gguf2ir.export(source, "FOLDER", verify=False, **{"context_length": CONTEXT} | options)
    card = MarkdownIt().parse((result.output / "README.md").read_text("utf-8"))
    program = next(block.content for block in card if block.info == "python").strip()
    assert succeed("inspect", "FOLDER").stdout.strip().endswith(program)
    assert ("draft_model" in program) == ("draft" in options)

    name, exact = re.search(r"print\(genai\.(\w+)", program)[1], ON_THE_CPU if kind == "npu" else EXACT
    loaded, build, built = gguf2ir.load("FOLDER", properties=exact), getattr(genai, name), []
    program = program.replace("What is the capital of France?", QUESTION)

    def once(*arguments, **keywords):
        built.append(built[0] if built else build(*arguments, **keywords, **exact))
        return built[0]

    for pipeline in (once, once, lambda *arguments, **keywords: loaded):
        pipeline.PoolingType = getattr(build, "PoolingType", None)
        monkeypatch.setattr(genai, name, pipeline)
        exec(program, {})
    printed = capsys.readouterr().out
    assert printed.strip()
    assert printed == printed[: len(printed) // 3] * 3
    if kind == "hybrid":
        assert loaded.generate([QUESTION], max_new_tokens=1).perf_metrics.get_num_input_tokens() == 256


def test_a_folder_for_the_cpu_is_not_loaded_on_a_gpu_or_the_npu(tiny_export, monkeypatch):
    monkeypatch.setattr("gguf2ir.runtime.machine.is_present", lambda device, present: True)
    assert "export it with --device GPU" in refuse("chat", tiny_export, "--device", "GPU", "--prompt", "Hello")
    with pytest.raises(gguf2ir.OptionError, match="export with --device NPU"):
        gguf2ir.load(tiny_export, "NPU")


def test_load_warns_when_the_cpu_stands_in(tiny_gguf, tmp_path):
    gguf2ir.export(tiny_gguf, tmp_path, device="GPU.7", verify=False)
    with pytest.warns(UserWarning, match="finds no GPU.7"):
        assert gguf2ir.load(tmp_path).generate("Hello", max_new_tokens=2)


@pytest.fixture
def folder(tiny_export, tmp_path):
    return shutil.copytree(tiny_export, tmp_path / "copy")


def test_a_template_from_notepad_gives_the_same_prompt(folder):
    def prompt(content):
        (folder / "chat_template.jinja").write_bytes(content)
        return gguf2ir.load(folder).get_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], True)

    template = "{% for m in messages %}\nUser:\n{{ m.content }}\n{% endfor %}\nAnswer:"
    assert (
        prompt(template.replace("\n", "\r\n").encode("utf-8-sig")) == prompt(template.encode()) == "User:\nHi\nAnswer:"
    )


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("chat_template.jinja", lambda text: text.encode("utf-16"), "chat_template.jinja is not UTF-8"),
        ("generation_config.json", lambda text: text.encode("utf-16-le"), "generation_config.json is not UTF-8"),
        ("generation_config.json", lambda text: text.replace("\n}", ",\n}").encode(), "config.json is not a JSON"),
        ("generation_config.json", lambda text: b'{"temperature": "0.7"}', "generation_config.json ([json.exception"),
        ("openvino_detokenizer.xml", None, "lacks openvino_detokenizer.xml"),
        ("gguf2ir.json", lambda text: text.replace('"backends"', '"b"').encode(), "backends: field required"),
        ("gguf2ir.json", lambda text: text.replace('"pa"', '"p"').encode(), "backends.pa is missing"),
    ],
)
def test_a_damaged_file_is_named(folder, name, change, cause):
    path = folder / name
    path.write_bytes(change(path.read_text("utf-8"))) if change else path.unlink()
    assert cause in refuse("chat", folder, "--prompt", "Hello")
