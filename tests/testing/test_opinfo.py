import importlib.util
import random
import sys

import pytest
import torch

import subclasskit as sk
from subclasskit.testing.calls import Call, compare_call
from subclasskit.testing.opinfo import sweep
from subclasskit.testing.outcomes import attempt
from subclasskit.testing.subject import Subject

from .broken import Box, double, drop, faulty, refuse, segfault

aten = torch.ops.aten


class Planted(Box):
    @classmethod
    def run(cls, op, args, kwargs):
        fault = {
            aten.tan.default: double,
            aten.erf.default: refuse,
            aten.tanh_backward.default: double,
            aten.sigmoid.default: lambda op, x: x.sigmoid_().clone(),
            aten.floor_.default: drop,
            aten.ceil.out: lambda op, x, out: out,
            aten.trunc.default: segfault,
        }.get(op)
        return fault(op, *args, **kwargs) if fault else op(*args, **kwargs)


def statuses(make, **options):
    return {o.name: o.status for o in sweep(make, max_samples=3, isolate=False, **options)}


def test_the_sweep_is_part_of_a_report_and_stays_out_of_this_process():
    module = "torch.testing._internal.common_methods_invocations"
    loaded = module in sys.modules
    chosen = ["opinfo*.floor", "opinfo*.ceil", "opinfo_out.sin", "opinfo.trunc"]
    report = sk.check(Planted, checks=chosen, max_samples=2)
    assert {c.name: c.status for result in report for c in result.cases if c.failed} == {
        "opinfo.trunc": "crashed",
        "opinfo_inplace.floor": "wrong",
        "opinfo_out.ceil": "wrong",
    }
    assert report["opinfo_out"].tally() == "2 passed, 1 wrong"
    assert (module in sys.modules) == loaded


def test_each_kind_of_fault_gets_its_status():
    expected = {
        "abs": "equal",
        "tan": "wrong",
        "erf": "raises",
        "sigmoid": "wrong",
        "ones": "skipped",
        "nn.functional.dropout": "equal",
        "rand_like": "equal",
        "empty_like": "equal",
        "max.reduction_with_dim": "equal",
    }
    assert statuses(Planted, names=list(expected), backward=False) == expected


def test_gradients_are_compared():
    assert statuses(Planted, names="tanh", backward=False) == {"tanh": "equal"}
    assert statuses(Planted, names="tanh") == {"tanh": "wrong"}


def test_an_entry_on_which_nothing_ran_is_skipped():
    assert statuses(lambda t: 1 / 0, names="abs") == {"abs": "skipped"}
    assert statuses(Box, names="mm", variant="inplace") == {"mm": "skipped"}
    assert statuses(Box, names="linalg.svd", dtype=torch.int64) == {"linalg.svd": "skipped"}


def test_without_a_worker_the_global_state_is_put_back():
    seeds = torch.get_rng_state(), random.getstate()
    assert statuses(Box, names=lambda name: name == "add") == {"add": "equal"}
    assert torch.equal(torch.get_rng_state(), seeds[0]) and random.getstate() == seeds[1]
    assert not torch.backends.flags_frozen()


@pytest.mark.parametrize(
    ("which", "expected"),
    [("all", [Box, Box]), ("first", [Box, torch.Tensor]), ("last", [torch.Tensor, Box])],
)
def test_the_chosen_operands_are_wrapped(which, expected):
    seen = []
    call = Call(lambda *args: seen.append(list(map(type, args))), (torch.ones(2), torch.ones(2)))
    compare_call(Subject(Box), call, which)
    assert seen == [[torch.Tensor, torch.Tensor], expected]


@pytest.mark.parametrize(
    ("plain", "wrong"),
    [([1.0, torch.nan], [1.0, 0.0]), ([1.0, 2.0], [1.0, torch.nan]), ([1, 2, 1e30], [1, 3, 1e30])],
)
def test_no_special_value_hides_a_difference(plain, wrong):
    make = faulty(aten.abs, lambda op, x: torch.tensor(wrong))
    call = Call(torch.abs, (torch.tensor(plain),))
    assert attempt("", lambda: compare_call(Subject(Box), call)).status == "equal"
    assert attempt("", lambda: compare_call(Subject(make), call)).status == "wrong"


@pytest.mark.parametrize("options", [{"names": "nope"}, {"names": []}, {"variant": "in-place"}])
def test_bad_options_are_errors(options):
    with pytest.raises(sk.SubclassError, match=r"OpInfo entry|must be one of"):
        statuses(Box, **options)


def test_an_error_in_the_worker_reaches_the_caller():
    with pytest.raises(sk.SubclassError, match=r"No OpInfo entry matches 'opinfo\.nope'"):
        sk.check(Box, checks="opinfo.nope")


def test_a_missing_extra_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "expecttest" else find(name)
    )
    with pytest.raises(sk.SubclassError, match=r"(?s)`check` extra.*install expecttest"):
        sk.check(Box, opinfo=True)
