import warnings

import subclasskit as sk
from subclasskit._core.warn import warn_once


def test_each_cause_warns_once_even_after_a_block_that_ignored_it():
    with warnings.catch_warnings(action="ignore"):
        warn_once("a", "first")
    with warnings.catch_warnings(record=True, action="always") as seen:
        for cause, message in [("a", "first"), ("a", "again"), ("b", "second")]:
            warn_once(cause, message)
    assert [str(w.message) for w in seen] == ["first", "second"]
    assert {w.category for w in seen} == {sk.SubclassWarning}
