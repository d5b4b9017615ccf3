import copy
import pickle
import threading
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import subclasskit as sk
from tests.modes.examples import aten, log, scaled_sin, seen_in, shifted_sin, stack, unchanged


class ByHand(TorchDispatchMode):
    def __init__(self):
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **kwargs or {})


def test_a_mode_changes_only_its_operators_and_takes_options():
    x = torch.randn(3)
    with scaled_sin(by=3.0) as mode:
        sin, cos = x.sin(), x.cos()
    assert_close((sin, cos), (3 * x.sin(), x.cos()))
    assert isinstance(mode, TorchDispatchMode)
    assert repr(scaled_sin()) == "scaled_sin(by=2.0)"


def test_an_observer_gets_the_call_and_cannot_change_its_result():
    calls = []

    @sk.observer(ops=torch.add)
    def watch(op, args, kwargs, out):
        calls.append((op, args, kwargs, out))
        return out * 0

    x = torch.ones(2)
    with watch():
        out = torch.add(x, x, alpha=2).neg()
    ((op, args, kwargs, result),) = calls
    assert (op, kwargs) == (aten.add.Tensor, {"alpha": 2})
    assert args[0] is x
    assert (result.tolist(), out.tolist()) == ([3, 3], [-3, -3])


def test_a_training_step_shows_what_a_hand_written_mode_sees():
    def step():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
        model(torch.randn(2, 3)).square().sum().backward()
        torch.optim.AdamW(model.parameters()).step()

    with ByHand() as expected:
        step()
    seen = seen_in(step)
    assert {aten.addmm.default, aten.native_layer_norm_backward.default} <= set(seen)
    assert aten.addcdiv_.default in seen
    assert seen == expected.seen


def elementwise_operators():
    for name in dir(torch.Tensor):
        packet = getattr(aten, name, None) if not name.startswith("__") else None
        for overload in packet.overloads() if hasattr(packet, "overloads") else ():
            op = getattr(packet, overload)
            required = [str(a.type) for a in op._schema.arguments if not a.has_default_value()]
            if torch.Tag.pointwise in op.tags and required in (["Tensor"], ["Tensor"] * 2):
                yield op, len(required)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_observer_passes_on_the_very_overload_that_it_was_given(shape):
    checked = 0
    for op, count in elementwise_operators():
        for dtype in (torch.float32, torch.int64):
            args = [torch.ones(shape, dtype=dtype) for _ in range(count)]
            try:
                with ByHand() as expected:
                    op(*args)
            except (RuntimeError, TypeError):
                continue
            with ByHand() as below, log(sink=[]):
                op(*args)
            assert below.seen == expected.seen
            checked += 1
    assert checked > 200


def attend(layer):
    x = torch.randn(2, 3, 8)
    return layer(x, x * 2, x * 3)[0]


PROGRAMS = {
    "linear": (lambda: nn.Linear(4, 2), lambda m: m(torch.randn(2, 3, 4))),
    "conv": (lambda: nn.Conv2d(1, 2, 2), lambda m: F.max_pool2d(m(torch.randn(1, 1, 5, 5)), 2)),
    "norm": (lambda: nn.BatchNorm1d(4), lambda m: m(torch.randn(3, 4))),
    "attention": (lambda: nn.MultiheadAttention(8, 2), attend),
    "recurrent": (lambda: nn.GRU(3, 2), lambda m: m(torch.randn(2, 1, 3))[0]),
    "literal": (nn.Identity, lambda m: torch.tensor([[1.0, 2.0]]).reshape(2).double()[0].item()),
    "loss": (nn.Identity, lambda m: F.cross_entropy(torch.randn(2, 3), torch.tensor([0, 1]))),
    "resize": (nn.Identity, lambda m: F.interpolate(torch.randn(1, 1, 2, 2), scale_factor=2)),
    "einsum": (nn.Identity, lambda m: torch.einsum("ij,kj", *torch.randn(4, 2).chunk(2))),
    "sparse": (nn.Identity, lambda m: torch.eye(2).to_sparse() @ torch.randn(2, 2)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_inference_mode_shows_the_same_operators_as_no_grad(name):
    build, run = PROGRAMS[name]
    results = []
    for context in (torch.no_grad, torch.inference_mode):
        torch.manual_seed(0)
        model = build()
        with context(), log(sink=(outer := [])), scaled_sin(), log(sink=(inner := [])):
            out = run(model)
        assert outer == inner
        results.append((inner, out))
    assert results[0][0] == results[1][0]
    assert_close(results[0][1], results[1][1])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_keep_their_own_kernels(layout):
    rows, weight = [torch.randn(2, 3), torch.randn(4, 3)], torch.randn(5, 3)
    nested = torch.nested.nested_tensor(rows, layout=layout)
    with torch.inference_mode(), unchanged():
        out = F.linear(nested, weight)
    assert_close(list(out.unbind()), [row @ weight.t() for row in rows])


@pytest.mark.parametrize("make", [unchanged, lambda: log(sink=[])])
def test_lazy_conjugates_stay_right(make):
    a = torch.randn(3, 4, dtype=torch.complex64)
    with make(), make():
        inverse = torch.linalg.pinv(a)
    assert_close(inverse, torch.linalg.pinv(a))


def test_a_handler_can_use_conjugates():
    @sk.mode(ops=aten.neg)
    def other(op, args, kwargs):
        return args[0].conj() + args[0].conj().imag

    z = torch.tensor([1 + 2j])
    with other():
        assert (-z).tolist() == [-1 - 2j]


def test_a_class_keeps_state_and_may_both_dispatch_and_observe():
    class Count(sk.Mode, ops=[aten.sin]):
        def __init__(self):
            self.ops = []

        def dispatch(self, op, args, kwargs):
            return NotImplemented if args[0].dim() else args[0] * 0

        def observe(self, op, args, kwargs, out):
            self.ops.append(out.sum().item())

    with Count() as count:
        torch.tensor(1.0).sin().cos()
        torch.ones(1).sin()
    assert count.ops == pytest.approx([0, 0.841471])


def test_ops_may_be_given_to_the_constructor():
    class Zero(sk.Mode):
        def dispatch(self, op, args, kwargs):
            return op(*args, **kwargs) * 0

    with Zero(ops=[aten.cos.default]):
        assert (torch.zeros(1).cos().item(), torch.zeros(1).exp().item()) == (0, 1)


def test_rules_fill_defaults_decline_and_are_inherited():
    class Base(sk.Mode):
        offset = 100

    class Derived(Base):
        pass

    @Base.implements(aten.add.Tensor)
    def _(mode, a, b, alpha):
        return a + alpha * b + mode.offset

    @Derived.implements(torch.add)
    def _(mode, a, b, alpha=1):
        return a * 0 if alpha == 2 else NotImplemented

    one = torch.ones(())
    with Derived():
        results = [one + one, one.add(one, alpha=2), one * 5]
    with Base():
        results.append(one.add(one, alpha=2))
    assert torch.stack(results).tolist() == [102, 0, 5, 103]
    with pytest.raises(sk.SubclassError, match="two rules"):
        Base.implements(aten.add.Tensor)(lambda mode, a, b, alpha: a)


def test_a_rule_comes_before_the_function_and_reads_its_options():
    @sk.mode(ops=aten.sin)
    def fill(op, args, kwargs, *, value=7):
        return torch.full_like(args[0], value)

    @fill.implements(aten.sin, aten.cos)
    def _(mode, x):
        return NotImplemented if x.dim() else torch.full_like(x, -mode.options["value"])

    with fill():
        results = [
            f(x).item() for x in (torch.zeros(()), torch.zeros(1)) for f in (aten.sin, aten.cos)
        ]
    assert results == [-7, -7, 7, 1]


def test_the_tensors_of_a_call_can_be_listed():
    a, b, c = torch.ones(3)
    found = sk.tensors_in((1, [a, None], "s"), {"out": [b], "alpha": 2}, c, None)
    assert list(map(id, found)) == [id(a), id(b), id(c)]


def test_custom_operators_can_be_named():
    @torch.library.custom_op("sk_modes::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    @sk.mode(ops=[triple])
    def negate(op, args, kwargs):
        return -op(*args, **kwargs)

    with negate():
        assert triple(torch.ones(())).item() == -3


def test_modes_are_reentrant_and_decorate_functions():
    mode, x = scaled_sin(), torch.randn(2)

    @mode
    def sine(x):
        """Doc."""
        return x.sin()

    with mode:
        twice = sine(x)
        once = x.sin()
    assert_close((twice, once, sine(x)), (4 * x.sin(), 2 * x.sin(), 2 * x.sin()))
    assert (sine.__name__, sine.__doc__) == ("sine", "Doc.")


def test_a_function_mode_can_be_subclassed():
    class Negated(scaled_sin):
        def dispatch(self, op, args, kwargs):
            return -super().dispatch(op, args, kwargs)

    x = torch.randn(2)
    assert_close(Negated(by=3)(torch.sin)(x), -3 * x.sin())


def test_a_function_mode_can_be_copied_and_pickled():
    x = torch.randn(2)
    for twin in (copy.copy(scaled_sin(by=5)), pickle.loads(pickle.dumps(scaled_sin(by=5)))):
        assert_close(twin(torch.sin)(x), 5 * x.sin())


def nested(first, second, ours_first):
    return (first, second) if ours_first else (second, first)


@pytest.mark.parametrize("ours_first", [True, False])
class TestWithTorchContexts:
    def test_autocast(self, ours_first):
        layer, x = nn.Linear(4, 4), torch.randn(2, 4)
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            expected = layer(x).sin() * 2
        a, b = nested(
            scaled_sin(),
            torch.autocast(torch.get_default_device().type, torch.bfloat16),
            ours_first,
        )
        with a, b:
            out = layer(x).sin()
        assert out.dtype == torch.bfloat16
        assert_close(out, expected)

    def test_fake_tensors(self, ours_first):
        def run():
            nn.Linear(4, 2)(torch.ones(3, 4)).sin().sum().backward()
            return torch.ones(3)

        a, b = nested(sk.fuse(log(sink=(seen := [])), scaled_sin()), FakeTensorMode(), ours_first)
        with a, b:
            out = run()
        assert isinstance(out, FakeTensor)
        assert {aten.addmm.default, aten.mul.Tensor, aten.cos.default} <= set(seen)
        assert torch.ops.prim.device.default not in seen

    def test_flop_counter(self, ours_first):
        counter, x = FlopCounterMode(display=False), torch.randn(3, 3)
        a, b = nested(scaled_sin(), counter, ours_first)
        with a, b:
            out = (x @ x).sin()
        assert counter.get_total_flops() == 54
        assert_close(out, 2 * (x @ x).sin())

    def test_default_device(self, ours_first):
        a, b = nested(log(sink=(seen := [])), torch.device("meta"), ours_first)
        with a, b:
            out = torch.ones(2).sin()
        assert out.is_meta
        assert seen == [aten.ones.default, aten.sin.default]


class Mine(TypeError):
    pass


@sk.mode
def failing(op, args, kwargs, *, kind):
    raise kind("from the handler")


@pytest.mark.parametrize("kind", [KeyError, Mine, KeyboardInterrupt])
@pytest.mark.parametrize(
    "run",
    [
        lambda x, loss: x.sin(),
        lambda x, loss: x + x,
        lambda x, loss: x == x,
        lambda x, loss: 2**x,
        lambda x, loss: 2 - x,
        lambda x, loss: x[0],
        lambda x, loss: loss.backward(),
        lambda x, loss: torch.inference_mode()(F.linear)(x, x),
    ],
)
def test_an_exception_keeps_its_type_and_traceback(kind, run):
    x = torch.ones(2, 2, requires_grad=True)
    loss = x.sum()
    with ByHand() as outer:
        with (
            pytest.raises(kind, match="from the handler") as caught,
            failing(kind=kind),
            unchanged(),
        ):
            run(x, loss)
        assert stack() == [outer]
    assert "failing" in [frame.name for frame in traceback.extract_tb(caught.tb)]


def test_the_stack_is_whole_after_an_exception_inside_the_block():
    x = torch.ones(2, 2)
    with torch.inference_mode(), failing(kind=KeyError) as mode:
        with pytest.raises(KeyError):
            F.linear(x, x)
        assert stack() == [mode]


@pytest.mark.parametrize("make", [shifted_sin, ByHand, lambda: sk.fuse(shifted_sin())])
def test_leaving_out_of_order_is_an_error_and_changes_nothing(make):
    with scaled_sin() as first, make():
        before = stack()
        with pytest.raises(sk.SubclassError, match=r"scaled_sin.*out of order"):
            first.__exit__(None, None, None)
        assert stack() == before


def test_leaving_a_mode_that_was_not_entered_is_an_error():
    with pytest.raises(sk.SubclassError, match="not inside it"):
        scaled_sin().__exit__(None, None, None)


def test_a_block_does_not_reach_other_threads():
    x, results = torch.ones(()), []
    with scaled_sin():
        thread = threading.Thread(target=lambda: results.append(x.sin()))
        thread.start()
        thread.join()
    assert results == [x.sin()]


def test_forgetting_to_return_is_an_error():
    @sk.mode
    def forgetful(op, args, kwargs):
        op(*args, **kwargs)

    with pytest.raises(sk.SubclassError, match=r"returned None.*\n.*sk.observer"), forgetful():
        torch.ones(1)


@sk.mode
def rounded(op, args, kwargs, *, views=False):
    if op.is_view and not views:
        return NotImplemented
    out = op(*args, **kwargs)
    return tuple(t.round() for t in out) if isinstance(out, tuple) else out.round()


def test_a_new_result_for_a_write_goes_into_its_target():
    x, out, values = torch.tensor([0.2, 1.2]), torch.empty(0), torch.empty(2)
    source, indices = torch.tensor([2.7, 0.1]), torch.empty(2, dtype=torch.int64)
    with rounded():
        assert x.add_(0.4) is x
        torch.mul(source, 2, out=out)
        torch.sort(source, out=(values, indices))
    assert [t.tolist() for t in (x, out, values, indices)] == [[1, 2], [5, 0], [0, 3], [1, 0]]


def test_a_mode_may_compute_a_write_out_of_place():
    @sk.mode(ops=[aten.add_, aten.neg])
    def stacked(op, args, kwargs):
        return args[0].repeat(2)

    x, out = torch.ones(2), torch.empty(0)
    with stacked():
        torch.neg(x, out=out)
        with pytest.raises(sk.SubclassError, match=r"shape \(4,\).*shape \(2,\)"):
            x.add_(1)
    assert (x.tolist(), out.tolist()) == ([1, 1], [1, 1, 1, 1])


def test_passing_a_write_on_to_a_foreign_subclass_adds_no_operator():
    seen = []

    class Foreign(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op)
            return torch.ones(2)

    x = torch.Tensor._make_wrapper_subclass(Foreign, (2,))
    with unchanged():
        x.add_(1)
    assert seen == [aten.add_.Tensor]


def test_a_copy_in_place_of_a_view_is_an_error():
    x = torch.zeros(2)
    with rounded(views=True):
        literal = torch.tensor(0.7)
        with pytest.raises(sk.SubclassError, match=r"copy for the view aten.select"):
            x[0] = literal
    assert literal == 1


def generator():
    yield


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: sk.mode(lambda op, args: None), r"does not take \(op, args, kwargs\)"),
        (lambda: sk.mode(lambda op, args, kwargs, scale=1: None), "options after a `\\*`"),
        (lambda: sk.observer(lambda op, args, kwargs: None), "kwargs, out"),
        (lambda: sk.mode([aten.mm]), "ops="),
        (lambda: sk.mode(aten.mm), "ops="),
        (lambda: sk.mode(ops=["mm"])(lambda op, args, kwargs: None), "'mm'.*not an operator"),
        (lambda: sk.mode(ops=[F.linear])(lambda op, args, kwargs: None), "aten.addmm"),
        (lambda: unchanged.implements(aten.matmul), "before any mode sees it"),
        (lambda: sk.Mode.implements(aten.mm), "mode of your own"),
        (lambda: type("M", (sk.Mode,), {"__torch_dispatch__": None}), "Override dispatch"),
        (lambda: type("M", (sk.Mode,), {"observe": lambda self, op: None}), "does not take"),
        (lambda: type("M", (sk.Mode,), {"observer": print})().__enter__(), "would do nothing"),
        (lambda: sk.fuse(sk.Mode()), "would do nothing"),
        (lambda: log(), "sink"),
        (lambda: log(snk=[]), "snk"),
        (lambda: scaled_sin(bye=1), "bye"),
        (lambda: scaled_sin(generator), "parentheses"),
        (lambda: scaled_sin()(generator), "runs after the call"),
        (lambda: sk.carry(3), "Pass a function"),
        (lambda: sk.fuse(scaled_sin), "Call it first"),
        (lambda: sk.fuse(ByHand()), "not an sk.Mode"),
        (sk.current_module, "modules=True"),
    ],
)
def test_mistakes_are_named(bad, message):
    with pytest.raises(sk.SubclassError, match=message):
        bad()
