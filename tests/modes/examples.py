"""Modes that the tests share."""

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import subclasskit as sk

aten = torch.ops.aten
stack = _get_current_dispatch_mode_stack


@sk.observer
def log(op, args, kwargs, out, *, sink):
    sink.append(op)


@sk.mode(ops=[aten.sin])
def scaled_sin(op, args, kwargs, *, by=2.0):
    return op(*args, **kwargs) * by


@sk.mode(ops=[aten.sin])
def shifted_sin(op, args, kwargs, *, by=1.0):
    return op(*args, **kwargs) + by


@sk.mode
def unchanged(op, args, kwargs):
    return op(*args, **kwargs)


def seen_in(fn):
    with log(sink=(seen := [])):
        fn()
    return seen
