"""`malloc_trim` is glibc's own, and the package works without it."""

import ctypes
import types

import pytest
import torch
from torch import nn

import subclasskit as sk
from subclasskit._core import heap
from tests.samples import Int8


@pytest.mark.parametrize(
    ("platform", "has_trim", "is_called"),
    [("linux", True, True), ("linux", False, False), ("win32", True, False)],
    ids=["glibc", "musl", "windows"],
)
def test_wrapping_trims_the_heap_only_where_it_can(platform, has_trim, is_called, monkeypatch):
    calls, layer = [], nn.Linear(1024, 256)
    want = Int8.encode(layer.weight.detach())
    library = types.SimpleNamespace(**{"malloc_trim": calls.append} if has_trim else {})
    monkeypatch.setattr(heap, "_malloc_trim", heap._malloc_trim.__wrapped__)
    monkeypatch.setattr(heap, "sys", types.SimpleNamespace(platform=platform))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    sk.wrap(layer, Int8.encode, "weight", atomic=False)
    assert torch.equal(layer.weight, want) and bool(calls) == is_called
