import sys

from subclasskit import _compat


def test_a_thread_value_is_held_by_exactly_one_reference():
    # With one too few, as torch 2.11 alone would leave, it is freed while still in use.
    value = [1]
    before = sys.getrefcount(value)
    _compat.stash_obj_in_tls("test", value)
    held = sys.getrefcount(value)
    _compat.stash_obj_in_tls("test", ())
    assert (held, sys.getrefcount(value)) == (before + 1, before)
