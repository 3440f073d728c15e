"""Each kind of fault, in each profile, must fail on each backend, at limits that a right export stays just within.

One profile is tried for each fault. With GGUF2IR_ALL_FAULTS=1 all are, which takes minutes.
"""

import os

import pytest

import gguf2ir
from gguf2ir.verification import runners
from tests.support.tiny_models import write_tiny_model
from tests.verify import faults

pytestmark = pytest.mark.usefixtures("in_process")
PROFILES = ["cpu", "gpu", "npu", "gpu-int8", "cpu-fast", "npu-cw", "npu-fp16"]
FAULTS = {  # the model, and a change to its graph or to the written IR
    "norm": ("llama", faults.wrong_norm, None),
    "window": ("gemma3", faults.window_off_by_one, None),
    "base": ("llama", faults.wrong_base, None),
    "experts": ("gpt-oss", faults.swapped_experts, None),
    "state": ("granitehybrid", None, faults.reset_states_after_each_call),
}
EVERYTHING = bool(os.environ.get("GGUF2IR_ALL_FAULTS"))
CASES = [(x, y) for x in FAULTS for y in PROFILES] if EVERYTHING else list(zip(FAULTS, PROFILES, strict=False))
KINDS = dict.fromkeys((FAULTS[name][0], profile) for name, profile in CASES)


def exported(source, profile, **options):
    return gguf2ir.export(
        source, source.with_name("out"), profile=profile, **{"verify": False, "quality": "fast"} | options
    ).output


def verified(place, kind, profile, edit=None):
    repeat = 3 if "npu" in profile and kind in ("gemma3", "granitehybrid") else 1  # for the NPU pipeline's cut
    source = write_tiny_model(place / "tiny.gguf", kind, "Q4_K_M", repeat=repeat)
    folder = exported(source, profile)
    if edit:
        faults.edit_model(folder, edit)
    return gguf2ir.verify(source, folder, device="NPU.7" if "npu" in profile else "CPU", tokens=128)


def excess(run):
    return max(each["error"] / each["limit"] for each in (run, run["same_weights"]) if each)


@pytest.mark.parametrize(("name", "profile"), CASES)
def test_a_fault_fails_on_each_backend(tmp_path, monkeypatch, name, profile):
    kind, fault, edit = FAULTS[name]
    if fault:
        faults.plant(monkeypatch, fault)
    runs = verified(tmp_path, kind, profile, edit).runs
    assert len(runs) > 1
    assert [run["label"] for run in runs if run["passed"] or excess(run) <= 1] == []


@pytest.mark.parametrize(("kind", "profile"), KINDS)
def test_a_right_export_passes_within_a_narrow_limit(tmp_path, kind, profile):
    result = verified(tmp_path, kind, profile)
    assert result.problems == []
    assert all((run["same_weights"] or run)["limit"] < 0.1 for run in result.runs)


def test_a_fault_that_shows_only_at_the_devices_own_precision(tiny_gguf, tiny_export, monkeypatch):
    """It is as large as a wrongly fused norm made that of Mamba 2 on the GPU."""
    outputs = runners.outputs

    def faulty(export, backend, passages):
        return [logits * (1 if backend.is_f32 else 1.16) for logits in outputs(export, backend, passages)]

    monkeypatch.setattr(runners, "outputs", faulty)
    assert [run["passed"] for run in gguf2ir.verify(tiny_gguf, tiny_export, tokens=128).runs] == [True, True, False]


def test_a_state_that_is_not_reset_although_the_first_passage_may_speak_for_all(tmp_path, monkeypatch):
    step = runners.step

    def stale_step(request, tokens, past):
        request.reset_state = lambda: [x.reset() for x in request.query_state() if x.name.startswith("past_key")]
        return step(request, tokens, past)

    monkeypatch.setattr(runners, "step", stale_step)
    with pytest.raises(gguf2ir.VerificationError, match="above the tolerance"):
        exported(write_tiny_model(tmp_path / "tiny.gguf", "minimax-01"), "cpu", verify=True)


def test_wrong_single_steps_although_the_worst_tokens_of_a_mixture_do_not_count(tmp_path, monkeypatch):
    step = runners.step
    monkeypatch.setattr(runners, "step", lambda request, tokens, past: step(request, tokens - (len(tokens) == 1), past))
    with pytest.raises(gguf2ir.VerificationError, match="for single tokens"):
        exported(write_tiny_model(tmp_path / "tiny.gguf", "qwen3moe"), "cpu", verify=True)


@pytest.mark.parametrize("profile", ["cpu", "npu"])
def test_experts_that_are_stored_in_another_order(tmp_path, profile):
    source = write_tiny_model(tmp_path / "tiny.gguf", "qwen3moe", "Q8_0")
    faults.swap_stored_experts(folder := exported(source, profile), "blk.1.ffn_down_exps.weight")
    problems = gguf2ir.verify(source, folder, device="CPU", tokens=64).problems
    assert "The export fails, as its weights for blk.1.ffn_down_exps.weight are not the source's." in problems
