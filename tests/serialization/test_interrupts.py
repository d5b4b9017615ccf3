"""Ctrl-C at any line leaves a model wholly old or wholly new, and so does a second one."""

import contextlib
import copy
import functools
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

import subclasskit as sk
from subclasskit._core.transaction import Transaction
from tests.samples import Int8, Tagged
from tests.serialization.stored import Sharded, state

ROOT = os.path.dirname(sk.__file__)
# Nothing outside these changes the model.
FILES = ("models/", "serialization/load", "serialization/swap", "serialization/manifest")
FILES += ("serialization/exposed", "_core/transaction", "_core/module_tree")
FILES = (*(os.path.join(ROOT, *name.split("/")) for name in FILES), parametrize.__file__)


def interrupted(call, place, again_after):
    """Raises at the `place`th new line, and then `again_after` lines on. Returns whether it did.

    A line counts as new the first two times that it runs.
    """
    seen, left, raised = {}, [place, again_after], []

    def trace(frame, event, arg):
        if not frame.f_code.co_filename.startswith(FILES):
            return None
        if event == "line" and len(raised) < 2:
            line = frame.f_code, frame.f_lineno
            seen[line] = seen.get(line, 0) + 1
            left[len(raised)] -= bool(raised) or seen[line] <= 2
            if left[len(raised)] == 0:
                raised.append(line)
                raise KeyboardInterrupt
        return trace

    def rearm(frame, event, arg):
        # Python removes a trace function that has raised.
        if event == "call" and frame.f_code is Transaction._run.__code__ and len(raised) == 1:
            sys.settrace(trace)
            frame.f_trace = trace

    def run():
        sys.setprofile(rearm)
        sys.settrace(trace)
        with contextlib.suppress(KeyboardInterrupt):
            call()
        sys.settrace(None)

    # An interrupt inside a `with` or an `except` statement can leave the thread's state changed.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
    return bool(raised)


def plain(seed=0, tied=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def everything(model):
    modules = [(name, type(m).__name__, type(m._parameters)) for name, m in model.named_modules()]
    return list(state(model).items()), modules


def saved(kind):
    model = sk.annotate(plain(1, tied=True), Sharded, "0.bias")
    model[0].bias.requires_grad_(False)
    if kind != "values":
        sk.wrap(model, Tagged, "0.weight")
    return sk.expose(model) if kind == "exposed" else model


def case(name, path):
    if name == "wrap":
        return plain(tied=True), lambda model: sk.wrap(model, Tagged)
    if name == "expose":
        return sk.wrap(plain(tied=True), Tagged), sk.expose
    if name == "annotate":
        return plain(), lambda model: sk.annotate(model, Sharded)
    if name == "apply":
        return plain(), sk.manifest(saved("values")).apply
    sk.save(saved(name), path)
    return plain(), lambda model: sk.load(model, path)


@pytest.mark.filterwarnings("ignore:sk.load makes new parameters")
@pytest.mark.parametrize(
    "name", ["wrap", "expose", "annotate", "apply", "values", "wrappers", "exposed"]
)
def test_an_interrupt_at_any_line(name, tmp_path):
    start, call = case(name, tmp_path / "model")
    call(finished := copy.deepcopy(start))
    old, new, outcomes = everything(start), everything(finished), set()
    model = copy.deepcopy(start)
    for place in itertools.count(1):
        if not interrupted(functools.partial(call, model), place, 1 + place % 23):
            break
        now = everything(model)
        assert now in (old, new), place
        outcomes.add(now == new)
        if now == new:
            model = copy.deepcopy(start)
    assert outcomes == {False, True} and everything(model) == new


class InterruptedCopies(TorchDispatchMode):
    def __init__(self, *numbers):
        super().__init__()
        self.numbers, self.copies, self.backups = numbers, itertools.count(1), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.backups += op in (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
        if op is torch.ops.aten.copy_.default and next(self.copies) in self.numbers:
            raise KeyboardInterrupt
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("holder", [lambda model: model, sk.FlattenParamsWrapper])
def test_the_values_are_all_written_and_no_old_one_is_kept(tmp_path, holder):
    sk.save(source := plain(1), tmp_path / "model")
    model = holder(plain())
    with pytest.raises(KeyboardInterrupt), InterruptedCopies(2, 3) as mode:
        sk.load(model, tmp_path / "model")
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert mode.backups == 0


def test_a_failing_hook_inside_a_flat_model_restores_the_values(tmp_path):
    sk.save(plain(1), tmp_path / "model")
    inner = plain()
    inner.register_load_state_dict_post_hook(lambda module, keys: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sk.load(sk.FlattenParamsWrapper(inner), tmp_path / "model")
    torch.testing.assert_close(inner.state_dict(), plain().state_dict(), rtol=0, atol=0)


def test_a_failed_load_leaves_an_exposed_neighbour_alone(tmp_path):
    source = sk.expose(sk.wrap(nn.Linear(2, 2), Int8.encode))
    source.register_buffer("extra", torch.ones(1))
    sk.save(source, tmp_path / "model")
    model = sk.expose(sk.wrap(nn.Linear(2, 2), Int8.encode, "weight"))
    before, x = everything(model), torch.ones(2)
    expected = model(x)
    with pytest.raises(sk.SubclassError, match="lacks extra"):
        sk.load(model, tmp_path / "model")
    assert everything(model) == before and torch.equal(model(x), expected)
