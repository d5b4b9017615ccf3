"""Wrappers under the compiler, `swap_tensors`, cuDNN, `DataParallel` and `torch.distributed`."""

from . import (
    checkpoint,
    collectives,
    compile,
    compiled_backward,
    data_loader,
    data_parallel,
    export_constants,
    flattening,
    fsdp,
    kernels,
    rnn,
    set_data,
    swap_tensors,
    tensor_parallel,
)

__all__ = [
    "checkpoint",
    "collectives",
    "compile",
    "compiled_backward",
    "data_loader",
    "data_parallel",
    "export_constants",
    "flattening",
    "fsdp",
    "kernels",
    "rnn",
    "set_data",
    "swap_tensors",
    "tensor_parallel",
]
