"""`--max-size`."""

import itertools
import re

import gguf
import numpy as np
import pytest

import gguf2ir
from gguf2ir.errors import OptionError, ProfileError
from gguf2ir.options import Options
from gguf2ir.weights import load_profile
from gguf2ir.weights.mixing import Option, least_loss
from tests.calibrate.test_default import refuse
from tests.support.tiny_architectures import HIDDEN, WIDTH
from tests.support.tiny_models import write_tiny_model


def smallest_size(source, **options):
    with pytest.raises(OptionError, match="smallest size") as refusal:
        gguf2ir.inspect(source, max_size="1kB", **options)
    return Options(max_size=re.search(r"--max-size (\S+)\.$", str(refusal.value))[1]).max_size


def test_the_bytes_go_where_rounding_hurts_and_the_manifest_repeats_the_choice(tmp_path):
    # The feed-forward blocks hardly count, although they have most of the weights.
    faint = np.random.default_rng(0).standard_normal((WIDTH, HIDDEN), np.float32) * 1e-3
    source = write_tiny_model(tmp_path / "m.gguf", tensors={f"blk.{n}.ffn_down.weight": faint for n in range(2)})
    size = smallest_size(source, device="NPU") + 110_000
    result = gguf2ir.export(source, tmp_path / "a", device="NPU", max_size=size, quality="fast")
    inspection = gguf2ir.inspect(source, device="NPU", max_size=size)
    assert result.size_bytes <= inspection.size_bytes <= size
    assert (result.profile, result.bits_per_weight) == ("npu-mixed", inspection.bits_per_weight)
    layouts = {tensor["name"]: tensor["layout"][:2] for tensor in inspection.tensors}
    assert [layouts[f"blk.{n}.{kind}.weight"] for kind in ("attn_v", "ffn_up") for n in range(2)] == [
        "i8", "i8", "i4", "i4"
    ]  # fmt: skip

    again = gguf2ir.export(source, tmp_path / "b", profile=result.output / "gguf2ir.json", quality="fast", verify=False)
    assert len({(each.output / "openvino_model.bin").read_bytes() for each in (result, again)}) == 1
    assert load_profile(result.output / "gguf2ir.json").unmixed.rules == load_profile("npu").rules


def test_the_smallest_size_can_be_met(tmp_path):
    source = write_tiny_model(tmp_path / "m.gguf", "qwen3moe")
    size = smallest_size(source, device="GPU")
    assert (
        0.8 * size
        < gguf2ir.export(source, tmp_path / "a", device="GPU", max_size=size, verify=False).size_bytes
        <= size
    )


def test_a_long_model_card_is_counted(tmp_path, monkeypatch):
    def add_tags(writer, count):
        writer.add_uint32("llama.block_count", count)
        writer.add_tags([f"{number} {'語' * 190}" for number in range(200)])

    monkeypatch.setattr(gguf.GGUFWriter, "add_block_count", add_tags)
    size = smallest_size(source := write_tiny_model(tmp_path / "m.gguf"), device="NPU")
    result = gguf2ir.export(source, tmp_path / "a", device="NPU", max_size=size, quality="fast", verify=False)
    assert (result.output / "README.md").stat().st_size > 100_000
    assert result.size_bytes == sum(path.stat().st_size for path in result.output.iterdir()) <= size


def test_where_sensitivity_cannot_be_measured_the_advice_is_about_the_size(tiny_gguf, monkeypatch):
    size = smallest_size(tiny_gguf, device="NPU") + 50_000
    monkeypatch.setattr("gguf2ir.calibrate.remote.measure_losses", refuse)
    assert "graph changes; leave out --max-size" in gguf2ir.inspect(tiny_gguf, device="NPU", max_size=size).refusal


def test_with_room_for_it_an_exact_profile_stays_exact(tiny_gguf):
    assert all(tensor["exact"] for tensor in gguf2ir.inspect(tiny_gguf, max_size="1GB").tensors)


def test_the_choice_is_the_best_of_all():
    random = np.random.default_rng(0)
    options = {str(n): [Option(4, size, 1), Option(8, 2 * size, 0.01)] for n, size in enumerate(range(10, 80, 9))}
    losses = dict(zip(options, random.random(len(options)), strict=True))

    def loss(choice):
        return sum(losses[kind] * option.noise for kind, option in zip(options, choice, strict=True))

    for room in (332, 400, 550):
        fitting = [each for each in itertools.product(*options.values()) if sum(x.size for x in each) <= room]
        assert tuple(least_loss(options, losses, room).values()) == min(fitting, key=loss)


@pytest.mark.parametrize(
    ("text", "size"), [("4.5GB", 4_500_000_000), ("104 mb", 104_000_000), ("2G", 2 * 10**9), ("1GiB", 2**30), (77, 77)]
)
def test_sizes(text, size):
    assert Options(max_size=text).max_size == size


@pytest.mark.parametrize("text", ["", "big", "-1GB", "0", "4,5GB", "1e9", "nan", "9" * 5000, True])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(OptionError, match=r"such as 4\.5GB"):
        Options(max_size=text)


def test_a_manifest_without_a_choice_is_no_profile(tiny_export):
    with pytest.raises(ProfileError, match="--max-size"):
        load_profile(tiny_export / "gguf2ir.json")
