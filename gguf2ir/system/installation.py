"""What is installed: the built-in profiles, and the libraries that an export is made with."""

import re
from importlib import metadata
from pathlib import Path

from gguf2ir.errors import InstallationError
from gguf2ir.version import __version__

_OPENVINO_PACKAGES = ("openvino", "openvino-genai", "openvino-tokenizers")
OLDEST_GENAI = "2026.3"  # Older releases give the same tokens, or raise.
_PACKAGE = Path(__file__).parents[1]
# A wheel has the profiles inside the package, a checkout beside it.
PROFILE_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def profile_names() -> list[str]:
    return sorted(path.stem for path in PROFILE_FOLDER.glob("*.toml"))


def library_versions() -> dict[str, str]:
    return {"gguf2ir": __version__} | {name: _version(name) for name in (*_OPENVINO_PACKAGES, "llama-cpp-python")}


def check_installation() -> None:
    """The OpenVINO packages link to each other's binaries: a mixture fails to load, or crashes."""
    versions = library_versions()
    releases = {name: ".".join(re.findall(r"\d+", versions[name])[:3]) for name in _OPENVINO_PACKAGES}
    if len(set(releases.values())) > 1:
        installed = ", ".join(f"{name} {versions[name]}" for name in _OPENVINO_PACKAGES)
        wanted = " ".join(f'"{name}=={releases["openvino-genai"]}.*"' for name in _OPENVINO_PACKAGES)
        raise InstallationError(
            f"The OpenVINO packages are of different releases ({installed}); run `pip install {wanted}`."
        )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InstallationError(f"{package} is not installed; reinstall gguf2ir with its dependencies.") from None
