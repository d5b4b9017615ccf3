import functools
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.modes.examples import aten, doubled_linear, log, low_precision, peak, scaled_sin


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(fn, *modes, compiler="aot_eager", **options):
    return torch.compile(fn, backend=sk.compile_backend(*modes, compiler=compiler), **options)


def step(call, model, x):
    """The output and every gradient. The loss is outside the modes on both sides."""
    x = x.clone().requires_grad_()
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    ramp = torch.linspace(1, 2, x.numel()).view_as(x)

    def run():
        out = model(x) if isinstance(call, sk.Mode) else call(x)
        out.backward(ramp)
        gradients = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return [out, *gradients]

    return list(map(sk.materialize, (call(run) if isinstance(call, sk.Mode) else run)()))


def taken(probe):
    """Its records, less the views, which tracing and eager do not make alike."""
    records = [r for r in probe.records if not r.op.is_view]
    probe.clear()
    return records


def assert_same_records(got, expected):
    assert [r[:2] for r in got] == [r[:2] for r in expected] != []
    assert_close([r.value for r in got], [r.value for r in expected])


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad.sin()


class Net(nn.Module):
    def __init__(self, how="plain"):
        super().__init__()
        self.how = how
        self.inner = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8, bias=False))
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        if self.how.endswith("checkpoint"):
            y = checkpoint(self.inner, x, use_reentrant=self.how == "reentrant checkpoint")
        else:
            y = self.inner(x)
        y = self.head(y.sin().relu_() + y)
        if self.how == "graph break":
            torch._dynamo.graph_break()
        return (Scale.apply(y) if self.how == "function" else y).tanh()


@pytest.mark.filterwarnings("error::subclasskit.SubclassWarning")
@pytest.mark.parametrize(
    "how", ["plain", "checkpoint", "reentrant checkpoint", "graph break", "function"]
)
def test_results_gradients_and_records_equal_eager(how):
    model, x, seen = Net(how), torch.randn(4, 8), peak()
    modes = sk.fuse(low_precision(), scaled_sin(), doubled_linear(), seen)
    expected, records = step(modes, model, x), taken(seen)
    fast = compiled(model, modes, fullgraph=how != "graph break")
    for _ in range(2):
        assert_close(step(fast, model, x), expected)
        assert_same_records(taken(seen), records)


def passed_on(forward):
    return functools.wraps(forward)(lambda *args: forward(*args))


class Decorated(Net):
    forward = passed_on(Net.forward)


def test_a_decorated_forward_keeps_its_module_names():
    model, x, seen = Decorated(), torch.randn(4, 8), peak()
    step(seen, model, x)
    records = taken(seen)
    step(compiled(model, seen, fullgraph=True), model, x)
    assert_same_records(taken(seen), records)


class Twin(Net):
    pass


def test_models_that_share_a_forward_and_a_backend_keep_their_names():
    x, seen = torch.randn(4, 8), peak()
    backend = sk.compile_backend(seen, compiler="aot_eager")
    for model, fast in [(m, torch.compile(m, backend=backend)) for m in (Net(), Twin())]:
        with torch.no_grad():
            seen(model)(x)
            records = taken(seen)
            fast(x)
        assert_same_records(taken(seen), records)


class Helped(Net):
    def forward(self, x):
        return Net.forward(self, x) + 1


@pytest.mark.parametrize("how", ["method", "submodule", "helper"])
def test_module_names_that_would_differ_from_eager_are_reported(how):
    def run(mode):
        backend = sk.compile_backend(mode, compiler="aot_eager")
        if how == "method":
            (model := Net()).compile(backend=backend)
        else:
            model = Helped("graph break") if how == "helper" else nn.Sequential(Net("graph break"))
            model = torch.compile(model, backend=backend)
        with torch.no_grad():
            model(torch.ones(8))

    with pytest.warns(sk.SubclassWarning, match=r"Net\.forward apart from the model"):
        run(peak())
    with pytest.raises(sk.DispatchError, match="module names"):
        run(changing(sk.mode, [aten.sin], "in the head"))


def test_inductor_really_rounds_with_dynamic_shapes_and_records():
    seen = sk.probe(peak._sk_function, ops=[aten.addmm, aten.mm, aten.cos], modules=True)()
    model = nn.Sequential(nn.Linear(8, 8))
    modes = sk.fuse(low_precision(), seen)
    fast = compiled(lambda x: model(x).sin(), modes, compiler="inductor", dynamic=True)
    whole = type("Whole", (), {"__call__": lambda _, x: model(x).sin()})()
    whole.parameters = model.parameters
    for rows in (3, 5):
        x = torch.randn(rows, 8)
        expected, records = step(modes, whole, x), taken(seen)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            assert_close(step(fast, model, x), expected)
        assert_same_records(taken(seen), records)
        assert not torch.allclose(expected[0], whole(x), atol=1e-4)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_backends_never_share_a_graph(compiler):
    x = torch.ones(2)

    def f(x):
        return x.sin()

    for by in (2.0, 3.0):
        assert_close(compiled(f, scaled_sin(by=by), compiler=compiler)(x), by * x.sin())
    torch.compiler.reset()
    assert_close(compiled(f, scaled_sin(by=3.0), compiler=compiler)(x), 3 * x.sin())
    assert_close(torch.compile(f, backend="aot_eager")(x), x.sin())


@sk.tensor
class Scaled:
    stored: torch.Tensor

    def materialize(self):
        return self.stored * 2


@sk.tensor
class Tagged:
    elem: torch.Tensor


@sk.mode(ops=[aten.mul])
def shifted_product(op, args, kwargs):
    return op(*args, **kwargs) + 1


@pytest.mark.parametrize("wrapper", [Scaled, Tagged])
def test_wrapped_weights_show_the_modes_nothing_of_their_insides(wrapper):
    model, x, seen = Net(), torch.randn(4, 8), peak()
    sk.wrap(model, wrapper, where="*.weight")
    modes = sk.fuse(low_precision(), shifted_product(), seen)
    expected, records = step(modes, model, x), taken(seen)
    assert_close(step(compiled(model, modes, fullgraph=True), model, x), expected)
    assert_same_records(taken(seen), records)


OPS = [aten.mm, aten.addmm, aten.silu, aten.silu_backward, aten.sin, aten.cos, aten.mul, aten.relu]
OPS += [aten.add, aten.tanh_backward, aten.sum]
CHANGES = {
    "scale": lambda out: out * 1.5,
    "clamp": lambda out: out.clamp(-0.3, 0.3),
    "round": lambda out: out.half().float(),
    "in the head": lambda out: out + 1 if sk.current_module().name == "Net.head" else out,
}


def changing(kind, ops, change):
    def handler(op, args, kwargs):
        return CHANGES[change](op(*args, **kwargs))

    return kind(handler, ops=ops, modules=True)()


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(
            st.just(sk.mode),
            st.lists(st.sampled_from(OPS), min_size=1, max_size=4),
            st.sampled_from(list(CHANGES)),
        )
        | st.tuples(
            st.just(sk.function_mode),
            st.lists(st.sampled_from([F.linear, F.silu, torch.add]), min_size=1, max_size=2),
            st.sampled_from(list(CHANGES)),
        ),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from(["plain", "checkpoint", "function"]),
)
def test_random_modes_equal_eager(drawn, how):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x, modes = Net(how), torch.randn(4, 8), [changing(*one) for one in drawn]
    expected = step(sk.fuse(*modes), model, x)
    assert_close(step(compiled(model, *modes, fullgraph=True), model, x), expected)


def test_a_mode_on_every_operator_writes_as_in_eager():
    @sk.mode
    def doubling(op, args, kwargs):
        return NotImplemented if op.is_view else op(*args, **kwargs) * 2

    def f(x):
        x[0].add_(1)
        return x.cos()

    ours, theirs = torch.ones(2, 2), torch.ones(2, 2)
    assert_close((compiled(f, doubling())(ours), ours), (doubling()(f)(theirs), theirs))
    copying = sk.mode(lambda op, args, kwargs: op(*args, **kwargs).clone())
    with pytest.raises(sk.DispatchError, match="a copy for the view"):
        compiled(f, copying())(ours)


def test_a_mode_on_every_operator_is_told_of_a_function_that_tracing_rewrites():
    every = sk.mode(lambda op, args, kwargs: NotImplemented)
    with pytest.warns(sk.SubclassWarning, match="traces instance_norm as other operators"):
        compiled(lambda x: F.instance_norm(x), every())(torch.ones(1, 1, 2))


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.5)

    def forward(self, x):
        x = F.interpolate(F.dropout(x), size=4, mode="linear")
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return self.attention(x, x, x)[0]


def test_a_mode_gets_the_operators_that_eager_runs_for_dropout_and_interpolation():
    model, mode = Dropping(), shifted_product()
    fast = compiled(model, mode, fullgraph=True)
    x, results = torch.randn(3, 2, 4), []
    for call in (mode, fast):
        torch.manual_seed(0)
        results.append(step(call, model, x))
    assert_close(*results)


def test_a_compiler_of_ones_own_gets_the_graphs():
    graphs, x = [], torch.ones(2, requires_grad=True)
    f = compiled(lambda x: x.sin(), scaled_sin(), compiler=lambda g, _: graphs.append(g) or g)
    f(x).sum().backward()
    assert len(graphs) == 2 and aten.mul.Tensor in [node.target for node in graphs[0].graph.nodes]


def test_a_compiled_function_inside_an_eager_checkpoint():
    x = torch.ones(2, requires_grad=True)
    f = compiled(lambda x: x.sin().square(), scaled_sin())
    checkpoint(f, x, use_reentrant=False).sum().backward()
    assert_close(x.grad, 4 * x.sin() * x.cos())


def test_backward_inside_the_compiled_function():
    x = torch.ones(2, requires_grad=True)
    mode = on_sine(lambda op, args, kwargs: op(*args) * 2)
    with pytest.warns(sk.SubclassWarning, match="graph break"):
        compiled(lambda x: x.sin().square().sum().backward(), mode)(x)
    assert_close(x.grad, 4 * x.sin() * x.cos())


def test_a_function_mode_applies_once_in_a_block_of_its_own():
    x = torch.ones(2, 2)
    f = compiled(lambda x: F.linear(x, x), doubled_linear())
    for by, expected in ((2, 2), (3, 6), (2, 2)):
        with doubled_linear(by=by):
            out = f(x)
        assert_close((out, f(x)), (expected * x @ x, 2 * x @ x))


def sine(mode):
    return compiled(lambda x: x.sin(), mode)


def on_sine(fn):
    return sk.mode(fn, ops=[aten.sin])()


class Counting(sk.Mode, ops=[aten.sin]):
    def __init__(self, count):
        self.count = count

    def dispatch(self, op, args, kwargs):
        self.count += 1
        return NotImplemented


CALLS, BOX = [], types.SimpleNamespace(last=None)
REFUSED = {
    "branch": (lambda: on_sine(lambda op, a, k: op(*a) if a[0].sum() > 0 else a[0]), "reads a"),
    "number": (lambda: on_sine(lambda op, a, k: op(*a) * max(a[0].sum().item(), 1)), "reads a"),
    "function": (
        lambda: sk.function_mode(lambda f, a, k: f(*a) if a[0].any() else a[0], ops=torch.sin)(),
        "reads a",
    ),
    "attribute": (lambda: Counting(0), "keeps state"),
    "tensor": (lambda: Counting(torch.zeros(())), "state"),
    "global": (lambda: on_sine(lambda op, a, k: CALLS.append(op) or op(*a)), "keeps state"),
    "object": (lambda: on_sine(lambda op, a, k: setattr(BOX, "last", op) or op(*a)), "keeps state"),
    "observer": (lambda: log(sink=[]), "keeps state"),
    "in place": (lambda: sk.mode(lambda op, a, k: op(*a), ops=[aten.add_])(), "in-place"),
    "replaced": (lambda: sk.mode(lambda op, a, k: 0, ops=[aten.native_batch_norm])(), "replaces"),
    "derivative": (
        lambda: sk.mode(lambda op, a, k: 0, ops=[aten.upsample_nearest2d_backward])(),
        "replaces",
    ),
    "wrapping": (lambda: sk.wrapping(Tagged), "classes of results"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_mode_that_cannot_be_traced_is_refused(case):
    make, reason = REFUSED[case]
    with pytest.raises(sk.SubclassError, match=reason):
        sine(make())(torch.ones(2))


def test_a_tensor_option_is_compiled_in_and_may_not_change():
    x, by = torch.ones(2), torch.tensor([2.0, 3.0])
    f = sine(scaled_sin(by=by))
    assert_close(f(x), by * x.sin())
    by += 1
    with pytest.raises(sk.DispatchError, match="has changed"):
        f(x)


def test_mistakes():
    with pytest.raises(sk.ArgumentError, match="not a backend"):
        sk.compile_backend(scaled_sin(), compiler="indcutor")
    with pytest.raises(sk.ArgumentError, match="Call it first"):
        sk.compile_backend(scaled_sin)
    f = compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), scaled_sin())
    with pytest.raises(sk.DispatchError, match="inside cond"):
        f(torch.ones(2))


def test_code_that_would_run_without_the_modes_is_reported():
    x, outside = torch.ones(2), torch.compiler.disable(lambda x: x.sin())
    mode = scaled_sin(by=7.0)
    with pytest.warns(sk.SubclassWarning, match="graph break"):
        compiled(lambda x: outside(x + 1), mode)(x)
    with pytest.warns(sk.SubclassWarning, match="graph break"):
        compiled(lambda x: outside(x) + 1, mode)(x)
    f = sine(mode)
    f(x)
    with pytest.warns(sk.SubclassWarning, match=r"runs without scaled_sin\(by=7"), log(sink=[]):
        f(x)
    with warnings.catch_warnings(record=True) as given, mode:
        warnings.simplefilter("always")
        out = f(x)
    assert_close(out, 7 * x.sin())
    assert not [warning for warning in given if "by=7" in str(warning.message)]


def test_a_function_that_dynamo_gives_up_on_is_reported():
    def loop(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    for action in ("error", "always"):
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter(action, sk.SubclassWarning)
            compiled(loop, scaled_sin())(torch.ones(2))
        assert any("given up on loop" in str(warning.message) for warning in given)
    torch.compiler.reset()
    unused = sk.compile_backend(scaled_sin())
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        torch.compile(loop, backend="eager")(torch.ones(2))
    assert not [warning for warning in given if repr(unused) in str(warning.message)]


def test_the_limit_of_recompilations_is_reported_before_it_drops_the_modes():
    x = torch.ones(2)
    with torch._dynamo.config.patch(recompile_limit=2):
        sine(scaled_sin(by=4.0))(x)
        with pytest.warns(sk.SubclassWarning, match="limit of recompilations"):
            assert_close(sine(scaled_sin(by=5.0))(x), 5 * x.sin())
