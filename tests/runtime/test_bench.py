"""`gguf2ir bench`. Nothing here depends on how fast the machine is."""

import json
import math
import shutil

import numpy as np
import pytest

import gguf2ir
from gguf2ir.runtime.speed import Prompt, Speed, measure
from gguf2ir.system import worker
from gguf2ir.system.resources import peak_memory
from tests.support.command import refuse, succeed
from tests.support.tiny_encoders import EMBEDDERS, RERANKERS, write_tiny_encoder
from tests.vision.pairs import write_pair

BRIEFLY = ("--prompt-tokens=40", "--new-tokens=3", "--runs=1")


def test_the_first_run_is_told_apart_from_the_median_of_the_others():
    speeds = iter([Speed(1, 1), Speed(10, 7), Speed(40, 5), Speed(20, 6)])
    found = measure("engine", "CPU", "json", lambda: lambda prompt, steps: next(speeds), [Prompt([0] * 10)] * 4, 2)
    assert (found["cold_first_token_seconds"], found["first_token_seconds"]) == (10, 0.5)
    assert (found["prompt_tokens_per_second"], found["tokens_per_second"]) == (20, 6)


def peak_after(size):
    np.ones(size, np.uint8)
    return peak_memory()


def test_the_peak_is_the_childs_own_and_outlasts_the_memory():
    assert worker.run(peak_after, 200_000_000) - worker.run(peak_after, 0) == pytest.approx(2e8, rel=0.05)


def test_an_export_beside_llama_cpp(tiny_gguf, tiny_export):
    printed = json.loads(succeed("bench", tiny_export, "--source", tiny_gguf, *BRIEFLY, "--json").stdout)
    assert (printed["prompt_tokens"], printed["new_tokens"], printed["notices"]) == (40, 3, [])
    assert [each.pop("engine") for each in printed["results"]] == ["OpenVINO GenAI", "llama.cpp"]
    for each in printed["results"]:
        assert each.pop("device") == "CPU"
        assert each.pop("accepted_tokens") is None
        assert all(0 < value < math.inf for value in each.values())


@pytest.mark.parametrize("encoder", [EMBEDDERS["nomic-bert"], RERANKERS["qwen3-reranker"]])
def test_a_model_that_does_not_generate_is_timed_on_one_text(tmp_path, encoder):
    source = write_tiny_encoder(tmp_path / "tiny.gguf", encoder)
    folder = gguf2ir.export(source, tmp_path / "out", verify=False).output
    printed = succeed("bench", folder, "--source", source, "--runs=1").stdout
    assert all(part in printed for part in ("One text", "llama.cpp, CPU", "Ratio"))
    assert "Generation" not in printed
    assert "writes no tokens" in refuse("bench", folder, "--new-tokens=8")


def test_a_folder_for_vlm_pipeline_is_timed_on_text(tmp_path):
    pair = write_pair(tmp_path, "llava")
    folder = pair.export(verify=False).output
    printed = json.loads(succeed("bench", folder, "--source", pair.model, *BRIEFLY, "--json").stdout)
    assert printed["prompt_tokens"] == 40
    assert all(0 < each["tokens_per_second"] < math.inf for each in printed["results"])
    assert "image encoder is loaded but not timed" in printed["notices"][0]


def test_what_cannot_be_timed(tiny_export, tmp_path):
    assert "not a gguf2ir export" in refuse("bench", tmp_path)
    assert "the model's context is" in refuse("bench", tiny_export, "--prompt-tokens=100000")
    assert "finds no GPU.7" in refuse("bench", tiny_export, "--device=GPU.7")
    assert "absent.gguf" in refuse("bench", tiny_export, "--source", tmp_path / "absent.gguf")
    (shutil.copytree(tiny_export, tmp_path / "damaged") / "openvino_model.bin").write_bytes(b"cut")
    assert refuse("bench", tmp_path / "damaged").startswith("Error: OpenVINO cannot load")
