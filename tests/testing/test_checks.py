"""Each named check tells a sound subclass from one with the fault that it looks for."""

import pytest
import torch

import subclasskit as sk
from subclasskit.testing.checks import CHECKS
from subclasskit.testing.checks.trial import Trial, run_case

from . import broken
from .broken import Box, KeepsItsScale, Pruned, Rounded, double, drop, faulty, refuse

aten = torch.ops.aten


def status(make, case, **options):
    (result,) = sk.check(make, checks=case, isolate=False, **options)
    return result.status


def labelled(cls):
    return lambda dense: cls(dense, "mine")


def one_buffer(buffer):
    return lambda dense: Box(buffer.copy_(dense))


FAULTS = [
    ("value.round_trip", lambda t: Box(t * 1.01), "wrong"),
    ("value.input_untouched", lambda t: Box(t.neg_().neg()), "wrong"),
    ("value.independent", one_buffer(torch.empty(16, 32)), "wrong"),
    ("metadata.outer", lambda t: Box(t.t()), "wrong"),
    ("metadata.slice", broken.ForgetsStrides, "wrong"),
    ("metadata.cast", broken.ClaimsFloat32, "wrong"),
    ("metadata.flatten", labelled(broken.UnflattensWithoutLabel), "wrong"),
    ("conversions.tolist", broken.ListsBackwards, "wrong"),
    ("operators.exp", faulty(aten.exp, double), "wrong"),
    ("operators.exp", faulty(aten.exp, refuse), "raises"),
    ("operators.exp", faulty(aten.exp, lambda op, x: x.exp_().clone()), "wrong"),
    ("operators.exp", faulty(aten.exp, lambda op, x: op(x).double()), "wrong"),
    ("operators.add", faulty(aten.add, lambda op, x, y, alpha: op(x, y)), "wrong"),
    ("operators.equal", faulty(aten.equal, lambda op, x, y: True), "wrong"),
    ("views.select", faulty(aten.select, lambda op, x, dim, index: x[0]), "wrong"),
    ("writes.mul", faulty(aten.mul_, drop), "wrong"),
    ("writes.mul", faulty(aten.mul_, refuse), "raises"),
    ("writes.through_slice", faulty(aten.slice, lambda op, *args: op(*args).clone()), "wrong"),
    ("writes.view_sees_base", faulty(aten.slice, lambda op, *args: op(*args).clone()), "wrong"),
    ("autograd.leaf", broken.LinearSkipsAutograd, "wrong"),
    ("autograd.reduction", faulty(aten.sum, refuse), "raises"),
    ("copying.clone", faulty(aten.clone, drop), "wrong"),
    ("copying.deepcopy", broken.DeepCopyShares, "wrong"),
    ("saving.torch_save", labelled(broken.PicklesWithoutLabel), "wrong"),
    ("saving.load_plain", faulty(aten.copy_, drop), "wrong"),
    ("modules.to_float64", faulty(aten._to_copy, drop), "wrong"),
    ("modules.to_meta", faulty(aten._to_copy, drop), "wrong"),
    ("optimizers.adam", faulty(aten.addcdiv_, drop), "wrong"),
    ("optimizers.adam", faulty(aten.zeros_like, lambda op, x, **_: torch.ones_like(x)), "wrong"),
    ("inference_mode.forward", broken.WrongUnderInference, "wrong"),
    ("compile.forward", broken.WrongWhenTraced, "wrong"),
]


@pytest.mark.parametrize(("case", "make", "expected"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_fault_is_caught(case, make, expected):
    assert status(labelled(Box), case) == "passed"
    assert status(make, case) == expected


def test_every_check_has_a_silent_fault_above():
    caught = {case.split(".")[0] for case, _, found in FAULTS if found == "wrong"}
    # test_devices.py and test_companions.py have the faults that need a device or a companion.
    assert caught == set(CHECKS) - {"companions", "devices"}


def test_plain_tensors_pass_every_case():
    # A case that plain torch fails is reported as skipped, which would hide a mistake in it.
    control = Trial(Box, shape=(16, 32)).control()
    outcomes = [
        run_case(f"{check.name}.{name}", case, control)
        for check in CHECKS.values()
        for name, case in check.cases.items()
        if check.name != "companions"
        if check.name != "devices" or torch.accelerator.is_available()
    ]
    assert [o.name for o in outcomes if o.status != "equal"] == ["metadata.flatten"]


def test_the_known_faults_of_a_textbook_wrapper_are_found():
    cases = ["conversions.data_ptr", "writes.assign_data", "inference_mode.view"]
    assert [status(Box, case) for case in cases] == ["wrong", "wrong", "raises"]
    assert status(lambda t: Box(t.detach()).requires_grad_(), "autograd.through_make") == "wrong"


def test_tolerance_bounds_the_error_of_the_encoding():
    assert status(Rounded.encode, "value") == "wrong"
    assert status(Rounded.encode, "value", tolerance=0.001) == "wrong"
    assert status(Rounded.encode, "value", tolerance=0.005) == "passed"


@pytest.mark.parametrize("case", ["operators", "writes.mul", "writes.add", "optimizers.adam"])
def test_a_lossy_class_is_compared_with_the_value_it_holds(case):
    assert status(Rounded.encode, case) == "passed"


def test_tolerance_excuses_no_lost_or_clipped_write():
    assert status(faulty(aten.mul_, drop), "writes.mul", tolerance=0.3) == "wrong"
    for tolerance in (0, 0.01):
        assert status(KeepsItsScale.encode, "writes.mul", tolerance=tolerance) == "wrong"


def test_plain_results_have_a_tolerance_of_their_own():
    class Approximate(Rounded):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            out = super().__torch_dispatch__(op, types, args, kwargs)
            return out * 1.01 if op is aten.exp.default else out

    assert status(Approximate.encode, "operators.exp", tolerance=0.1) == "wrong"
    assert status(Approximate.encode, "operators.exp", compute_tolerance=0.02) == "passed"


def test_a_structured_class_must_keep_what_it_can_hold():
    def lower(dense):
        return Box(dense.tril())

    assert status(lower, "value") == "wrong"
    assert status(lower, "value", structured=True) == "passed"
    assert status(lambda t: lower(t * 2), "value", structured=True) == "wrong"
    assert status(lambda t: Box(t * 0), "value", structured=True) == "wrong"


def test_a_write_may_keep_the_mask():
    assert status(Pruned.encode, "optimizers.sgd", structured=True) == "passed"


def test_a_refused_sample_is_skipped_and_the_shape_can_be_chosen():
    def square(dense):
        if dense.shape[0] != dense.shape[1]:
            raise ValueError("square matrices only")
        return Box(dense)

    report = sk.check(square, isolate=False)
    assert {case.status for result in report for case in result.cases} == {"skipped"}
    assert not report and report.failures == list(report)
    assert set(CHECKS) - {result.name for result in report} <= {"devices"}
    assert "square matrices only" in str(report)
    assert status(square, "operators", shape=(6, 6)) == "passed"


@pytest.mark.parametrize("make", [lambda t: t, lambda t: None, lambda t: t.numpy()])
def test_a_factory_that_makes_no_subclass_does_not_pass(make):
    assert not sk.check(make, checks="value", isolate=False)


@pytest.mark.parametrize(
    "options",
    [{"shape": (5,)}, {"shape": (2, 3, 4)}, {"shape": ()}]
    + [{"dtype": dtype} for dtype in (torch.bfloat16, torch.float64, torch.int64)],
    ids=str,
)
def test_a_case_that_the_sample_does_not_suit_is_no_failure(options):
    report = sk.check(Box, checks=["value", "operators", "views"], isolate=False, **options)
    assert report, report


def test_pickle_is_skipped_for_a_local_class():
    assert status(faulty(None, None), "copying.pickle") == "skipped"


def test_dense_reads_a_value_that_the_checker_cannot():
    class Opaque(Box):
        def dequantize(self):
            raise NotImplementedError

    assert status(Opaque, "value") == "raises"
    assert status(Opaque, "value", dense=lambda box: box.elem) == "passed"


def test_the_chosen_backend_compiles():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    assert status(Box, "compile.forward", backend=backend) == "passed"
    assert len(graphs) == 1
