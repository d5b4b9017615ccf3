"""Keeping annotations when torch or a library puts a new tensor in a module."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn

from .. import _compat
from .._compat import callers, distributed
from .._core import registry
from .._core.warn import warn_once
from ..errors import ArgumentError
from ..parameters import annotations_of, apply_annotations, following
from ..parameters.annotations import DETACHED, HOST_KEYS, STRIPPED, UNSET, Annotations, set_class
from ..parameters.class_cache import class_for, parts_of
from ..wrappers import is_wrapper
from .select import ModuleT, require_module
from .state_dict_hooks import LoadFollowing, save_following


def preserve(model: ModuleT) -> ModuleT:
    """Makes each parameter of the model hand its annotations to whatever replaces it.

    Calling it again changes nothing, except that it covers submodules added since.
    """
    require_module(model, "sk.preserve")
    for module in model.modules():
        table = _compat.tensor_table(module, True)
        # A scripted module keeps its parameters in C++.
        if isinstance(table, dict):
            if not isinstance(table, PreservedParameters):
                _compat.set_parameter_table(module, table := PreservedParameters(table))
            # Every module gets them, as a parameter may later be annotated without its module.
            _compat.set_state_dict_hooks(module, save_following, LoadFollowing(table))
    return model


def unpreserve(model: ModuleT) -> ModuleT:
    """Undoes `preserve`. The parameters keep the annotations that they have."""
    require_module(model, "sk.unpreserve")
    for module in model.modules():
        table = _compat.tensor_table(module, True)
        if isinstance(table, PreservedParameters):
            _compat.set_parameter_table(module, dict(table))
            _compat.remove_state_dict_hooks(module)
    return model


class PreservedParameters(dict[str, Any]):
    """The `_parameters` of a preserved module. Pickled models name this class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # These annotations wait for a parameter: their name has been deleted, or holds None or a
        # computed tensor.
        self.waiting: dict[str, Annotations] = {}
        # Each `functional_call` in progress adds the tensor that it displaced, and its own loan.
        self.loans: dict[str, list[tuple[Any, _Loan | None]]] = {}
        _register_as_pytree()

    def __setitem__(self, name: str, new: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            if callers.called_by_functional_call():
                self._lend(name, new)
            else:
                new = self._converted(name, new)
                self._replace(name, new)
        super().__setitem__(name, new)

    def __delitem__(self, name: str) -> None:
        self._remember(name)
        super().__delitem__(name)

    def pop(self, name: str, *default: Any) -> Any:
        self._remember(name)
        return super().pop(name, *default)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, new in dict(*args, **kwargs).items():
            self[name] = new

    def copy(self) -> PreservedParameters:
        copied = PreservedParameters(self)
        copied.waiting.update(self.waiting)
        return copied

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The items go in the call, since default `torch.load` sets items only on a plain dict.
        waiting = {
            name: [(registry.reference(cls), values) for cls, values in held.items()]
            for name, held in self.waiting.items()
        }
        return PreservedParameters, (dict(self),), {"waiting": waiting}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, held in state["waiting"].items():
            self.waiting[name] = {registry.resolve(ref): values for ref, values in held}

    def _annotations_for(self, name: str) -> Annotations:
        if name in self.waiting:
            return self.waiting[name]
        old = self.get(name)
        return annotations_of(old) if isinstance(old, torch.Tensor) else {}

    def _remember(self, name: str) -> None:
        if not torch.compiler.is_dynamo_compiling() and (held := self._annotations_for(name)):
            self.waiting[name] = held

    def _converted(self, name: str, new: Any) -> Any:
        """The dense values that accelerate gives to a wrapper's class are encoded like the old."""
        made = new._sk_in_place_of(self.get(name)) if is_wrapper(new) else new
        if made is not new:
            vars(made)[UNSET] = frozenset()
        return made

    def _replace(self, name: str, new: Any) -> None:
        if not isinstance(new, nn.Parameter):
            # Annotating would make it a parameter, and TorchOpt cuts the history of those.
            self._remember(name)
            return
        if name == distributed.FLAT_PARAMETER_KEY and distributed.is_fsdp1_flat_parameter(new):
            raise ArgumentError(
                "FullyShardedDataParallel has replaced the parameters of a preserved model by one "
                "that has no annotations.\nThe model must be built again. Then pass "
                "use_orig_params=True, or use fully_shard."
            )
        old = self.get(name)
        assigned = () if old is None else vars(old).pop(following.ASSIGNED, ())
        if new is not old and STRIPPED not in vars(new):
            held, own = self._annotations_for(name), _winning_values(old, new)
            # accelerate remakes a parameter in this way to offload it, and keeps its values.
            remade = UNSET in vars(new) and DETACHED not in vars(new)
            apply_annotations(new, _with_own_values(own, held))
            if handed := parts_of(type(new)).following.keys() - own.keys():
                if remade and not new.is_meta:
                    _warn_of_zeros(new, handed, name)
                before = None if old is None else following.placement_of(old)
                following.follow(new, before, handed, assigned=assigned, offloading=remade)
            if held and old is not None:
                _note_fsdp_swap(old, new)
        vars(new).pop(UNSET, None)
        vars(new).pop(DETACHED, None)
        self.waiting.pop(name, None)

    def _lend(self, name: str, new: Any) -> None:
        loans = self.loans.setdefault(name, [])
        if loans and loans[-1][0] is new:
            _, loan = loans.pop()
            if loan is not None:
                loan.end()
            return
        held = self._annotations_for(name) if isinstance(new, torch.Tensor) else {}
        loans.append((self.get(name), _Loan.begin(new, held) if held else None))


_RELEASED_PATH = "subclasskit.models.preserving.Slots"
torch.serialization.add_safe_globals([PreservedParameters, (PreservedParameters, _RELEASED_PATH)])


def _own_values(new: torch.Tensor) -> dict[str, Any]:
    """The fields that were set on `new`, which win over those that the slot hands on."""
    own = {k: v for values in annotations_of(new).values() for k, v in values.items()}
    for name in vars(new).get(UNSET, ()):
        own.pop(name, None)
    return own


# FSDP2 puts a sharded parameter and its gathered twin in the module by turns. This is on the twin:
# each value that it was handed, with its version.
_HANDED = "_sk_handed"


def _version(value: Any) -> int:
    return _compat.version_of(value) if isinstance(value, torch.Tensor) else 0


def _winning_values(old: Any, new: torch.Tensor) -> dict[str, Any]:
    """The twin has no values of its own, and hands back only those that have changed."""
    if _HANDED in vars(new):
        return {}
    own = _own_values(new)
    for name, (value, version) in getattr(old, "__dict__", {}).get(_HANDED, {}).items():
        if vars(old).get(name) is not value or _version(value) != version:
            own.pop(name, None)
    return own


def _note_fsdp_swap(old: Any, new: Any) -> None:
    def cuts(t: Any) -> int:
        return sum(not p.is_replicate() for p in t.placements) if following.is_dtensor(t) else -1

    if _HANDED in vars(old) and following.is_dtensor(new):
        # The gathered tensors are freed, as the twin's own memory is.
        vars(old).update({name: vars(new)[name] for name in parts_of(type(old)).following})
        vars(old)[_HANDED] = {}
    elif cuts(new) < cuts(old):
        vars(new)[_HANDED] = {k: (v, _version(v)) for k, v in _own_values(new).items()}


def _with_own_values(own: dict[str, Any], held: Annotations) -> Annotations:
    return {cls: {k: own.get(k, v) for k, v in values.items()} for cls, values in held.items()}


def _warn_of_zeros(new: torch.Tensor, names: Iterable[str], key: str) -> None:
    for name in names:
        value = vars(new).get(name)
        if value is not None and value.is_meta and following.OFFLOADED not in vars(value):
            warn_once(
                ("following field without values", key, name),
                f"{key} has left the meta device with its values, but {key}.{name} has none and "
                "is filled with zeros. Unless the checkpoint has it, set it yourself.",
            )


class _Loan:
    """Annotates a tensor only while `functional_call` has it in a module, under any names."""

    by_tensor: ClassVar[dict[int, _Loan]] = {}

    def __init__(self, lent: torch.Tensor) -> None:
        self.lent, self.cls, self.state = lent, type(lent), dict(vars(lent))
        self.touched = {HOST_KEYS, UNSET}
        self.borrowers = 0

    @classmethod
    def begin(cls, lent: torch.Tensor, held: Annotations) -> _Loan:
        loan = cls.by_tensor.get(id(lent)) or cls(lent)
        wanted = _with_own_values(_own_values(lent), held)
        before = dict(vars(lent))
        apply_annotations(lent, wanted)
        for values in wanted.values():
            loan.touched.update(k for k in values if k not in before or before[k] is not values[k])
        loan.borrowers += 1
        cls.by_tensor[id(lent)] = loan
        return loan

    def end(self) -> None:
        self.borrowers -= 1
        if self.borrowers:
            return
        del self.by_tensor[id(self.lent)]
        # The call may have materialized a lazy parameter.
        host, before = parts_of(type(self.lent)).host, parts_of(self.cls)
        cls = self.cls if host is before.host else class_for(host, before.annotations)
        set_class(self.lent, cls)
        for key in self.touched:
            if key in self.state:
                vars(self.lent)[key] = self.state[key]
            else:
                vars(self.lent).pop(key, None)


@functools.cache
def _register_as_pytree() -> None:
    """Pytrees take a dict subclass for a leaf, which would break TorchOpt's optimizers."""

    def unflatten(names: Any, values: Any) -> PreservedParameters:
        return PreservedParameters(zip(names, values, strict=True))

    def flatten(table: dict[str, Any]) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
        # optree sorts the keys of a dict, and saved optimizer state depends on that order.
        names = tuple(sorted(table))
        return [table[name] for name in names], names, names

    # Both libraries raise ValueError for a class that an interrupted call has registered.
    with contextlib.suppress(ValueError):
        _compat.register_mapping_pytree(PreservedParameters, unflatten)
    if importlib.util.find_spec("optree") is not None:
        optree = importlib.import_module("optree")
        # TorchOpt names no namespace, and optree gives the global one no public name.
        everywhere = getattr(optree.registry, "__GLOBAL_NAMESPACE", "subclasskit")
        with contextlib.suppress(ValueError):
            optree.register_pytree_node(
                PreservedParameters, flatten, unflatten, namespace=everywhere
            )
