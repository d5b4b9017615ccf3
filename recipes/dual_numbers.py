"""Forward-mode differentiation: each tensor carries its derivative in one direction.

The tangent follows the value. Views, indexing and `cat` move both with no rule, and an operator
such as SiLU or the mean squared error is split into the few that have one. Backward is made of
operators too, so the gradient of a dual weight is dual, and its tangent is a product with the
Hessian.

An operator that these rules do not reach raises, and the error holds a stub for the missing rule.
To differentiate real models, use `torch.func.jvp`; this shows how to carry something of your own.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk

aten = torch.ops.aten
LINEAR = {aten.neg.default, aten.sum.default, aten.sum.dim_IntList, aten.mean.default}


@sk.tensor
class Dual:
    value: torch.Tensor
    tangent: torch.Tensor = sk.field(follows=True)

    @classmethod
    def lift(cls, plain):
        return cls(plain, torch.zeros_like(plain))

    @classmethod
    def dispatch(cls, op, args, kwargs):
        return cls.per_field(op, args, kwargs) if op in LINEAR else NotImplemented


def parts(x):
    """The value and the tangent of a dual number, a plain tensor or a Python number."""
    if isinstance(x, Dual):
        return x.value, x.tangent
    return x, torch.zeros_like(x) if torch.is_tensor(x) else 0


@Dual.implements(aten.add)
def _(a, b, *, alpha=1):
    (x, dx), (y, dy) = parts(a), parts(b)
    return Dual(x + alpha * y, dx + alpha * dy)


@Dual.implements(aten.sub)
def _(a, b, *, alpha=1):
    return torch.add(a, b, alpha=-alpha)


@Dual.implements(aten.mul)
def _(a, b):
    (x, dx), (y, dy) = parts(a), parts(b)
    return Dual(x * y, dx * y + x * dy)


@Dual.implements(aten.mm.default)
def _(a, b):
    (x, dx), (y, dy) = parts(a), parts(b)
    return Dual(x @ y, dx @ y + x @ dy)


@Dual.implements(aten.pow.Tensor_Scalar)
def _(a, exponent):
    slope = exponent * a.value ** (exponent - 1) if exponent else 0
    return Dual(a.value**exponent, a.tangent * slope)


@Dual.implements(aten.reciprocal)
def _(a):
    return a**-1


@Dual.implements(aten.exp)
def _(a):
    y = a.value.exp()
    return Dual(y, a.tangent * y)


@Dual.implements(aten.sigmoid)
def _(a):
    y = a.value.sigmoid()
    return Dual(y, a.tangent * y * (1 - y))


def main():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 2))
    x, y = torch.randn(64, 8), torch.randn(64, 2)
    weights = {name: p.detach() for name, p in plain.named_parameters()}
    direction = {name: torch.randn_like(p) for name, p in weights.items()}

    model = copy.deepcopy(plain)
    sk.wrap(model, lambda weight, name: Dual(weight, direction[name]), with_name=True)
    loss = F.mse_loss(model(x), y)
    loss.backward()
    products = {name: p.grad.tangent for name, p in model.named_parameters()}

    def plain_loss(weights):
        return (torch.func.functional_call(plain, weights, x) - y).square().mean()

    _, (expected, slope) = torch.func.jvp(
        torch.func.grad_and_value(plain_loss), (weights,), (direction,)
    )

    def curvature(products):
        return sum((products[name] * direction[name]).sum() for name in direction)

    print(f"{'along a direction':20}{'Dual':>10}{'torch.func':>12}")
    print(f"{'slope':20}{loss.tangent:10.5f}{slope:12.5f}")
    print(f"{'curvature':20}{curvature(products):10.5f}{curvature(expected):12.5f}")
    torch.testing.assert_close((loss.tangent, products), (slope, expected))

    try:
        loss.cos()
    except sk.SubclassError as error:
        print(error)
    else:
        raise AssertionError("the tangent was dropped")


if __name__ == "__main__":
    main()
