"""Two wide embedding tables, of which the NPU pipeline can look only one up on the host."""

import gguf2ir
from tests.support.wide_models import write_two_wide_tables


def test_the_model_passes_its_checks_and_needs_no_properties(tmp_path):
    source = write_two_wide_tables(tmp_path / "model.gguf")
    backend = gguf2ir.export(source, tmp_path / "out", device="NPU", quality="fast").backends["npu"]
    assert (backend["supported"], backend["properties"]) == (True, {})
