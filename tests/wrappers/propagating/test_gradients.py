import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE
from tests.samples import Int8
from tests.wrappers.propagating.kinds import Dual, Interval, Shadow, Twin, aten


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def bounds_by_hand(net, low, high):
    for layer in net:
        if isinstance(layer, nn.Linear):
            up, down = layer.weight.clamp(min=0), layer.weight.clamp(max=0)
            low, high = (
                F.linear(a, up, layer.bias) + F.linear(b, down)
                for a, b in ((low, high), (high, low))
            )
        else:
            low, high = layer(low), layer(high)
    return low, high


def bounds_by_wrapper(net, low, high):
    return sk.fields_of(net(Interval(low, high)), differentiable=True).values()


def test_interval_bounds_train_a_network():
    torch.manual_seed(0)
    labels = torch.arange(32, device=DEVICE) % 2
    x = randn(32, 2) * 0.3 + (labels[:, None] * 2 - 1)
    first = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)).to(DEVICE)
    second, right = copy.deepcopy(first), F.one_hot(labels).bool()
    for net, bounds in ((first, bounds_by_wrapper), (second, bounds_by_hand)):
        optimizer, certified = torch.optim.SGD(net.parameters(), lr=0.3), []
        for _ in range(25):
            worst = torch.where(right, *bounds(net, x - 0.2, x + 0.2))
            certified.append((worst.argmax(1) == labels).float().mean())
            optimizer.zero_grad()
            F.cross_entropy(worst, labels).backward()
            optimizer.step()
        assert certified[0] < 0.6 and certified[-1] > 0.95
    assert_close(first.state_dict(), second.state_dict())


def test_fields_have_history_where_the_wrapper_was_built_from_them():
    x = randn(3).requires_grad_()
    fields = sk.fields_of(Interval(x - 1, x * x), differentiable=True)
    assert_close(torch.autograd.grad(fields["high"].sum(), x), (2 * x,))
    assert not sk.fields_of(Interval(x - 1, x * x))["high"].requires_grad


@pytest.mark.parametrize(
    "lose",
    [lambda w: w * 2, lambda w: w[1:], lambda w: w.mul_(2), lambda w: w.detach().requires_grad_()],
)
def test_fields_without_history_raise(lose):
    x = randn(3).requires_grad_()
    out = lose(Twin(x + 1, x * 2))
    with pytest.raises(sk.SubclassError, match=r"no history(.|\n)*differentiable=True"):
        sk.fields_of(out, differentiable=True)
    assert_close(sk.fields_of(out.detach(), differentiable=True)["b"], out.b)


def test_differentiable_rules_keep_history_through_shared_fields_views_and_each_other():
    @sk.tensor
    class Spread:
        middle: torch.Tensor
        radius: torch.Tensor = sk.field(follows=True)

    Spread.implements(aten.neg, differentiable=True)(lambda x: Spread(-x.middle, x.radius))
    Spread.implements(aten.t, differentiable=True)(lambda x: Spread.per_field(aten.t, (x,)))
    Spread.implements(aten.sin, differentiable=True)(lambda x: x.neg().t())
    middle, radius, weights = (
        randn(2, 3).requires_grad_(),
        randn(2, 3).requires_grad_(),
        randn(3, 2),
    )
    out = sk.fields_of(Spread(middle, radius).sin(), differentiable=True)
    ((out["middle"] + 2 * out["radius"]) * weights).sum().backward()
    assert_close((middle.grad, radius.grad), (-weights.t(), 2 * weights.t()))


def test_backward_notices_a_write_through_a_view_to_a_field_that_it_needs():
    x, weight = Interval(randn(2, 3), randn(2, 3)), randn(2, 3).requires_grad_()
    loss = (sk.fields_of(x)["high"] * weight).sum()
    x[0].copy_(x[1])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_the_gradient_of_the_wrapper_reaches_the_value_once():
    x = randn(3).requires_grad_()
    Shadow.lift(x).sin().sum().backward()
    assert type(x.grad) is torch.Tensor
    assert_close(x.grad, x.cos())
    (grad,) = torch.autograd.grad(sk.materialize(Shadow.lift(x).sin()).sum(), x)
    assert_close(grad, x.cos())


def test_backward_through_dual_numbers_gives_a_hessian_vector_product():
    def function(x):
        return (x.sin() @ x.t()).tanh().sum()

    x, direction = randn(3, 3), randn(3, 3)
    dual = Dual(x, direction).requires_grad_()
    function(dual).backward()
    assert_close(dual.grad.tangent, torch.autograd.functional.hvp(function, x, direction)[1])


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_trains_each_field_of_a_twin_as_plain_torch_does(options):
    a, b, x = randn(3, 4), randn(3, 4), randn(5, 4)
    params = [nn.Parameter(t) for t in (Twin(a.clone(), b.clone()), a, b)]
    for param in params:
        optimizer = torch.optim.AdamW([param], lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            F.linear(x, param).square().sum().backward()
            optimizer.step()
    assert_close((params[0].a, params[0].b), (a, b))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_refuses_to_drop_the_companion_of_a_gradient(options):
    weight = nn.Parameter(randn(3, 4))
    before = weight.detach().clone()
    F.linear(Twin(randn(2, 4), randn(2, 4)), weight).sum().backward()
    with pytest.raises(sk.SubclassError, match="would drop `b`"):
        torch.optim.SGD([weight], lr=0.1, **options).step()
    assert_close(weight, before)


@pytest.mark.parametrize("leaf", ["members", "flat"])
def test_a_flat_buffer_refuses_to_drop_the_companion_of_a_gradient(leaf):
    model = sk.FlattenParamsWrapper(nn.Linear(4, 3).to(DEVICE), leaf=leaf)
    with pytest.raises(sk.SubclassError, match="would drop"):
        model(Twin(randn(2, 4), randn(2, 4))).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_a_rule_finds_the_numbers_that_an_optimizer_takes_from_the_value():
    @sk.tensor
    class Careful(Twin):
        pass

    @Careful.implements(torch.ops.aten._local_scalar_dense)
    def _(input):
        raise FloatingPointError

    layer = sk.wrap(nn.Linear(2, 2), Careful.lift)
    layer(torch.ones(2)).sum().backward()
    with pytest.raises(FloatingPointError):
        torch.optim.Adafactor(layer.parameters()).step()


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("watched", [False, True])
def test_a_linear_rule_is_followed_through_an_encoded_weight(exposed, watched):
    layer = sk.wrap(nn.Linear(8, 4).to(DEVICE), Int8.encode, "weight")
    x = randn(3, 8)
    if exposed:
        sk.expose(layer)
    with sk.observer(lambda op, args, kwargs, out: None)() if watched else contextlib.nullcontext():
        bounds = sk.fields_of(layer(Interval(x - 1, x + 1)), differentiable=True)
    widths = [(bounds["high"] - bounds["low"]).sum(), 6 * sk.materialize(layer.weight).abs().sum()]
    assert_close(*widths)
    (trained,) = (p for name, p in layer.named_parameters() if name != "bias")
    assert_close(*(torch.autograd.grad(width, trained) for width in widths))
