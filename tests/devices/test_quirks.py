"""The quirks whose symptoms show in seconds. `python -m tests.devices.quirks` tries them all."""

import pytest

from gguf2ir.verification.backends import HAS_NPU_PLUGIN
from gguf2ir.weights import Quirk
from tests.devices.gpu_plugin import why_unavailable
from tests.devices.quirks import CASES, WITHOUT_A_CASE


def test_each_quirk_has_a_case():
    assert set(Quirk) - set(CASES) == WITHOUT_A_CASE


@pytest.mark.filterwarnings("ignore:.*one layout for all matrices")
@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("GPU_FORGETS_ONE_ROW_PRODUCT", "wrong"),
        ("GPU_MISCOMPUTES_HIGH_RANKS", "wrong"),
        ("GPU_FUSES_ANY_NORM_WEIGHT", "wrong"),
        ("GPU_NEEDS_ONE_EXPERT_LAYOUT", "MOECompressed"),
        ("GPU_FAILS_ON_SIZE_FROM_STATE", "Variable type: f16"),
        ("GPU_FAILS_ON_STATEFUL_SINKS", "Number of inputs is incorrect"),
        ("CPU_KEEPS_LONE_CACHE", "mismatch"),
        ("NPU_UNPACKS_INT4_BY_64", "% 64 == 0"),
        ("NPU_MERGES_EQUAL_TRANSPOSES", "inconsistent"),
        ("NPU_CUTS_SHALLOW_MODELS", "undeclared parameters"),
    ],
)
def test_the_symptom_shows_only_without_the_workaround(name, symptom):
    if name.startswith("GPU") and (reason := why_unavailable()):
        pytest.skip(f"OpenVINO's GPU plugin cannot run here: {reason}")
    if name.startswith("NPU") and not HAS_NPU_PLUGIN:
        pytest.skip("OpenVINO has no NPU plugin here")
    assert symptom in CASES[Quirk[name]].symptom(Quirk[name])
