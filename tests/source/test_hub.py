import errno
import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import close_session, constants
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from gguf2ir import OptionError, SourceError
from gguf2ir.progress import Reporter
from gguf2ir.source import open_gguf, resolve
from gguf2ir.source.names import with_quantization
from tests.support.gguf_bytes import LLAMA, gguf_bytes, split_files, write_files
from tests.support.mock_hub import TOKEN
from tests.support.mock_socks import socks_proxy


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


@pytest.mark.parametrize("text", ["org/many", "org/many:latest"])
@pytest.mark.parametrize(("labels", "taken"), [("F16 Q8_0 UD-Q4_K_M Q4_K_M", "Q4_K_M"), ("F16 Q8_0 Q4_0", "Q8_0")])
def test_without_a_quantization_llama_cpps_default_is_taken_and_named(hub, text, labels, taken):
    hub.add("org/many", {f"m-{label}.gguf": named(label) for label in labels.split()})
    assert resolve(text, reporter=(reporter := Reporter())).name == taken
    assert f"m-{taken}.gguf" in reporter.notices[0]


@pytest.mark.parametrize("draft", ["mtp-m-Q8_0", "eagle3-m-Q8_0", "dflash-Q8_0", "dspark-m-Q8_0", "MTP/m-mtp-Q8_0"])
def test_a_draft_head_is_never_chosen_as_the_model(hub, draft):
    hub.add("org/drafts", {f"{draft}.gguf": named("draft")})
    hub.add("org/both", {f"{draft}.gguf": named("draft"), "M-MTP-Q4_0.gguf": named("model")})
    assert resolve("org/both").name == "model"
    with pytest.raises(SourceError, match="has no Q8_0 file"):
        resolve("org/both:Q8_0")
    with pytest.raises(SourceError, match="are draft heads"):
        resolve("org/drafts:Q8_0")


@pytest.mark.parametrize("text", ["org/cut", "org/cut:Q8_0", "org/cut/m.Q8_0.gguf.part2of2"])
def test_a_file_cut_by_bytes_is_not_downloaded(hub, text):
    hub.add("org/cut", {"m.Q8_0.gguf.part1of2": b"GGUF", "m.Q8_0.gguf.part2of2": b"rest"})
    with pytest.raises(SourceError, match=r"cut by bytes.*part1of2.*part2of2"):
        resolve(text)
    assert not hub.downloads


@pytest.mark.parametrize("text", ["org/eyes:Q8_0", "org/eyes/Q8_0/m-Q8_0-00002-of-00002.gguf"])
def test_the_files_beside_a_model_are_listed_and_fetched_on_demand(hub, text):
    beside = {
        "mmproj-Q8_0.gguf": b"coarse",
        "mmproj-F16.gguf": b"fine",
        "other/mmproj-F32.gguf": b"",
        "m.imatrix": b"i",
    }
    hub.add("org/eyes", PARTS | beside)
    model = resolve(text)
    projectors = model.companions("projector")
    assert [(each.origin, each.size) for each in projectors] == [
        ("org/eyes/mmproj-F16.gguf", 4),
        ("org/eyes/mmproj-Q8_0.gguf", 6),
    ]
    assert [name for name, _ in hub.downloads] == list(PARTS)
    assert projectors[0].fetch().read_bytes() == b"fine"
    assert model.companions("imatrix")[0].fetch().read_bytes() == b"i"


@pytest.mark.parametrize("preview", [False, True])
def test_an_upload_during_a_download_does_not_mix_two_versions(hub, tmp_path, preview):
    def version(name, tensors):
        parts = split_files("m", LLAMA, {each: np.ones(2, "f4") for each in tensors}, 2)
        return parts | {"mmproj.gguf": named(name), f"mtp-{name}.gguf": named(name)}

    hub.add("org/moving", version("old", "abc"), "first")
    hub.add("org/moving", version("new", "xyz"), "second")
    hub.branches["main"], hub.after_download = "first", lambda: hub.branches.update(main="second")
    model = resolve("org/moving", preview_folder=tmp_path if preview else None)
    assert sorted(model.tensors) == ["a", "b", "c"]
    assert [open_gguf(model.companions(kind)[0].fetch()).name for kind in ("projector", "draft")] == ["old", "old"]


def test_a_folder_named_like_the_owner_needs_the_prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"org/notes.txt": b""}))
    with pytest.raises(SourceError, match="write hf://"):
        resolve("org/repo")
    assert resolve("hf://org/repo").name == "main"


def test_no_telemetry_is_sent_even_if_huggingface_hub_was_imported_first(hub):
    program = "import huggingface_hub.constants, gguf2ir.source; gguf2ir.source.resolve('org/repo')"
    environment = {key: value for key, value in os.environ.items() if "TELEMETRY" not in key}
    subprocess.run([sys.executable, "-c", program], env=environment | {"AI_AGENT": "pi"}, check=True)
    assert {"agent/" in client for _, client in hub.requests} == {False}


def test_a_model_is_downloaded_through_a_socks_proxy(hub, monkeypatch, request):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    with socks_proxy(hub.server_port) as (url, passed):
        monkeypatch.setenv("ALL_PROXY", url)
        close_session()
        request.addfinalizer(close_session)
        assert resolve("org/repo:Q8_0").name == "split"
    assert passed


@pytest.mark.parametrize(
    ("scheme", "cause"), [("http", "407"), ("socks", "must start with"), ("socks5", "proxy")], ids=lambda text: text
)
def test_behind_a_proxy_that_fails_the_cache_serves_or_the_proxy_is_named(hub, monkeypatch, request, scheme, cause):
    resolve("org/repo:Q8_0")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    # The mock is the proxy too. It refuses a tunnel, which only an address with https asks for.
    endpoint = hub.url.replace("http:", "https:")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:secret@127.0.0.1:{hub.server_port}")
    if scheme == "socks5":
        hub.stop()
    close_session()
    request.addfinalizer(close_session)
    for text in ("org/repo:Q8_0", "org/repo/Q8_0/m-Q8_0-00001-of-00002.gguf"):
        assert resolve(text).name == "split"
    for text in ("org/repo/m-Q4_K_M.gguf", "org/other"):
        with pytest.raises(SourceError, match=cause) as refusal:
            resolve(text)
        assert "secret" not in str(refusal.value)


def test_listing_the_files_beside_a_model_does_not_fail(hub):
    model = resolve("org/repo/m-Q4_K_M.gguf")
    hub.status = 403
    assert model.companions("projector") == []


def test_a_model_and_its_projector_each_get_a_preview(hub, tmp_path):
    hub.add("org/eyes", {"m.gguf": named("model"), "mmproj.gguf": named("eyes")})
    with resolve("org/eyes", preview_folder=tmp_path) as model:
        assert open_gguf(model.companions("projector")[0].fetch()).name == "eyes"
        assert open_gguf(model.paths[0]).name == "model"


def test_all_pages_of_a_listing_are_read(hub):
    hub.page_size = 2
    assert resolve("org/repo:Q8_0").name == "split"


@pytest.mark.parametrize("preview", [False, True])
def test_a_renamed_repository_is_followed(hub, tmp_path, preview):
    hub.renamed["org/old"] = "org/repo"
    assert resolve("org/old:Q4_K_S", preview_folder=tmp_path if preview else None).name == "small"


@pytest.mark.parametrize("preview", [False, True])
@pytest.mark.parametrize("text", ["org/repo:Q4_K_S", "org/repo/m-Q4_K_S.gguf"])
def test_a_rate_limit_is_waited_out(hub, monkeypatch, tmp_path, text, preview):
    monkeypatch.setattr("time.sleep", (waits := []).append)
    hub.limited = 2
    assert resolve(text, preview_folder=tmp_path if preview else None).name == "small"
    assert max(waits) >= 55


def test_under_a_lasting_rate_limit_the_cache_serves_or_the_wait_is_told(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.add("org/other", {"m.gguf": named("other")})
    resolve("org/repo:Q4_K_S")
    hub.limited = 1000
    assert resolve("org/repo:Q4_K_S").name == "small"
    for text in ("org/other", "org/other/m.gguf"):
        with pytest.raises(SourceError, match=r"rate limit.*55 seconds"):
            resolve(text)


@pytest.mark.parametrize("preview", [False, True])
def test_a_download_that_keeps_breaking_off_leaves_nothing_in_the_cache(hub, monkeypatch, tmp_path, preview):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.drops = 1000
    with pytest.raises(SourceError, match="broke off"):
        resolve("org/repo:Q4_K_S", preview_folder=tmp_path if preview else None)
    assert not [path for path in tmp_path.rglob("blobs/*") if path.is_file()]


def test_xet_reports_the_bytes_of_the_file_and_its_failure_is_explained(monkeypatch):
    def download_with_xet(*arguments, tqdm_class, **options):
        counts = {"total_bytes": 900, "total_bytes_completed": 600, "total_transfer_bytes_completed": 70}
        rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
        with XetDownloadProgressReporter(
            reconstruction_desc="", total=900, log_level=30, tqdm_class=tqdm_class
        ) as bars:
            bars.update_progress(SimpleNamespace(**counts, **rates))
        raise RuntimeError("Task error: File reconstruction error")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", download_with_xet)
    reports = []
    with pytest.raises(SourceError, match=r"reconstruction error.*HF_HUB_DISABLE_XET"):
        resolve("org/repo:Q4_K_M", reporter=Reporter(reports.append))
    assert {(report.done, report.total) for report in reports if report.done} == {(600, 900)}


def test_a_file_that_cannot_fit_is_not_downloaded(hub, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10))
    with pytest.raises(SourceError, match=r"too full.*HF_HOME"):
        resolve("org/repo:Q4_K_M")
    assert not hub.downloads


@pytest.mark.parametrize(
    ("headers", "advice"),
    [
        ({"X-Error-Code": "GatedRepo"}, "no access to it yet"),
        ({"X-Error-Code": "EgressLimitReached"}, "allowance"),
        ({"X-Error-Message": "Access to this resource is disabled."}, "has disabled org/repo"),
    ],
)
def test_each_denial_has_its_own_advice(hub, headers, advice):
    hub.status, hub.error_headers = 403, headers
    for text in ("org/repo:Q4_K_M", "org/repo/m-Q4_K_M.gguf"):
        with pytest.raises(SourceError, match=advice):
            resolve(text)


@pytest.mark.parametrize(("text", "cause"), [("org/odd", "holds 4 models"), ("org/odd:Q4_K", "has no Q4_K file")])
def test_choices_are_listed_with_sizes_and_can_be_pasted(hub, text, cause):
    hub.add("org/odd", PARTS | {f"{name}.gguf": named(name) for name in ("a-Q4_K_M", "sub/b-Q4_K_M", "sub/m é")})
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
    with pytest.raises(SourceError, match=r"too full.*HF_HOME"):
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
