"""`FlattenParamsWrapper`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from .. import _compat
from .._compat import distributed
from .._core.warn import warn_once
from ..errors import ArgumentError, SubclassError
from ..parameters import annotations_of
from .bucket import Bucket
from .bucketing import checked_buckets, default_buckets
from .contexts import uninterrupted, without_modes
from .flat_leaf import FlatLeafBucket, Member
from .model_changes import join_names, named_parameters
from .unwrapping import shared_annotations
from .versions import check_before_backward

_BUCKETS = {"members": Bucket, "flat": FlatLeafBucket}
_BUFFER = re.compile(r"flat_param(0|[1-9]\d*)")


class FlattenParamsWrapper(_compat.ModuleAlias):
    """Moves a module's parameters into a few flat buffers, `flat_param0`, `flat_param1`, ...

    It is still the same model: `parameters()` and `state_dict()` are the module's, and other
    attributes reach it. An optimizer takes either `parameters()` or `flat_parameters()`.

    Args:
        module: changed in place, and available as `.module`.
        param_buckets: lists of its parameters, one for each buffer. By default they are grouped
            by dtype, device, `requires_grad` and annotations.
        leaf: what autograd sees, the "members" or the "flat" buffers. With "flat", the members
            become `IndirectParameter`s and `torch.autograd.grad` takes a buffer.
        unused: when a buffer is stepped and a member has no gradient, "raise" or take "zero".
    """

    # Whether a parent's `named_modules` has listed the module in place of this wrapper.
    _sk_is_child = False

    def __init__(
        self,
        module: nn.Module,
        param_buckets: Iterable[Iterable[nn.Parameter]] | None = None,
        *,
        leaf: Literal["members", "flat"] = "members",
        unused: Literal["raise", "zero"] = "raise",
    ) -> None:
        _check_arguments(module, leaf, unused)
        if param_buckets is None:
            buckets = default_buckets(module, leaf)
        else:
            buckets = checked_buckets(module, param_buckets)
        super().__init__(module)
        self._sk_leaf, self._sk_chose_buckets = leaf, param_buckets is None
        self._sk_buckets: list[Bucket] = []
        self.register_load_state_dict_post_hook(_after_loading)
        entries = named_parameters(module)
        for number, members in enumerate(buckets):
            own = [entries[id(member)].names for member in members]
            bucket = _BUCKETS[leaf](module, members, own, f"flat_param{number}", unused, link=False)
            self._sk_buckets.append(bucket)
        # Nothing may follow this, or an interrupt there would leave a flat model with no wrapper.
        try:
            for bucket in self._sk_buckets:
                bucket.flatten()
        except BaseException:
            self.unflatten()
            raise

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._sk_module(*args, **kwargs)
        for bucket in self._sk_buckets:
            bucket.before_forward()
        outputs = self._sk_module(*args, **kwargs)
        if self._sk_buckets and torch.is_grad_enabled():
            check_before_backward(outputs, [bucket.versions for bucket in self._sk_buckets])
        return outputs

    def named_flat_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The buffers, then each parameter that is in no bucket, with their names."""
        named = [(bucket.name, _repaired_buffer(bucket)) for bucket in self._sk_buckets]
        if self._sk_chose_buckets:
            for bucket in self._sk_buckets:
                _warn_of_mixed_annotations(bucket)
        members = set().union(*(bucket.member_ids for bucket in self._sk_buckets))
        named += [(name, p) for name, p in self.named_parameters() if id(p) not in members]
        return iter(named)

    def flat_parameters(self) -> Iterator[nn.Parameter]:
        """The buffers, then each parameter that is in no bucket."""
        return (param for _, param in self.named_flat_parameters())

    def named_modules(
        self, memo: set[nn.Module] | None = None, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Module]]:
        # This is the first call that `fully_shard` makes on a module that it has marked.
        if not torch.compiler.is_compiling() and distributed.undo_start_of_sharding(self):
            raise SubclassError(
                "fully_shard replaces each parameter by a DTensor, which cannot live in the "
                "buffers of a FlattenParamsWrapper.\nShard the module that unflatten() returns. "
                "It need not be built again."
            )
        if memo is not None and not torch.compiler.is_compiling():
            self._sk_is_child = True
        return self._sk_module.named_modules(memo, *args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        self._sk_module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        self._sk_module.apply(fn)
        return self

    def unflatten(self) -> nn.Module:
        """Returns the module with ordinary parameters, which keep their identity and gradients."""
        self._sk_unflatten()
        return self._sk_module

    @uninterrupted
    def _sk_unflatten(self) -> None:
        while self._sk_buckets:
            self._sk_buckets[-1].unflatten()
            self._sk_buckets.pop()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_sk_")):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name.startswith("flat_param") and (match := _BUFFER.fullmatch(name)):
            if int(match[1]) < len(self._sk_buckets):
                return _repaired_buffer(self._sk_buckets[int(match[1])])
            raise AttributeError(
                f"There is no {name}: this wrapper has {len(self._sk_buckets)} buffers. "
                "flat_parameters() lists them, with the parameters that are in no bucket."
            )
        # A child of that name comes first, so that every parameter's name is a path to it.
        if name == "module" and name not in dict(self.named_children()):
            return self._sk_module
        return getattr(self._sk_module, name)

    def _sk_owns(self, name: str) -> bool:
        mine = name in self.__dict__ or hasattr(type(self), name) or name.startswith("_sk_")
        return mine or "_sk_module" not in self.__dict__

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sk_owns(name):
            object.__setattr__(self, name, value)
        elif not _BUFFER.fullmatch(name):
            setattr(self._sk_module, name, value)
        elif value is not getattr(self, name, None):  # `wrapper.flat_param0 += 1` assigns it back.
            raise ArgumentError(
                f"{name} cannot be replaced: its members live in its memory.\n"
                f"Write into it, as in `{name}.data.copy_(values)`."
            )

    def __delattr__(self, name: str) -> None:
        if self._sk_owns(name):
            object.__delattr__(self, name)
        else:
            delattr(self._sk_module, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._sk_module)})

    def __getitem__(self, key: Any) -> Any:
        return self._sk_module[key]  # type: ignore[index]

    # DataParallel looks each child up in a dict of `modules()`, and has no hook. Listing the
    # wrapper there too would count the module's own parameters twice, so a child equals its module.
    def __hash__(self) -> int:
        return object.__hash__(self.__dict__.get("_sk_module", self))

    def __eq__(self, other: object) -> bool:
        return other is self or (self._sk_is_child and other is self._sk_module)

    def __repr__(self) -> str:
        buffers = f"{len(self._sk_buckets)} buffers, leaf={self._sk_leaf!r}"
        return f"{type(self).__name__}({self._sk_module!r}, {buffers})"

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """The module's own. Each entry shares its member's memory, and has no more than that."""
        state = super().state_dict(destination, prefix, keep_vars)
        for bucket in self._sk_buckets:
            if bucket.has_member_storages:
                _narrow_storages(bucket, state, prefix)
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The module's own. With `assign=True`, the new parameters move into the buffers."""
        if type(self._sk_module).load_state_dict is nn.Module.load_state_dict:
            return super().load_state_dict(*args, **kwargs)
        try:
            return self._sk_module.load_state_dict(*args, **kwargs)
        finally:
            self._sk_repair(retie=True)

    @contextlib.contextmanager
    def _sk_converting(self) -> Iterator[None]:
        self._sk_repair()
        try:
            for bucket in self._sk_buckets:
                bucket.unlink()
            yield
        finally:
            self._sk_repair(retie=True)

    @uninterrupted
    def _sk_repair(self, retie: bool = False) -> None:
        for bucket in self._sk_buckets:
            bucket.repair(retie)

    def __getstate__(self) -> dict[str, Any]:
        pending = [bucket.prepare_to_pickle() for bucket in self._sk_buckets]
        return {**super().__getstate__(), "_sk_pending": pending}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Module.__setstate__ would give the wrapper tables of its own.
        self.__dict__.update(state)
        self.__dict__.pop("_sk_pending", None)
        self.__dict__.pop("_sk_is_child", None)
        for bucket in self._sk_buckets:
            bucket.held_model = None


@without_modes
def _narrow_storages(bucket: Bucket, state: dict[str, Any], prefix: str) -> None:
    for index, names in enumerate(bucket.names):
        entries: Iterator[Any] = (state.get(prefix + name) for name in names)
        aliases = [entry for entry in entries if bucket.is_alias(index, entry)]
        values = bucket.member_storage_view(index) if aliases else None
        for entry in aliases:
            entry.data = values


def _repaired_buffer(bucket: Bucket) -> nn.Parameter:
    bucket.repair()
    bucket.flat._sk_inherit_annotations(shared_annotations(bucket.members))
    return bucket.flat


def _warn_of_mixed_annotations(bucket: Bucket) -> None:
    shared = annotations_of(bucket.flat).keys()
    pairs = zip(bucket.members, bucket.names, strict=True)
    if odd := [names[0] for member, names in pairs if annotations_of(member).keys() - shared]:
        warn_once(
            ("flat annotations", *odd),
            f"The annotations of {join_names(odd)} changed after flattening, and {bucket.name} "
            "carries only those that all its members share. Annotate before flattening.",
            stacklevel=4,
        )


def _after_loading(wrapper: FlattenParamsWrapper, incompatible_keys: Any) -> None:
    wrapper._sk_repair(retie=True)
    # `load_state_dict` runs the hooks of the wrapper only, since the module is not its child.
    for hook in _compat.load_post_hooks(wrapper._sk_module):
        hook(wrapper._sk_module, incompatible_keys)


def _check_arguments(module: object, leaf: object, unused: object) -> None:
    if not isinstance(module, nn.Module):
        raise ArgumentError(
            f"FlattenParamsWrapper: `module` is a {type(module).__name__}.\nPass a torch.nn.Module."
        )
    options = ("leaf", leaf, ("members", "flat")), ("unused", unused, ("raise", "zero"))
    for name, value, allowed in options:
        if value not in allowed:
            raise ArgumentError(
                f'FlattenParamsWrapper: {name}={value!r}.\nPass "{allowed[0]}" or "{allowed[1]}".'
            )
    taken = [name for name, p in module.named_parameters() if isinstance(p, Member)]
    inside = [
        part
        for parent in module.modules()
        for part in (module, *parent.children())
        if isinstance(part, FlattenParamsWrapper) and part._sk_buckets
    ]
    if taken or inside:
        raise ArgumentError(
            f"{join_names(taken or [tied[0] for tied in inside[0]._sk_buckets[0].names])} "
            "cannot be flattened twice.\nCall unflatten() on the earlier wrapper first."
        )
