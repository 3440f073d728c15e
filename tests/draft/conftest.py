from contextlib import nullcontext

import pytest

from gguf2ir.system import worker


@pytest.fixture(scope="module", autouse=True)
def _without_workers():
    """OpenVINO runs in this process, as starting its own would take most of these tests' time."""

    def started(function, *args, **kwargs):
        return nullcontext(lambda meanwhile=None: function(*args, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "started", started)
        yield
