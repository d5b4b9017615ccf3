"""A hand-written wrapper, and variants of it with one deliberate fault each."""

import ctypes
import os
import time

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Box(torch.Tensor):
    @staticmethod
    def __new__(cls, elem, label="box"):
        return torch.Tensor._make_wrapper_subclass(cls, elem.shape, **cls.layout_of(elem))

    def __init__(self, elem, label="box"):
        self.elem, self.label = elem, label

    @classmethod
    def layout_of(cls, elem):
        return {
            "strides": elem.stride(),
            "storage_offset": elem.storage_offset(),
            "dtype": elem.dtype,
            "device": elem.device,
        }

    def __repr__(self):
        return f"{type(self).__name__}({self.elem})"

    def tolist(self):
        return self.elem.tolist()

    def __tensor_flatten__(self):
        return ["elem"], self.label

    @classmethod
    def __tensor_unflatten__(cls, inner, label, size, stride):
        return cls(inner["elem"], label)

    @classmethod
    def run(cls, op, args, kwargs):
        return op(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        label = getattr(args[0], "label", "box")
        out = cls.run(op, *tree_map_only(Box, lambda box: box.elem, (args, kwargs)))
        out = tree_map_only(torch.Tensor, lambda elem: cls(elem, label), out)
        return return_and_correct_aliasing(op, args, kwargs, out)


def faulty(target, replacement):
    """A Box that runs `replacement(op, *args, **kwargs)` in place of one operator packet."""

    class Faulty(Box):
        @classmethod
        def run(cls, op, args, kwargs):
            if op.overloadpacket is target:
                return replacement(op, *args, **kwargs)
            return op(*args, **kwargs)

    return Faulty


def drop(op, target, *args, **kwargs):
    return target


def double(op, *args, **kwargs):
    return op(*args, **kwargs) * 2


def refuse(op, *args, **kwargs):
    raise NotImplementedError(f"no {op}")


def segfault(op, *args, **kwargs):
    ctypes.string_at(0)


def leave(op, *args, **kwargs):
    os._exit(3)


def hang(op, *args, **kwargs):
    time.sleep(60)


class ForgetsStrides(Box):
    @classmethod
    def layout_of(cls, elem):
        return {"dtype": elem.dtype}


class ClaimsFloat32(Box):
    @classmethod
    def layout_of(cls, elem):
        return {**super().layout_of(elem), "dtype": torch.float32}


class UnflattensWithoutLabel(Box):
    @classmethod
    def __tensor_unflatten__(cls, inner, label, size, stride):
        return cls(inner["elem"])


class ListsBackwards(Box):
    def tolist(self):
        return self.elem.tolist()[::-1]


class PicklesWithoutLabel(Box):
    def __reduce_ex__(self, protocol):
        return type(self), (self.elem,)


class DeepCopyShares(Box):
    def __deepcopy__(self, memo):
        return type(self)(self.elem, self.label)


class LinearSkipsAutograd(Box):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.nn.functional.linear:
                return function(args[0], args[1].elem) + args[1].sum() * 0
            return function(*args, **(kwargs or {}))


class WrongUnderInference(Box):
    @classmethod
    def run(cls, op, args, kwargs):
        out = op(*args, **kwargs)
        return -out if op is aten.linear.default else out


class WrongWhenTraced(Box):
    @classmethod
    def run(cls, op, args, kwargs):
        out = op(*args, **kwargs)
        return -out if op is aten.mm.default and type(out) is not torch.Tensor else out


class Rounded(Box):
    """Holds 255 levels on a grid that follows the largest element. Only writes keep the class."""

    @classmethod
    def snap(cls, dense, old=None):
        step = dense.abs().max().clamp(min=1e-12) / 127
        return (dense / step).round() * step

    @classmethod
    def encode(cls, dense):
        return cls(cls.snap(dense))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (aten.detach.default, aten.clone.default):
            return cls(op(args[0].elem))
        plain_args, plain_kwargs = tree_map_only(Box, lambda box: box.elem, (args, kwargs or {}))
        if not (op._schema.is_mutable and isinstance(args[0], Box)):
            return op(*plain_args, **plain_kwargs)
        old = args[0].elem.clone()
        args[0].elem.copy_(cls.snap(op(*plain_args, **plain_kwargs), old))
        return args[0]


class KeepsItsScale(Rounded):
    """Clips every write to the range that it was made with."""

    @classmethod
    def snap(cls, dense, old=None):
        limit = (dense if old is None else old).abs().max()
        return super().snap(dense.clamp(-limit, limit))


class Pruned(Rounded):
    """Keeps the larger half of what it is made from, and the same places on every write."""

    @classmethod
    def snap(cls, dense, old=None):
        return dense * (dense.abs() > dense.abs().median() if old is None else old != 0)
