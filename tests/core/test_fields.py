import pytest

from subclasskit._core.fields import equal

np = pytest.importorskip("numpy")


@pytest.mark.parametrize(("size", "expected"), [(1, False), (2, True), (3, False)])
def test_arrays_are_equal_only_in_one_shape(size, expected):
    assert equal(np.ones(2), np.ones(size)) is expected
