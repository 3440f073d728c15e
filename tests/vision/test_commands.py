"""`--mmproj` and `--image` on the command line, and the checks of a folder for VLMPipeline."""

import json
import shutil
from dataclasses import replace

import openvino as ov
import openvino_genai as genai
import pytest
from PIL import Image

import gguf2ir
from gguf2ir.graph import ops
from gguf2ir.lift import split
from tests.support.command import invoke, refuse, succeed
from tests.support.gguf_bytes import read_files
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_projectors import write_tiny_projector
from tests.vision.pairs import write_pair
from tests.weights.test_lora import pairs, write_adapter


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The pair, its folder and the summary. The embedding is tied, and the profile rounds it and the head."""
    pair = write_pair(tmp_path_factory.mktemp("vision"), "qwen3-vl", tied=True)
    folder = pair.model.with_name("out")
    Image.fromarray(pair.image(0)).save(folder.with_name("photo.jpg"))
    return pair, folder, succeed("export", pair.model, folder, "--mmproj", "auto", "--profile", "cpu-fast").stdout


def test_the_summary_ends_in_a_program_that_runs(exported, monkeypatch, capsys):
    _, folder, summary = exported
    assert "mmproj-model.gguf (qwen3vl_merger)" in summary
    assert "Note" not in summary
    summary = succeed("inspect", folder).stdout
    monkeypatch.chdir(folder.parent)
    exec(summary[summary.index("import ") :].replace("image=image", "image=image, max_new_tokens=4"))
    assert capsys.readouterr().out.strip()


def test_genai_finds_the_config_without_which_it_fails_in_a_folder_beyond_the_code_page(exported):
    combined = json.loads((exported[1] / "processor_config.json").read_bytes())
    assert combined["image_processor"] == combined["video_processor"]
    assert "image_mean" in combined["image_processor"]


def test_the_manifest_names_no_local_folder(exported):
    pair, folder, _ = exported
    assert pair.model.parent.name not in (folder / "gguf2ir.json").read_text("ascii")


def test_writing_the_tokenizer_again_changes_nothing(exported, tmp_path):
    pair, folder, _ = exported
    copy = shutil.copytree(folder, tmp_path / "copy")
    gguf2ir.export(pair.model, copy, tokenizer_only=True, overwrite=True)
    assert read_files(copy) == read_files(folder)


def test_verify_finds_the_projector_and_runs_the_pipeline(exported):
    pair, folder, _ = exported
    result = json.loads(succeed("verify", pair.model, folder, "--tokens", "32", "--layers", "--json").stdout)
    assert result["image_embeddings"]["error"] < 1e-3
    assert [run["same_weights"]["error"] < 1e-3 for run in result["runs"][:2]] == [True, True]
    assert all("<ov_genai_image_0>" in run["continuation"]["prompt"] for run in result["runs"])


def test_inspect_describes_the_projector_and_counts_its_size(exported):
    pair, folder, _ = exported
    inspection = gguf2ir.inspect(pair.model, mmproj="auto", profile="cpu-fast")
    assert (inspection.projector["model_type"], inspection.projector["layers"]) == ("qwen3_vl", 2)
    assert inspection.size_bytes == pytest.approx(sum(path.stat().st_size for path in folder.iterdir()), rel=0.2)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_projector_from_before_the_key_for_its_type(tmp_path, is_named):
    pair = write_pair(tmp_path, "llava")
    write_tiny_projector(pair.mmproj, "mlp", settings={"clip.projector_type": ""})
    inspection = gguf2ir.inspect(pair.model, mmproj=pair.mmproj if is_named else "auto")
    assert (inspection.refusal, inspection.projector["model_type"]) == (None, "llava")


def test_an_adapter_is_merged_into_a_model_for_images(tmp_path):
    pair = write_pair(tmp_path, "llava")
    adapter = write_adapter(tmp_path / "adapter.gguf", pairs(pair.model, lambda name: "blk" in name))
    plain, adapted = pair.export("plain", verify=False), pair.export(lora=adapter)  # checked against llama.cpp with it
    weights = [(each.output / "openvino_language_model.bin").read_bytes() for each in (plain, adapted)]
    assert weights[0] != weights[1]


def test_two_way_images_keep_a_gpu_export_off_paged_attention(tmp_path):
    inspection = gguf2ir.inspect(write_pair(tmp_path, "gemma3").model, mmproj="auto", device="GPU")
    assert not inspection.backends["pa"]["supported"]


def test_without_the_option_the_folder_is_for_text_and_a_notice_names_the_projector(exported, tmp_path):
    pair, folder, _ = exported
    shutil.copytree(folder, tmp_path / "out")
    result = gguf2ir.export(pair.model, tmp_path / "out", overwrite=True, verify=False)
    assert [notice for notice in result.notices if "--mmproj auto" in notice and "mmproj-model.gguf" in notice]
    assert {path.name for path in result.output.glob("*model.xml")} == {"openvino_model.xml"}
    assert "--mmproj" in refuse("chat", result.output, "--image", folder.with_name("photo.jpg"), "--prompt", "Hi")
    assert "text only" in refuse("verify", pair.model, result.output, "--mmproj", "auto")


def test_chat_keeps_an_image_for_later_turns(exported, tmp_path):
    pair, folder, _ = exported
    for number in (0, 1):
        Image.fromarray(pair.image(number)).save(tmp_path / f"my {number}.png")
    typed = f'What is it?\nWhy?\n/image "{tmp_path / "my 1.png"}"\nAnd this?\n/clear\nHello\n'
    said = succeed("chat", folder, "--image", tmp_path / "my 0.png", "--max-new-tokens", "4", typed=typed).stdout

    pipeline, history, expected = genai.VLMPipeline(folder, "CPU"), genai.ChatHistory(), ""
    for text, numbers in (("What is it?", [0]), ("Why?", []), ("And this?", [1]), ("Hello", [])):
        history = genai.ChatHistory() if text == "Hello" else history
        history.append({"role": "user", "content": text})
        pieces, images = [], [ov.Tensor(pair.image(number)) for number in numbers]
        pipeline.generate(history, images=images, max_new_tokens=4, streamer=pieces.append)
        history.append({"role": "assistant", "content": "".join(pieces)})
        expected += "".join(pieces) + "\n"
    assert printable(said) == printable(expected)


def printable(text):
    return [character for character in text if character.isalnum() and character.isascii()]


def test_a_missing_image_ends_a_piped_chat_before_its_question(exported):
    result = invoke(["chat", exported[1]], "/image absent.png\nWhat is it?\n")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "absent.png" in result.stderr


def test_bad_requests(tiny_gguf, tmp_path):
    source, out = shutil.copy(tiny_gguf, tmp_path / "model.gguf"), tmp_path / "out"
    assert "no projector beside" in refuse("export", source, out, "--mmproj", "auto")
    assert "no file 'absent.gguf' for --mmproj" in refuse("export", source, out, "--mmproj", "absent.gguf")
    assert "writes no weights" in refuse("export", source, out, "--mmproj", "auto", "--tokenizer-only")
    other = write_tiny_projector(tmp_path / "other.gguf", "mlp", width=128)
    assert "projector of another model" in refuse("export", source, out, "--mmproj", other)
    assert not out.exists()


@pytest.mark.parametrize(
    ("kind", "projector", "cause"),
    [("gemma3", "gemma3", "<start_of_image> beside an image"), ("bert", "mlp", "only generates text")],
)
def test_a_model_that_vlm_pipeline_cannot_feed(tmp_path, kind, projector, cause):
    source, mmproj = (
        write_tiny_model(tmp_path / "model.gguf", kind),
        write_tiny_projector(tmp_path / "p.gguf", projector),
    )
    assert cause in gguf2ir.inspect(source, mmproj=mmproj).refusal


def rows_and_columns_swapped(op):
    is_mrope = isinstance(op, ops.Rope) and op.position_rows
    return replace(op, position_rows=tuple((0, 2, 1)[row] for row in op.position_rows)) if is_mrope else op


def images_causal_in_window(op):
    is_windowed = isinstance(op, ops.Attention) and op.mask.window
    return replace(op, mask=replace(op.mask, two_way_images=False)) if is_windowed else op


@pytest.mark.parametrize(
    ("family", "fault"), [("qwen2-vl", rows_and_columns_swapped), ("gemma3", images_causal_in_window)]
)
def test_the_closing_check_finds_a_fault_that_text_does_not_show(tmp_path, monkeypatch, family, fault):
    lift_split = split.lift_split

    def faulty(*arguments):
        graphs = lift_split(*arguments)
        for node in graphs.language.nodes():
            node.op = fault(node.op)
        return graphs

    monkeypatch.setattr("gguf2ir.parts.vision.lift_split", faulty)
    with pytest.raises(gguf2ir.VerificationError, match="outputs after an image differ"):
        write_pair(tmp_path, family).export()


def test_a_model_that_computes_images_in_another_way_is_refused(tmp_path, monkeypatch):
    lift = split.lift_unoptimized

    def with_other_norms_for_images(model):
        graph = lift(model)
        for node in graph.nodes() if model.batch != "text" else ():
            node.op = replace(node.op, epsilon=1) if isinstance(node.op, ops.Normalize) else node.op
        return graph

    monkeypatch.setattr(split, "lift_unoptimized", with_other_norms_for_images)
    with pytest.raises(gguf2ir.UnsupportedModelError, match=r"computes Normalize .* differently for them"):
        write_pair(tmp_path, "llava").export()
