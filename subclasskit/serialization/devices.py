"""Which device each plain tensor of a wrapper is loaded to. Fields need not be with the value."""

from __future__ import annotations

import contextlib
import functools

import torch

from ..errors import ArgumentError
from ..wrappers import is_wrapper
from .safetensors_file import CPU, TensorFile, add_tensor
from .tensor_codec import Replacing, Writer


def _field_devices(tensor: torch.Tensor, where: str) -> dict[str, torch.device]:
    fields: dict[str, torch.Tensor] = {}
    # A field that could not be stored, such as one on meta, has no device to keep.
    with contextlib.suppress(ArgumentError):
        Writer(functools.partial(add_tensor, fields)).payload(tensor, where)
    return {key: field.device for key, field in fields.items()}


def offloaded_keys(w: torch.Tensor, where: str) -> list[str]:
    """The keys of the fields that are on the CPU while the wrapper's value is not."""
    return [] if w.is_cpu else [key for key, on in _field_devices(w, where).items() if on == CPU]


def fetcher(
    file: TensorFile, old: torch.Tensor, name: str, device: torch.device, prefix: str = ""
) -> Replacing:
    """Reads the tensors that take the place of `old`, whose keys start with `prefix` or `name`.

    A field goes where `old` has it; else to the CPU if it was offloaded there; else with the value.
    """
    devices = _field_devices(old, prefix or name) if is_wrapper(old) else {}
    home = device if old.is_meta else old.device

    def fetch(key: str) -> torch.Tensor:
        return file.take(key, devices.get(key, CPU if key in file.on_cpu else home))

    return Replacing(fetch, name, old, home)
