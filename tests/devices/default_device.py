"""Puts the tensors of a test that names no device on the device under test.

This is torch's default device, narrowed so that it does not supply a `device=` that the package
forgot. As a TorchFunctionMode it still hides some things. `has_torch_function` is always true, so
the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoder` are off, and the package sees
the mode's frame between itself and its caller. Tests that name `DEVICE` run without it.
"""

import sys

import torch
from torch.utils._device import DeviceContext, _device_constructors


class DefaultDevice(DeviceContext):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func not in _device_constructors() or kwargs.get("device") is not None:
            return func(*args, **kwargs)
        # A module's constructor passes on `device=None`.
        if "device" not in kwargs and not torch.compiler.is_compiling() and _is_internal_call():
            return func(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != self.device.type:
            return (
                func(*args, **kwargs)
                .detach()
                .to(self.device)
                .requires_grad_(kwargs.get("requires_grad", False))
            )
        return func(*args, **{**kwargs, "device": self.device})


def _is_internal_call():
    """Whether the package or torch made the call, as an optimizer does for its step count."""
    frame = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("subclasskit", "torch")
