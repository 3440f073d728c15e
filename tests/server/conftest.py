import pytest

from tests.server.harness import export_scripted, running

ENGINES = {"batching": {}, "stateful": {"ATTENTION_BACKEND": "SDPA"}, "npu": {"NPUW_DEVICES": "CPU"}}


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return export_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="package")
def server(scripted):
    with running(scripted) as server:
        yield server


@pytest.fixture(scope="module", params=ENGINES)
def each_server(request, scripted, tmp_path_factory):
    """One with each engine."""
    folder, properties = scripted, ENGINES[request.param]
    if request.param == "npu":
        place = tmp_path_factory.mktemp("npu")
        folder, properties = export_scripted(place, device="NPU"), properties | {"CACHE_DIR": ""}
    with running(folder, properties) as server:
        yield server
