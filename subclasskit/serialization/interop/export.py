"""A wrapper that is built inside an exported graph, as an exposed one is at each use.

The call of its class is recorded as one operator, which `torch.export.save` can write and
`run_decompositions` takes out. Saved programs name the operator, and hold its JSON.
"""

from __future__ import annotations

import json
import uuid
from typing import Any

import torch

from ... import _compat
from ..._core import registry
from ..._core.op_schema import Args, Kwargs
from ...errors import ArgumentError, DispatchError
from ...wrappers.construction import construct
from ...wrappers.wrapper import extend_wrapper
from ..files import expect
from ..json_codec import Declared, Decoder, Encoder, declared_by

Tensor = torch.Tensor
_PROCESS = uuid.uuid4().hex
# The values that no file can hold, which only this process can find again.
_LOCAL: dict[str, Any] = {}


def _local(value: Any, where: str) -> dict[str, str]:
    _LOCAL[key := f"{where} {_PROCESS} {id(value)}"] = value
    return {"local": key}


class _CallEncoder(Encoder):
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.sizes: list[torch.SymInt] = []

    def tensor(self, tensor: Tensor, where: str, depth: int) -> Any:
        self.tensors.append(tensor)
        return {"tensor": len(self.tensors) - 1}

    def value(self, value: Any, where: str, declared: Declared, depth: int = 0) -> Any:
        if isinstance(value, torch.SymInt):
            self.sizes.append(value)
            return {"symbol": len(self.sizes) - 1}
        if isinstance(value, torch.SymFloat | torch.SymBool):
            value = float(value) if isinstance(value, torch.SymFloat) else bool(value)
        try:
            return super().value(value, where, declared, depth)
        except ArgumentError:
            return _local(value, where)


class _CallDecoder(Decoder):
    def __init__(self, tensors: list[Tensor], sizes: list[int]) -> None:
        self.operands: dict[str, list[Any]] = {"tensor": tensors, "symbol": sizes}

    def tensor(self, tag: str, body: Any, where: str, depth: int) -> Any:
        if tag == "class":
            return registry.lookup(body)
        if tag != "local":
            return self.operands[tag][expect(body, int, where)]
        if body not in _LOCAL:
            raise DispatchError(
                f"This program needs {body.split()[0]}, which only the process that exported it "
                "has.\nCall run_decompositions() on the program before saving it."
            )
        return _LOCAL[body]


def _declared(cls: Any) -> Declared:
    return declared_by(*(field.type for field in cls._sk_fields))


def _record(cls: Any, args: Args, kwargs: Kwargs) -> Tensor:
    encoder, name = _CallEncoder(), registry.name_of(cls)
    # A class that has been defined again has lost its name.
    found = {"class": name} if registry.lookup(name) is cls else _local(cls, cls.__name__)
    given = encoder.value(dict(enumerate(args)) | dict(kwargs), cls.__name__, _declared(cls))
    call = json.dumps([found, given])
    return torch.ops.subclasskit.construct(encoder.tensors, encoder.sizes, call)


def _construct(tensors: list[Tensor], sizes: list[int], call: str) -> Tensor:
    decoder, (found, given) = _CallDecoder(tensors, sizes), json.loads(call)
    cls = decoder.value(found, "The class", {})
    if registry.kind_of(cls) != "wrapper":
        raise DispatchError(
            f"This program builds a {cls!r}, which is not a wrapper.\nDefine it with @sk.tensor."
        )
    given = decoder.value(given, cls.__name__, _declared(cls))
    args = tuple(given.pop(key) for key in list(given) if isinstance(key, int))
    with _compat.real_tensors_as_constants():
        return construct(cls, args, given)


_library = torch.library.Library("subclasskit", "FRAGMENT")
# The tag has every table of decompositions take the operator out.
_library.define(
    "construct(Tensor[] tensors, SymInt[] sizes, str call) -> Tensor",
    tags=[torch.Tag.maybe_aliasing_or_mutating],
)
_library.impl("construct", _construct, "CompositeImplicitAutograd")
extend_wrapper(_sk_record_construction=classmethod(_record))
