"""`chat` of a source, `list` and `remove`."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

import gguf2ir
from gguf2ir import api
from gguf2ir.cli.models import open_model
from gguf2ir.folder.store import Entry, entries
from gguf2ir.progress import Reporter
from gguf2ir.source import identity, resolve
from tests.support.command import invoke, refuse, succeed
from tests.support.gguf_bytes import contents, edited, read_files, split_files, write_files
from tests.support.ollama_store import add_ollama_model

needs_links = pytest.mark.skipif(os.name == "nt", reason="making a link takes a privilege on Windows")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("GGUF2IR_STORE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.fixture
def exports(monkeypatch, tiny_export):
    """The sources that were exported. Each is fetched and hashed, and gets a copy of one folder, which is quick."""
    sources = []

    def run_export(source, output, options, purpose):
        with resolve(source) as model:
            record = {"name": model.name, "sha256": identity._of_files("", model).read_digests(Reporter())}
        sources.append(source)
        manifest = json.loads((shutil.copytree(tiny_export, output, dirs_exist_ok=True) / "gguf2ir.json").read_bytes())
        manifest["source"] |= record
        (output / "gguf2ir.json").write_text(json.dumps(manifest), "ascii")
        return gguf2ir.ExportResult(output=output, source=source, name="", architecture="", size_bytes=1)

    monkeypatch.setattr(api, "run_export", run_export)
    return sources


@pytest.fixture
def named(tiny_gguf):
    return lambda name: edited(tiny_gguf, {"general.name": name})


def name_of(source, device=None):
    return open_model(str(source), device)[0].manifest["source"]["name"]


def listed():
    return json.loads(succeed("list", "--json").stdout)["models"]


def test_from_the_hub_to_an_answer_and_away_again(hub, tiny_gguf, tiny_export, store):
    hub.add("org/repo", {"tiny-Q8_0.gguf": tiny_gguf.read_bytes()})
    question = ("--prompt", "Hello", "--max-new-tokens", "4")
    first, second, plain = (succeed("chat", model, *question) for model in ("org/repo:Q8_0", "org/repo", tiny_export))
    assert first.stdout == second.stdout == plain.stdout
    assert "Exporting" in first.stderr
    assert "Exporting" not in second.stderr
    [model] = listed()
    assert (model["source"], model["device"], model["finished"]) == ("org/repo/tiny-Q8_0.gguf", "CPU", True)
    assert model["size_bytes"] == sum(map(len, read_files(Path(model["folder"])).values()))
    assert model["name"] in succeed("list").stdout
    assert "hf cache rm" in succeed("remove", "org/repo:Q8_0").stdout
    assert [path.name for path in store.iterdir()] == [".locks"]
    assert "Nothing is stored" in succeed("list").stdout


def test_a_changed_file_is_exported_again_and_the_users_files_stay(named):
    (source := Path("m.gguf")).write_bytes(named("one"))
    (open_model("m.gguf", None)[0].folder / "notes.txt").write_bytes(b"mine")
    source.write_bytes(named("two"))
    export, _ = open_model("m.gguf", None)
    assert export.manifest["source"]["name"] == "two"
    assert (export.folder / "notes.txt").read_bytes() == b"mine"
    assert len(listed()) == 1


@pytest.mark.parametrize("changed_part", [0, 1])
def test_a_change_that_keeps_size_and_time_is_noticed(exports, tiny_gguf, changed_part):
    parts = sorted(write_files(Path("m"), split_files("m", *contents(tiny_gguf), 2)).iterdir())
    name_of(parts[0])
    data, before = bytearray((part := parts[changed_part]).read_bytes()), part.stat()
    data[-100] ^= 1
    part.write_bytes(data)
    os.utime(part, ns=(before.st_atime_ns, before.st_mtime_ns))
    name_of(parts[0])
    assert len(exports) == 2


def test_a_file_is_one_model_under_every_name_and_after_a_touch(exports, named, capsys):
    source = write_files(Path("models"), {"m.gguf": named("one")}) / "m.gguf"
    for name in (source, source.absolute(), "models", "models/../models/m.gguf"):
        name_of(name)
    assert "Comparing the source" not in capsys.readouterr().err
    os.utime(source, (1, 1))
    name_of(source), name_of(source, "auto"), name_of(source, "cpu")
    assert capsys.readouterr().err.count("Comparing the source") == 1
    assert len(exports) == 1


def test_two_files_of_one_name_stay_apart(exports, named):
    write_files(Path(), {"a/m.gguf": named("one"), "b/m.gguf": named("two")})
    assert [name_of(f"{folder}/m.gguf") for folder in "abab"] == ["one", "two", "one", "two"]
    assert len(exports) == 2


def test_a_stored_name_outlives_its_source(exports, named):
    Path("m.gguf").write_bytes(named("one"))
    name_of("m.gguf")
    Path("m.gguf").unlink()
    assert name_of(listed()[0]["name"]) == "one"
    *_, hint, error = invoke(("chat", "m.gguf"), None).stderr.splitlines()
    assert listed()[0]["name"] in hint
    assert "no file or folder" in error
    succeed("remove", "m.gguf")
    assert not listed()


def test_ollamas_settings_count(exports, named, monkeypatch, tmp_path):
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama := tmp_path / "ollama"))
    counts = []
    for layers in ({}, {}, {"system": b"Be brief."}, {"params": {"temperature": 0}}):
        add_ollama_model(ollama, "registry.ollama.ai/library/tiny/latest", model=named("one"), **layers)
        name_of("ollama:tiny"), name_of("ollama:Tiny:latest")
        counts.append(len(exports))
    assert counts == [1, 1, 2, 3]
    succeed("remove", "ollama:tiny")


def test_an_upload_is_noticed_and_another_commit_of_the_same_file_is_not(exports, hub, named):
    for revision, name in (("main", "one"), ("second", "one"), ("third", "two")):
        hub.add("org/repo", {"m.gguf": named(name)}, revision)
        hub.branches["main"] = revision
        assert name_of("org/repo") == name
    assert len(exports) == 2


@pytest.mark.parametrize("outage", ["offline", "busy"])
@pytest.mark.parametrize("source", ["org/repo:Q8_0", "org/repo/m-Q8_0.gguf"])
def test_without_the_hub_and_even_without_its_cache(exports, hub, named, monkeypatch, tmp_path, capsys, outage, source):
    hub.add("org/repo", {"m-Q8_0.gguf": named("one")})
    name_of(source)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if outage == "offline" else setattr(hub, "status", 503)
    assert name_of(source) == "one"
    shutil.rmtree(tmp_path / "huggingface")
    assert name_of(source) == name_of(source, "CPU") == "one"
    told = capsys.readouterr().err
    assert "out of reach" in told
    assert "Comparing the source" not in told
    assert len(exports) == 1


def test_offline_a_newer_file_in_the_cache_wins_and_a_known_change_is_not_forgotten(exports, hub, named, monkeypatch):
    hub.add("org/repo", {"m.gguf": named("one")})
    name_of("org/repo")
    hub.add("org/repo", {"m.gguf": named("two")}, "new")
    hub.branches["main"] = "new"
    resolve("org/repo").close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert name_of("org/repo") == "two"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    hub.add("org/repo", {"m.gguf": b"broken"}, "newer")
    hub.branches["main"] = "newer"
    assert "not a GGUF" in refuse("chat", "org/repo")
    shutil.rmtree("huggingface")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "offline mode is on" in refuse("chat", "org/repo")
    assert "outdated" in succeed("list").stdout


@pytest.mark.parametrize("damaged", ["{0}/openvino_model.bin", "{0}/gguf2ir.json", "{0}.stored.json", "release"])
def test_a_damaged_or_old_export_is_made_again(exports, named, monkeypatch, damaged):
    Path("m.gguf").write_bytes(named("one"))
    path = Path(damaged.format(open_model("m.gguf", None)[0].folder))
    if damaged == "release":
        monkeypatch.setattr("gguf2ir.cli.models.__version__", "99")
    else:
        path.write_bytes(b"{") if path.suffix == ".json" else path.unlink()
    assert name_of("m.gguf") == "one"
    assert len(exports) == 2


def test_a_failure_leaves_nothing_and_an_absent_device_costs_no_export(tiny_gguf, store):
    Path("m.gguf").write_bytes(edited(tiny_gguf, {"general.architecture": "llama9"}))
    assert "llama9" in refuse("chat", "m.gguf")
    assert "finds no GPU.7" in refuse("chat", tiny_gguf, "--device", "GPU.7")
    assert [path.name for path in store.iterdir()] == [".locks"]


def test_a_store_that_cannot_be_written(tiny_gguf, store):
    store.write_bytes(b"a file")
    assert "set GGUF2IR_STORE" in refuse("chat", tiny_gguf)


def test_a_second_process_waits_for_the_first_and_remove_does_not(exports, named):
    Path("m.gguf").write_bytes(named("one"))
    name_of("m.gguf")
    [entry], names = entries(), []
    second = threading.Thread(target=lambda: names.append(name_of("m.gguf")))
    with entry.locked(pytest.fail):
        second.start()
        assert "is being exported" in refuse("remove", entry.name)
        assert not names
    second.join()
    assert (names, len(exports)) == (["one"], 1)


def test_what_a_killed_export_has_left_is_listed_and_removed(store):
    with (entry := Entry.of("org/repo/m.gguf", "NPU")).locked(pytest.fail):
        entry.updated()
    write_files(store, {f".{entry.name}.gguf2ir-work/new/openvino_model.bin": bytes(5000)})
    assert "5 kB  unfinished" in succeed("list").stdout
    succeed("remove", store / entry.name)
    assert [path.name for path in store.iterdir()] == [".locks"]


def test_an_interrupted_export_goes_on_from_its_finished_work(tiny_gguf, monkeypatch, capsys):
    def interrupt(subject):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("gguf2ir.pipeline.export.require_passing", interrupt)
        assert invoke(("chat", tiny_gguf), None).exit_code == 130
    assert [(model["finished"], model["size_bytes"] > 0) for model in listed()] == [(False, True)]
    name_of(tiny_gguf)
    assert "taken over" in capsys.readouterr().err


def test_remove_takes_only_what_is_stored(exports, named, store, tiny_export):
    Path("m.gguf").write_bytes(named("one"))
    name_of("m.gguf")
    shutil.copytree(tiny_export, "out")
    write_files(store, {"mine-cpu-abcdef/a": b"a", "...stored.json": b"{}", "..stored.json": b"{}"})
    before = read_files(Path()).keys()
    for name in ("out", "../out", "", ".", "..", "*", "store", "mine-cpu-abcdef", str(Path("out").absolute())):
        assert "Nothing is stored" in refuse("remove", "m.gguf", name)
    assert read_files(Path()).keys() == before
    succeed("remove", "m.gguf")
    assert all(name.startswith("store/m-cpu-") for name in before - read_files(Path()).keys())


@needs_links
@pytest.mark.parametrize("link", ["{0}", "{0}/inner", "{0}/../.{0.name}.gguf2ir-work"])
def test_remove_follows_no_link(exports, named, store, link):
    Path("m.gguf").write_bytes(named("one"))
    folder, outside = open_model("m.gguf", None)[0].folder, write_files(Path("outside"), {"a": b"mine"})
    if link == "{0}":
        shutil.rmtree(folder)
    Path(link.format(folder)).symlink_to(outside.absolute())
    succeed("remove", folder.name)
    assert read_files(outside) == {"a": b"mine"}
    assert [path.name for path in store.iterdir()] == [".locks"]


@pytest.mark.parametrize("origin", ["a/b/..", "C:\\x\\CON.gguf", "org/repo/模型.gguf", "ollama:a:b", "x" * 300, "/-rf"])
def test_any_source_gets_a_name_that_is_listed(store, origin):
    with (entry := Entry.of(origin, "GPU.1")).locked(pytest.fail):
        entry.updated()
    assert entries() == [entry]
    assert entry.folder.parent == store
