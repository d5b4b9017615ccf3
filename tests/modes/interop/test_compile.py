import threading

import pytest
import torch
from torch.testing import assert_close

import subclasskit as sk
from subclasskit import _compat
from subclasskit.modes.stack import _BLOCKS
from tests.modes.examples import aten, log, scaled_sin, shifted_sin


class Compiled:
    """A compiled function that counts how often its compiled graph runs."""

    def __init__(self, fn=lambda x: x.sin() + 1, **options):
        self.runs = 0
        self.call = torch.compile(fn, backend=self.backend, **options)

    def backend(self, graph, inputs):
        def run(*args):
            self.runs += 1
            return graph(*args)

        return run

    def runs_compiled(self):
        before = self.runs
        assert_close(self.call(X), X.sin() + 1)
        return self.runs == before + 1


X = torch.arange(3.0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    stance = torch._dynamo.eval_frame._stance
    yield
    assert torch._dynamo.eval_frame._stance is stance


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_eager_under_nested_modes_and_compiled_afterwards(warm, fullgraph):
    f = Compiled(fullgraph=fullgraph)
    assert not warm or f.runs_compiled()
    with scaled_sin():
        with log(sink=(seen := [])):
            first = f.call(X)
        second = f.call(X)
    assert seen == [aten.sin.default, aten.add.Tensor]
    assert_close([first, second], [2 * X.sin() + 1] * 2)
    assert f.runs == warm
    assert f.runs_compiled()


def test_compiled_again_after_an_exception():
    f = Compiled()
    with pytest.raises(AttributeError), sk.fuse(scaled_sin(), log(sink=None)):
        f.call(X)
    assert f.runs_compiled()


def test_two_threads_whose_blocks_overlap():
    f, entered, may_go_on, results = Compiled(), threading.Event(), threading.Event(), []

    def other():
        with shifted_sin():
            entered.set()
            may_go_on.wait(60)
            results.append(f.call(X))

    thread = threading.Thread(target=other)
    with scaled_sin():
        thread.start()
        entered.wait(60)
        results.append(f.call(X))
    compiled_meanwhile = f.runs_compiled()
    may_go_on.set()
    thread.join()
    assert_close(results, [2 * X.sin() + 1, X.sin() + 2])
    assert compiled_meanwhile
    assert f.runs_compiled()


def test_a_carried_function_may_be_compiled():
    f = Compiled()
    with scaled_sin():
        carried = sk.carry(f.call)
    assert_close(carried(X), 2 * X.sin() + 1)
    assert f.runs_compiled()


def test_the_users_stance_is_kept():
    f = Compiled()
    with torch.compiler.set_stance("force_eager"):
        scaled_sin()(f.call)(X)
        assert not f.runs_compiled()
    assert f.runs_compiled()


def test_a_stance_set_inside_the_block_does_not_let_compiled_code_past_the_mode():
    f = Compiled()
    assert f.runs_compiled()
    with scaled_sin(), torch.compiler.set_stance("default"):
        f.call(X)
    assert f.runs == 1


def helper(x):
    return x.sin() + 1


def with_statement(x):
    y = x.cos()
    with scaled_sin():
        y = y + helper(x)
    return y + x.sin()


def with_fused(x):
    with sk.fuse(scaled_sin(), log(sink=[])):
        y = x.cos() + helper(x)
    return y + x.sin()


@pytest.mark.parametrize("how", ["with", "fused", "decorated", "around compiled", "carried"])
def test_a_mode_entered_inside_a_compiled_function(how):
    with scaled_sin():
        carried = sk.carry(helper)
    decorated = torch.compile(helper, backend="eager") if how == "around compiled" else helper
    inner = carried if how == "carried" else scaled_sin()(decorated)
    written = {"with": with_statement, "fused": with_fused}
    f = Compiled(written.get(how, lambda x: x.cos() + inner(x) + x.sin()))
    alone = torch.compile(helper, backend=f.backend)
    alone(X)
    for _ in range(2):
        assert_close(f.call(X), X.cos() + 3 * X.sin() + 1)
    before = f.runs
    alone(X)
    assert f.runs == before + 1


def test_a_compiled_module_trains_under_a_mode():
    model = torch.nn.Linear(3, 1)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    compiled(X).backward()
    with log(sink=(seen := [])):
        compiled(X).backward()
    assert {aten.addmm.default, aten.mm.default} <= set(seen)
    assert_close(model.weight.grad, 2 * X[None])


def test_a_thread_that_inherits_open_blocks_runs_compiled_code_after_its_own_block():
    compiled, results = Compiled(), []
    assert compiled.runs_compiled()
    with shifted_sin():
        inherited = _compat.get_obj_in_tls(_BLOCKS, ())

    def work():
        # Autograd gives a device's thread the caller's thread-local state for the time of a node.
        _compat.stash_obj_in_tls(_BLOCKS, inherited)
        with shifted_sin():
            pass
        _compat.stash_obj_in_tls(_BLOCKS, ())
        with torch.compiler.set_stance("fail_on_recompile"):
            results.append(compiled.runs_compiled())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert results == [True]
