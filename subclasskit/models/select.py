"""Choosing a model's tensors by name, by predicate or by the class of their module."""

from __future__ import annotations

import dataclasses
import fnmatch
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import nn

from .._core.module_tree import (
    Entry,
    named_modules,
    named_slots,
    unique_tensors,
    without_wrapper_levels,
)
from .._core.warn import warn_once
from ..errors import ArgumentError

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@dataclasses.dataclass(frozen=True)
class Selection:
    """What `sk.select` returns."""

    what: tuple[Any, ...]
    skip: tuple[Any, ...] = ()
    buffers: bool = False

    def __repr__(self) -> str:
        options = [f"skip={list(self.skip)}"] * bool(self.skip) + ["buffers=True"] * self.buffers
        return f"sk.select({', '.join([*map(repr, self.what), *options])})"


Where = str | Callable[[str, nn.Parameter], bool] | type[nn.Module] | Selection | Sequence[Any]


def select(*what: Where, skip: Where = (), buffers: bool = False) -> Selection:
    """A value for any `where`: the parameters that match one of `what` and none of `skip`.

    Both take globs on names, predicates `(name, param) -> bool`, and module classes, which stand
    for the `weight` of their instances. No `what` means everything. A tied parameter is skipped if
    any of its names is. With `buffers`, buffers are matched too.
    """
    if not isinstance(buffers, bool):
        raise ArgumentError(f"sk.select: `buffers` is {buffers!r}.\nPass True or False.")
    chosen = _items(what or "*", "sk.select", "what")
    return Selection(chosen, _items(skip, "sk.select", "skip"), buffers)


def as_selection(where: Where, caller: str, buffers: bool = False) -> Selection:
    """`buffers` is for a `where` that does not come from `sk.select`."""
    if isinstance(where, Selection):
        return where
    return Selection(_items(where, caller, "where"), (), buffers)


def _items(given: Any, caller: str, argument: str) -> tuple[Any, ...]:
    if isinstance(given, list | tuple | set | frozenset):
        return tuple(item for each in given for item in _items(each, caller, argument))
    is_module_class = isinstance(given, type) and issubclass(given, nn.Module)
    if not (isinstance(given, str | Selection) or is_module_class or _is_predicate(given)):
        raise ArgumentError(
            f"{caller}: `{argument}` is {given!r:.80}.\n"
            'Pass a glob such as "*.weight", a function (name, param) -> bool, a module class, '
            "or a list of them."
        )
    return (given,)


def require_module(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"{caller}: `model` is a {type(model).__name__}.\nPass a torch.nn.Module."
        )


def _is_predicate(where: object) -> bool:
    if isinstance(where, type | nn.Module) or not callable(where):
        return False
    try:
        inspect.signature(where).bind("name", "param")
    except (TypeError, ValueError) as error:
        # A built-in function may have no signature, which raises ValueError.
        return isinstance(error, ValueError)
    return True


def tensors_of(model: nn.Module, buffers: bool) -> list[Entry]:
    slots = named_slots(named_modules(model, attribute_paths=True))
    return unique_tensors({n: slot for n, slot in slots.items() if buffers or slot.is_parameter})


def matching(
    model: nn.Module,
    where: Where,
    caller: str,
    *,
    among: list[Entry] | None = None,
    parametrized: tuple[type, ...] = (type,),
) -> list[Entry]:
    """The tensors, or those `among` these, that match under any name. It is an error if none does.

    A name may have or lack the levels that `torch.compile` and `checkpoint_wrapper` add.
    `parametrized` has the types of the items for which a parametrized weight stands for the
    tensors that it is computed from. In `skip`, both globs and classes do.
    """
    require_module(model, caller)
    selection = as_selection(where, caller)
    every = tensors_of(model, _has_buffers(selection)) if among is None else among
    matcher = _Matcher(model, every)
    chosen = [every[index] for index in sorted(matcher.selected(selection, parametrized))]
    if not chosen:
        names = ", ".join(entry.names[0] for entry in every[:6]) + ", ..." * (len(every) > 6)
        raise ArgumentError(
            f"{caller}: where={where!r} matches no parameter of {type(model).__name__}.\n"
            + (f"Match a whole name, such as: {names}" if every else "It has none.")
        )
    for glob in matcher.unused:
        if any(_is_named(glob, entry, True) for entry in tensors_of(model, True)):
            continue
        warn_once(
            ("unused glob", caller, glob),
            f"{caller}: {glob!r} matches no parameter of {type(model).__name__}, so it has no "
            f"effect. A glob has to match a whole name, such as {every[-1].names[-1]}.",
            stacklevel=3,
        )
    return chosen


def _has_buffers(selection: Selection) -> bool:
    inner = (item for item in selection.what if isinstance(item, Selection))
    return selection.buffers or any(map(_has_buffers, inner))


class _Matcher:
    """Its methods give indices into `entries`."""

    def __init__(self, model: nn.Module, entries: list[Entry]) -> None:
        self.model, self.entries = model, entries
        self.unused: list[str] = []

    def selected(self, selection: Selection, parametrized: tuple[type, ...]) -> set[int]:
        found: set[int] = set()
        for item in selection.what:
            hits = self._matching(item, parametrized)
            if not (selection.buffers or isinstance(item, Selection)):
                hits = {index for index in hits if self._is_weight(self.entries[index])}
            found |= hits
        return found.difference(*(self._matching(item, (str, type)) for item in selection.skip))

    def _is_weight(self, entry: Entry) -> bool:
        """A parameter, or a buffer that a parametrization computes one from."""
        return any(slot.is_parameter for slot in entry.slots) or any(map(_owner_of, entry.names))

    def _matching(self, item: Any, parametrized: tuple[type, ...]) -> set[int]:
        if isinstance(item, Selection):
            return self.selected(item, parametrized)
        if not isinstance(item, str | type):
            # A predicate may be there to exclude a name, so both spellings cannot count at once.
            return self._accepted(item, str) or self._accepted(item, without_wrapper_levels)
        test = _is_named if isinstance(item, str) else self._is_weight_of
        through = isinstance(item, parametrized)
        found = {index for index, entry in enumerate(self.entries) if test(item, entry, through)}
        if isinstance(item, str) and not found:
            self.unused.append(item)
        return found

    def _accepted(self, predicate: Any, spell: Callable[[str], str]) -> set[int]:
        return {
            index
            for index, entry in enumerate(self.entries)
            if any(predicate(spell(name), entry.tensor) for name in entry.names)
        }

    def _is_weight_of(self, cls: Any, entry: Entry, through: bool) -> bool:
        for name, slot in zip(entry.names, entry.slots, strict=True):
            module, key = slot.module, slot.key
            if through and (owner := _owner_of(name)):
                module, key = self.model.get_submodule(owner[0][:-1]), owner[1]
            if key == "weight" and isinstance(module, cls):
                return True
        return False


def _is_named(glob: Any, entry: Entry, through: bool) -> bool:
    return any(
        fnmatch.fnmatchcase(name, glob) or fnmatch.fnmatchcase(without_wrapper_levels(name), glob)
        for own in entry.names
        for name in (_spellings(own) if through else [own])
    )


def _owner_of(name: str) -> tuple[str, str, str] | None:
    """For `a.parametrizations.weight.0.up`, the prefix `a.`, the key `weight` and `0.up`."""
    prefix, marker, rest = f".{name}".partition(".parametrizations.")
    key, _, path = rest.partition(".")
    return (f"{prefix}."[1:], key, path) if marker and path else None


def weight_name(name: str) -> str:
    """The name of the weight that a parametrization computes from this tensor, or its own."""
    return "".join(owner[:2]) if (owner := _owner_of(name)) else name


def _spellings(name: str) -> Iterator[str]:
    yield name
    if owner := _owner_of(name):
        prefix, key, path = owner
        yield prefix + key
        yield f"{prefix}{key}.{path.removeprefix('0.')}"


def require_parameters(entries: list[Entry], caller: str) -> None:
    for entry in entries:
        if not all(slot.is_parameter for slot in entry.slots):
            raise ArgumentError(
                f"{caller} works on parameters, and {entry.names[0]} is a buffer.\n"
                "Select without buffers=True."
            )
