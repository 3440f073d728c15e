"""The model card, as the Hub's client and a Markdown parser read it."""

import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import gguf2ir
from gguf2ir.folder.manifest import read_manifest
from gguf2ir.pipeline.card import model_card
from gguf2ir.pipeline.description import Description
from gguf2ir.source import open_gguf
from tests.support.gguf_bytes import gguf_bytes

HOSTILE = '"x: y\n---\n```\n# <script>[a](http://b) ``` \u2028 \x85'


@pytest.fixture
def card(tmp_path, tiny_export):
    def card(metadata, **source):
        (tmp_path / "m.gguf").write_bytes(gguf_bytes({f"general.{key}": x for key, x in metadata.items()}, {}))
        manifest = read_manifest(tiny_export)
        manifest["source"] |= source
        with open_gguf(tmp_path / "m.gguf") as model:
            return ModelCard(model_card(model, Description(tmp_path, manifest)))

    return card


def test_the_front_matter_comes_from_the_metadata(card):
    base = {"base_model.count": 1, "base_model.0.repo_url": "https://huggingface.co/org/base"}
    assert card({"license": "Apache-2.0", "tags": ["gguf", "chat"], "languages": ["no"]} | base).data.to_dict() == {
        "license": "apache-2.0",
        "base_model": ["org/base"],
        "language": ["no"],
        "library_name": "openvino",
        "pipeline_tag": "text-generation",
        "tags": ["openvino", "gguf2ir", "chat"],
    }
    own = card({"license": "Acme Terms 2", "source.repo_url": "https://huggingface.co/org/own"} | base).data
    assert (own.license, own.license_name, own.base_model) == ("other", "acme-terms-2", ["org/own"])


def test_tags_and_names_that_do_not_describe_the_export_are_left_out(card):
    tags = ["Transformers", "safetensors", "llama-cpp", "gguf-my-repo", "Q4_K_M", "4-bit", "image-text-to-text", "code"]
    made = card({"tags": tags}, name="0123abcd" * 5, origin="org/repo/Tiny-Chat.gguf")
    assert made.data.tags == ["openvino", "gguf2ir", "code"]
    assert "# Tiny-Chat for OpenVINO" in made.text


def test_it_has_the_notices_the_npus_limit_and_the_oldest_release(tiny_gguf, tmp_path):
    result = gguf2ir.export(tiny_gguf, tmp_path, device="NPU", context_length=2048, quality="fast", verify=False)
    text = (tmp_path / "README.md").read_text("utf-8")
    assert result.notices
    assert all(fact in text for fact in (*result.notices, "up to 1,024 tokens", "`openvino-genai` 2026.3 or later"))


def test_metadata_stays_text(card):
    def markup(card):
        blocks = MarkdownIt().parse(card.text)
        inline = {child.type for block in blocks for child in block.children or ()}
        return [block.type for block in blocks], inline

    tag = 'a", b: [#c] 🧥'
    metadata = dict.fromkeys(("license", "license.link", "source.repo_url"), HOSTILE)
    hostile = card(metadata | {"tags": [HOSTILE, tag], "languages": 3}, name=HOSTILE, origin=HOSTILE, architecture="`")
    assert markup(hostile) == markup(card({}))
    assert hostile.data.tags == ["openvino", "gguf2ir", tag]
    assert (hostile.data.license, hostile.data.license_link, hostile.data.base_model) == ("other", None, None)


def test_it_gives_the_loss_the_source_and_code_that_loads_the_folder(tiny_export, tmp_path, monkeypatch, capsys):
    text, manifest = (tiny_export / "README.md").read_text("utf-8"), read_manifest(tiny_export)
    for fact in (manifest["verification"]["summary"], *manifest["source"]["sha256"], "gguf2ir export tiny.gguf FOLDER"):
        assert fact in text
    monkeypatch.chdir(shutil.copytree(tiny_export, tmp_path / "FOLDER").parent)
    exec(next(block.content for block in MarkdownIt().parse(text) if block.info == "python"), {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("was_the_card", [False, True])
def test_a_readme_that_the_user_wrote_or_edited_is_kept(tiny_gguf, tmp_path, was_the_card):
    if was_the_card:
        gguf2ir.export(tiny_gguf, tmp_path, tokenizer_only=True)
    with (tmp_path / "README.md").open("ab") as file:
        file.write(b"Mine.")
    own = (tmp_path / "README.md").read_bytes()
    result = gguf2ir.export(tiny_gguf, tmp_path, tokenizer_only=True, overwrite=True)
    assert (tmp_path / "README.md").read_bytes() == own
    assert "README.md was kept" in result.notices[-1]
    assert "README.md" not in read_manifest(tmp_path)["files"]
