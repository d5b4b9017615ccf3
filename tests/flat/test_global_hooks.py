"""Flat buffers register torch's global hooks only while they live."""

import copy
import gc
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.modules.module import _global_module_registration_hooks
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import subclasskit as sk
from subclasskit._core.process_state import GlobalHook


class Owner:
    pass


def counts():
    gc.collect()
    tables = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return [len(table) for table in (*tables, _global_module_registration_hooks)]


def follow_the_hooks():
    assert counts() == [0, 0, 0]
    model = sk.FlattenParamsWrapper(nn.Linear(2, 2))
    other = copy.deepcopy(sk.FlattenParamsWrapper(nn.Linear(2, 2), leaf="flat"))
    assert counts() == [1, 1, 1]
    optimizer = torch.optim.SGD(model.flat_parameters())
    model.unflatten()
    del model, other
    assert counts() == [1, 1, 0]
    with pytest.raises(sk.SubclassError, match="no longer uses"):
        optimizer.step()
    del optimizer
    assert counts() == [0, 0, 0]


def test_the_hooks_go_with_the_last_buffer():
    # Other tests may keep buffers alive in this process.
    code = f"import {__name__} as tests; tests.follow_the_hooks()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("others", [0, 1])
def test_a_hook_comes_and_goes_while_torch_iterates_over_the_table(others):
    table = OrderedDict((-key - 1, print) for key in range(others))
    hook, owner = GlobalHook(table, repr), Owner()
    for _ in table.values():
        hook.keep_while_alive(owner)
    hook.keep_while_alive(owner)
    called = []
    for each in table.values():
        called.append(each)
        owner = None
    assert called == [print] * others + [repr]
    assert (repr in table.values()) == bool(others)
