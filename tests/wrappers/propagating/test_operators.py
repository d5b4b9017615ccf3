"""The four steps that an operator goes through, with plain torch on each field as the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE
from tests.wrappers.propagating.kinds import Bare, Dual, Masked, Shadow, Twin

aten = torch.ops.aten


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def masked(*shape):
    return Masked(randn(*shape), randn(*shape) > 0, "mine")


def on_device(values):
    return torch.tensor(values, device=DEVICE)


def some(x):
    return (torch.arange(x.numel(), device=DEVICE) % 3 == 0).view(x.shape)


def set_item(x, index, source):
    x[index] = source
    return x


# Each takes a wrapper or one of its fields, a plain tensor or its field, and a number or its field.
MOVES = {
    "views": lambda x, p, n: x.t()[1:, None].expand(3, 2, 3).diagonal(0, 0, 2),
    "reshape": lambda x, p, n: x.t().reshape(2, 6),
    "unfold": lambda x, p, n: x.unfold(1, 2, 1),
    "unbind": lambda x, p, n: x.unbind(1)[2],
    "as_strided": lambda x, p, n: x[1:].as_strided((2, 2), (1, 3), 2),
    "cat": lambda x, p, n: torch.cat([p, x]),
    "stack": lambda x, p, n: torch.stack([x, p], 1),
    "index": lambda x, p, n: x[on_device([2, 0]), on_device([1, 1])],
    "boolean index": lambda x, p, n: x[some(x)],
    "gather": lambda x, p, n: x.gather(1, some(x).long()),
    "embedding": lambda x, p, n: F.embedding(on_device([[2, 0]]), x),
    "where": lambda x, p, n: torch.where(some(x), x, p),
    "where a number": lambda x, p, n: torch.where(some(x), x, n),
    "masked_fill": lambda x, p, n: x.masked_fill(some(x), n),
    "masked_fill_": lambda x, p, n: x.masked_fill_(some(x), n),
    "index_fill": lambda x, p, n: x.index_fill(0, on_device([1]), n),
    "scatter": lambda x, p, n: x.scatter(0, on_device([[1, 0, 2, 2]]), p),
    "scatter a number": lambda x, p, n: x.scatter_(0, on_device([[1, 0, 2, 2]]), n),
    "pad": lambda x, p, n: F.pad(x, (1, -1, 2, 0), value=n),
    "roll": lambda x, p, n: x.roll(1, 1).flip(0).repeat(2, 1),
    "copy_": lambda x, p, n: x.copy_(p),
    "fill_": lambda x, p, n: x.fill_(n),
    "full_like": lambda x, p, n: torch.full_like(x, n),
    "set a slice": lambda x, p, n: set_item(x, (slice(None), 1), p[:, 0]),
    "set by a mask": lambda x, p, n: set_item(x, some(x), n),
    "t_": lambda x, p, n: x.t_().unsqueeze_(0),
    "out": lambda x, p, n: torch.cat([x[:1].clone(), p], out=x.new_empty(0)),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", MOVES)
def test_a_move_needs_no_rule_and_lifts_plain_operands(name, inference):
    x, plain = masked(3, 4), randn(3, 4)
    value = MOVES[name](x.value.clone(), plain, 2.5)
    valid = MOVES[name](x.valid.clone(), torch.ones_like(x.valid), True)
    with torch.inference_mode(inference):
        out = MOVES[name](x.clone(), plain, 2.5)
    assert_close((out.value, out.valid), (value, valid))
    assert (out.shape, out.stride(), out.label) == (value.shape, out.value.stride(), "mine")


def test_a_zero_that_an_operator_fills_in_is_lifted_too():
    x = Masked(randn(3, 3), torch.zeros(3, 3, dtype=torch.bool, device=DEVICE))
    assert_close(x.tril().valid, torch.ones_like(x.valid).triu(1))
    assert x.zero_().valid.all()


@pytest.mark.parametrize("name", ["cat", "where", "masked_fill", "pad", "copy_", "fill_"])
def test_a_plain_operand_needs_lift(name):
    x = Bare(randn(3, 4), randn(3, 4))
    before = x.value.clone()
    with pytest.raises(sk.SubclassError, match=r"`extra` of Bare(.|\n)*Bare.lift"):
        MOVES[name](x, randn(3, 4), 2.5)
    assert_close(x.value, before)


def test_a_rule_comes_before_dispatch_and_both_before_moves_and_decompositions():
    seen = []

    @sk.tensor
    class Logged:
        value: torch.Tensor
        extra: torch.Tensor = sk.field(follows=True)

        @classmethod
        def dispatch(cls, op, args, kwargs):
            seen.append(op)
            return NotImplemented

    @Logged.implements(aten.flip, aten.sigmoid, aten.mul.Tensor)
    def _(x, *rest):
        seen.append((x.value.shape, x.extra.shape))
        return NotImplemented if rest and isinstance(rest[0], list) else x.clone()

    x = Logged(randn(2, 3), randn(2, 3))
    out = x.t().flip(0)
    # The view reaches the rule with fields of its own.
    assert seen == [aten.t.default, ((3, 2), (3, 2)), aten.flip.default]
    assert_close(out.extra, x.extra.t().flip(0))
    seen.clear()
    F.silu(x)
    assert seen[:2] == [aten.silu.default, ((2, 3), (2, 3))]


def test_the_error_for_a_missing_rule_has_a_stub_that_registers():
    @sk.tensor
    class Fresh:
        value: torch.Tensor
        extra: torch.Tensor = sk.field(follows=True)

    x = Fresh(randn(3), randn(3))
    with pytest.raises(sk.SubclassError, match=r"sigmoid.*part of aten.silu.*`extra` of Fresh"):
        F.silu(x)
    with pytest.raises(sk.SubclassError) as caught:
        x.cumsum_(0)
    stub = str(caught.value).partition("\n\n")[2]
    stub = stub.replace("value=...", "input.value.cumsum(dim)").replace("extra=...", "input.extra")
    exec(stub, {"Fresh": Fresh, "torch": torch})
    wanted = x.value.cumsum(0)
    assert_close(x.cumsum_(0).value, wanted)


@pytest.mark.parametrize(
    "computes",
    [
        lambda x: x.index_put((on_device([0, 0]),), x[0].clone(), accumulate=True),
        lambda x: x.scatter_add(0, on_device([[0, 0]]), x),
        lambda x: x.view(torch.int32),
        lambda x: x[Masked(on_device([0, 1]), on_device([True, False]))],
        lambda x: torch.full((2,), x[0, 0]),
    ],
)
def test_what_only_looks_like_a_move_needs_a_rule(computes):
    with pytest.raises(sk.SubclassError, match="would drop `valid`"):
        computes(masked(2, 2))


def test_a_number_that_is_asked_for_is_the_values():
    x = Dual(on_device(2.5), on_device(7.0))
    assert (x.item(), float(x), int(x), bool(x), x.tolist(), f"{x:.1f}") == (
        *(2.5, 2.5, 2, True, 2.5, "2.5"),
    )
    with pytest.raises(sk.SubclassError, match="used as a number"):
        torch.add(x, x, alpha=x)


def test_writes_and_out_use_the_rule_of_the_operator_that_returns_its_result():
    a, da, b, db = (randn(2, 3) for _ in range(4))
    x = Dual(a.clone(), da.clone())
    x[1].mul_(Dual(b, db)[1])
    assert_close(x.tangent, torch.stack([da[0], (a * db + b * da)[1]]))
    out = Dual.lift(randn(0))
    assert torch.sin(Dual(a, da), out=out) is out
    assert_close((out.shape, out.tangent), (a.shape, da * a.cos()))
    with pytest.raises(sk.SubclassError, match="cannot write"):
        x[0].add_(x[None, 0])


WRITES = {
    "copy_": lambda plain, x: plain.copy_(x),
    "add_": lambda plain, x: plain.add_(x),
    "setitem": lambda plain, x: set_item(plain, 0, x[0]),
    "index_put_": lambda plain, x: set_item(plain, on_device([0]), x[0]),
    "fill_": lambda plain, x: plain.fill_(x[0, 0]),
    "out": lambda plain, x: torch.add(x, 1, out=plain),
    "foreach": lambda plain, x: torch._foreach_add_([plain], [x]),
    "set_": lambda plain, x: plain.set_(x),
    "statistics": lambda plain, x: F.batch_norm(x, plain[0], plain[1], training=True),
}


@pytest.mark.parametrize("cls", [Twin, Dual])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_plain_tensor_raises(cls, name):
    plain = randn(2, 2)
    before = plain.clone()
    with pytest.raises(sk.SubclassError, match=r"would drop `(b|tangent)`"):
        WRITES[name](plain, cls(randn(2, 2), randn(2, 2)))
    assert_close(plain, before)


def test_data_keeps_the_companion_or_raises():
    x, plain = masked(3), randn(3)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = x
    x.data = other = masked(2)
    assert_close(x.valid, other.valid)
    x.data = plain
    assert_close((x.value, x.valid), (plain, torch.ones_like(plain, dtype=torch.bool)))
    for raw in (lambda: int(x.data_ptr()), x.__dlpack__):
        with pytest.raises(sk.SubclassError, match="would drop `valid`"):
            raw()


def test_fields_that_share_memory_or_lie_differently_still_agree_with_plain_torch():
    a, b = randn(3, 4), randn(4, 3)
    same = Twin(*[a.clone()] * 2).add_(1)
    assert_close((same.a, same.b), (a + 1, a + 1))
    assert_close(Twin(a, b.t()).view(-1).b, b.t().reshape(-1))
    assert_close(Twin(a[0].expand(3, 4), a.clone()).t().b, a.t())
    offset = Twin(a[1:], b.flatten()[:8].view(2, 4))
    assert_close(offset.as_strided((2,), (2,), 5).b, b.flatten()[1:4:2])
    gaps = Twin(a[:, :3], (a * 2)[:, :3])
    assert_close(gaps.detach().t().b, 2 * a[:, :3].t())
    swapped = Twin(a.clone(), a * 2)
    swapped.copy_(Twin(swapped.b, swapped.a))
    assert_close((swapped.a, swapped.b), (a * 2, a))


def test_a_result_shares_no_field_with_its_operand():
    @sk.tensor
    class Kept:
        value: torch.Tensor
        extra: torch.Tensor = sk.field(follows=True)

    Kept.implements(aten.neg)(lambda x: Kept(-x.value, x.extra))
    x, other = Kept(randn(3), randn(3)), Kept(randn(3), randn(3))
    before = x.extra.clone()
    (-x).copy_(other)
    assert_close(x.extra, before)


def test_casts_leave_masks_and_keep_dtype_alone():
    x = randn(3, 3)
    assert Dual.lift(x).half().tangent.dtype == torch.float16
    assert masked(3).half().valid.dtype == torch.bool
    assert Masked.lift(x > 0).float().valid.dtype == torch.bool
    shadow = Shadow.lift(x)
    assert (shadow.half().dtype, shadow.half().exact.dtype) == (torch.float16, torch.float64)
    assert_close((shadow > 0).float().exact, (x > 0).double())
    assert_close(shadow.sum(dtype=torch.float16).exact, x.double().sum())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = shadow @ shadow
    assert out.dtype == torch.bfloat16
    assert_close(out.exact, x.double() @ x.double())


def test_a_shadow_runs_a_network_in_two_precisions():
    net = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.GELU(), torch.nn.LayerNorm(5))
    x, labels = randn(3, 4), on_device([0, 4, 2])
    out = F.cross_entropy(net.to(DEVICE)(Shadow.lift(x)), labels)
    assert_close(out.value, F.cross_entropy(net(x), labels))
    assert_close(out.exact, F.cross_entropy(net.double()(x.double()), labels), rtol=1e-12, atol=0)


@pytest.mark.parametrize("draw", [F.dropout, torch.randn_like, lambda x: x.clone().uniform_()])
@pytest.mark.parametrize("cls", [Twin, Shadow])
def test_every_field_gets_the_same_random_numbers(cls, draw):
    out = draw(cls.lift(randn(64)))
    value, companion = sk.fields_of(out).values()
    assert_close(companion.float(), value)


def test_per_field_refuses_results_of_different_shapes():
    with pytest.raises(sk.SubclassError, match=r"Twin.b has shape \(2, 1\)"):
        Twin(on_device([1.0, 0.0]), on_device([1.0, 1.0])).nonzero()


def test_static_fields_must_agree_or_be_merged():
    with pytest.raises(sk.SubclassError, match=r"Masked\.merge"):
        torch.cat([masked(2), Masked.lift(randn(2))])

    @sk.tensor
    class Joining(Masked):
        def merge(self, other):
            return {"label": self.label + other.label}

    x, y = (Joining(randn(2), randn(2) > 0, label) for label in "ab")
    assert torch.cat([x, y]).label == "ab"
