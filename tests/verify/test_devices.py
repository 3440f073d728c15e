"""The static rules of each device, and runs on a device that is present."""

import shutil

import numpy as np
import openvino.opset13 as opset
import pytest

import gguf2ir
from gguf2ir.folder.manifest import MANIFEST_NAME, read_manifest, write_json
from gguf2ir.runtime.export import Export
from gguf2ir.verification import backends, rules
from gguf2ir.verification.backends import Backend
from tests.support.tiny_models import write_tiny_model
from tests.verify.faults import edit_model


def broken(folder, device):
    export = Export.open(folder)
    return {(each["rule"], each["is_fatal"]) for each in rules.check_model(export, device)}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Exports of a Q4_K model with experts, by device."""
    root = tmp_path_factory.mktemp("mixture")
    source = write_tiny_model(root / "tiny.gguf", "qwen3moe", "Q4_K_M")
    return {
        x: gguf2ir.export(source, root / x, device=x, quality="fast", verify=False).output
        for x in ("CPU", "GPU", "NPU")
    }


def test_each_profile_keeps_its_devices_rules_and_not_the_others(mixture):
    assert [broken(folder, device) for device, folder in mixture.items()] == [set()] * 3
    assert broken(mixture["CPU"], "GPU.1") == {("zero points", True)}
    assert broken(mixture["GPU"], "NPU") == {
        ("backend", True),
        ("layouts", True),
        ("layouts", False),
        ("zero points", False),
    }


def rename_an_input(model):
    model.input("position_ids").get_tensor().set_names({"positions"})


def rename_a_state(model):
    variable = model.get_variables()[0]
    info = variable.get_info()
    info.variable_id = "cache"
    variable.update(info)


def before_the_result(make):
    def change(model):
        port = model.results[0].input(0)
        port.replace_source_output(make(port.get_source_output()).output(0))
        model.output(0).get_tensor().set_names({"logits"})

    return change


@pytest.mark.parametrize(
    ("change", "device", "rule"),
    [
        (rename_an_input, "CPU", ("ports", True)),
        (rename_a_state, "NPU", ("state names", True)),
        (before_the_result(lambda x: opset.multiply(x, np.float32(2))), "CPU", ("head", False)),
        (before_the_result(lambda x: opset.add(x, opset.reduce_mean(x, [0, 1]))), "GPU", ("operand ranks", True)),
    ],
)
def test_an_edited_graph(mixture, tmp_path, change, device, rule):
    folder = shutil.copytree(mixture[device], tmp_path / "copy")
    edit_model(folder, change)
    assert broken(folder, device) == {rule}


@pytest.mark.parametrize(("peak", "expected"), [(30_000, []), (40_000, [False]), (70_000, [True])])
def test_the_range_of_f16(peak, expected):
    assert [each["is_fatal"] for each in rules.overflows({"l_out-3": peak, "l_out-2": 1}, "NPU")] == expected
    assert rules.overflows({"l_out-3": peak}, "CPU") == []


@pytest.mark.usefixtures("in_process")
def test_a_broken_rule_fails_unless_the_device_itself_runs_the_model_rightly(mixture, monkeypatch):
    def verify():
        return gguf2ir.verify(mixture["CPU"].with_name("tiny.gguf"), mixture["CPU"], device="GPU.7", tokens=128)

    [problem] = verify().problems
    assert problem.startswith("The GPU needs integer zero points")
    assert problem.endswith("export with --device GPU.")

    # The CPU plays the GPU.
    monkeypatch.setattr(backends, "available_devices", lambda: ["CPU", "GPU.0", "GPU.7"])
    monkeypatch.setattr(Backend, "plugin", "CPU")
    result = verify()
    assert result.passed
    assert problem in result.notices
    stateful, paged = (run for run in result.runs if run["device"] == "GPU.7")
    assert stateful["against_cpu"]["kl_divergence"] < 0.01
    assert paged["continuation"]["same_tokens"] > 12


@pytest.mark.usefixtures("in_process")
def test_verify_gives_the_npu_pipeline_the_properties_that_the_export_needs(tiny_gguf, tmp_path, monkeypatch):
    """With attention that does not repeat left for the pipeline to recognise, chunks go wrong without the hint."""
    monkeypatch.setattr("gguf2ir.lower.npu.parts.REPEATS", 1)
    folder = gguf2ir.export(tiny_gguf, tmp_path, device="NPU", quality="fast", verify=False).output
    manifest = read_manifest(folder)

    def passes(**properties):
        manifest["backends"]["npu"]["properties"] = {"NPUW_LLM_PREFILL_CHUNK_SIZE": 16, **properties}
        write_json(folder / MANIFEST_NAME, manifest)
        return gguf2ir.verify(tiny_gguf, folder, device="NPU.7", tokens=160).runs[-1]["passed"]

    assert passes(NPUW_LLM_PREFILL_ATTENTION_HINT="STATIC")
    assert not passes()
