import pytest

from tests.support import vision


@pytest.fixture(scope="session")
def gallery(tmp_path_factory):
    return vision.Gallery(tmp_path_factory.mktemp("gallery"))
