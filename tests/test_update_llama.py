"""The command that moves to another llama.cpp."""

import hashlib
import io
import shutil
import tarfile

from examples.llama_wheel import source
from tools import update_llama
from tools.environment import ROOT

OLD = {
    "ggml/include/ggml.h": "    GGML_OP_ADD,\n    GGML_TYPE_F32 = 0,\nstruct ggml_tensor { int type; // old\n};\n",
    "src/llama-vocab.cpp": 'tokenizer_model == "gpt2"; tokenizer_pre == "qwen2" || tokenizer_pre == "gone"',
    "src/llama-arch.cpp": '{ LLM_ARCH_LLAMA,  "llama" },',
    "tools/mtmd/names.h": '{ PROJECTOR_TYPE_MLP, "mlp" },',
}


def archive(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as members:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"release/{source.LLAMA_CPP}/{name}")
            entry.size = len(text)
            members.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


def test_the_report_names_each_change_and_what_it_could_not_read():
    header = OLD["ggml/include/ggml.h"].replace("int type;", "int type, flags;")
    new = OLD | {
        "ggml/include/ggml.h": header + "    GGML_UNARY_OP_MISH,\n    GGML_TYPE_Q7 = 7,\n    // GGML_TYPE_Q4_2 = 4,\n",
        "src/llama-vocab.cpp": OLD["src/llama-vocab.cpp"].replace("gone", "fresh"),
        "tools/mtmd/names.h": "",
    }
    assert [
        line.split(" (")[0] + line.partition("):")[2] for line in update_llama.report(*map(archive, (OLD, new)))
    ] == [
        "New ops MISH",
        "New tensor types Q7",
        "New pre-tokenizers fresh",
        "Removed pre-tokenizers gone",
        "The tokenizer models are the same.",
        "The architectures are the same.",
        "Cannot find the projector types in this release; update SUBJECTS in update_llama.py.",
        "struct ggml_tensor has changed",
    ]


def test_pinning_leaves_the_old_release_only_in_the_record_of_measurements(tmp_path):
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    update_llama.pin(tmp_path, "9.9.9", b"archive")
    assert [path.name for path in tmp_path.rglob("*.*") if source.VERSION.encode() in path.read_bytes()] == [
        "performance.md"
    ]
    assert hashlib.sha256(b"archive").hexdigest() in (tmp_path / "examples/llama_wheel/source.py").read_text("utf-8")
