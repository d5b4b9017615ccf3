"""Propagating wrappers, as a user would write them."""

import math

import torch
import torch.nn.functional as F

import subclasskit as sk

aten = torch.ops.aten


@sk.tensor
class Twin:
    a: torch.Tensor
    b: torch.Tensor = sk.field(follows=True)

    @classmethod
    def lift(cls, plain):
        return cls(plain, plain)

    @classmethod
    def dispatch(cls, op, args, kwargs):
        return cls.per_field(op, args, kwargs)


@sk.tensor
class Shadow:
    value: torch.Tensor
    exact: torch.Tensor = sk.field(follows=True, keep_dtype=True)

    @classmethod
    def lift(cls, plain):
        return cls(plain, plain.double())

    @classmethod
    def dispatch(cls, op, args, kwargs):
        return cls.per_field(op, args, kwargs)


@sk.tensor
class Masked:
    """It has no rule, so only the operators that move elements run on it."""

    value: torch.Tensor
    valid: torch.Tensor = sk.field(follows=True)
    label: str = "data"

    @classmethod
    def lift(cls, plain):
        return cls(plain, torch.ones_like(plain, dtype=torch.bool))


@sk.tensor
class Bare:
    """It has no rule and no `lift`."""

    value: torch.Tensor
    extra: torch.Tensor = sk.field(follows=True)


@sk.tensor
class Interval:
    low: torch.Tensor
    high: torch.Tensor = sk.field(follows=True)


@Interval.implements(F.linear, differentiable=True)
def _(input, weight, bias=None):
    middle = F.linear((input.high + input.low) / 2, weight, bias)
    radius = F.linear((input.high - input.low) / 2, weight.abs())
    return Interval(middle - radius, middle + radius)


@Interval.implements(torch.relu, differentiable=True)
def _(input):
    return Interval.per_field(aten.relu, (input,))


def names(text):
    return frozenset(text.split())


# Linear in all of their tensors together, so the tangent goes through them as the value does.
LINEAR = names(
    "neg sum mean cumsum index_put scatter_add put avg_pool2d avg_pool3d _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
    "_upsample_bilinear2d_aa _fft_r2c _fft_c2r _fft_c2c"
)
# Constant almost everywhere, so their results need no tangent.
STEPWISE = names(
    "eq ne lt le gt ge isnan isinf signbit sign floor ceil round trunc argmax argmin any "
    "logical_not logical_and logical_or logical_xor nonzero"
)
# They choose elements along a dimension, and return the indices too.
CHOOSING = names("sort topk max min median nanmedian kthvalue mode cummax cummin")


@sk.tensor
class Dual:
    value: torch.Tensor
    tangent: torch.Tensor = sk.field(follows=True)

    @classmethod
    def lift(cls, plain):
        return cls(plain, torch.zeros_like(plain))

    @classmethod
    def dispatch(cls, op, args, kwargs):
        name = op.overloadpacket.__name__
        if any(argument.is_out for argument in op._schema.arguments):
            return NotImplemented
        if name in LINEAR:
            return cls.per_field(op, args, kwargs)
        if name in STEPWISE:
            return op(*map(value, args), **kwargs)
        arguments = [argument.name for argument in op._schema.arguments]
        if name in CHOOSING and "dim" in arguments:
            x, place = args[0], arguments.index("dim")
            dim = args[place] if place < len(args) else kwargs.get("dim", -1)
            chosen, indices = op(x.value, *args[1:], **kwargs)
            kept = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
            return cls(chosen, x.tangent.gather(dim, kept).reshape(chosen.shape)), indices
        return NotImplemented


def value(x):
    return x.value if isinstance(x, Dual) else x


def chain(result, *terms):
    """The chain rule, from each operand and the derivative of the result in it."""
    tangent = sum(x.tangent * slope for x, slope in terms if isinstance(x, Dual))
    return Dual(result, tangent.to(result.dtype).expand_as(result))


SLOPES = {
    aten.exp: lambda x, y: y,
    aten.expm1: lambda x, y: y + 1,
    aten.log: lambda x, y: 1 / x,
    aten.log1p: lambda x, y: 1 / (1 + x),
    aten.log2: lambda x, y: 1 / (x * math.log(2)),
    aten.sqrt: lambda x, y: 0.5 / y,
    aten.rsqrt: lambda x, y: -0.5 * y**3,
    aten.reciprocal: lambda x, y: -y * y,
    aten.sin: lambda x, y: x.cos(),
    aten.cos: lambda x, y: -x.sin(),
    aten.tanh: lambda x, y: 1 - y * y,
    aten.sigmoid: lambda x, y: y * (1 - y),
    aten.erf: lambda x, y: (-x * x).exp() * 2 / math.sqrt(math.pi),
    aten.lgamma: lambda x, y: x.digamma(),
    aten.abs: lambda x, y: x.sgn(),
    aten.relu: lambda x, y: x > 0,
}


def unary(op, slope):
    @Dual.implements(op)
    def _(x):
        if x.is_complex():
            return NotImplemented
        y = op(x.value)
        return chain(y, (x, slope(x.value, y)))


for op, slope in SLOPES.items():
    unary(op, slope)


@Dual.implements(aten._to_copy)
def _(x, **options):
    dtype = options.get("dtype") or x.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    return aten._to_copy(x.value, **options)


@Dual.implements(aten.add)
def _(x, y, *, alpha=1):
    return chain(aten.add(value(x), value(y), alpha=alpha), (x, 1), (y, alpha))


@Dual.implements(aten.sub)
def _(x, y, *, alpha=1):
    return chain(aten.sub(value(x), value(y), alpha=alpha), (x, 1), (y, -alpha))


@Dual.implements(aten.mul)
def _(x, y):
    return chain(value(x) * value(y), (x, value(y)), (y, value(x)))


@Dual.implements(aten.div)
def _(x, y, *, rounding_mode=None):
    z = torch.div(value(x), value(y), rounding_mode=rounding_mode)
    return z if rounding_mode else chain(z, (x, 1 / value(y)), (y, -z / value(y)))


@Dual.implements(aten.pow)
def _(x, y):
    z = value(x) ** value(y)
    a, b = (torch.as_tensor(value(t), dtype=z.dtype, device=z.device) for t in (x, y))
    by_base = torch.where(b == 0, 0, b * a ** (b - 1))
    return chain(z, (x, by_base), (y, torch.where((a == 0) & (b >= 0), 0, z * a.log())))


def product(op):
    @Dual.implements(op)
    def _(x, y):
        terms = [op(x.tangent, value(y))] if isinstance(x, Dual) else []
        terms += [op(value(x), y.tangent)] if isinstance(y, Dual) else []
        return Dual(op(value(x), value(y)), sum(terms))


product(aten.mm.default)
product(aten.bmm.default)


@Dual.implements(aten.convolution)
def _(x, weight, bias, *options):
    x, weight = (t if isinstance(t, Dual) else Dual.lift(t) for t in (x, weight))
    tangent = aten.convolution(x.tangent, weight.value, None, *options)
    tangent += aten.convolution(x.value, weight.tangent, getattr(bias, "tangent", None), *options)
    return Dual(aten.convolution(x.value, weight.value, value(bias), *options), tangent)


def extreme(pairwise, reduction):
    """Equal elements share the derivative, as they do in torch."""

    @Dual.implements(pairwise)
    def _(x, y):
        z = pairwise(value(x), value(y))
        share = torch.where(value(x) == value(y), 0.5, (z == value(x)).to(z.dtype))
        return chain(z, (x, share), (y, 1 - share))

    @Dual.implements(reduction)
    def _(x, dim, keepdim):
        chosen = x.value == reduction(x.value, dim, True)
        tangent = (x.tangent * chosen).sum(dim, keepdim) / chosen.sum(dim, keepdim)
        return Dual(reduction(x.value, dim, keepdim), tangent)


extreme(aten.maximum, aten.amax)
extreme(aten.minimum, aten.amin)


@Dual.implements(aten.clamp)
def _(x, low, high):
    x = x if low is None else torch.where(x < low, low, x)
    return x if high is None else torch.where(x > high, high, x)


@Dual.implements(aten.var.correction)
def _(x, dim, *, correction, keepdim):
    centred = x - x.mean(dim, keepdim=True)
    total = (centred * centred).sum(dim, keepdim)
    count = x.numel() // max(total.numel(), 1)
    return total / max(count - (1 if correction is None else correction), 0)


@Dual.implements(aten.var_mean.correction)
def _(x, dim, *, correction, keepdim):
    return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@Dual.implements(aten.linalg_vector_norm)
def _(x, order, dim, keepdim, *, dtype):
    if order in (0, math.inf, -math.inf) or dtype:
        return NotImplemented
    norm = aten.linalg_vector_norm(x.value, order, dim, True)
    slope = torch.where(x.value == 0, 0, x.value.sgn() * (x.value.abs() / norm) ** (order - 1))
    result = aten.linalg_vector_norm(x.value, order, dim, keepdim)
    return Dual(result, (x.tangent * slope).sum(dim, keepdim))


@Dual.implements(aten.leaky_relu)
def _(x, slope):
    return torch.where(x > 0, x, x * slope)


@Dual.implements(aten.elu)
def _(x, alpha, scale, input_scale):
    return torch.where(x > 0, x, (x * input_scale).expm1() * alpha) * scale


@Dual.implements(aten.hardtanh)
def _(x, low, high):
    return chain(aten.hardtanh(x.value, low, high), (x, (x > low) & (x < high)))
