"""When llama.cpp's process stops, the model is blamed only if it may be at fault."""

import os
import signal

import pytest

from gguf2ir.errors import Gguf2irError, InstallationError, SourceError
from gguf2ir.llama.process import LlamaProcess, cause_of_death
from gguf2ir.system.child import ChildDiedError


def die_of(session, name):
    signal.raise_signal(getattr(signal, name))


def fail_as_ctypes_does_on_windows(session):
    error = OSError("Windows Error 0xc000001d")
    error.winerror = -1073741795
    raise error


@pytest.mark.skipif(os.name == "nt", reason="Windows has exit statuses in place of these signals")
@pytest.mark.parametrize(
    ("name", "kind", "advice"),
    [
        ("SIGILL", InstallationError, "compiled for another"),
        ("SIGKILL", Gguf2irError, "lack of memory"),
        ("SIGABRT", SourceError, "download or convert it again"),
    ],
)
def test_each_signal_gets_its_own_cause(tiny_gguf, name, kind, advice):
    with LlamaProcess([tiny_gguf]) as llama, pytest.raises(kind, match=advice) as raised:
        llama.call(die_of, name)
    assert raised.type is kind


def test_an_illegal_instruction_on_windows_is_blamed_on_the_build(tiny_gguf):
    assert isinstance(cause_of_death(ChildDiedError(3221225501, "chatter")), InstallationError)
    with LlamaProcess([tiny_gguf]) as llama, pytest.raises(InstallationError, match="compiled for another"):
        llama.call(fail_as_ctypes_does_on_windows)
