"""A sample of the sweep."""

import pytest

from tests.devices.gpu_plugin import why_unavailable
from tests.plain import kinds
from tests.plain.releases import INSTALLED
from tests.plain.sweep import sweep


def letters(kind, export, device, releases, folder, only="plain"):
    rows = list(sweep(kind, export, [device], releases, folder, only=only))
    assert not [str(row) for row in rows if row.has_fault]
    return {(row.release, row.load): row.letters for row in rows}


@pytest.mark.parametrize("kind", ["windowed", "sinks", "paged-hybrid", "m-rope-vision", "embedder"])
def test_the_oldest_release_answers_and_an_older_one_answers_or_raises(tmp_path, kind):
    found = letters(kind, "CPU", "CPU", ["2026.3", "2026.1"], tmp_path)
    assert found["2026.3", "plain"][0] == "."


@pytest.mark.parametrize(("kind", "release"), [("gemma4-vision", "2026.2"), ("eagle3", "2025.4")])
def test_the_first_release_that_loads_a_kind_answers_or_names_the_cause(tmp_path, kind, release):
    assert "." in letters(kind, "CPU", "CPU", [release], tmp_path)[release, "plain"]


def test_an_older_npu_pipeline_does_not_load_recurrent_layers(tmp_path):
    found = letters("paged-convolution", "NPU", "NPU", ["2026.3", "2026.1"], tmp_path, only="short")
    assert (found["2026.3", "short"][0], found["2026.1", "short"][0]) == (".", "-")


def test_a_model_reaches_its_limit_with_a_draft_whose_context_is_shorter(tmp_path):
    assert letters("small-draft", "CPU", "CPU", [INSTALLED], tmp_path)[INSTALLED, "plain"] == ".-.-."


def test_an_image_that_a_scheduler_cuts_is_an_error(tmp_path):
    found = letters("two-way-vision", "CPU", "CPU", [INSTALLED], tmp_path, only=None)
    assert (found[INSTALLED, "plain"], found[INSTALLED, "scheduler"]) == ("...", "--.")


def test_deepstack_is_not_loaded_into_an_npu_prefill_in_chunks(tmp_path):
    assert letters("m-rope-vision", "NPU", "NPU", [INSTALLED], tmp_path, only="long")[INSTALLED, "long"] == "---"


@pytest.mark.thorough
def test_the_gpu_plugin_names_the_limit_and_goes_on(tmp_path):
    if reason := why_unavailable():
        pytest.skip(reason)
    assert set(letters("longrope", "GPU", "GPU", [INSTALLED], tmp_path, only=None).values()) == {".-.-."}


def test_the_answers_of_another_model_are_found_wrong(tmp_path, monkeypatch):
    export = kinds.Text.export

    def export_then_replace(kind, folder, seed, **options):
        result = export(kind, folder, seed, **options)
        kinds.write_tiny_model(folder / "model.gguf", settings={"rope.freq_base": 100.0})
        return result

    monkeypatch.setattr(kinds.Text, "export", export_then_replace)
    assert {row.letters for row in sweep("dense", "CPU", ["CPU"], [INSTALLED], tmp_path)} == {"W-W-W"}
