"""Wrappers under the compiler, `swap_tensors`, cuDNN, `DataParallel` and `torch.distributed`."""

from . import collectives, compile, data_loader, data_parallel, fsdp, rnn, set_data, swap_tensors

__all__ = [
    "collectives",
    "compile",
    "data_loader",
    "data_parallel",
    "fsdp",
    "rnn",
    "set_data",
    "swap_tensors",
]
