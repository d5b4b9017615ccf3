"""The rewrites against `materialize` itself. Most run as plain torch, which needs no compiler."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import subclasskit as sk
from subclasskit.codegen import nodes, pieces, products, tracing, widening
from subclasskit.formats import MXFP8, NF4, Int4, Int8
from subclasskit.wrappers.encoded.decoders import take_apart

from .formats import UNSEEN, random_bytes

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
TABLE = torch.linspace(-2, 3, 16) ** 3


def rewritten(materialize, leaves):
    graph, constants = tracing.trace(materialize, leaves)
    inputs = [*leaves, *constants]
    plain = tracing.functional(graph, inputs)
    wide = widening.widen(plain, inputs)
    return wide, widening.as_bytes(inputs), tracing.needs_exact_rounding(plain)


def check_rewrites(materialize, leaves):
    dense = materialize(*leaves)
    graph, inputs, exact = rewritten(materialize, leaves)
    (decoded,) = products.decoded(graph, *inputs)
    rows, columns = (order or slice(None) for order in products.orders(graph))
    assert_close(decoded, dense[rows][:, columns], equal_nan=True)
    for dim, matrix in enumerate([dense.double().t(), dense.double()]):
        x = torch.randn(dense.shape[dim], dtype=dense.dtype)
        (got,) = products.one_row(graph, dim, exact, x, *inputs)
        check_product(got, matrix, x)


def check_product(got, matrix, x):
    terms = matrix.double() * x
    sizes = terms.abs().sum(1)
    bound = 8 * torch.finfo(x.dtype).eps * (sizes + sizes.mean())
    assert got.shape == bound.shape and ((got - terms.sum(1)).abs() <= bound).all()


@pytest.mark.parametrize("cls", [*UNSEEN, Int8, Int4, NF4, MXFP8])
def test_a_format(cls):
    w = cls.random(16, 128) if cls in UNSEEN else cls.encode(torch.randn(16, 128))
    leaves = []
    check_rewrites(take_apart(w, leaves), leaves)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_every_float8(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16).view(dtype)
    graph, inputs, _ = rewritten(lambda t: t.float(), [codes])
    assert_close(graph(*inputs), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
@pytest.mark.parametrize("divisor", [3, 81, 127, 300])
def test_every_quotient_and_remainder(dtype, divisor):
    def materialize(t):
        natural = t & torch.iinfo(dtype).max
        return torch.stack([t // divisor, t % divisor, natural // divisor, natural % divisor])

    codes = torch.arange(2**16).to(dtype)
    graph, inputs, _ = rewritten(lambda t: materialize(t).float(), [codes])
    assert torch.equal(graph(*inputs), materialize(codes).float())


ODD_WIDTHS = {
    5: lambda t: torch.stack([t // 3**k % 3 for k in range(5)], -1).flatten(1) - 1.0,
    8: lambda t: (t[..., None] & 1 << torch.arange(8).byte()).bool().flatten(1).float(),
    10: lambda t: (t.view(torch.int32)[..., None] >> torch.arange(0, 30, 3) & 7).flatten(1) - 4.0,
}


@pytest.mark.parametrize("count", ODD_WIDTHS)
def test_trits_signs_and_three_bits_are_split_and_never_divided(count):
    codes = random_bytes(16, 64)
    check_rewrites(ODD_WIDTHS[count], [codes])
    graph, _, _ = rewritten(ODD_WIDTHS[count], [codes])
    assert len(pieces.choices(pieces.digits_of(nodes.result_of(graph))[1])) == count
    assert not {"div", "floor_divide", "remainder"} & set(map(nodes.name_of, graph.graph.nodes))


class Expression:
    """A function of tensors that prints as its source, so that a failure can be read."""

    def __init__(self, source):
        self.source, self.call = source, eval(f"lambda a, b, scale: {source}")

    def __repr__(self):
        return self.source


def formatted(template, *parts):
    return st.builds(template.format, *parts)


def wider(inner):
    """Most of these wrap round for some bytes."""
    binary = st.sampled_from("+-*&|^")
    return st.one_of(
        formatted("({} {} {})", inner, binary, st.sampled_from([1, 3, 8, 15, 100, 127])),
        formatted("({} {} {})", inner, binary, inner),
        formatted("({} {} {})", inner, st.sampled_from(["<<", ">>"]), st.integers(0, 9)),
        formatted("({} {} {})", inner, st.sampled_from(["//", "%"]), st.sampled_from([3, 4, 16])),
        formatted("({} >> ({} & 15))", inner, inner),
        formatted("({}{})", st.sampled_from("-~"), inner),
        formatted("{}.to({})", inner, st.sampled_from(INTEGERS)),
        formatted("{}.bool().to({})", inner, st.sampled_from(INTEGERS)),
        formatted("{}.to(torch.uint8).view(torch.int8)", inner),
        formatted("torch.where({} > {}, {}, 5)", inner, st.sampled_from([-1, 7, 127]), inner),
    )


CODES = st.recursive(st.sampled_from("ab"), wider, max_leaves=6).map("({} + 0)".format) | wider(
    wider(wider(st.sampled_from("ab")))
)
PACKED = st.one_of(
    formatted("torch.cat([{}, {}], {})", CODES, CODES, st.integers(0, 2)),
    formatted("torch.stack([{}, {}], {})", CODES, CODES, st.integers(0, 3)),
    formatted("({}[..., None] >> torch.tensor([0, 4], dtype=torch.uint8))", CODES),
).map("{}.reshape(8, 4, 32)".format)
VALUES = st.sampled_from(
    [
        "{} * scale",
        "({}.float() - a[..., :1].float()) * scale",
        "({} - b[..., :1]) * scale",
        "{}.float() * scale + scale.flip(0)",
        "TABLE[({} & 15).long()] * scale",
        "TABLE[:7][({} % 7).long()] / (1 + scale)",
        "({} * scale).round()",
    ]
)
ENDS = st.sampled_from(["({}).flatten(1)", "({}).flatten(1).t()", "({}).reshape(32, 32)"])
MATERIALIZE = st.builds(
    lambda end, value, packed: Expression(end.format(value.format(packed))), ENDS, VALUES, PACKED
)


def random_fields():
    every = (torch.randperm(8 * 4 * 16) % 256).to(torch.uint8).view(8, 4, 16)
    return [every, random_bytes(8, 4, 16).view(torch.int8), torch.rand(8, 4, 1)]


@given(MATERIALIZE)
@settings(max_examples=60)
def test_a_generated_function(materialize):
    check_rewrites(materialize.call, random_fields())


@functools.cache
def class_of(source):
    @sk.autokernel
    @sk.tensor(name=f"tests.codegen.Generated{class_of.cache_info().misses}")
    class Generated:
        a: torch.Tensor
        b: torch.Tensor
        scale: torch.Tensor

        def materialize(self):
            return expression.call(self.a, self.b, self.scale)

    expression = Expression(source)
    return Generated


@given(MATERIALIZE)
@settings(max_examples=4)
@pytest.mark.filterwarnings("error::subclasskit.SubclassWarning")
def test_the_kernels_of_a_generated_function(materialize):
    # The second set of fields is one that the build has not compared.
    for fields in (random_fields(), random_fields()):
        w, dense = class_of(materialize.source)(*fields), materialize.call(*fields)
        for rows in (1, 20):
            x = torch.randn(rows, dense.shape[1])
            with sk.strict():
                check_product(F.linear(x, w)[0], dense, x[0])
