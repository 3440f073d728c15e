"""`gguf2ir verify`, as a user runs it."""

import json
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

import gguf2ir
from gguf2ir.cli import main
from gguf2ir.verification.passages import read_text
from tests.support.command import refuse, succeed
from tests.support.gguf_bytes import edited
from tests.support.tiny_models import write_tiny_model

TEXT = "Grüße from the mountains.\n\nIt rained all week, and the path to the lake was closed.\n"
MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}\x1b[2J'


def test_json_has_every_backend_and_the_npu_pipeline_runs_without_an_npu(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr("gguf2ir.verification.full.is_present", lambda device, present: False)
    gguf2ir.export(tiny_gguf, tmp_path / "out", device="NPU", quality="fast", verify=False)
    printed = json.loads(succeed("verify", tiny_gguf, tmp_path / "out", "-d", "NPU", "--tokens=64", "--json").stdout)
    assert [(run["backend"], run["device"]) for run in printed["runs"]] == [(x, "CPU") for x in ("sdpa", "pa", "npu")]
    for run in printed["runs"]:
        assert 0.001 < run["kl_divergence"] < 0.1
        assert 0.3 < run["top1_agreement"] < 1
        assert run["perplexity"] != run["source_perplexity"]
        assert run["continuation"]["tokens"] == 16
    assert 0 < printed["llama_cpp"]["kl_divergence"] < 0.001
    assert min(printed["tokenizer"]["texts"], printed["tokenizer"]["conversations"]) > 0
    assert printed["notices"] == ["OpenVINO finds no NPU, so its rules were checked but nothing ran on it."]


@pytest.mark.usefixtures("in_process")
def test_a_mismatch_exits_with_1_after_the_whole_result(tiny_export, tmp_path):
    other = write_tiny_model(tmp_path / "other.gguf", seed=1)
    result = CliRunner().invoke(main, ["verify", str(other), str(tiny_export), "--tokens=64", "--layers"])
    assert result.exit_code == 1
    assert all(part in result.stdout for part in ("FAILED", "exported from another file, tiny.gguf", "The two diverge"))
    assert result.stderr.splitlines()[-1].startswith("Error: The export fails")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("in_process")
def test_the_report_stands_alone_and_keeps_text_as_text(tiny_gguf, tiny_export, tmp_path):
    source, text, report = tmp_path / "named.gguf", tmp_path / "text.txt", tmp_path / "report.html"
    source.write_bytes(edited(tiny_gguf, {"general.name": MARKUP}))
    text.write_text(MARKUP + TEXT, "utf-8")
    result = gguf2ir.verify(source, tiny_export, text=text, report=report)
    page = Page(report)
    assert MARKUP in page.text
    assert "the path to the lake" in page.text
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert page.tags.count("svg") == 2
    assert page.tags.count("circle") == len(result.layers) + result.runs[0]["tokens"]
    assert [layer["tensor"] for layer in result.layers][-2:] == ["blk.1.ffn_down.weight", "output.weight"]


def test_text_as_notepad_saves_it(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(tmp_path / "text.txt", 512) == TEXT.strip()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        ("Only plain letters here.".encode("utf-16-le"), "save it as UTF-8"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        (b"\xef\xbb\xbf \r\n", "too little text"),
    ],
)
def test_text_that_cannot_be_used(tiny_gguf, tiny_export, tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    assert message in refuse("verify", tiny_gguf, tiny_export, "--text", tmp_path / "text.txt")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--text=absent.txt", "There is no file"),
        ("--device=TPU", "There is no device"),
        ("--tokens=3", "from 32 up"),
        ("--report=model.gguf", "ends in .html"),
        ("--report=absent/report.html", "There is no folder"),
    ],
)
def test_bad_options(tiny_gguf, tiny_export, option, message):
    assert message in refuse("verify", tiny_gguf, tiny_export, option)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("gguf2ir.json", None, "is not a gguf2ir export"),
        ("gguf2ir.json", lambda data: data.replace(b'"adapters"', b'"x"'), "is damaged"),
        ("openvino_model.bin", None, "lacks openvino_model.bin"),
        ("openvino_model.bin", lambda data: data[:1000], "OpenVINO cannot read"),
        ("openvino_tokenizer.xml", lambda data: data[:1000], "cannot read the tokenizer"),
    ],
)
def test_a_damaged_folder(tiny_gguf, folder, name, damage, message):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert message in refuse("verify", tiny_gguf, folder)


def test_a_model_for_another_task(tiny_export, tmp_path):
    assert "exported from, tiny.gguf" in refuse("verify", write_tiny_model(tmp_path / "e.gguf", "bert"), tiny_export)
