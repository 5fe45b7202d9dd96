import pytest

from rlhf.models.vision import cache
from tests.support import vision


@pytest.fixture(scope="session")
def gallery(tmp_path_factory):
    return vision.Gallery(tmp_path_factory.mktemp("gallery"))


@pytest.fixture(autouse=True)
def no_earlier_features():
    """An earlier test's encoder shares its features until the garbage collector has freed it."""
    cache._caches.clear()
