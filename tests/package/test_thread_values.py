import sys

from subclasskit import _torch


def test_a_thread_value_is_held_by_exactly_one_reference():
    # With one too few, as torch 2.11 alone would leave, it is freed while still in use.
    value = [1]
    before = sys.getrefcount(value)
    _torch.set_thread_value("test", value)
    held = sys.getrefcount(value)
    _torch.set_thread_value("test", ())
    assert (held, sys.getrefcount(value)) == (before + 1, before)
