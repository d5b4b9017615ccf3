"""Code that goes round dispatch gives the right result or raises. A crash ends only a child."""

import io
import multiprocessing
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@sk.tensor
class Reversed:
    stored: torch.Tensor

    def materialize(self):
        return self.stored.flip(-1)

    @classmethod
    def encode(cls, dense):
        return cls(dense.flip(-1))


@sk.tensor
class Noted:
    elem: torch.Tensor


@sk.parameter
class Owned(nn.Parameter):
    owner: str = ""


DENSE = torch.arange(16.0).view(4, 4)
WITHOUT_MEMORY = {
    "encoded": Reversed.encode,
    "view": lambda dense: Reversed.encode(dense.t().contiguous()).t(),
    "transparent around encoded": lambda dense: Noted(Reversed.encode(dense)),
    "nested": lambda dense: Reversed(Reversed(dense.clone())),
}
each_kind = pytest.mark.parametrize("make", WITHOUT_MEMORY.values(), ids=WITHOUT_MEMORY)


def in_a_child(body):
    child = multiprocessing.get_context("fork").Process(target=body)
    child.start()
    child.join()
    assert child.exitcode == 0


def linear(weight):
    layer = nn.Linear(4, 4, bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


@each_kind
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_plain_tensor_refuses_data_that_has_no_memory(make, context):
    w = make(DENSE)

    def body():
        p = nn.Parameter(torch.ones(4, 4))
        with context(), pytest.raises(RuntimeError, match="incompatible tensor type"):
            p.data = w
        assert p.sum() == 16

    in_a_child(body)


def test_a_transparent_wrapper_is_refused_if_what_it_wraps_has_no_memory():
    assert not torch._has_compatible_shallow_copy_type(DENSE, Noted(TwoTensor(DENSE, DENSE)))


def test_a_plain_tensor_takes_the_values_of_a_transparent_wrapper_and_says_so():
    p = nn.Parameter(torch.ones(4, 4))
    with pytest.warns(sk.SubclassWarning, match="does not become a Noted"):
        p.data = Noted(DENSE.clone())
    assert_close(p, DENSE)


ASK_TORCH = """
import importlib, torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

x = torch.ones(2)
tensors = [x, x.to_sparse(), x.to("meta"), TwoTensor(x, x)]

def answers():
    return [torch._has_compatible_shallow_copy_type(a, b) for a in tensors for b in tensors]

def under_a_mode():
    with FlopCounterMode(display=False):
        return answers()

before = answers(), under_a_mode()
import subclasskit as sk
assert (answers(), under_a_mode()) == before and len(set(before[0])) == 2
importlib.reload(sk.wrappers.interop.set_data)
assert (answers(), under_a_mode()) == before
assert not torch._has_compatible_shallow_copy_type(x, sk.BlockDiagonal(torch.ones(2, 2, 2)))
"""


def test_other_tensors_get_torchs_answer_and_importing_again_is_quiet():
    done = subprocess.run([sys.executable, "-c", ASK_TORCH], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


READERS = {
    "script": lambda w: torch.jit.save(torch.jit.script(linear(w)), io.BytesIO()),
    "trace": lambda w: torch.jit.save(torch.jit.trace(linear(w), DENSE), io.BytesIO()),
    "constant": lambda w: torch.jit.save(torch.jit.trace(lambda x: x @ w, DENSE), io.BytesIO()),
    "storage": lambda w: w.untyped_storage().tolist(),
    "saved storage": lambda w: torch.save(w.untyped_storage(), io.BytesIO()),
    "shared storage": lambda w: w.untyped_storage().share_memory_(),
    "set_": lambda w: torch.empty(0).set_(w.untyped_storage()),
    "capsule": torch.to_dlpack,
    "apply_": lambda w: w.apply_(abs),
}


@each_kind
def test_readers_of_raw_memory_raise(make):
    w = make(DENSE)

    def body():
        for read in READERS.values():
            with pytest.raises(RuntimeError):
                read(w)

    in_a_child(body)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
def test_a_list_of_elements_makes_a_tensor(make, dtype):
    dense = DENSE.to(dtype)
    w = make(dense)
    assert_close(torch.tensor([[w[0, 0], w[2, 1]]]), torch.tensor([[dense[0, 0], dense[2, 1]]]))


def test_views_stay_on_the_device_and_share_a_storage():
    w = Reversed.encode(DENSE)
    for view in (w.t(), w[1:, 2], w.detach(), Noted(w)[1], w.view(torch.int32)[1]):
        assert view.is_cpu and view.untyped_storage() is w.untyped_storage()
    assert w._version == 0


def test_a_parameter_says_that_it_is_one():
    assert repr(nn.Parameter(Noted(DENSE), requires_grad=False)) == f"Parameter({Noted(DENSE)!r})"


def test_a_parameter_built_around_an_annotated_one_warns():
    w = Noted(Noted(Owned(DENSE.clone())))
    with pytest.warns(sk.SubclassWarning, match="around a Owned"):
        nn.Parameter(w)


@sk.tensor
class Repeated:
    rows: torch.Tensor

    def materialize(self):
        return self.rows + 1


@Repeated.implements(torch.ops.aten.expand.default)
def _(w, size):
    return Repeated(w.rows.expand(size))


def test_a_rule_may_return_a_view_that_is_larger_than_its_base():
    view = Repeated(DENSE[:1]).expand(5, 4)
    assert_close(sk.materialize(view[4]), DENSE[0] + 1)


def test_a_plain_tensor_refuses_an_indirect_parameter_as_its_data():
    def body():
        p = nn.Parameter(torch.ones(4, 4))
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            p.data = sk.IndirectParameter(lambda: DENSE, lambda: None)
        assert p.sum() == 16

    in_a_child(body)
