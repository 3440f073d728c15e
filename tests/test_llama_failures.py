"""When llama.cpp's process stops, the model is blamed only if it may be at fault."""

import ctypes
import os
import signal
import sys

import pytest

from gguf2ir.errors import Gguf2irError, InstallationError, SourceError
from gguf2ir.llama.process import LlamaProcess, cause_of_death
from gguf2ir.system.child import ChildDiedError


def die_of(session, name):
    signal.raise_signal(getattr(signal, name))


def fail_as_ctypes_does_on_windows(session, status=0xC000001D):
    """It gives the status as a signed number, or for the usual crashes only words."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.RaiseException(ctypes.c_uint(status), 0, 0, None)
    if status == 0xC00000FD:
        raise OSError("exception: stack overflow")
    error = OSError(f"Windows Error {status:#x}")
    error.winerror = ctypes.c_int32(status).value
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


@pytest.mark.parametrize(("status", "cause"), [(0xC00000FD, "stack overflow"), (0xE06D7363, "exception 0xe06d7363")])
def test_a_crash_or_an_exception_of_cpp_on_windows_is_blamed_on_the_model(tiny_gguf, status, cause):
    with LlamaProcess([tiny_gguf]) as llama, pytest.raises(SourceError, match=rf"stopped on this model \({cause}\)"):
        llama.call(fail_as_ctypes_does_on_windows, status)
