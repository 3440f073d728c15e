import errno
import os
from contextlib import suppress

import numpy as np
import pytest
from huggingface_hub import constants
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from gguf2ir import OptionError, SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source import resolve
from gguf2ir.source.names import with_quantization
from tests.support.gguf_bytes import LLAMA, gguf_bytes, split_files, write_files
from tests.support.mock_hub import TOKEN


def named(name):
    return gguf_bytes(LLAMA | {"general.name": name})


PARTS = split_files("Q8_0/m-Q8_0", LLAMA | {"general.name": "split"}, {name: np.ones(2, "f4") for name in "abc"}, 2)
BIG = np.random.default_rng(0).standard_normal(3 * 2**20, np.float32)


@pytest.fixture(autouse=True)
def repository(hub):
    files = {"m-Q4_K_M.gguf": named("main"), "m-Q4_K_S.gguf": named("small"), "sub/m é.gguf": named("inner")}
    hub.add("org/repo", files | PARTS | {"mmproj-Q4_K_M.gguf": b"", "README.md": b"text"})
    hub.add("org/repo", {"m-Q4_K_M.gguf": named("tagged")}, revision="v1")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("org/repo/m-Q4_K_M.gguf", "main"),
        ("org/repo/sub/m é.gguf", "inner"),
        ("org/repo/sub/", "inner"),
        ("org/repo:Q4_K_M", "main"),
        ("org/repo:q4_k_s", "small"),
        ("org/repo:Q8_0", "split"),
        ("org/repo/Q8_0/m-Q8_0-00002-of-00002.gguf", "split"),
        ("org/repo@v1", "tagged"),
        ("org/repo@v1:Q4_K_M", "tagged"),
        ("hf://org/repo/m-Q4_K_M.gguf", "main"),
        ("hf://org/repo@v1/m-Q4_K_M.gguf", "tagged"),
        ("hf.co/org/repo:Q4_K_S", "small"),
        ("https://huggingface.co/org/repo/blob/main/m-Q4_K_M.gguf", "main"),
        ("https://huggingface.co/org/repo/resolve/v1/m-Q4_K_M.gguf?download=true", "tagged"),
        ("https://huggingface.co/org/repo/blob/main/sub/m%20%C3%A9.gguf", "inner"),
        ("https://huggingface.co/org/repo/tree/main/Q8_0", "split"),
        ("https://huggingface.co/org/repo?show_file_info=m-Q4_K_S.gguf", "small"),
    ],
)
def test_each_way_to_write_an_address(text, name):
    model = resolve(text)
    assert model.name == name
    assert resolve(model.origin).paths == model.paths


def test_revision_option():
    assert resolve("org/repo/m-Q4_K_M.gguf", revision="v1").name == "tagged"
    with pytest.raises(OptionError, match="keep one"):
        resolve("hf://org/repo@v1/m-Q4_K_M.gguf", revision="v2")


def test_a_local_path_wins(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(write_files(tmp_path, {"org/repo/m-Q4_K_M.gguf": named("local")}))
    assert resolve("org/repo/m-Q4_K_M.gguf").name == "local"
    assert not hub.downloads


@pytest.mark.parametrize("name", ["m.gguf", "m-Q4_0-imatrix.gguf", "m-imatrix-IQ3_M.gguf"])
def test_a_bare_repository_gives_its_only_model(hub, name):
    companions = ["mmproj-m-f16.gguf", "m.mmproj-Q8_0.gguf", "imatrix.gguf", "m-imatrix.gguf", "m-f16.imatrix.gguf"]
    hub.add("org/one", dict.fromkeys(companions, b"") | {name: named("only")})
    assert resolve("org/one").name == "only"


@pytest.mark.parametrize(("text", "cause"), [("org/repo", "holds 4 models"), ("org/repo:Q4_K", "has no Q4_K file")])
def test_choices_are_listed_with_sizes_and_can_be_pasted(hub, text, cause):
    with pytest.raises(SourceError) as refusal:
        resolve(text)
    *choices, last = str(refusal.value).splitlines()
    assert cause in last
    assert not hub.downloads
    for size, _, address in (line.split(maxsplit=2) for line in choices):
        assert sum(path.stat().st_size for path in resolve(address).paths) == int(size)
    assert len(choices) == 4


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("F16", ["m.f16.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q6_K", ["m_q6_k_it.gguf"]),
        ("Q2_K", []),
        ("Q8_0", ["a-Q8_0.gguf", "b-Q8_0.gguf"]),
    ],
)
def test_a_quantization_is_matched_as_a_whole_word(label, expected):
    names = "m.f16 m-BF16 m-Q4_0 m-Q4_0_4_4 m-Q4_K_M m-UD-Q4_K_M m_q6_k_it m-Q6_K_L m-Q2_K_XL a-Q8_0 b-Q8_0"
    assert list(with_quantization({f"{name}.gguf": 1 for name in names.split()}, label)) == expected


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("org/absent", "no repository org/absent"),
        ("org/absent/m.gguf", "no repository org/absent"),
        ("org/repo/typo.gguf", "has no file typo.gguf"),
        ("org/repo@v9/m-Q4_K_M.gguf", "has no revision v9"),
        ("org/repo@v9", "has no revision v9"),
        ("org/weights", "holds no GGUF model"),
        ("org/weights/model.safetensors", "holds no GGUF model"),
        ("org/partial", "has no file Q8_0/m-Q8_0-00002-of-00002.gguf"),
        ("hf://datasets/org/repo/m.gguf", "not in a model repository"),
        ("https://huggingface.co/org", "nor an address"),
        ("https://example.invalid/org/repo/m.gguf", "nor an address"),
    ],
)
def test_each_mistake_has_its_own_advice(hub, text, advice):
    hub.add("org/weights", {"model.safetensors": b'\x02\0\0\0\0\0\0\0{"'})
    hub.add("org/partial", dict([next(iter(PARTS.items()))]))
    with pytest.raises(SourceError, match=advice):
        resolve(text)
    assert all(name.endswith(".gguf") for name, _ in hub.downloads)


def test_a_gated_repository_needs_a_token(hub, monkeypatch):
    hub.gated.add("org/repo")
    with pytest.raises(SourceError, match=r"is gated.*hf auth login"):
        resolve("org/repo:Q4_K_M")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert resolve("org/repo:Q4_K_M").name == "main"


@pytest.mark.parametrize(
    ("status", "text", "advice"), [(403, "org/repo/m-Q4_K_M.gguf", "check your token"), (503, "org/repo", "status 503")]
)
def test_a_failing_hub(hub, monkeypatch, status, text, advice):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.status = status
    with pytest.raises(SourceError, match=advice):
        resolve(text)


@pytest.mark.parametrize("cut", ["offline mode", "no connection"])
def test_without_the_hub_the_cache_serves(hub, monkeypatch, cut):
    resolve("org/repo:Q8_0")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    if cut == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.stop()
    for text in ("org/repo:Q8_0", "org/repo", "org/repo/Q8_0/m-Q8_0-00001-of-00002.gguf"):
        assert resolve(text).name == "split"
    for text in ("org/repo/m-Q4_K_M.gguf", "org/other"):
        with pytest.raises(SourceError, match="HF_HUB_OFFLINE" if cut == "offline mode" else "cannot be reached"):
            resolve(text)


def test_a_broken_download_resumes_reports_progress_and_is_cached(hub, monkeypatch, capfd):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**16)
    data = gguf_bytes(tensors={"big": BIG})
    hub.add("org/big", {"m.gguf": data})
    hub.drops = 1
    reports = []
    assert resolve("org/big", reporter=Reporter(reports.append)).tensor_bytes("big").tobytes() == BIG.tobytes()
    resolve("org/big")
    assert [first > 0 for _, first in hub.downloads] == [False, True]
    assert (reports[-1].stage, reports[-1].done, reports[-1].total) == ("Downloading m.gguf", len(data), len(data))
    assert "%|" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["../../../../escaped.gguf", r"..\..\escaped.gguf"])
def test_a_listed_name_cannot_leave_the_cache(hub, tmp_path, name):
    hub.add("org/odd", {name: named("odd")})
    with pytest.raises(SourceError):
        resolve("org/odd")
    assert not list(tmp_path.rglob("*escaped*"))


def test_a_preview_has_the_header_and_small_tables_and_leaves_the_cache_alone(hub, tmp_path):
    tokens = [f"token {number}" for number in range(150_000)]  # a header of several steps
    factors = np.arange(1, 9, dtype=np.float32)
    hub.add("org/big", {"m.gguf": gguf_bytes(LLAMA | {"tokens": tokens}, {"big": BIG, "rope_freqs.weight": factors})})
    model = resolve("org/big", preview_folder=tmp_path)
    assert model.metadata["tokens"] == tokens
    assert model.tensor_bytes("rope_freqs.weight").tobytes() == factors.tobytes()
    assert not model.tensor_bytes("big")[-(2**23) :].any()
    assert not list((tmp_path / "huggingface").rglob("*.gguf"))


def test_a_preview_of_a_split_model_has_all_parts_and_a_cached_file_needs_none(hub, tmp_path):
    assert sorted(resolve("org/repo:Q8_0", preview_folder=tmp_path).tensors) == ["a", "b", "c"]
    cached = resolve("org/repo:Q8_0").paths
    assert resolve("org/repo:Q8_0", preview_folder=tmp_path).paths == cached


def test_a_full_cache_disk_says_how_to_move_the_cache(monkeypatch):
    def fill_the_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", fill_the_disk)
    with pytest.raises(SourceError, match=r"is full.*HF_HOME"):
        resolve("org/repo:Q4_K_M")


FRAGMENTS = [
    "hf://",
    "org",
    "repo",
    "/",
    "/",
    ":",
    "@",
    "v1",
    "..",
    "\\",
    "?",
    "%",
    "blob",
    ".gguf",
    " ",
    "\0",
    "é",
    "[",
]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["", "org/repo", "hf://", "https://huggingface.co/"]), st.lists(st.sampled_from(FRAGMENTS)))
def test_any_address_gives_a_model_or_a_typed_error(tmp_path, monkeypatch, start, fragments):
    monkeypatch.chdir(tmp_path)
    text = start + "".join(fragments)
    assume(not os.path.lexists(text))
    with suppress(SourceError, OptionError):
        assert resolve(text).origin.startswith("org/repo")
