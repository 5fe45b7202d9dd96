import pytest

from rlhf import cpu_kernels
from rlhf.cpu_kernels import library


@pytest.fixture(autouse=True)
def kernels_are_usable():
    """On a machine that they are made for, a failed build fails the tests."""
    if not library.suits_this_machine():
        pytest.skip("needs Linux on an x86 processor with AVX2")
    assert cpu_kernels.are_usable()
