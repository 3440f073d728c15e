import functools

import pytest

from tests.lower.harness import make_pair


@pytest.fixture(scope="package")
def pair(tmp_path_factory):
    """`pair("llama")` or `pair("llama", "Q4_0")`, made once."""
    return functools.cache(lambda kind, file_type="F32": make_pair(tmp_path_factory.mktemp(kind), kind, file_type))
