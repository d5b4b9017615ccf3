import functools

import pytest
import torch

import subclasskit as sk
from tests.wrappers.propagating.kinds import Dual, Masked, Shadow, Twin, aten

test_a_twin_passes_every_check = sk.check_suite(Twin.lift, isolate=False)


@sk.tensor
class Tagged:
    elem: torch.Tensor


def check(make):
    return sk.check(make, checks="companions", shape=(4, 4), isolate=False)["companions"]


@pytest.mark.parametrize("make", [Dual.lift, Masked.lift, lambda t: Tagged(Shadow.lift(t))])
def test_right_classes_pass(make):
    assert check(make).status == "passed"


def test_other_kinds_are_skipped():
    assert check(Tagged).status == "skipped"


FAULTS = {
    "t": (aten.t, lambda cls, x: cls(x.a.t(), x.b)),
    "cat": (
        aten.cat,
        lambda cls, xs, dim: cls(
            torch.cat([x.a for x in xs], dim), torch.cat([x.b for x in xs[::-1]], dim)
        ),
    ),
    "clone": (aten.clone, lambda cls, x, **options: cls.lift(x.a.clone())),
    "copy": (aten.copy_, lambda cls, x, y, non_blocking: x.a.copy_(sk.materialize(y))),
    "flip": (aten.flip, lambda cls, x, dims: x.a.flip(dims)),
    "exp": (aten.exp, lambda cls, x: x.a.exp()),
    "neg": (aten.neg, lambda cls, x: cls(-x.a, -x.b.flip(0))),
    "add": (aten.add.Tensor, lambda cls, x, y: cls(x.a + getattr(y, "a", y), x.b)),
    "sum": (aten.sum.dim_IntList, lambda cls, x, dim: cls.lift(x.a.sum(dim))),
    "mul_in_place": (aten.mul_.Tensor, lambda cls, x, y: x.a.mul_(y.a)),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_dropped_or_misplaced_companion_is_caught(case):
    @sk.tensor
    class Faulty(Twin):
        pass

    op, fault = FAULTS[case]
    Faulty.implements(op)(functools.partial(fault, Faulty))
    report = sk.check(Faulty.lift, checks=f"companions.{case}", shape=(4, 4), isolate=False)
    assert report["companions"].status == "wrong"
