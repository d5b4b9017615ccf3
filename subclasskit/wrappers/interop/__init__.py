"""Wrappers under the compiler, `swap_tensors` and `torch.distributed`."""

from . import collectives, compile, fsdp, swap_tensors

__all__ = ["collectives", "compile", "fsdp", "swap_tensors"]
