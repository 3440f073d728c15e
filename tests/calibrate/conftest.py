import pytest

from tests.calibrate.models import SEEN, write_uneven_model


@pytest.fixture(scope="package")
def uneven(tmp_path_factory):
    return write_uneven_model(tmp_path_factory.mktemp("uneven") / "model.gguf", file_type="Q8_0")


@pytest.fixture(scope="package")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset") / "text.txt"
    path.write_text(SEEN, "utf-8")
    return path
