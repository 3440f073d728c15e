"""Older releases of OpenVINO and GenAI, each in a folder of its own in the user's cache."""

import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

INSTALLED = "installed"
OLDER = ("2026.3", "2026.2", "2026.1", "2025.4")
_PACKAGES = ("openvino", "openvino-genai", "openvino-tokenizers")


def search_path(release: str) -> str:
    """What to put on PYTHONPATH. The release is installed on first use."""
    if release == INSTALLED:
        return ""
    folder = platformdirs.user_cache_path("gguf2ir-releases", appauthor=False) / sys.implementation.cache_tag / release
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target, wanted = Path(scratch, release), [f"{name}=={release}.*" for name in _PACKAGES]
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", target, *wanted], check=True)
            target.rename(folder)
    return str(folder)
