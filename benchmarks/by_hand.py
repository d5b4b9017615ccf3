"""The README's int8 format as a subclass written without this package, to compare with.

It is written the usual way: copies keep the encoding, `copy_` encodes, and every other operator
runs on the decoded value.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Int8ByHand(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, codes.stride(), dtype=scale.dtype, device=codes.device
        )

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return f"Int8ByHand({self.codes}, {self.scale})"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, outer_size, outer_stride):
        return Int8ByHand(inner["codes"], inner["scale"])

    def decode(self):
        return self.codes * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return cls((dense / scale).round().to(torch.int8), scale)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in (aten.detach.default, aten.clone.default):
            out = cls(op(args[0].codes), op(args[0].scale))
            return return_and_correct_aliasing(op, args, kwargs, out)
        if op is aten._to_copy.default:
            scale = op(args[0].scale, **kwargs)
            return cls(args[0].codes.to(scale.device, copy=True), scale)
        dense_args, dense_kwargs = tree_map_only(cls, cls.decode, (args, kwargs))
        if op is aten.copy_.default and isinstance(args[0], cls):
            encoded = cls.encode(op(*dense_args, **dense_kwargs))
            args[0].codes.copy_(encoded.codes)
            args[0].scale.copy_(encoded.scale)
            return args[0]
        return op(*dense_args, **dense_kwargs)


torch.serialization.add_safe_globals([Int8ByHand])
