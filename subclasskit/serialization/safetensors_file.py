"""Plain tensors in a safetensors file, with the strides, shared memory and dtypes that it lacks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import json
import math
import mmap
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from .._core.memory import MemoryIndex, byte_range, span_nbytes
from ..errors import ArgumentError, SubclassError
from . import files
from .json_codec import DTYPE_NAMES, DTYPES

_HEADER_KEY = "subclasskit"
CPU = torch.device("cpu")
_LARGE = 1 << 16
_Tensors = dict[str, torch.Tensor]


def _safetensors() -> ModuleType:
    try:
        import safetensors
        from safetensors import TensorSpec  # noqa: F401
    except ImportError as error:
        raise SubclassError(
            "sk.save and sk.load need safetensors 0.8 or later.\n"
            "Run: pip install --upgrade safetensors numpy"
        ) from error
    return safetensors


@functools.cache
def _native_dtypes() -> dict[torch.dtype, str]:
    """The dtypes that safetensors stores as they are, with its names for them."""
    library, found = _safetensors(), {}
    for dtype, name in DTYPE_NAMES.items():
        with contextlib.suppress(library.SafetensorError):
            spec = library.TensorSpec(dtype=name, shape=[1], data_ptr=0, data_len=0)
            # A packed dtype changes the shape on the way, and has no place for a scalar.
            if spec.shape == [1]:
                found[dtype] = spec.dtype
    return found


def add_tensor(tensors: _Tensors, tensor: torch.Tensor, key: str) -> str:
    """Adds `tensor` under `key`, or under a variant if that is taken, and returns which."""
    while key in tensors or key == "__metadata__":
        key += "'"
    tensors[key] = tensor
    return key


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor's range of memory, without a copy."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (span_nbytes(tensor),), (1,))


def _start(tensor: torch.Tensor) -> int:
    return found.start if (found := byte_range(tensor)) else 0


def aliasing(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[str, int, tuple[int, ...]]]:
    """For each tensor that overlaps others: their first key, its offset from that, its strides."""
    found = {}
    for group in MemoryIndex(tensors.items()).groups():
        first = min(group)
        for key in group:
            found[key] = first, _start(tensors[key]) - _start(tensors[first]), tensors[key].stride()
    return found


def _store_as_views(group: list[str], stored: _Tensors, taken: _Tensors) -> Any:
    """Stores the memory of a group once, and returns its members as views of that."""
    members = {key: stored.pop(key) for key in group}
    starts = {key: _start(tensor) for key, tensor in members.items()}
    start = min(starts.values())
    start -= start % max(tensor.itemsize for tensor in members.values())
    size = max(starts[key] + span_nbytes(tensor) for key, tensor in members.items()) - start
    for base, tensor in members.items():
        if tensor.nbytes == size and tensor.is_contiguous() and tensor.dtype in _native_dtypes():
            stored[base] = members.pop(base)
            break
    else:
        block = torch.zeros(size, dtype=torch.uint8, device="cpu")
        base = add_tensor(taken, block, f"{group[0]}.memory")
        stored[base] = block
        for key, tensor in members.items():
            block.narrow(0, starts[key] - start, span_nbytes(tensor)).copy_(raw_bytes(tensor))
    return {
        key: {
            "of": base,
            "offset": starts[key] - start,
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
        }
        for key, tensor in members.items()
    }


def write(path: str, tensors: Mapping[str, torch.Tensor], header: dict[str, Any]) -> None:
    library = _safetensors()
    stored, taken = dict(tensors), dict(tensors)
    for key, tensor in tensors.items():
        # The memory of a conjugate or negative view does not hold its values.
        if tensor.is_conj() or tensor.is_neg():
            stored[key] = tensor.detach().resolve_conj().resolve_neg()
    views, strides = {}, {}
    for group in MemoryIndex(stored.items()).groups():
        views.update(_store_as_views(group, stored, taken))
    for key in [key for key, tensor in stored.items() if tensor.dtype not in _native_dtypes()]:
        stored[key] = stored[key].detach().contiguous()
        views.update(_store_as_views([key], stored, taken))

    specs = {}
    for key, tensor in stored.items():
        if not tensor.is_contiguous():
            # The order of the dimensions is kept; gaps and repeats are not.
            strides[key] = list(torch.empty_like(tensor, device="meta").stride())
        if key in strides or not tensor.is_cpu:
            # `stored` keeps the copy alive while the library reads from its address.
            stored[key] = tensor = tensor.detach().cpu().contiguous()
        specs[key] = library.TensorSpec(
            dtype=DTYPE_NAMES[tensor.dtype],
            shape=tensor.shape,
            data_ptr=tensor.data_ptr() or 1,
            data_len=tensor.nbytes,
        )
    layout = {"views": views, "strides": strides, "blocks": [k for k in stored if k not in tensors]}
    text = json.dumps(header | layout, separators=(",", ":"))
    with files.replacing(path) as draft:
        try:
            library.serialize_file(specs, draft, metadata={"format": "pt", _HEADER_KEY: text})
        except library.SafetensorError as error:
            raise OSError(str(error)) from error


class TensorFile:
    """A file that `write` made. It is mapped, so only the tensors that are used are read."""

    def __init__(self, path: str, stream: io.BufferedReader) -> None:
        library = _safetensors()
        try:
            with library.safe_open(path, framework="pt", device="cpu") as file:
                text = (file.metadata() or {}).get(_HEADER_KEY)
                if text is None:
                    raise ArgumentError(
                        f"{path} is a safetensors file that sk.save did not write.\n"
                        "Load it with safetensors.torch.load_model(model, path)."
                    )
                self.header = files.parse_header(text, "checkpoint", path)
                self._stream, status = stream, os.fstat(stream.fileno())
                self._mapped: _Tensors = {}
                self._starts: dict[str, int] = {}
                # Another process may have saved between the two openings.
                if os.path.samestat(status, os.stat(path)):
                    with files.parsing(path):
                        self._map(file, status.st_size)
                else:
                    self._mapped = file.get_tensors()
        except (library.SafetensorError, OSError) as error:
            raise ArgumentError(
                f"{path} is truncated or is not a safetensors file ({error}).\n"
                "Copy it again, or use torch.load if torch.save wrote it."
            ) from error
        self.is_slow_to_read = status.st_size > _LARGE * len(self._mapped)
        with files.parsing(path):
            self._views = files.expect(self.header["views"], dict, '"views"')
            self._strides = files.expect(self.header["strides"], dict, '"strides"')
            self._bases: dict[str, dict[torch.device, torch.Tensor]] = {
                view["of"]: {} for view in self._views.values()
            }
            # A block only holds the bytes of a group, so the model has nothing to compare it with.
            blocks = set(self.header["blocks"])
            named = [key for key in self._bases if key not in blocks]
            self.aliasing = aliasing({key: self.take(key, CPU) for key in [*named, *self._views]})

    def _map(self, file: Any, end: int) -> None:
        """Gives what `file.get_tensors()` would, at a fraction of its cost for each tensor."""
        memory = mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_COPY)
        dtypes = {code: dtype for dtype, code in _native_dtypes().items()}
        # The library has checked that the tensors fill the end of the file without a gap.
        for key in reversed(file.offset_keys()):
            entry = file.get_slice(key)
            shape, dtype = entry.get_shape(), dtypes[entry.get_dtype()]
            count = math.prod(shape)
            self._starts[key] = end = end - count * dtype.itemsize
            if count:
                flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=end)
                self._mapped[key] = flat if len(shape) == 1 else flat.view(shape)
            else:
                self._mapped[key] = torch.empty(shape, dtype=dtype)

    def peek(self, key: str) -> torch.Tensor:
        """A tensor to copy from. It changes, or faults, if the file is later overwritten."""
        return self.take(key, CPU) if key in self._views else self._mapped[key]

    def take(self, key: str, device: torch.device) -> torch.Tensor:
        """A tensor to keep, with the strides and the shared memory that it was saved with."""
        if key in self._views:
            view = self._views[key]
            raw, dtype = raw_bytes(self._base(view["of"], device)), DTYPES[view["dtype"]]
            whole = raw[: len(raw) - len(raw) % dtype.itemsize].view(dtype)
            offset = view["offset"] // dtype.itemsize
            return whole.as_strided(view["shape"], view["strides"], offset).detach()
        if key in self._bases:
            return self._base(key, device).detach()
        mapped = self._mapped[key]
        if key not in self._strides:
            return self._copy(key, device)
        like = torch.empty_strided(mapped.shape, self._strides[key], device="meta")
        return torch.empty_like(like, dtype=mapped.dtype, device=device).copy_(mapped)

    def _base(self, key: str, device: torch.device) -> torch.Tensor:
        copies = self._bases[key]
        if device not in copies:
            copies[device] = self._copy(key, device)
        return copies[device]

    def _copy(self, key: str, device: torch.device) -> torch.Tensor:
        mapped = self._mapped[key]
        if device != CPU:
            return mapped.to(device)
        if mapped.nbytes < _LARGE or key not in self._starts:
            return mapped.clone()
        # Copying from the map would keep each page in the process twice, and the library's own
        # reading gives memory that is not aligned as torch's is and cannot be resized.
        storage = torch.UntypedStorage(mapped.nbytes, device=CPU)
        memory = (ctypes.c_char * mapped.nbytes).from_address(storage.data_ptr())
        self._stream.seek(self._starts[key])
        if self._stream.readinto(memory) != mapped.nbytes:
            raise ValueError(f"it was cut short while {key} was being read")
        return mapped.new_empty(0).set_(storage, 0, mapped.shape, mapped.stride())
