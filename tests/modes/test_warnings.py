"""Legal uses of a mode that surely do not do what was meant."""

import warnings

import pytest
import torch

import subclasskit as sk


@sk.mode(ops=torch.ops.aten.cos)
def doubled_cos(op, args, kwargs):
    return op(*args) * 2


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: (x.sin(),), lambda x: (x.neg(),), (x,))[0].sum()


def test_a_mode_around_only_the_backward_of_cond():
    x = torch.ones(2, requires_grad=True)
    with warnings.catch_warnings(), doubled_cos():
        warnings.simplefilter("error", sk.SubclassWarning)
        branching(x).backward()
    torch.testing.assert_close(x.grad, 2 * torch.ones(2).cos())
    loss = branching(x)
    with pytest.warns(sk.SubclassWarning, match="forward ran without"), doubled_cos():
        loss.backward()


def test_an_observer_that_is_compiled_away():
    @sk.observer
    def looking(op, args, kwargs, out):
        pass

    x = sk.ModeTensor(torch.ones(2), looking())
    with pytest.warns(sk.SubclassWarning, match="only while it is traced"):
        torch.compile(lambda x: x.neg(), backend="aot_eager")(x)
