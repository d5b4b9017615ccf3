"""What a rule does beside returning a value, and where autograd follows it."""

import contextlib
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.samples import Tagged
from tests.wrappers.kinds import assert_same

aten = torch.ops.aten


def doubling():
    @sk.tensor
    class Doubled:
        part: torch.Tensor
        peak: torch.Tensor | None = None
        calls: int = 0

        def materialize(self):
            return self.part * 2

    return Doubled


def calibrated(**options):
    cls = doubling()

    @cls.implements(F.linear, **options)
    def _(input, weight, bias=None):
        weight.peak = input.detach().abs().max()
        weight.calls += 1
        return F.linear(input, weight.materialize(), bias)

    return cls


def transparent():
    @sk.tensor
    class Named:
        elem: torch.Tensor
        dims: str = "ab"

    return Named


CALLS = {
    "directly": F.linear,
    "transposed": lambda x, w: x @ w.t(),
    "batched": lambda x, w: x.expand(2, 3, 2).transpose(0, 1) @ w.T,
    "detached": lambda x, w: F.linear(x, w.detach()),
}
CONTEXTS = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu"),
]


@pytest.mark.filterwarnings("ignore::subclasskit.SubclassWarning")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("kind", ["parameter", "built", "tagged"])
def test_an_assignment_reaches_the_users_wrapper(call, differentiable, kind):
    cls = calibrated(differentiable=differentiable)
    for context in CONTEXTS:
        w = cls(torch.ones(2, 2, requires_grad=kind == "built"))
        w = w if kind == "built" else nn.Parameter(Tagged(w, "x") if kind == "tagged" else w)
        with context():
            for size in (3.0, 5.0):
                call(torch.full((3, 2), size), w)
        core = w.elem if kind == "tagged" else w
        assert (core.peak, core.calls) == (5, 2), context


def test_a_write_in_place_reaches_the_weight_under_autocast():
    cls = doubling()

    @cls.implements(F.linear)
    def _(input, weight, bias=None):
        weight.peak[0] = input.max()
        return F.linear(input, weight.materialize(), bias)

    w = nn.Parameter(cls(torch.ones(2, 2), torch.tensor([0.0, 0.1234567])))
    with torch.autocast("cpu"):
        F.linear(torch.full((1, 2), 3.0), w)
    assert torch.equal(w.peak, torch.tensor([3.0, 0.1234567]))


def test_a_scalar_statistic_keeps_its_precision_under_autocast():
    cls = doubling()

    @cls.implements(F.linear)
    def _(input, weight, bias=None):
        weight.peak.add_(1)
        return F.linear(input, weight.materialize(), bias)

    w = nn.Parameter(cls(torch.ones(2, 2), torch.tensor(1001.0)))
    with torch.autocast("cpu"):
        for _ in range(3):
            F.linear(torch.ones(1, 2), w)
    assert w.peak == 1004


@pytest.mark.filterwarnings("ignore::subclasskit.SubclassWarning")
def test_an_assignment_reaches_an_exposed_weight_under_autocast():
    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(calibrated()(torch.ones(2, 2), torch.zeros(())))
    sk.expose(layer)
    with torch.autocast("cpu"):
        out = layer(torch.full((1, 2), 3.0))
    out.sum().backward()
    assert (layer.weight.peak, layer.weight.calls) == (3, 1)
    assert {p.dtype for p in layer.parameters()} == {torch.float32}


def test_an_assignment_does_not_reach_what_a_parameter_was_made_from():
    source = calibrated()(torch.ones(2, 2))
    F.linear(torch.ones(1, 2), nn.Parameter(source))
    source.detach().calls = 7
    assert (source.peak, source.calls) == (None, 0)


def test_an_assignment_in_compiled_code_is_refused():
    w = calibrated()(torch.ones(2, 2))
    with pytest.raises(Exception, match="where it would be lost"):
        torch.compile(lambda x, w: F.linear(x, w), backend="aot_eager")(torch.ones(1, 2), w)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_rule_for_an_in_place_view_reshapes_that_wrapper_alone(in_place):
    cls = transparent()

    @cls.implements(aten.t_)
    def _(x):
        return cls(x.elem.t_() if in_place else x.elem.t(), x.dims[::-1])

    source = torch.randn(2, 3)
    w = cls(source)
    assert w.t_() is w
    assert (w.shape, w.elem.shape, w.dims, source.shape) == ((3, 2), (3, 2), "ba", (2, 3))
    assert_same(w, source.t())


def test_an_encoded_wrapper_follows_fields_that_a_rule_reshapes():
    cls = doubling()
    cls.implements(aten.unsqueeze_)(lambda w, dim: w.part.unsqueeze_(dim))
    w = cls(torch.ones(2, 3))
    assert_same(w.unsqueeze_(0), torch.full((1, 2, 3), 2.0))


def test_a_target_that_a_rule_resizes_shows_its_new_shape():
    cls = transparent()
    cls.implements(aten.neg.out)(lambda x, *, out: torch.neg(x, out=out.elem))
    out = cls(torch.empty(0))
    torch.neg(torch.ones(3), out=out)
    assert_same(out, -torch.ones(3))


@pytest.mark.parametrize("rule_draws", [False, True])
def test_only_this_threads_random_numbers_count(rule_draws):
    cls, asked, drawn = doubling(), threading.Event(), threading.Event()

    @cls.implements(F.softmax)
    def _(input, dim=None):
        asked.set()
        drawn.wait()
        return F.dropout(F.softmax(input.materialize(), dim), training=rule_draws)

    thread = threading.Thread(target=lambda: (asked.wait(), torch.rand(1), drawn.set()))
    thread.start()
    refused = pytest.raises(sk.SubclassError, match="drew random numbers")
    with refused if rule_draws else contextlib.nullcontext():
        assert_same(F.softmax(nn.Parameter(cls(torch.ones(2))), 0), torch.full((2,), 0.5))
    thread.join()


BACKWARDS = [
    lambda loss, x: loss.backward(),
    lambda loss, x: loss.backward(gradient=torch.ones(()), retain_graph=True),
    lambda loss, x: torch.autograd.backward([loss]),
    lambda loss, x: setattr(x, "grad", torch.autograd.grad(loss, x)[0]),
]


@pytest.mark.parametrize("reentrant", [False, True])
def test_backward_keeps_function_rules_on(reentrant):
    cls = transparent()
    cls.implements(F.softmax, differentiable=True)(
        lambda input, dim=None: cls(F.softmax(input.elem * 2, dim))
    )
    w = torch.randn(3)
    for backward in BACKWARDS[: 3 if reentrant else 4]:
        x, in_hook = torch.randn(3, requires_grad=True), []
        (want,) = torch.autograd.grad(F.softmax(x * w * 2, 0).sin().sum(), x)
        out = checkpoint(lambda x: F.softmax(x * cls(w), 0).sin(), x, use_reentrant=reentrant)
        out.register_hook(lambda _, seen=in_hook: seen.append(F.softmax(cls(w), 0)))
        backward(out.sum(), x)
        assert_same([x.grad, *in_hook], [want, F.softmax(w * 2, 0)])


def test_a_differentiable_rule_is_followed_to_a_trainable_wrapper():
    cls = doubling()

    @cls.implements(F.linear, differentiable=True)
    def _(input, weight, bias=None):
        return F.linear(input, weight.materialize().sin(), bias)

    w, x = nn.Parameter(cls(torch.randn(2, 2))), torch.randn(3, 2, requires_grad=True)
    dense = sk.materialize(w).detach().requires_grad_()
    with warnings.catch_warnings(action="error"):
        ours = torch.autograd.grad(F.linear(x, w).sum(), [x, w])
    assert_same(ours, torch.autograd.grad(F.linear(x, dense.sin()).sum(), [x, dense]))


@pytest.mark.parametrize(
    ("call", "why"), [(F.linear, "reads the fields"), (CALLS["transposed"], "below autograd")]
)
def test_a_differentiable_rule_that_is_not_followed_warns(call, why):
    cls = doubling()
    cls.implements(F.linear, differentiable=True)(lambda input, weight: input @ weight.part.T * 2)
    w = nn.Parameter(cls(torch.randn(2, 2)))
    with pytest.warns(sk.SubclassWarning, match=why):
        call(torch.ones(3, 2), w).sum().backward()
    assert_same(w.grad, torch.full((2, 2), 3.0))


def test_an_exposed_field_that_gets_no_gradient_warns():
    cls = doubling()
    layer = sk.expose(sk.wrap(nn.Linear(2, 2), lambda w: cls(w, torch.ones(())), "weight"))
    with pytest.warns(sk.SubclassWarning, match=r"Doubled\.peak .* no gradient"):
        layer(torch.ones(2)).sum().backward()


def run_cell(source, name, **names):
    exec(compile(source, name, "exec"), {"__name__": "notebook", "aten": aten, **names})


CELL = "@cls.implements(aten.exp)\ndef _(*args):\n    return args[-1] * {}\n"


@pytest.mark.parametrize("second_name", ["<cell 1>", "<cell 2>"])
def test_a_cell_that_is_run_again_replaces_its_rule(second_name):
    class Linear(sk.Mode):
        pass

    wrapper = transparent()
    for factor, name in ((2, "<cell 1>"), (3, second_name)):
        run_cell(CELL.format(factor), name, cls=wrapper)
        run_cell(CELL.format(factor), name, cls=Linear)
        assert wrapper(torch.ones(())).exp().item() == factor
        with Linear():
            assert torch.ones(()).exp().item() == factor


def test_two_rules_in_one_cell_or_with_two_names_raise():
    cls = transparent()
    with pytest.raises(sk.SubclassError, match="two rules"):
        run_cell(CELL.format(2) + CELL.format(3), "<cell 1>", cls=cls)
    with pytest.raises(sk.SubclassError, match="two rules"):
        run_cell(CELL.format(2).replace("_(", "other("), "<cell 2>", cls=cls)
