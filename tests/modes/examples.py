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


@sk.function_mode(ops=[torch.nn.functional.linear])
def doubled_linear(func, args, kwargs, *, by=2):
    return func(*args, **kwargs) * by


@sk.mode(ops=[aten.mm, aten.addmm])
def low_precision(op, args, kwargs, *, dtype=torch.bfloat16):
    out = op(*args, **kwargs)
    return out.to(dtype).to(out.dtype)


@sk.probe(modules=True)
def peak(op, args, kwargs, out):
    if op is aten.empty_like.default:
        return None
    if isinstance(out, torch.Tensor) and out.is_floating_point() and out.numel():
        return out.abs().max()
    return None
