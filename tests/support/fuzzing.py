"""Fuzzing of the parsers: a quick run, or as many cases as GGUF2IR_FUZZ says."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

fuzzed = settings(max_examples=int(os.environ.get("GGUF2IR_FUZZ", "100")), suppress_health_check=list(HealthCheck))
_EDGES = [b"\0" * 4, b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\1\0\0\0", b"\xff\xff\x7f\x7f", b"\xff" * 8]


@st.composite
def damaged(draw, data):
    """`data` with a few places overwritten, and perhaps cut short."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start, patch = draw(st.integers(0, len(data) - 1)), draw(st.sampled_from(_EDGES) | st.binary(max_size=4))
        data[start : start + len(patch)] = patch
    return bytes(data[: draw(st.none() | st.none() | st.integers(0, len(data)))])
