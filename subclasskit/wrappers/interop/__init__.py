"""Wrappers under the compiler, `swap_tensors`, cuDNN, `DataParallel` and `torch.distributed`."""

from . import (
    collectives,
    compile,
    compiled_backward,
    data_loader,
    data_parallel,
    export_constants,
    fsdp,
    kernels,
    rnn,
    set_data,
    swap_tensors,
)

__all__ = [
    "collectives",
    "compile",
    "compiled_backward",
    "data_loader",
    "data_parallel",
    "export_constants",
    "fsdp",
    "kernels",
    "rnn",
    "set_data",
    "swap_tensors",
]
