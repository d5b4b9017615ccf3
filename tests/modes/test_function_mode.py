import copy
import pickle
import threading

import pytest
import torch
import torch._dynamo.testing
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.modes.examples import aten, doubled_linear, log, scaled_sin


def scaling(*ops):
    return sk.function_mode(lambda func, args, kwargs, *, by=2: func(*args, **kwargs) * by, ops=ops)


@sk.function_mode
def names(func, args, kwargs, *, sink):
    sink.append(func.__name__)
    return func(*args, **kwargs)


@sk.function_mode(ops=[F.linear])
def shifted_linear(func, args, kwargs):
    return func(*args, **kwargs) + 1


def with_doubled_linears(layer):
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        for name, p in twin.named_parameters():
            p *= 1 if "norm" in name else 2
    return twin


X = torch.linspace(0.1, 0.9, 4).view(2, 2)
SPELLINGS = {
    "matmul": [torch.matmul, torch.Tensor.matmul, torch.linalg.matmul, aten.matmul.default],
    "mul": [torch.mul, torch.multiply, torch.Tensor.__mul__, aten.mul],
    "pow": [torch.pow, torch.Tensor.pow, torch.Tensor.__pow__],
    "softmax": [F.softmax, torch.softmax, torch.Tensor.softmax, torch.special.softmax],
    "relu": [F.relu, torch.relu, torch.Tensor.relu],
    "tanh": [F.tanh, torch.tanh, torch.Tensor.tanh],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_names_all_and_is_taken_once(name):
    args = {"softmax": (X, 0), "relu": (X,), "tanh": (X,)}.get(name, (X, X))
    expected = 2 * SPELLINGS[name][0](*args)
    for named in SPELLINGS[name]:
        with scaling(named)():
            results = [called(*args) for called in SPELLINGS[name]]
        assert_close(results, [expected] * len(results))


def test_symbols_keywords_and_methods_with_another_order():
    calls = []
    taking = sk.function_mode(
        lambda func, args, kwargs: calls.append((args, kwargs)) or NotImplemented,
        ops=[F.linear, torch.where, torch.matmul, F.embedding],
    )
    w, mask, ids = X + 1, X > 0.5, torch.tensor([0])
    with taking():
        F.linear(weight=w, input=X, bias=None)
        chosen = X.where(mask, w)
        X @ w
        F.embedding(ids, w)
        torch.embedding(w, ids)
    expected = [(X, w), (mask, X, w), (X, w), (ids, w)]
    assert [list(map(id, args)) for args, _ in calls] == [list(map(id, e)) for e in expected]
    assert calls[0][1] == {"bias": None}
    assert_close(chosen, X.where(mask, w))


def test_a_custom_operator():
    @torch.library.custom_op("sk_tests::function_mode_twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with scaling(twice)(by=3):
        results = twice(X), torch.ops.sk_tests.function_mode_twice(X)
    assert_close(results, (6 * X, 6 * X))


@pytest.mark.parametrize("training", [True, False])
def test_it_sees_the_linear_layers_inside_attention(training):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True).train(training)
    x = torch.randn(2, 3, 8)
    with torch.set_grad_enabled(training):
        with doubled_linear():
            out = layer(x)
            assert torch.backends.mha.get_fastpath_enabled()
        assert_close(out, with_doubled_linears(layer)(x))


def test_what_it_calls_is_differentiated_and_backward_is_left_alone():
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return F.linear(x, w.round())

        @staticmethod
        def backward(ctx, grad):
            return F.linear(grad, ctx.saved_tensors[0].t()), None

    mode = sk.function_mode(lambda f, args, kwargs: StraightThrough.apply(*args), ops=[F.linear])
    x = X.clone().requires_grad_()
    with mode():
        out = F.linear(x, X)
        out.sum().backward()
    assert_close((out, x.grad), (X @ X.round().t(), torch.ones(2, 2) @ X))


def test_all_functions_in_order_with_bodies_and_without_attributes():
    with names(sink=(seen := [])):
        F.softmin(F.relu(X), 0).shape  # noqa: B018
    assert seen == ["relu", "softmin", "neg", "softmax"]


@pytest.mark.parametrize("fused", [False, True])
def test_order_among_function_modes_holds_inside_a_python_function(fused):
    attention, x = nn.MultiheadAttention(4, 1), torch.randn(3, 4)
    both = sk.function_mode(lambda f, a, k: 2 * f(*a, **k) + 1, ops=[F.linear])
    with both():
        expected = attention(x, x, x)
    if fused:
        with sk.fuse(doubled_linear(), log(sink=[]), shifted_linear()):
            assert_close(attention(x, x, x), expected)
    else:
        with doubled_linear(), shifted_linear():
            assert_close(attention(x, x, x), expected)


def test_outer_modes_still_get_a_python_function():
    class Foreign(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) + (10 if func is F.softmin else 0)

    with Foreign(), scaling(F.softmin)(), scaling(torch.softmax)(by=3):
        out = F.softmin(X, 0)
    assert_close(out, 2 * (3 * F.softmin(X, 0) + 10))


def test_with_dispatch_modes_and_a_default_device():
    with scaling(torch.sin)(by=3), scaled_sin(), torch.device("meta"):
        out, made = X.sin(), F.relu(torch.ones(1))
    assert made.is_meta
    assert_close(out, 6 * X.sin())


@sk.tensor
class Halved:
    stored: torch.Tensor

    def materialize(self):
        return self.stored * 2


@Halved.implements(F.linear)
def _(x, w, bias=None):
    return F.linear(x, w.stored, bias) + 100


@Halved.implements(F.softsign)
def _(x):
    return F.softsign(x.stored) + 100


def test_it_comes_before_the_rules_of_a_wrapper():
    w = Halved(X)
    with scaling(F.linear, F.softsign, torch.softmax)():
        results = F.linear(X, w), F.softsign(w), F.softmin(w, 0)
    expected = 2 * (X @ X.t() + 100), 2 * (F.softsign(X) + 100), 2 * F.softmin(2 * X, 0)
    assert_close(results, expected)


def test_another_librarys_subclass_keeps_its_class():
    class Plain(torch.Tensor):
        pass

    x = X.as_subclass(Plain)
    with scaling(torch.softmax, F.softmin)():
        out = F.softmin(x, 0)
    assert type(out) is Plain
    assert_close(out.as_subclass(torch.Tensor), 4 * F.softmin(X, 0))


def test_rules_come_first_decline_and_are_inherited():
    mode = scaling(torch.sin)

    class Child(mode):
        pass

    @mode.implements(torch.sin, F.linear)
    def _(self, x, weight=None):
        return x + self.options["by"] if x.dim() == 2 else NotImplemented

    row = X[0]
    with Child(by=5):
        results = X.sin(), row.sin(), F.linear(X, weight=X), F.linear(row, X)
    assert_close(results, (X + 5, 5 * row.sin(), X + 5, X @ row))
    with pytest.raises(sk.DefinitionError, match="two rules"):
        mode.implements(torch.Tensor.sin)(lambda self, x: x)


def test_modules():
    @sk.function_mode(ops=[F.linear], modules=True)
    def where(func, args, kwargs):
        places.append(sk.current_module().name)
        return NotImplemented

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for call in (model, torch.compile(model, backend="eager")):
        places = []
        with where():
            call(X)
        assert [name.rpartition(".")[2] for name in places] == ["0", "1"]


def test_carry_adds_what_is_missing_in_order():
    outer, inner, results = doubled_linear(), shifted_linear(), []
    with outer, scaled_sin(), inner:
        carried = sk.carry(lambda: results.append(F.linear(X.sin(), X)))
        carried()
    with inner:
        carried()
    thread = threading.Thread(target=carried)
    thread.start()
    thread.join()
    assert_close(results, [2 * F.linear(2 * X.sin(), X) + 1] * 3)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["inside", "carried", "both", "entered within", "outside", "late"])
def test_checkpoints(reentrant, how):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Tanh())
    x, modes = X.clone().requires_grad_(), sk.fuse(doubled_linear(), shifted_linear())
    plain = torch.autograd.grad(model(x).sum(), x)[0]
    expected = torch.autograd.grad(modes(model)(x).sum(), x)[0]

    def nested(x):
        return model[2:](checkpoint(model[:2], x, use_reentrant=reentrant))

    def forward(wrap=lambda fn: fn, fn=model):
        return checkpoint(wrap(fn), x, use_reentrant=reentrant).sum()

    if how in ("inside", "both"):
        with modes:
            (forward(fn=nested) if how == "inside" else forward(sk.carry)).backward()
    elif how == "carried":
        modes(forward)(sk.carry).backward()
    elif how == "entered within":
        forward(modes).backward()
    elif how == "late":
        modes(forward().backward)()
        expected = plain
    else:
        with pytest.raises(sk.DispatchError, match="recomputed without it"):
            modes(forward)().backward()
        return
    assert_close(x.grad, expected)


def test_mistakes():
    with pytest.raises(sk.DefinitionError, match="does not show"):
        scaling(nn.Linear)
    with pytest.raises(sk.DefinitionError, match="does not show"):
        scaling(nn.utils.clip_grad_norm_)
    for function in (F.linear, F.softmax):
        with pytest.raises(sk.DefinitionError, match=r"sk\.function_mode"):
            sk.mode(lambda op, args, kwargs: None, ops=[function])
    with pytest.raises(sk.ArgumentError, match="not functions"):
        sk.ModeTensor(X, doubled_linear())
    forgetful = sk.function_mode(lambda func, args, kwargs: None, ops=[F.linear])
    with pytest.raises(sk.DispatchError, match="returned None"), forgetful():
        F.linear(X, X)
    broken = sk.function_mode(lambda func, args, kwargs: len(1), ops=[torch.eq])
    with pytest.raises(TypeError, match="has no len"), broken():
        X == X  # noqa: B015


def test_pickling():
    with pickle.loads(pickle.dumps(sk.fuse(doubled_linear(by=3)))):
        assert_close(F.linear(X, X), 3 * X @ X.t())


class TestCompiled:
    @pytest.fixture(autouse=True)
    def _fresh_compiler(self):
        torch.compiler.reset()

    @pytest.mark.parametrize("backend", ["eager", "aot_eager"])
    @pytest.mark.parametrize("training", [True, False])
    def test_a_transformer_layer_is_one_graph_for_each_option(self, backend, training, request):
        request.addfinalizer(lambda: torch.backends.mha.set_fastpath_enabled(True))
        torch.backends.mha.set_fastpath_enabled(training)
        layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True).train(training)
        x = torch.randn(2, 3, 8, requires_grad=True)
        counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
        compiled = torch.compile(layer, backend=counter, fullgraph=True)

        def run(model, by):
            with torch.set_grad_enabled(training), doubled_linear(by=by):
                out = model(x)
                return out, training and torch.autograd.grad(out[0, 0, 0], x)

        for by in (2, 2, 3):
            assert_close(run(compiled, by), run(layer, by))
        assert counter.frame_count == 2
        with torch.set_grad_enabled(training):
            assert_close(compiled(x), layer(x))

    @torch.no_grad()
    def test_a_layer_that_torch_fuses_is_an_error(self):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
        x, backend = torch.randn(2, 3, 8), sk.compile_backend(doubled_linear(), compiler="eager")
        with pytest.raises(sk.DispatchError, match="set_fastpath_enabled"):
            torch.compile(layer, backend=backend)(x)
        with pytest.raises(sk.DispatchError, match="set_fastpath_enabled"), doubled_linear():
            torch.compile(layer, backend="eager")(x)

    @pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
    def test_the_graph_does_not_apply_it_again(self, backend):
        with scaling(torch.mm)():
            out = torch.compile(lambda x: x.mm(x), backend=backend, fullgraph=True)(X)
        assert_close(out, 2 * X @ X)

    def test_several_modes_rules_symbols_and_a_checkpoint(self):
        every = sk.function_mode(lambda func, args, kwargs: NotImplemented)
        every.implements(torch.cos)(lambda mode, x: x + 1)

        def f(x):
            y = checkpoint(lambda x: F.softmin(x @ x, 0).cos(), x, use_reentrant=False)
            return F.linear(y**2, weight=F.silu(F.relu(x)))

        x, results = X.clone().requires_grad_(), []
        named = scaling(torch.matmul, F.softmin, torch.softmax, torch.pow, F.relu, F.silu)
        for call in (f, torch.compile(f, backend="aot_eager", fullgraph=True)):
            with named(), every(), shifted_linear():
                out = call(x)
                results.append((out, torch.autograd.grad(out.sum(), x)))
        assert_close(*results)

    def test_graph_breaks_wrappers_and_entering_inside(self):
        @sk.function_mode(ops=[F.relu])
        def reading(func, args, kwargs):
            return func(*args, **kwargs) * (3 if args[0].sum() > 0 else 1)

        def f(x, w):
            y = F.linear(F.relu(x), w) + F.softsign(w)
            with shifted_linear():
                return F.linear(y, x)

        with reading(), doubled_linear():
            assert_close(torch.compile(f, backend="aot_eager")(X, Halved(X)), f(X, Halved(X)))

    def test_a_rule_of_a_wrapper_breaks_no_graph_of_plain_tensors(self):
        compiled = torch.compile(lambda x: F.softsign(x), backend="eager", fullgraph=True)
        with scaling(torch.abs)():
            out = compiled(X)
        assert_close(out, X / (2 * X.abs() + 1))

    @pytest.mark.parametrize(
        ("named", "call"), [(torch.sigmoid, F.sigmoid), (F.pad, lambda x: F.pad(x, (0, 1)))]
    )
    def test_a_call_that_dynamo_hides_is_an_error(self, named, call):
        compiled = torch.compile(lambda x: call(x + 1), backend="eager")
        with pytest.raises(sk.DispatchError, match="would miss it"), scaling(named)():
            compiled(X)

    def test_cond(self):
        x = X.clone().requires_grad_()
        with doubled_linear():
            out = torch.cond(x.sum() > 0, lambda x: F.linear(x, x), lambda x: x.cos(), (x,))
        expected = 2 * F.linear(x, x)
        assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in (out, expected)])
