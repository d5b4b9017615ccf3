"""The checker on this package's own classes."""

import pytest

import subclasskit as sk
from tests.samples import Int8, LowRank, Tagged


@sk.parameter
class Marked:
    rank: int = 0


def test_a_nested_lossy_wrapper_passes_every_case():
    report = sk.check(lambda t: Tagged(Int8.encode(t), "x"), tolerance=0.01)
    assert {case.status for result in report for case in result.cases} == {"passed"}, report


def test_a_read_only_wrapper_raises_and_is_never_wrong():
    report = sk.check(lambda t: LowRank(t, t.new_ones(32).diag()), checks=["views", "writes"])
    assert [(result.name, result.status) for result in report.failures] == [("writes", "raises")]


@pytest.mark.parametrize("make", [Marked, lambda t: Marked(Tagged(t), rank=2)])
def test_make_may_return_a_parameter(make):
    report = sk.check(make, checks=["writes", "autograd", "copying", "saving"])
    assert report, report
