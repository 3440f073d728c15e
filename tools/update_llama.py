"""Move gguf2ir to another release of llama-cpp-python: report what llama.cpp changed, pin it, build it and test it."""

import argparse
import hashlib
import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

from examples.llama_wheel import source
from tools.environment import ROOT, run

_GGML, _VOCABULARY = r"ggml/include/ggml\.h", r"src/llama-vocab\.cpp"
# For each subject: the files that name its members, how, and where gguf2ir has to follow.
SUBJECTS = {
    "ops": (_GGML, r"(?m)^ +GGML_(?:UNARY_|GLU_)?OP_(\w+)[, ]", "gguf2ir/lift/rules"),
    "tensor types": (_GGML, r"(?m)^ +GGML_TYPE_(\w+) +=", "gguf2ir/weights/blocks.py and configs"),
    "pre-tokenizers": (_VOCABULARY, r'tokenizer_pre == "(.+?)"', "gguf2ir/tokenizer/pretokenizers.py"),
    "tokenizer models": (_VOCABULARY, r'tokenizer_model == "(.+?)"', "gguf2ir/tokenizer/vocabulary.py"),
    "architectures": (r"src/llama-arch\.cpp", r'\{ LLM_ARCH_\w+, +"(.+?)"', "try `gguf2ir inspect` on each"),
    "projector types": (r"tools/mtmd/.*\.(h|cpp)", r'\{ PROJECTOR_TYPE_\w+, +"(.+?)"', "gguf2ir/vision/families.py"),
}
_TENSOR = re.compile(r"(?s)struct ggml_tensor \{.*?\};")
_PINNED_IN = ("pyproject.toml", "examples/llama_wheel/source.py", "README.md", "docs/install.md")


def report(old: bytes, new: bytes) -> list[str]:
    """What differs between two source archives."""
    lines, both = [], [_sources(old), _sources(new)]
    for subject, (files, pattern, place) in SUBJECTS.items():
        before, after = (set(re.findall(pattern, _text(each, files))) for each in both)
        if not after:
            lines.append(f"Cannot find the {subject} in this release; update SUBJECTS in {Path(__file__).name}.")
        elif before == after:
            lines.append(f"The {subject} are the same.")
        for change, names in (("New", after - before), ("Removed", before - after)) if after else ():
            lines += [f"{change} {subject} ({place}): {', '.join(sorted(names))}"] if names else []
    fields = [re.sub(r"//.*|\s", "", "".join(_TENSOR.findall(_text(each, _GGML)))) for each in both]
    return lines + ["struct ggml_tensor has changed (gguf2ir/ggml/abi.py)."] * (fields[0] != fields[1])


def pin(root: Path, version: str, archive: bytes) -> None:
    for path in (root / name for name in _PINNED_IN):
        text = path.read_text(encoding="utf-8").replace(source.VERSION, version)
        path.write_text(text.replace(source.SHA256, hashlib.sha256(archive).hexdigest()), "utf-8", newline="\n")


def newest_version() -> str:
    command = [sys.executable, "-m", "pip", "index", "versions", "llama-cpp-python"]
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    if not (found := re.search(r"\((.+?)\)", listed.stdout)):
        sys.exit(f"pip lists no release of llama-cpp-python ({listed.stderr.strip()}); name one.")
    return found[1]


def _sources(archive: bytes) -> dict[str, str]:
    wanted, found = "|".join(files for files, _, _ in SUBJECTS.values()), {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            name = member.name.partition(f"/{source.LLAMA_CPP}/")[2]
            if re.fullmatch(wanted, name) and (content := members.extractfile(member)):
                found[name] = content.read().decode()
    return found


def _text(sources: dict[str, str], files: str) -> str:
    return "\n".join(text for name, text in sources.items() if re.fullmatch(files, name))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.update_llama", description=__doc__)
    parser.add_argument("version", nargs="?", help="default: the newest that pip lists")
    parser.add_argument("--report-only", action="store_true", help="change nothing")
    arguments = parser.parse_args()
    if (version := arguments.version or newest_version()) == source.VERSION:
        print(f"llama-cpp-python {version} is pinned already.")
        return
    old, new = (source.download(Path(sys.executable), each) for each in (source.VERSION, version))
    print(f"From {source.VERSION} to {version}:", *report(old, new), sep="\n", flush=True)
    if not arguments.report_only:
        pin(ROOT, version, new)
        run(sys.executable, "-m", "tests")


if __name__ == "__main__":
    main()
