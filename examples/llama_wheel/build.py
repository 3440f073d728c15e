"""Compiles llama.cpp's libraries and packs them with llama-cpp-python's bindings, using tools from PyPI."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from examples.llama_wheel import source

# For each kind of portable wheel: zig's target, CMake's name for the system, and the wheel's tag.
PORTABLE = {
    "linux": ("x86_64-linux-gnu.2.28", "Linux", "manylinux_2_28_x86_64"),
    "windows": ("x86_64-windows-gnu", "Windows", "win_amd64"),
}
# Intel's processors have had these since Haswell, apart from older Atoms, Celerons and Pentiums.
_PORTABLE_INSTRUCTIONS = ("SSE42", "AVX", "AVX2", "BMI2", "F16C", "FMA")
_TOOLS = ("cmake>=4,<5", "ninja>=1.11,<2", "wheel>=0.45,<1")
_ZIG = "ziglang==0.17.1"  # Its flags change from one release to the next.
_HERE = Path(__file__).resolve().parent


def build_wheel(python: Path, scratch: Path, portable: str | None = None) -> Path:
    """A wheel in `scratch`, for this processor unless `portable` names a system. `python` must have pip."""
    started, with_zig = time.monotonic(), bool(portable) or not has_compiler()
    tools, sources, build = scratch / "tools", scratch / "source", scratch / "build"

    print(f"Downloading llama.cpp's source, CMake, Ninja{' and the zig compiler' * with_zig}.", flush=True)
    source.unpack(source.download(python), sources)
    packages = [*_TOOLS, _ZIG] if with_zig else _TOOLS
    _run(python, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", "--target", tools, *packages)

    print("Compiling llama.cpp. This takes a few minutes.", flush=True)
    cmake = _program(tools / "cmake/data/bin/cmake")
    options = (f"-D{name}={value}" for name, value in _settings(tools, sources, with_zig, portable).items())
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch / "zig"))
    # zig takes minutes to compile its C and C++ libraries for each way of linking, so CMake's trials must not link.
    trials = dict.fromkeys(("CFLAGS", "CXXFLAGS"), "-c") if with_zig else {}
    _run(cmake, "-S", _HERE, "-B", build, "-G", "Ninja", *options, variables=caches | trials, quiet=True)
    _run(cmake, "--build", build, "--target", "mtmd", variables=caches)  # mtmd needs all the others.

    tag = PORTABLE[portable][2] if portable else sysconfig.get_platform().replace("-", "_").replace(".", "_")
    _lay_out(sources, build / "bin", tag, scratch / "wheel")
    with_tools = {"PYTHONPATH": str(tools)}
    _run(python, "-m", "wheel", "pack", scratch / "wheel", "--dest-dir", scratch, variables=with_tools, quiet=True)
    print(f"Built llama-cpp-python in {time.monotonic() - started:.0f} s.", flush=True)
    return next(scratch.glob("*.whl"))


def has_compiler() -> bool:
    """Whether there is a GCC or Clang that works. Windows always gets zig: MSVC runs only in its own shell."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if os.name == "nt" or not compiler:
        return False
    trial = [compiler, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    return subprocess.run(trial, input=b"#include <filesystem>", capture_output=True, check=False).returncode == 0


def _settings(tools: Path, sources: Path, with_zig: bool, portable: str | None) -> dict[str, str]:
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": _program(tools / "bin/ninja"),
        "LLAMA_SOURCE": (sources / source.LLAMA_CPP).as_posix(),
        "GGML_NATIVE": "OFF" if portable else "ON",
    }
    if portable:
        settings |= {"CMAKE_SYSTEM_NAME": PORTABLE[portable][1], "CMAKE_SYSTEM_PROCESSOR": "x86_64"}
        settings |= {f"GGML_{name}": "ON" for name in _PORTABLE_INSTRUCTIONS}
    if with_zig:
        zig, target = _program(tools / "ziglang/zig"), PORTABLE[portable][0] if portable else _own_target()
        for language, command in (("C", "cc"), ("CXX", "c++"), ("ASM", "cc")):
            settings[f"CMAKE_{language}_COMPILER"] = f"{zig};{command};--target={target}"
            settings[f"CMAKE_{language}_FLAGS"] = ""
            settings[f"CMAKE_{language}_FLAGS_RELEASE"] = "-O2 -DNDEBUG -g0 -fomit-frame-pointer"
        settings |= {
            "CMAKE_AR": zig,
            "CMAKE_RC_COMPILER": zig,  # llama.cpp asks for one, and uses it only for its programs.
            "CMAKE_SHARED_LINKER_FLAGS": "-s",
            "CMAKE_TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
            "CMAKE_USER_MAKE_RULES_OVERRIDE": (_HERE / "zig.cmake").as_posix(),
            "GGML_OPENMP": "OFF",  # zig has no OpenMP library; ggml has a thread pool of its own.
            "LEVEL_PREFIX": "-Xclang",
        }
    return settings


def _own_target() -> str:
    """With a named target, zig uses its own headers, which a machine without a compiler needs."""
    targets = {"win32": PORTABLE["windows"][0], "linux": f"{platform.machine()}-linux-gnu.2.28"}
    return targets.get(sys.platform, "native")


def _lay_out(sources: Path, libraries: Path, tag: str, folder: Path) -> None:
    """The files of the wheel."""
    shutil.copytree(sources / "llama_cpp", folder / "llama_cpp")
    shutil.copytree(libraries, folder / "llama_cpp/lib")
    record = folder / f"llama_cpp_python-{source.VERSION}.dist-info"
    for licence in sources.rglob("LICENSE*"):
        (copy := record / "licenses" / licence.relative_to(sources)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(licence, copy)
    shutil.copy(sources / "PKG-INFO", record / "METADATA")
    description = f"Wheel-Version: 1.0\nGenerator: gguf2ir\nRoot-Is-Purelib: false\nTag: py3-none-{tag}\n"
    (record / "WHEEL").write_text(description, encoding="utf-8")


def _program(path: Path) -> str:
    return path.as_posix() + ".exe" * (os.name == "nt")


def _run(*command: str | Path, variables: dict[str, str] | None = None, quiet: bool = False) -> None:
    """A quiet command's output is shown only if it fails."""
    done = subprocess.run(command, env=os.environ | (variables or {}), capture_output=quiet, check=False)
    if done.returncode:
        sys.stderr.buffer.write(done.stdout + done.stderr if quiet else b"")
        sys.exit("llama-cpp-python could not be built, for the reason above. See docs/troubleshooting.md.")
