import pytest

from rlhf.models.vision import cache


@pytest.fixture(autouse=True)
def no_earlier_features():
    """An earlier test's encoder shares its features until the garbage collector has freed it."""
    cache._caches.clear()
