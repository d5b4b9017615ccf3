"""Plain tensors in a safetensors file, with the strides, shared memory and dtypes that it lacks."""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import math
import mmap
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from .._core.memory import byte_range, overlapping_groups, span_nbytes
from ..errors import ArgumentError, SubclassError
from . import files, integrity
from .json_codec import DTYPE_NAMES, DTYPES

_HEADER_KEY = "subclasskit"
CPU = torch.device("cpu")
_LARGE = 1 << 16
_Tensors = dict[str, torch.Tensor]
# For each stored tensor whose bytes the host does not have in order, what makes them.
_Deferred = dict[str, Callable[[], torch.Tensor]]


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


@cache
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
    for group in overlapping_groups(tensors):
        first = min(group)
        for key in group:
            found[key] = first, _start(tensors[key]) - _start(tensors[first]), tensors[key].stride()
    return found


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a tensor, contiguous and on the CPU."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor.detach().cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor.detach())


def _block(members: list[tuple[int, torch.Tensor]], size: int) -> torch.Tensor:
    block = torch.zeros(size, dtype=torch.uint8, device=CPU)
    for offset, tensor in members:
        block.narrow(0, offset, span_nbytes(tensor)).copy_(raw_bytes(tensor))
    return block


def _add_block(name: str, size: int, stored: _Tensors, taken: _Tensors) -> str:
    block = torch.empty(size, dtype=torch.uint8, device="meta")
    stored[key := add_tensor(taken, block, f"{name}.memory")] = block
    return key


def _view(tensor: torch.Tensor, base: str, offset: int) -> dict[str, Any]:
    sizes = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
    return {"of": base, "offset": offset, "dtype": DTYPE_NAMES[tensor.dtype], **sizes}


def _store_as_views(group: list[str], stored: _Tensors, taken: _Tensors, later: _Deferred) -> Any:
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
        base = _add_block(group[0], size, stored, taken)
        later[base] = partial(_block, [(starts[k] - start, t) for k, t in members.items()], size)
    return {key: _view(tensor, base, starts[key] - start) for key, tensor in members.items()}


def lay_out(tensors: Mapping[str, torch.Tensor]) -> tuple[_Tensors, _Deferred, dict[str, Any]]:
    """The tensors to store, what makes the bytes of some, and what the header says of the rest."""
    stored, taken = dict(tensors), dict(tensors)
    # The memory of a conjugate or negative view does not hold its values.
    later: _Deferred = {k: partial(_on_host, t) for k, t in stored.items() if _has_lazy_bit(t)}
    views, strides = {}, {}
    for group in overlapping_groups({k: t for k, t in stored.items() if k not in later}):
        views.update(_store_as_views(group, stored, taken, later))
    native = _native_dtypes()
    for key in [key for key, tensor in stored.items() if tensor.dtype not in native]:
        tensor = stored.pop(key)
        base = _add_block(key, tensor.nbytes, stored, taken)
        later.pop(key, None)
        later[base] = partial(_on_host, tensor)
        views[key] = _view(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), base, 0)
    for key, tensor in stored.items():
        if not tensor.is_contiguous():
            # The order of the dimensions is kept; gaps and repeats are not.
            strides[key] = list(torch.empty_like(tensor, device="meta").stride())
        if key in strides or not tensor.is_cpu:
            later.setdefault(key, partial(_on_host, tensor))
    layout = {"views": views, "strides": strides, "blocks": [k for k in stored if k not in tensors]}
    return stored, later, layout


def write(
    path: str, tensors: Mapping[str, torch.Tensor], header: dict[str, Any], sought: Iterable[str]
) -> None:
    """Each of the `sought` keys that would hold nothing gets a placeholder with no elements."""
    library = _safetensors()
    stored, later, layout = lay_out(tensors)
    if placeholders := [key for key in sought if key not in stored]:
        layout["placeholders"] = placeholders
        stored |= dict.fromkeys(placeholders, torch.empty(0, device=CPU))
    # The library wants every address at once. It is given untouched pages, which take no memory,
    # for each tensor that needs a copy, and those are written over them one at a time.
    size = max((stored[key].nbytes for key in later), default=0)
    zeros = mmap.mmap(-1, size or 1, access=mmap.ACCESS_COPY)
    address = ctypes.addressof(ctypes.c_char.from_buffer(zeros))
    specs = {
        key: library.TensorSpec(
            dtype=DTYPE_NAMES[tensor.dtype],
            shape=tensor.shape,
            data_ptr=address if key in later else tensor.data_ptr() or address,
            data_len=tensor.nbytes,
        )
        for key, tensor in stored.items()
    }
    text = json.dumps(header | layout, separators=(",", ":"))
    metadata = {"format": "pt", _HEADER_KEY: text, integrity.CHECKSUM_KEY: integrity.PLACEHOLDER}
    with zeros, files.replacing(path) as draft:
        try:
            library.serialize_file(specs, draft, metadata=metadata)
        except library.SafetensorError as error:
            if "too large" not in str(error):
                raise OSError(str(error)) from error
            raise ArgumentError(
                f"Cannot write {path}: its header passes safetensors' limit of 100 MB. It holds "
                "the names, the extra state and every field that is not a tensor.\nKeep large "
                "values in tensors, which are stored outside the header."
            ) from error
        _complete(draft, text, later)


def _has_lazy_bit(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _complete(draft: str, text: str, later: _Deferred) -> None:
    """Fills in the checksum and the deferred tensors, once the library has given each a place."""
    with open(draft, "r+b") as file:
        raw = file.read(int.from_bytes(file.read(8), "little"))
        table = json.loads(raw)
        del table["__metadata__"]
        places = [(key, t["dtype"], t["shape"], t["data_offsets"][0]) for key, t in table.items()]
        # The quotes of any such text in a value of the user's are escaped.
        lead = f'"{integrity.CHECKSUM_KEY}":"'.encode()
        file.seek(8 + raw.index(lead + integrity.PLACEHOLDER.encode()) + len(lead))
        file.write(integrity.checksum(text, places).encode())
        for key, _, _, start in places:
            if key in later:
                file.seek(8 + len(raw) + start)
                _write_bytes(file, later[key]())


def _write_bytes(file: io.BufferedRandom, tensor: torch.Tensor) -> None:
    if tensor.nbytes:
        file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _dtypes_by_code() -> dict[str, torch.dtype]:
    return {code: dtype for dtype, code in _native_dtypes().items()}


def _placements(file: Any) -> tuple[list[integrity.Placement], int]:
    """Where each tensor of an open file lies, and the size of them all. They leave no gap."""
    places, end, dtypes = [], 0, _dtypes_by_code()
    for key in file.offset_keys():
        entry = file.get_slice(key)
        code, shape = entry.get_dtype(), entry.get_shape()
        places.append((key, code, shape, end))
        end += math.prod(shape) * dtypes[code].itemsize
    return places, end


class StoredTensors:
    """The inverse of `lay_out`."""

    def __init__(self, stored: Any, layout: Mapping[str, Any]) -> None:
        self._mapped, self._views, self._strides = stored, layout["views"], layout["strides"]
        self._bases: dict[str, dict[torch.device, torch.Tensor]] = {
            view["of"]: {} for view in self._views.values()
        }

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
        if key not in self._strides:
            return self._copy(key, device)
        mapped = self._mapped[key]
        like = torch.empty_strided(mapped.shape, self._strides[key], device="meta")
        return torch.empty_like(like, dtype=mapped.dtype, device=device).copy_(mapped)

    def _base(self, key: str, device: torch.device) -> torch.Tensor:
        copies = self._bases[key]
        if device not in copies:
            copies[device] = self._copy(key, device)
        return copies[device]

    def _copy(self, key: str, device: torch.device) -> torch.Tensor:
        return self._mapped[key].to(device, copy=True)


class TensorFile(StoredTensors):
    """A safetensors file. It is mapped, so only the tensors that are used are read."""

    def __init__(self, path: str, stream: io.BufferedReader) -> None:
        library = _safetensors()
        try:
            with library.safe_open(path, framework="pt", device="cpu") as file:
                metadata = file.metadata() or {}
                text, checksum = metadata.get(_HEADER_KEY), integrity.stored_checksum(metadata)
                # Whether anything but `write` made it.
                self.is_ordinary = text is None and checksum is None
                text = text or ""
                self.header: dict[str, Any] = {"views": {}, "strides": {}, "blocks": []}
                if not self.is_ordinary:
                    self.header = files.parse_header(
                        text, "checkpoint", path, has_checksum=checksum is not None
                    )
                self._stream, status = stream, os.fstat(stream.fileno())
                self._mapped: _Tensors = {}
                self._starts: dict[str, int] = {}
                with files.parsing(path):
                    places, size = _placements(file)
                    if checksum not in (None, integrity.checksum(text, places)):
                        raise ValueError("its header does not match its checksum")
                    # Another process may have saved between the two openings.
                    if os.path.samestat(status, os.stat(path)):
                        # The library has checked that the tensors fill the end of the file.
                        self._map(places, status.st_size - size)
                    else:
                        self._mapped = file.get_tensors()
        except (library.SafetensorError, OSError) as error:
            raise ArgumentError(
                f"{path} is truncated or is not a safetensors file ({error}).\n"
                "Copy it again, or use torch.load if torch.save wrote it."
            ) from error
        self.has_checksum, self.stored_keys = checksum is not None, self._mapped.keys()
        self.is_slow_to_read = status.st_size > _LARGE * len(self._mapped)
        with files.parsing(path):
            if checksum is None and not self.is_ordinary:
                integrity.check_structure(self.header, self._mapped)
            super().__init__(self._mapped, self.header)
            self.on_cpu = set(self.header.get("on_cpu", ()))
            # A block only holds the bytes of a group, so the model has nothing to compare it with.
            blocks = set(self.header["blocks"])
            named = [key for key in self._bases if key not in blocks]
            self.aliasing = aliasing({key: self.take(key, CPU) for key in [*named, *self._views]})

    def _map(self, places: list[integrity.Placement], origin: int) -> None:
        """Gives what `file.get_tensors()` would, at a fraction of its cost for each tensor."""
        memory = mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_COPY)
        dtypes = _dtypes_by_code()
        for key, code, shape, start in places:
            dtype, count = dtypes[code], math.prod(shape)
            self._starts[key] = origin + start
            if count:
                flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=origin + start)
                self._mapped[key] = flat if len(shape) == 1 else flat.view(shape)
            else:
                self._mapped[key] = torch.empty(shape, dtype=dtype)

    def peek(self, key: str) -> torch.Tensor:
        """A tensor to copy from. It changes, or faults, if the file is later overwritten."""
        return self.take(key, CPU) if key in self._views else self._mapped[key]

    def _copy(self, key: str, device: torch.device) -> torch.Tensor:
        mapped = self._mapped[key]
        if device != CPU:
            return mapped.to(device)
        # Among large tensors, touching a small one would map pages of its neighbours too.
        smallest = 1 if self.is_slow_to_read else _LARGE
        if mapped.nbytes < smallest or key not in self._starts:
            return mapped.clone()
        # Copying from the map would keep each page in the process twice, and the library's own
        # reading gives memory that is not aligned as torch's is and cannot be resized.
        storage = torch.UntypedStorage(mapped.nbytes, device=CPU)
        memory = (ctypes.c_char * mapped.nbytes).from_address(storage.data_ptr())
        self._stream.seek(self._starts[key])
        if self._stream.readinto(memory) != mapped.nbytes:
            raise ValueError(f"it was cut short while {key} was being read")
        return mapped.new_empty(0).set_(storage, 0, mapped.shape, mapped.stride())
