"""Fixtures and settings that all tests share."""

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sample():
    """`sample("Q4_0")` is the path of SmolLM2-135M-Instruct in that file type. It is downloaded on first use."""
    from examples.sample_model import sample_gguf

    return sample_gguf
