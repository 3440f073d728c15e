"""cpu-fast calibrates where it rounds to int4, and only there."""

import pytest

import gguf2ir
from tests.support.tiny_models import write_tiny_model


@pytest.mark.parametrize(("file_type", "quality"), [("Q4_1", "good"), ("Q4_0", "fast")])
def test_only_a_second_rounding_to_int4_is_calibrated_unasked(tmp_path, file_type, quality):
    source = write_tiny_model(tmp_path / "model.gguf", file_type=file_type)
    assert gguf2ir.export(source, tmp_path / "out", profile="cpu-fast", verify=quality == "good").quality == quality
