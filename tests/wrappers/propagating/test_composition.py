"""Propagating wrappers beside annotations, modes, other wrappers, files and the compiler."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE
from tests.wrappers.propagating.kinds import Dual, Interval, Masked, Shadow, Twin, aten


@sk.parameter
class Marked(nn.Parameter):
    group: str = "main"


@sk.tensor
class Tagged:
    elem: torch.Tensor


@sk.tensor
class Halved:
    stored: torch.Tensor

    def materialize(self):
        return self.stored * 2

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2)


@Halved.implements(F.linear)
def _(input, weight, bias=None):
    if not isinstance(weight, Halved):
        return NotImplemented
    return F.linear(input * 2, weight.stored, bias)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def parts(t):
    """The plain value and tangent, wherever the dual number is in a stack."""
    while not isinstance(t, Dual):
        t = t.elem if isinstance(t, Tagged) else t.materialize()
    assert Dual not in sk.layers(t.value)
    return sk.materialize(t.value), sk.materialize(t.tangent)


STACKS = {
    "alone": Dual,
    "in transparent": lambda a, b: Tagged(Dual(a, b)),
    "around transparent": lambda a, b: Dual(Tagged(a), Tagged(b)),
    "in encoded": lambda a, b: Halved.encode(Dual(a, b)),
    "around encoded": lambda a, b: Dual(Halved.encode(a), Halved.encode(b)),
}
stacks = pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)


def function(x, y):
    return F.linear(torch.cat([x, y]).tanh(), y) + (x * y).t()[0, :1]


@stacks
@pytest.mark.parametrize("other", STACKS.values(), ids=STACKS)
def test_any_two_stacks_meet(make, other):
    x, dx, y, dy = (randn(3, 3) for _ in range(4))
    out = function(make(x, dx), other(y, dy))
    assert_close(parts(out), torch.func.jvp(function, (x, y), (dx, dy)))


@stacks
@pytest.mark.parametrize("wrap", [Tagged, Halved.encode])
def test_another_kind_of_wrapper_is_a_plain_operand(make, wrap):
    x, dx, y = (randn(3, 3) for _ in range(3))
    wanted = torch.func.jvp(lambda x: function(x, y), (x,), (dx,))
    assert_close(parts(function(make(x, dx), wrap(y))), wanted)
    for write in (torch.Tensor.copy_, torch.Tensor.add_):
        target = wrap(y.clone())
        with pytest.raises(sk.SubclassError, match="would drop `tangent`"):
            write(target, make(x, dx))
        assert_close(sk.materialize(target), y)


@stacks
def test_a_write_reaches_both_fields(make):
    x, dx, y, dy = (randn(3, 3) for _ in range(4))
    w = make(x.clone(), dx.clone())
    w[1:].add_(Dual(y, dy)[1:])
    x[1:], dx[1:] = (x + y)[1:], (dx + dy)[1:]
    assert_close(parts(w), (x, dx))
    assert_close(parts(w.copy_(Dual(y, dy))), (y, dy))
    w[:1] = make(x, dx)[1:2]
    assert_close(parts(w)[1], torch.cat([dx[1:2], dy[1:]]))
    w.data = make(x, dx)
    assert_close(parts(w), (x, dx))
    w.data = y
    assert_close(parts(w), (y, torch.zeros_like(y)))
    assert_close(w[0, 0].item(), y[0, 0].item())


def test_the_data_of_another_wrapper_keeps_the_companion_or_raises():
    dual, tagged = Dual(randn(3), randn(3)), Tagged(randn(3))
    tagged.data = dual
    assert_close(parts(tagged), parts(dual))
    with pytest.raises(sk.SubclassError, match="would drop `tangent`"):
        Halved.encode(randn(3)).data = dual


def test_two_propagating_classes_must_be_nested():
    a, b, c, d, e, f = (randn(3) for _ in range(6))
    with pytest.raises(sk.SubclassError, match=r"mixes Twin with Dual(.|\n)*sk.implements"):
        torch.cat([Twin(a, b), Dual(c, d)])
    out = Dual(e, f) * Twin(Dual(a, b), Dual(c, d))
    assert_close((parts(out.a), parts(out.b)), ((a * e, a * f + b * e), (c * e, c * f + d * e)))


@stacks
def test_the_buffer_that_ddp_broadcasts_refuses_companions(make):
    with pytest.raises(sk.SubclassError, match="would drop `tangent`"):
        aten.flatten_dense_tensors([make(randn(3), randn(3))])


def through_torch_save(t):
    file = io.BytesIO()
    torch.save(t, file)
    return torch.load(io.BytesIO(file.getvalue()))


@stacks
@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, through_torch_save, lambda t: pickle.loads(pickle.dumps(t))],
)
def test_copies(make, duplicate):
    w = make(randn(3, 4), randn(3, 4)).t()[1:]
    assert sk.layers(duplicate(w)) == sk.layers(w)
    assert_close(parts(duplicate(w)), parts(w))


@stacks
def test_an_annotated_parameter_is_cast_saved_and_loaded(make, tmp_path):
    tangent, model = randn(3, 4), nn.Linear(4, 3).to(DEVICE)
    value = model.weight.detach().clone()
    model.weight = Marked(model.weight, group="first")
    sk.wrap(model, lambda t: make(t, tangent.clone()), "weight").double().float()
    sk.save(model, tmp_path / "model.safetensors")
    fresh = nn.Linear(4, 3).to(DEVICE)
    with pytest.raises(RuntimeError, match="would drop `tangent`"):
        fresh.load_state_dict(model.state_dict())
    for _ in range(2):
        sk.load(fresh, tmp_path / "model.safetensors")
        assert fresh.weight.group == "first"
        assert_close(parts(fresh.weight.detach()), (value, tangent))
        fresh.weight.detach().zero_()
    x = randn(2, 4)
    assert_close(parts(model(x))[1], x @ tangent.t())


def test_a_module_keeps_the_companions_dtype_through_casts_and_to_empty():
    model = sk.wrap(nn.Linear(2, 2), Shadow.lift).half().to("meta").to_empty(device=DEVICE)
    weight = model.weight
    assert (weight.dtype, weight.exact.dtype) == (torch.float16, torch.float64)
    assert weight.exact.device == DEVICE
    nn.init.ones_(weight)
    assert_close(weight.exact, torch.ones_like(weight.exact))


def test_an_exposed_companion_keeps_its_dtype():
    weight = sk.expose(sk.wrap(nn.Linear(2, 2).to(DEVICE), Shadow.lift)).half().weight
    assert (weight.dtype, weight.exact.dtype) == (torch.float16, torch.float64)


def test_exposed_fields_are_trained_apart():
    model = nn.Module()
    model.box = nn.Parameter(Interval(randn(3), randn(3)))
    sk.expose(model)
    sk.fields_of(model.box.relu(), differentiable=True)["high"].sum().backward()
    low, high = model.parameters()
    assert low.grad is None
    assert_close(high.grad, (high > 0).float())


def test_modes_see_the_wrapper_and_may_change_it():
    @sk.mode(ops=[aten.tanh])
    def damp(op, args, kwargs):
        return op(*args, **kwargs) * 0.5

    x, dx = randn(3), randn(3)
    with damp(), sk.wrapping(Tagged):
        out = Dual(x, dx).tanh()
    assert_close(parts(out), torch.func.jvp(lambda x: x.tanh() * 0.5, (x,), (dx,)))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@stacks
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_rules_moves_and_decompositions(make, dynamic):
    def step(x, y):
        return F.pad(F.silu(function(x, y)), (1, 0), value=2.0)

    x, dx, y, dy = (randn(3, 3) for _ in range(4))
    out = compiled(step, dynamic=dynamic)(make(x, dx), make(y, dy))
    assert_close(parts(out), torch.func.jvp(step, (x, y), (dx, dy)))


def test_a_compiled_function_builds_writes_to_and_reads_a_wrapper():
    def step(target, value, valid):
        target[1:] = Masked(value, valid)[:-1]
        return sk.materialize(target) * sk.fields_of(target)["valid"]

    value, valid, target = randn(4), randn(4) > 0, Masked.lift(randn(4))
    out = compiled(step)(target, value, valid)
    assert_close((target.valid[1:], out[1:]), (valid[:-1], (value * valid)[:-1]))


def test_a_compiled_backward_keeps_both_fields():
    def loss(w, x):
        return F.dropout(F.linear(x, w), 0.5).square().sum()

    a, x = randn(3, 4), randn(5, 4)
    w = Twin(a, 2 * a).requires_grad_()
    out = compiled(loss)(w, x)
    out.backward()
    assert_close((out.b, w.grad.b), (4 * out.a, 2 * w.grad.a))


@stacks
@pytest.mark.parametrize("loss", [torch.sum, lambda out: out.square().sum()])
def test_a_compiled_backward_gives_what_an_eager_one_does(make, loss):
    def step(x, weight):
        return F.linear(x, weight).sin()

    inputs = make(randn(2, 3), randn(2, 3)).requires_grad_(), randn(4, 3).requires_grad_()
    grads = (torch.autograd.grad(loss(f(*inputs)), inputs) for f in (compiled(step), step))
    assert_close(*([parts(grad) for grad in each] for each in grads))


def test_the_value_of_a_compiled_result_has_a_gradient():
    x = Dual(randn(3), randn(3)).requires_grad_()
    sk.materialize(compiled(torch.sin)(x)).sum().backward()
    assert_close(parts(x.grad), torch.func.jvp(torch.cos, (x.value,), (x.tangent,)))


def test_a_compiled_backward_does_not_drop_the_companion_of_a_gradient():
    x = randn(3).requires_grad_()
    out = compiled(torch.sin)(x) * Twin(randn(3), randn(3))
    with pytest.raises(sk.SubclassError, match="would drop `b`"):
        out.sum().backward()


def test_compiled_interval_bounds_have_the_gradients_of_eager_ones():
    net = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2)).to(DEVICE)

    def width(x):
        bounds = sk.fields_of(net(Interval(x - 0.1, x + 0.1)), differentiable=True)
        return (bounds["high"] - bounds["low"]).sum()

    x, params = randn(3, 2), list(net.parameters())
    assert_close(*(torch.autograd.grad(f(x), params) for f in (compiled(width), width)))


def test_export_follows_the_wrapper_but_not_what_is_taken_out_of_it():
    class Net(nn.Module):
        def __init__(self, last):
            super().__init__()
            self.last = last

        def forward(self, x):
            return self.last(x.sin())

    example, x = (Twin(randn(3), randn(3)) for _ in range(2))
    assert_close(torch.export.export(Net(torch.neg), (example,)).module()(x).b, -x.b.sin())
    for last in (sk.materialize, lambda t: sk.fields_of(t, differentiable=True)["b"]):
        with pytest.raises(sk.SubclassError, match="cannot follow"):
            torch.export.export(Net(last), (example,))
