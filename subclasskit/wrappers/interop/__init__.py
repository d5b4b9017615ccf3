"""Wrappers under the compiler, export, accelerate, cuDNN and the other parts of torch."""

from . import (
    accelerate,
    checkpoint,
    collectives,
    compile,
    compiled_backward,
    data_loader,
    data_parallel,
    export_constants,
    export_parameters,
    flattening,
    fsdp,
    kernels,
    rnn,
    set_data,
    swap_tensors,
    tensor_parallel,
)

__all__ = [
    "accelerate",
    "checkpoint",
    "collectives",
    "compile",
    "compiled_backward",
    "data_loader",
    "data_parallel",
    "export_constants",
    "export_parameters",
    "flattening",
    "fsdp",
    "kernels",
    "rnn",
    "set_data",
    "swap_tensors",
    "tensor_parallel",
]
