import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F

import subclasskit as sk
from tests.samples import Flipped, Tagged
from tests.wrappers.kinds import assert_same, leaves

aten = torch.ops.aten


def fresh(name="Fresh", base=Flipped):
    """Rules are for good, so each test has classes of its own."""
    return sk.tensor(type(name, (base,), {}))


def with_linear_rule(target=F.linear):
    cls, seen = fresh(), []

    @cls.implements(target)
    def _(input, weight, bias=None):
        if not isinstance(weight, cls):
            return NotImplemented
        seen.append(weight.shape)
        return F.linear(input, weight.backwards.flip(0, 1), bias)

    return cls, seen


CONTEXTS = {
    "training": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
}
in_every_context = pytest.mark.parametrize("context", CONTEXTS.values(), ids=CONTEXTS)
covers = pytest.mark.parametrize("cover", [lambda w: w, Tagged], ids=["bare", "covered"])
LINEARS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "keywords": lambda x, w, b: F.linear(input=x, weight=w),
    "batched": lambda x, w, b: F.linear(x.expand(2, 5, 4), w, b),
    "transposed": lambda x, w, b: x @ w.t(),
    "T": lambda x, w, b: x.expand(2, 5, 4) @ w.T,
    "addmm": lambda x, w, b: torch.addmm(b[:1], x, w.t()),
    "vector": lambda x, w, b: F.linear(x[0], w, b),
}


@in_every_context
@covers
@pytest.mark.parametrize("call", LINEARS.values(), ids=LINEARS)
def test_a_linear_rule_fires_however_it_is_reached(context, cover, call):
    cls, seen = with_linear_rule()
    ours, plain = leaves(lambda t: cover(cls.encode(t)), 3, 4)
    x, b = torch.randn(5, 4), torch.randn(3)
    with context(), sk.strict():
        result = call(x, ours, b)
    assert seen == [(3, 4)]
    assert_same(result, call(x, plain, b))


@covers
@pytest.mark.parametrize("call", LINEARS.values(), ids=LINEARS)
def test_a_rule_supplies_only_the_value(cover, call):
    cls, _ = with_linear_rule(aten.linear)
    ours, plain = leaves(lambda t: cover(cls.encode(t)), 3, 4)
    x, b = torch.randn(5, 4, requires_grad=True), torch.randn(3)
    found, wanted = (
        torch.autograd.grad(call(x, w, b).square().sum(), (x, w)) for w in (ours, plain)
    )
    assert_same(found, wanted)


@in_every_context
@covers
@pytest.mark.parametrize(
    ("target", "call"),
    [
        (aten.sum.default, torch.sum),
        (aten.sum, torch.sum),
        (torch.sum, lambda t: t.sum()),
        (aten.square, torch.square),
        (torch.Tensor.__matmul__, lambda t: torch.ones(2, 2) @ t),
        (F.softmax, lambda t: F.softmax(t, dim=0)),
        (torch.einsum, lambda t: torch.einsum("ii", t)),
    ],
    ids=["overload", "packet", "builtin", "composite", "operator", "python", "variadic"],
)
def test_every_kind_of_target(context, cover, target, call):
    cls = fresh()
    ours, plain = leaves(lambda t: cover(cls.encode(t)), 2, 2)
    marked = call(plain).detach() + 100
    cls.implements(target)(lambda *args, **kwargs: marked.clone())
    with context():
        result = call(ours)
    assert_same(result, marked)
    if context is contextlib.nullcontext:
        assert_same(
            *(
                torch.autograd.grad(r.flatten()[0], t)
                for r, t in [(result, ours), (call(plain), plain)]
            )
        )


def test_a_custom_operator():
    @torch.library.custom_op("test_rules::twice", mutates_args=())
    def twice(x: torch.Tensor, times: int = 2) -> torch.Tensor:
        return x * times

    cls = fresh()
    w = cls.encode(torch.arange(2.0))
    assert twice(w).tolist() == [0, 2]
    cls.implements(twice)(lambda x, times: cls(x.backwards * times))
    assert type(twice(w)) is cls and twice(w).tolist() == [0, 2]


def test_defaults_are_filled_in():
    cls, seen = fresh(), []

    @cls.implements(aten.add.Tensor)
    def _(a, b, *, alpha):
        seen.append(alpha)
        return NotImplemented

    @cls.implements(aten.slice.Tensor)
    def _(t, dim, start, end, step):
        seen.append(step)
        return NotImplemented

    w = cls.encode(torch.arange(3.0))
    assert (w + 1).tolist() == [1, 2, 3] and w[1:].tolist() == [1, 2]
    assert seen == [1, 1]


@pytest.mark.parametrize(
    ("target", "plain_call", "other_call", "name"),
    [
        (aten.add.Tensor, lambda w: w + w, lambda w: torch.add(w, w, alpha=2), "alpha"),
        (
            F.softmax,
            lambda w: F.softmax(w, 0),
            lambda w: F.softmax(w, 0, dtype=torch.half),
            "dtype",
        ),
    ],
)
def test_an_argument_that_a_rule_does_not_take_is_never_ignored(
    target, plain_call, other_call, name
):
    cls = fresh()
    cls.implements(target)(lambda a, b: torch.zeros(2))
    w = cls.encode(torch.ones(2))
    assert plain_call(w).tolist() == [0, 0]
    with pytest.raises(sk.SubclassError, match=f"Add `{name}` to the rule"):
        other_call(w)


def test_the_most_specific_rule_goes_first_and_may_decline():
    parent = fresh("Parent")
    child, other, order = fresh("Child", parent), fresh("Other"), []

    def declining(name):
        return lambda a, b: order.append(name) or NotImplemented

    parent.implements(aten.mul)(declining("packet"))
    parent.implements(aten.mul.Tensor)(declining("overload"))
    child.implements(aten.mul.Tensor)(declining("child"))
    sk.implements(aten.mul.Tensor, other, child)(declining("pair"))
    t = torch.arange(3.0)
    for a, b in [(child, other), (other, child)]:
        order.clear()
        assert torch.equal(a.encode(t) * b.encode(t), t * t)
        assert order == ["pair", "child", "overload", "packet"]


def test_a_duplicate_names_both_definitions():
    cls = fresh()
    cls.implements(aten.exp)(lambda t: t)
    with pytest.raises(sk.SubclassError, match=r"two rules:.*test_rules.py:\d+.*test_rules.py:\d+"):
        cls.implements(aten.sin, aten.exp)(lambda t: None)
    assert cls.encode(torch.zeros(1)).sin().item() == 0


@pytest.mark.parametrize("op", [aten.mm, aten.matmul])
def test_a_tie_raises_until_the_pair_has_a_rule(op):
    left, right = fresh("Left"), fresh("Right")
    left.implements(op)(lambda a, b: torch.zeros(1, 1))
    right.implements(op)(lambda a, b: torch.ones(1, 1))
    a, b = left.encode(torch.ones(1, 1)), right.encode(torch.ones(1, 1))
    with pytest.raises(sk.SubclassError, match=r"Left at .*Right at .*\n.*sk\.implements"):
        a @ b
    sk.implements(op, left, right)(lambda a, b: torch.full((1, 1), 2.0))
    assert (a @ b).item() == (b @ a).item() == 2


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda cls: cls.implements(), "needs an operator"),
        (lambda cls: cls.implements("mm"), "cannot have a rule for 'mm'"),
        (lambda cls: cls.implements(fresh), "tensors cannot override"),
        (lambda cls: cls.implements(aten.mm)(lambda a: a), r"does not fit(.|\n)*Tensor mat2"),
        (lambda cls: cls.implements(aten.addmm)(lambda f, t, args, kwargs: f), "own arguments"),
        (lambda cls: sk.implements(aten.mm, torch.Tensor), r"@sk\.tensor"),
    ],
)
def test_a_rule_that_could_never_fire(define, message):
    with pytest.raises(sk.SubclassError, match=message):
        define(fresh())


@in_every_context
def test_a_rule_never_gets_a_lazy_view(context):
    cls, seen = with_linear_rule()

    @cls.implements(aten.mul.Tensor)
    def _(a, b):
        seen.extend(t.shape for t in (a, b) if isinstance(t, cls))
        return NotImplemented

    ours, plain = leaves(cls.encode, 4, 4)
    x = torch.randn(2, 4)
    calls = [
        lambda w: F.linear(x, w[:2]),
        lambda w: F.linear(x, w.t()),
        lambda w: x @ w,
        lambda w: x @ w[:2].t(),
        lambda w: w[0] * 2,
    ]
    with context():
        for call in calls:
            assert_same(call(ours), call(plain))
        assert not seen
        assert_same(ours * ours[0], plain * plain[0])
    assert seen == [(4, 4)]


def test_a_view_rule_gives_a_wrapper_over_views_of_the_fields():
    @sk.tensor
    class Halved:
        half_: torch.Tensor

        def materialize(self):
            return self.half_ * 2

        @classmethod
        def encode(cls, dense):
            return cls(dense / 2)

    Halved.implements(aten.select.int)(lambda w, dim, index: Halved(w.half_.select(dim, index)))
    w = Halved.encode(torch.zeros(2, 3))
    assert w[1].half_.shape == (3,)
    w[1].add_(4)
    assert w.tolist() == [[0, 0, 0], [4, 4, 4]]


@in_every_context
def test_a_transparent_class_has_rules_too(context):
    cls = fresh("Counted", Tagged)
    cls.implements(aten.mm)(lambda a, b: cls(a.elem @ b.elem, a.label + b.label))
    t = torch.randn(2, 2)
    with context():
        result = cls(t, "a") @ cls(t, "b")
    assert result.label == "ab"
    assert_same(result, t @ t)


@pytest.mark.parametrize("op", [aten.sin, aten.square])
def test_a_rule_that_forgets_to_return_or_calls_itself(op):
    silent, endless = fresh(), fresh()
    silent.implements(op)(lambda t: None)
    endless.implements(op)(lambda t: op(t))
    with pytest.raises(sk.SubclassError, match="got None from the rule of Fresh"):
        op(silent.encode(torch.ones(1)))
    with pytest.raises(RecursionError, match="call its own operator"):
        op(endless.encode(torch.ones(1)))


def test_a_rule_added_after_a_call_is_found():
    parent, _ = with_linear_rule()
    child = fresh("Child", parent)
    x, w = torch.ones(1, 2), child.encode(torch.ones(2, 2))
    assert F.linear(x, w).tolist() == [[2, 2]]
    child.implements(F.linear)(lambda input, weight: input)
    assert F.linear(x, w) is x


def test_a_rule_of_one_class_does_not_make_that_of_another_run_twice():
    (cls, _), other, recording = with_linear_rule(), fresh(), []
    cls.implements(aten.tan)(lambda t: recording.append(t.requires_grad) or NotImplemented)
    other.implements(aten.tan, differentiable=True)(lambda t: NotImplemented)
    cls.encode(torch.ones(1)).tan()
    cls.encode(torch.ones(1)).requires_grad_().tan()
    assert recording == [False, True]


def test_a_mode_sees_the_same_operators_in_every_context():
    cls, seen = with_linear_rule()
    x, w, logs = torch.ones(1, 2), cls.encode(torch.ones(2, 2)).requires_grad_(), []
    observer = sk.observer(lambda op, args, kwargs, out: logs[-1].append(op))
    for context in CONTEXTS.values():
        logs.append([])
        with context(), observer():
            F.linear(x, w)
    assert logs == [[aten.t.default, aten.mm.default]] * 3 and len(seen) == 3


def test_a_function_rule_that_autograd_could_not_repeat_raises():
    cls = fresh()
    cls.implements(F.dropout)(lambda t, *rest: t.materialize() * torch.rand(t.shape))
    with pytest.raises(sk.SubclassError, match="random numbers"):
        F.dropout(cls.encode(torch.ones(2)).requires_grad_())


def test_only_classes_with_function_rules_pay_for_torch_function():
    cls = fresh()
    cls.implements(aten.mm)(lambda a, b: NotImplemented)
    assert not torch.overrides.has_torch_function((cls.encode(torch.ones(1)),))


def test_strict_shows_a_stub_that_works():
    cls = fresh()
    w = cls.encode(torch.ones(2))
    with sk.strict(), pytest.raises(sk.SubclassError, match="dense copy of Fresh") as caught:
        w + 1
    stub = str(caught.value).partition("\n\n")[2].replace("...", "return torch.zeros(2)")
    exec(stub, {"Fresh": cls, "torch": torch})
    with sk.strict():
        assert (w + 1).tolist() == [0, 0]


def test_fallbacks_are_counted_in_forward_and_backward_of_this_thread():
    w, x = Flipped.encode(torch.ones(2, 2)), torch.ones(2, 2, requires_grad=True)
    with sk.fallbacks() as outer:
        w.t().clone().exp()
        with sk.fallbacks() as inner:
            (x @ w).sum().backward()
        thread = threading.Thread(target=w.sin)
        thread.start()
        thread.join()
    w.cos()
    assert inner == {aten.mm.default: 2}
    assert outer == {aten.mm.default: 2, aten.exp.default: 1}
