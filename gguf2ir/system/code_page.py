"""How C and C++ libraries read the bytes of a path."""

import locale
import sys


def use_utf8_in_libraries() -> None:
    """For gguf2ir's own processes only, as it holds for the whole process.

    On Windows they go by the code page, and OpenVINO then cannot load the NPU's compiler from a folder beyond ASCII.
    """
    if sys.platform == "win32":
        locale.setlocale(locale.LC_CTYPE, ".UTF-8")
