"""A `TypeError` from a rule, a hook or a mode is never lost under an operator symbol."""

import contextlib
import functools
import gc
import operator
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import subclasskit as sk

aten = torch.ops.aten
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
ARITHMETIC += ["and", "or", "xor", "lshift", "rshift"]
NAMES = [*ARITHMETIC, *(f"i{name}" for name in ARITHMETIC), "eq", "ne", "lt", "le", "gt", "ge"]
armed = []


def fail_once():
    """Only once, so that a retry through another symbol would succeed and hide the error."""
    if armed:
        raise armed.pop()


@contextlib.contextmanager
def failing(expected):
    armed[:] = [error := TypeError("my own bug")]
    try:
        with pytest.raises(expected, match="my own bug") as caught:
            yield
    finally:
        armed.clear()
    assert error in (caught.value, caught.value.__cause__)


@sk.tensor
class Dispatching:
    elem: torch.Tensor

    @classmethod
    def dispatch(cls, op, args, kwargs):
        fail_once()
        return NotImplemented


@sk.tensor
class Encoded:
    elem: torch.Tensor

    def materialize(self):
        fail_once()
        return self.elem.clone()

    @classmethod
    def encode(cls, dense):
        return cls(dense.clone())


@sk.tensor
class Ruled:
    elem: torch.Tensor


@Ruled.implements(torch.add, torch.eq, torch.lt, differentiable=True)
def _(a, b, **kwargs):
    fail_once()
    return NotImplemented


@sk.parameter
class Marked(nn.Parameter):
    pass


@sk.mode
def faulty(op, args, kwargs):
    fail_once()
    return NotImplemented


def parameter(t):
    return nn.Parameter(t, requires_grad=False)


WRAPPERS = {
    "dispatch": Dispatching,
    "materialize": Encoded,
    "nested": lambda t: Ruled(Encoded(t)),
    "annotated": lambda t: Marked(Encoded(t), requires_grad=False),
    "ModeTensor": functools.partial(sk.ModeTensor, under=faulty()),
}


def cases(wrap):
    """Each symbol, with a wrapper on either side of each kind of operand."""
    others = [wrap, torch.clone, parameter, lambda t: 2]
    for name in NAMES:
        dtype = torch.float32 if "truediv" in name else torch.int64
        for other in others[: 3 if "matmul" in name else 4]:
            for left, right in ((wrap, other), (other, wrap)):
                a, b = torch.tensor([[5, 2], [3, 4]]), torch.tensor([[1, 2], [2, 3]])
                yield getattr(operator, f"__{name}__"), left(a.to(dtype)), right(b.to(dtype))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_every_symbol_on_a_wrapper_reports_the_error(kind):
    for symbol, a, b in cases(WRAPPERS[kind]):
        with failing(sk.SubclassError):
            symbol(a, b)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_named_call_raises_the_type_error_and_only_once(kind):
    w = WRAPPERS[kind](torch.ones(2))
    for call in (torch.add, torch.eq, lambda a, b: a.ne(1)):
        with failing(TypeError):
            call(w, w)
        assert_close(sk.materialize(w + w), torch.full((2,), 2.0))


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.device("cpu")])
@pytest.mark.parametrize("wrap", [Ruled, Encoded])
def test_symbols_that_python_calls_itself(wrap, context):
    a, b, p = wrap(torch.ones(1)), wrap(torch.ones(1)), parameter(torch.ones(1))
    for call in (lambda: a in [b], lambda: sum([a], b), lambda: sorted([a, b]), lambda: p < a):
        with context(), failing(sk.SubclassError):
            call()


def test_merge_and_encode():
    @sk.tensor
    class Merging:
        elem: torch.Tensor
        tag: int

        def merge(self, other):
            fail_once()

    @sk.tensor
    class Encoding:
        elem: torch.Tensor

        def materialize(self):
            return self.elem.clone()

        @classmethod
        def encode(cls, dense):
            fail_once()

    with failing(sk.SubclassError):
        operator.eq(Merging(torch.ones(1), 1), Merging(torch.ones(1), 2))
    with failing(sk.SubclassError):
        operator.iadd(Encoding(torch.ones(1)), 1)


@pytest.mark.parametrize("wrap", [torch.clone, Encoded])
def test_every_symbol_under_a_mode_leaves_the_block_as_the_type_error(wrap):
    for symbol, a, b in cases(wrap):
        with failing(TypeError), faulty():
            symbol(a, b)
        with faulty():
            carried = sk.carry(symbol)
        with failing(TypeError):
            carried(a, b)


def test_no_symbol_under_a_mode_gives_an_answer():
    for symbol, a, b in cases(torch.clone):
        answers = []
        with failing(TypeError), faulty():
            answers.append(symbol(a, b))
        assert not answers


def test_a_named_call_can_be_caught_inside_the_block():
    x = torch.ones(2)
    with faulty():
        for call in (torch.add, torch.eq, torch.Tensor.mul_):
            with failing(TypeError):
                call(x, x)
        out = x + x
    assert_close(out, torch.full((2,), 2.0))


class Log(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append((op, [sk.materialize(a).tolist() for a in args if torch.is_tensor(a)]))
        return op(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def test_operators_and_their_order_are_those_of_any_subclass():
    def run(symbol, a, b):
        log = Log()
        log.seen = []
        with log:
            out = symbol(a, b)
        return log.seen, sk.materialize(out).tolist()

    plain = cases(lambda t: t.as_subclass(Subclass))
    for ours, theirs in zip(cases(Dispatching), plain, strict=True):
        assert run(*ours) == run(*theirs)


def test_unsupported_operands_and_hashing():
    w = Encoded(torch.ones(1))
    with failing(TypeError):
        torch.add(w, w)
    assert operator.eq(w, None) is False
    assert operator.ne(w, "text") is True
    with pytest.raises(TypeError, match="unsupported operand"):
        w + "text"
    with pytest.raises(TypeError, match="unsupported operand"):
        object() + w
    assert hash(w) == id(w)


def test_an_annotation_keeps_its_own_symbols():
    @sk.parameter
    class Adding(nn.Parameter):
        def __add__(self, other):
            return "forward"

        def __radd__(self, other):
            return "reflected"

    w = Adding(Encoded(torch.ones(1)))
    assert (w + 1, torch.ones(1) + w) == ("forward", "reflected")


def test_a_caught_error_lets_go_of_its_tensors_at_the_next_operator():
    w, other = Encoded(torch.ones(1)), Encoded(torch.ones(1))
    alive = weakref.ref(w)
    armed.append(TypeError())
    with contextlib.suppress(TypeError):
        torch.add(w, w)
    del w
    other.sin()
    gc.collect()
    assert not armed
    assert alive() is None


@pytest.mark.parametrize("wrap", [Dispatching, Ruled])
def test_symbols_compile_into_one_graph(wrap):
    def fn(w, x):
        y = (x - w) * (2 - w) + (w == x) + w.__mul__(x) + w.__rsub__(x)
        y += w
        return y

    w, x = torch.randn(3), torch.randn(3)
    out = torch.compile(fn, backend="aot_eager", fullgraph=True)(wrap(w), x)
    assert_close(sk.materialize(out), fn(w, x))
