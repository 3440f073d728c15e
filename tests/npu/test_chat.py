import json
import re
from dataclasses import replace

import pytest
from PIL import Image

import gguf2ir
from gguf2ir.generation.conversation import ChatOptions, Conversation
from gguf2ir.runtime.export import Export
from gguf2ir.runtime.machine import recipe_here
from tests.support.command import invoke, refuse, succeed
from tests.support.tiny_models import write_tiny_model
from tests.vision.pairs import write_pair

pytestmark = pytest.mark.usefixtures("cpu_as_npu")
HELLO = ("--prompt", "Hello", "--max-new-tokens", "4")


def test_a_blob_that_fits_is_loaded_and_otherwise_the_cache_is_filled(folder, tmp_path):
    gguf2ir.compile(folder, max_prompt=64)
    from_blob = succeed("chat", folder, *HELLO)
    assert "Loading npu-4000-64.blob" in from_blob.stderr
    assert not (tmp_path / "cache").exists()
    for _ in ("compiled", "from the cache"):
        larger = succeed("chat", folder, *HELLO, "--max-prompt", "128")
        assert "takes only 64 tokens" in larger.stderr
        assert larger.stdout == from_blob.stdout
        assert list((tmp_path / "cache").rglob("*.blob"))


def change_a_weight(folder):
    weights = bytearray((folder / "openvino_model.bin").read_bytes())
    weights[1000] ^= 1
    (folder / "openvino_model.bin").write_bytes(weights)


def recorded_as(**changes):
    def change(folder):
        manifest = json.loads((folder / "gguf2ir.json").read_bytes())
        manifest["compiled"][0] |= changes
        (folder / "gguf2ir.json").write_text(json.dumps(manifest), encoding="ascii")

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (change_a_weight, "the model has changed"),
        (recorded_as(openvino="2025.0"), "compiled with OpenVINO 2025.0"),
        (recorded_as(platform="5010"), "for platform 5010 (Panther Lake)"),
        (lambda folder: (folder / "npu-4000-64.blob").write_bytes(b"another"), "missing or damaged"),
    ],
)
def test_a_stale_or_foreign_blob_is_named_and_left_alone(folder, change, reason):
    gguf2ir.compile(folder, max_prompt=64)
    change(folder)
    told = succeed("chat", folder, *HELLO, "--max-prompt", "64").stderr
    assert reason in told
    assert "Loading npu" not in told


def test_a_damaged_record_of_blobs_is_named(folder):
    manifest = json.loads((folder / "gguf2ir.json").read_bytes()) | {"compiled": [{"platform": "4000"}]}
    (folder / "gguf2ir.json").write_text(json.dumps(manifest), encoding="ascii")
    assert "is damaged (compiled.0.max_prompt: field required)" in refuse("chat", folder, *HELLO)


def test_a_long_prompt_sets_the_limit(folder):
    prompt = ("--prompt", "x" * 1100, "--max-new-tokens", "4")
    assert succeed("chat", folder, *prompt).stdout.strip()
    assert "--max-prompt 2048" in refuse("chat", folder, *prompt, "--max-prompt", "64")


@pytest.mark.parametrize("limit", [("--max-prompt", "64"), ("--property", "MAX_PROMPT_LEN=64")])
def test_a_conversation_outlives_a_turn_that_is_too_long(folder, limit):
    result = invoke(("chat", folder, *limit, "--max-new-tokens", "4"), typed="long " * 50 + "\nHello\n")
    assert result.stderr.count("was set up for 64") == 1
    assert result.stdout.strip()
    assert result.exit_code == 1


def test_the_limit_grows_with_the_conversation(folder):
    result = succeed("chat", folder, "--max-new-tokens", "4", "--stats", typed=("x" * 600 + "\n") * 2)
    assert "The NPU is being set up for 3,072 tokens" in result.stderr
    assert "Prompt: 1,2" in result.stderr


def test_a_limit_that_cannot_grow_stays(folder):
    small, told = recipe_here(Export.open(folder), None, {}, max_prompt=64), []
    broken = replace(small, max_prompt=128, properties=small.properties | {"MAX_PROMPT_LEN": "many"})
    with Conversation(small, ChatOptions(max_new_tokens=4), told.append, lambda tokens: broken) as conversation:
        assert [conversation.answer("x" * 30, id).new_tokens for _ in range(3)] == [4] * 3
    assert sum("cannot load" in sentence for sentence in told) == 1
    assert "oldest turn was dropped" in told[-1]


def test_an_answer_that_fills_the_cache_is_said_to_be_cut_off(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 287, "ignore_eos": true}', encoding="ascii")
    options = ("--prompt", "Hello", "--max-prompt", "64", "--max-new-tokens")
    assert "cut off, as the NPU holds 192" in succeed("chat", folder, *options, "400").stderr
    assert "cut off" not in succeed("chat", folder, *options, "100").stderr


def test_a_model_without_attention_is_sent_to_the_cpu(tmp_path):
    source = write_tiny_model(tmp_path / "model.gguf", "mamba")
    assert '"CPU").generate' in succeed("export", source, tmp_path / "out", "-d", "NPU", "--no-verify").stdout
    assert "It runs on the CPU" in succeed("chat", tmp_path / "out", *HELLO).stderr


def test_bench_loads_the_blob_as_chat_does(folder, tmp_path):
    gguf2ir.compile(folder, max_prompt=64)
    printed = json.loads(succeed("bench", folder, "--max-prompt=64", "--new-tokens=3", "--runs=1", "--json").stdout)
    assert (printed["results"][0]["device"], printed["prompt_tokens"], printed["notices"]) == ("NPU", 64, [])
    assert not (tmp_path / "cache").exists()
    assert "pass --max-prompt 164" in refuse("bench", folder, "--max-prompt=64", "--prompt-tokens=100")


def test_a_folder_for_images_is_checked_compiled_and_loaded_from_its_blob(tmp_path):
    pair = write_pair(tmp_path, "qwen2-vl")  # llama.cpp gives its norms no epsilon, and the NPU pads with zeros.
    folder = pair.export(device="NPU").output
    Image.fromarray(pair.image(0)).save(photo := tmp_path / "photo.png")
    summary = succeed("compile", folder, "--max-prompt", "128").stdout
    assert f'/{folder.name}", "NPU", DEVICE_PROPERTIES={{"NPU": {{"BLOB_PATH"' in summary.partition("VLMPipeline(")[2]
    from_blob = succeed("chat", folder, *HELLO, "--image", photo, "--stats")
    assert "Loading npu-4000-128.blob" in from_blob.stderr
    assert int(re.search(r"Prompt: (\d+) tokens", from_blob.stderr)[1]) > 30  # those of the image
    assert "higher --max-prompt" in refuse("chat", folder, *HELLO, *("--image", photo) * 4, "--max-prompt", "128")


def test_a_model_that_ends_before_the_default_sizes_gets_sizes_that_it_loads_for(tmp_path):
    """Its table of positions has 1,024 rows."""
    source, folder = write_tiny_model(tmp_path / "model.gguf", "gpt2"), tmp_path / "out"
    assert (
        "MAX_PROMPT_LEN=896)" in succeed("export", source, folder, "-d", "NPU", "--quality=fast", "--no-verify").stdout
    )
    assert succeed("chat", folder, *HELLO).stdout
    assert "from 1 to 896 tokens" in refuse("chat", folder, *HELLO, "--max-prompt", "1024")
