"""An EAGLE-3 head in Intel's NPU compiler, as GenAI changes it."""

import pytest

import gguf2ir
from tests.devices.npu_compiler import why_absent, windows_python
from tests.draft.heads import write_head, write_model

pytestmark = pytest.mark.skipif(bool(why_absent()), reason=str(why_absent()))

_LOAD = """
import sys, openvino_genai as genai
from gguf2ir.npu.properties import ON_THE_CPU, for_absent_npu
from gguf2ir.system.code_page import use_utf8_in_libraries
use_utf8_in_libraries()
head = genai.draft_model(sys.argv[1] + "/draft", "NPU", LOG_LEVEL="LOG_INFO", **for_absent_npu("4000"))
genai.LLMPipeline(sys.argv[1], "NPU", draft_model=head, **ON_THE_CPU)
"""


def test_an_eagle3_head_compiles(tmp_path):
    model, head = write_model(tmp_path / "model.gguf"), write_head(tmp_path / "head.gguf")
    done = windows_python(
        "-c", _LOAD, gguf2ir.export(model, tmp_path / "out", device="NPU", draft=head, verify=False).output
    )
    assert done.stdout.count("Estimated inference latency") == 3  # a step, the prompt and the output matrix
    assert not done.returncode or "No available devices" in done.stderr  # Only running it needs an NPU.
