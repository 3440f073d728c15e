"""The exported encoders give libmtmd's embeddings."""

import functools

import numpy as np
import openvino as ov
import pytest

from gguf2ir.errors import SourceError, UnsupportedModelError
from gguf2ir.lift.image import rules
from gguf2ir.llama.process import LlamaProcess
from gguf2ir.source import open_gguf
from gguf2ir.verification.embeddings import compare_embeddings, embedding_error, exported_embeddings
from gguf2ir.vision.adapter import EMBEDDINGS_FILE
from gguf2ir.vision.encoder import probe_image
from gguf2ir.vision.families import FAMILIES
from gguf2ir.vision.outline import write_outline
from gguf2ir.vision.qwen import MERGER_FILE
from gguf2ir.weights import load_profile
from tests.support.tiny_projectors import FEATURES, HIDDEN, KINDS, PATCH
from tests.vision.encoders import F32, export_encoder

TOLERANCE = 1e-5
ANY_SIZE = [kind for kind, family in FAMILIES.items() if family.adapter != "tiles"]


@pytest.fixture(scope="module")
def llama(tiny_gguf):
    with LlamaProcess([tiny_gguf]) as process:
        yield process


@pytest.fixture
def export(llama, tmp_path):
    return functools.partial(export_encoder, llama, tmp_path)


def noise(rows, columns, side=1):
    return np.random.default_rng(rows).integers(256, size=(rows * side, columns * side, 3), dtype=np.uint8)


def run(exported, name, inputs):
    return ov.Core().compile_model(exported.folder / name, "CPU", F32)(inputs).to_tuple()


def test_every_family_has_a_tiny_projector():
    assert KINDS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind not in ANY_SIZE])
def test_one_size(export, kind):
    exported = export(kind)
    assert exported.error(probe_image(exported.projector)) < TOLERANCE


@pytest.mark.parametrize("kind", ANY_SIZE)
def test_sizes_that_were_not_traced(export, kind):
    """One token, a strip, whole windows, the size of the learned table, and windows that are cut at both edges."""
    exported = export(kind)
    for grid in [(1, 1), (1, 9), (4, 4), (11, 6)]:
        assert exported.error(noise(*grid, exported.projector.token_side)) < TOLERANCE, grid


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3vl_merger", {"deepstack": 1}),
        ("qwen2vl_merger", {"settings": {"attention.head_count": 8}, "file_type": "BF16"}),
        ("gemma3", {"settings": {"projector.scale_factor": 4}, "file_type": "F16"}),
        ("gemma4v", {"settings": {"projector.scale_factor": 2}, "file_type": "Q8_0"}),
        ("mlp", {"settings": {"image_size": 4 * PATCH + 2}}),
        ("mlp", {"settings": {"feature_layer": [1, 2]}, "tensors": {"mm.0.weight": (HIDDEN, 2 * FEATURES)}}),
        ("internvl", {"tensors": {f"v.blk.0.attn_{part}_norm.weight": (FEATURES,) for part in "qk"}}),
    ],
    ids=[
        "deepstack",
        "small heads",
        "wider pooling",
        "quantized",
        "pixels left over",
        "two layers",
        "norms of q and k",
    ],
)
def test_variants(export, kind, options):
    exported = export(kind, **options)
    assert exported.error(probe_image(exported.projector)) < TOLERANCE


def test_columns_beyond_256_at_the_default_precision(export):
    """Where that is bf16, a column that passed through a float would make the error 1e-3."""
    exported = export("qwen2.5vl_merger")
    pixels = noise(2, 300, exported.projector.token_side)
    found = exported_embeddings(exported.folder, exported.encoder.adapter, pixels, "CPU", {})
    assert embedding_error(exported.expected(pixels), found) < 2e-4


def test_libmtmd_traces_an_outline_without_the_matrices_or_the_sound(export, tmp_path):
    sound = {"settings": {"clip.has_audio_encoder": True}, "tensors": {"a.conv1d.weight": (512, 512)}}
    file = export("gemma4v", **sound).projector.file
    write_outline(file, tmp_path / "outline.gguf")
    with open_gguf(tmp_path / "outline.gguf") as outline:
        assert file.tensors.keys() - outline.tensors.keys() == {"a.conv1d.weight"}
        before, after = (
            sum(x.nbytes for name, x in each.tensors.items() if ".blk." in name) for each in (file, outline)
        )
    assert after < before / 10


def test_internvl_takes_several_tiles_at_once(export):
    exported = export("internvl")
    tiles = [probe_image(exported.projector, variant) for variant in range(3)]
    [found] = run(exported, EMBEDDINGS_FILE, [np.stack(list(map(exported.encoder.adapter.normalized, tiles)))])
    assert embedding_error(np.stack(list(map(exported.expected, tiles))), found) < TOLERANCE


def test_each_frame_of_a_video_meets_its_own_kernel(export):
    kernels = np.random.default_rng(0).normal(size=(2, FEATURES, 3, PATCH, PATCH)).astype(np.float32)
    exported = export(
        "qwen2vl_merger", tensors={"v.patch_embd.weight": kernels[0], "v.patch_embd.weight.1": kernels[1]}
    )
    patches = np.random.default_rng(1).normal(size=(4, 3, 2, PATCH, PATCH)).astype(np.float32)
    [found] = run(exported, EMBEDDINGS_FILE, [patches.reshape(4, -1)])
    assert embedding_error(np.einsum("ncfyx,fecyx->ne", patches, kernels), found) < TOLERANCE


@pytest.mark.parametrize(("kind", "name"), [("gemma3", EMBEDDINGS_FILE), ("qwen2.5vl_merger", MERGER_FILE)])
def test_the_cpu_plugin_fuses_attention(export, kind, name):
    """Unfused, it would hold the scores of all heads: a gigabyte for one of Gemma 3's images."""
    runtime = ov.Core().compile_model(export(kind).folder / name, "CPU", F32).get_runtime_model()
    kinds = {node.get_rt_info()["layerType"].astype(str) for node in runtime.get_ops()}
    assert not kinds & {"Softmax", "MatMul"}


def test_an_op_without_a_rule_is_refused_by_name(export, monkeypatch):
    monkeypatch.delitem(rules._RULES, "POOL_2D")
    with pytest.raises(UnsupportedModelError, match=r"op POOL_2D .* of the projector: .*text model still exports"):
        export("gemma3")


def test_a_missing_tensor_is_named(export):
    with pytest.raises(SourceError, match=r"cannot load the projector .*v\.blk\.1\.attn_out\.weight"):
        export("gemma3", tensors={"v.blk.1.attn_out.weight": None})


@pytest.mark.parametrize(
    ("profile", "layout"),
    [("cpu", "f16"), ("cpu-fast", "i8"), ("gpu", "f16"), ("gpu-int8", "i8"), ("npu", "f16"), ("npu-cw", "f16")],
)
def test_profiles_keep_at_least_8_bits(export, profile, layout):
    tensors = export("idefics3", profile, file_type="F16").encoder.plan().tensors
    assert {(each.roles, each.layout[: len(layout)]) for each in tensors} == {(("encoder",), layout)}


def test_only_a_rule_that_names_the_encoder_rounds_it(export, tmp_path):
    for roles, is_exact in (("", True), ('roles = ["encoder"]', False)):
        profile = tmp_path / "profile.toml"
        profile.write_text(f'version = 1\ndevice = "CPU"\n[[rule]]\n{roles}\nformat = "int4"\ngroup_size = 32\n')
        assert export("idefics3", profile).encoder.plan().exact is is_exact


def test_another_profile_keeps_the_scaling_for_f16(export):
    """--max-size lowers the encoder again."""
    exported = export("qwen2.5vl_merger", "gpu", tensors={"v.blk.1.ffn_up.bias": np.full(HIDDEN, 5e4, "f4")})
    again = exported.encoder.for_profile(exported.projector, load_profile("gpu-int8"))
    assert again.files.divisors == exported.encoder.files.divisors != {}


def check(exported):
    return compare_embeddings(exported.folder, exported.projector, exported.llama, exported.encoder.plan().records())


def test_the_check_sees_through_rounding(export):
    exported = export("qwen3vl_merger", "cpu-fast")
    assert exported.error(probe_image(exported.projector)) > TOLERANCE
    assert check(exported).problem is None


def test_the_check_finds_a_wrong_op(export):
    exported = export("gemma3", "cpu-fast")
    xml = exported.folder / EMBEDDINGS_FILE
    xml.write_bytes(xml.read_bytes().replace(b'normalize_variance="true"', b'normalize_variance="false"', 1))
    assert "image embeddings differ" in check(exported).problem


def test_the_check_finds_wrong_weights(export, llama, tmp_path):
    exported, other = (
        export("gemma3", "cpu-fast"),
        export_encoder(llama, tmp_path / "other", "gemma3", "cpu-fast", seed=1),
    )
    exported.folder = other.folder
    assert "v.blk.0" in check(exported).problem
