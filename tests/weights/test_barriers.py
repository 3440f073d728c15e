"""An export does not load on an NPU where it could be wrong. tests/devices/test_gpu_barriers.py has the GPU."""

import openvino as ov
import pytest

import gguf2ir
from gguf2ir.verification.backends import HAS_NPU_PLUGIN
from tests.lower.harness import layer_types, make_pair
from tests.support.tiny_encoders import EMBEDDERS, write_tiny_encoder
from tools.npu_compiler import why_absent, windows_python

_COMPILE_STATIC = """
import sys, openvino as ov
core = ov.Core()
for path in sys.argv[1:]:
    model = core.read_model(path)
    model.reshape({port.any_name: [1, 16] for port in model.inputs})
    try:
        core.compile_model(model, "NPU", {"NPU_PLATFORM": "4000", "NPU_COMPILER_TYPE": "PLUGIN"})
        print("compiled")
    except RuntimeError as error:
        print(str(error).strip().splitlines()[-1])
"""


@pytest.mark.skipif(not HAS_NPU_PLUGIN, reason="OpenVINO has no NPU plugin here")
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_the_npu_pipeline_names_the_device_of_another_export(tmp_path, device):
    with pytest.raises(RuntimeError, match=f"exported for the {device}; export with --device NPU"):
        make_pair(tmp_path, "lfm2", device=device).pipeline("npu")


@pytest.mark.skipif(bool(why_absent()), reason=str(why_absent()))
def test_the_npus_compiler_takes_an_embedder_only_if_it_is_scaled_for_f16(tmp_path):
    source = write_tiny_encoder(tmp_path / "model.gguf", EMBEDDERS["nomic-bert"])
    paths = [tmp_path / f"{device}.xml" for device in ("CPU", "NPU")]
    for path in paths:
        ov.save_model(gguf2ir.convert(source, device=path.stem, quality="fast"), path, compress_to_fp16=False)
    assert windows_python("-c", _COMPILE_STATIC, *paths).stdout.splitlines() == [
        "Only support constant axis",
        "compiled",
    ]


def test_the_barriers_cost_the_cpu_one_product_with_the_ids(tmp_path, monkeypatch):
    barred = layer_types(make_pair(tmp_path, "llama").compiled())
    monkeypatch.setattr("gguf2ir.weights.store.bar_other_devices", lambda *_, **__: None)
    (tmp_path / "plain").mkdir()
    plain = layer_types(make_pair(tmp_path / "plain", "llama").compiled())
    assert not plain - barred
    at_loading = {"Const", "Inverse", "Reshape", "Convert", "ScatterUpdate"}
    assert {kind: count for kind, count in (barred - plain).items() if kind not in at_loading} == {"Eltwise": 1}
