"""Making the fields of a model's wrappers its parameters."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence

from torch import nn
from torch.nn.utils import parametrize

from .._core.module_tree import Entry
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..parameters import annotations_of, apply_annotations, strip
from ..wrappers import is_wrapper
from . import replaced
from .fields import Fields, Made, floating_paths
from .integrations import announce
from .parametrized import register
from .select import ModuleT, Where, matching, require_parameters


def expose(model: ModuleT, where: Where = "*", *, fields: str | Sequence[str] = "*") -> ModuleT:
    """Makes the floating fields of each matching wrapper the parameters that optimizers see.

    `fields` holds globs on field paths, such as `"up"` or `"base.scale"`; the other tensor fields
    become buffers. The wrapper is rebuilt from them at each use, by a parametrization.
    """
    replaced.watch(_expose(model, where, fields))
    announce(model)
    return model


def _expose(model: nn.Module, where: Where, fields: str | Sequence[str]) -> replaced.Marks:
    globs = [fields] if isinstance(fields, str) else fields
    if not isinstance(globs, (list, tuple)) or not all(isinstance(g, str) for g in globs):
        raise ArgumentError(f"sk.expose: `fields` is {fields!r}.\nPass a glob or a list of them.")
    chosen = matching(model, where, "sk.expose", parametrized=())
    entries = [entry for entry in chosen if is_wrapper(entry.tensor)]
    require_parameters(entries, "sk.expose")
    if not entries:
        raise ArgumentError(
            f"sk.expose: no parameter that where={where!r} matches is a wrapper.\n"
            "Call sk.wrap first."
        )
    with Transaction() as undo:
        exposed = expose_entries(entries, globs, undo)
        return [replaced.mark(entry, own.parameters(), "sk.expose") for entry, own in exposed]


def expose_entries(
    entries: list[Entry], globs: Sequence[str], undo: Transaction
) -> list[tuple[Entry, Fields]]:
    """Exposes those of these wrappers that have a matching field, and returns them."""
    paths = list(dict.fromkeys(path for entry in entries for path in floating_paths(entry.tensor)))
    for glob in globs:
        if not any(fnmatch.fnmatchcase(path, glob) for path in paths):
            raise ArgumentError(
                f"sk.expose: fields={glob!r} matches no floating field.\n"
                f"The wrappers have: {', '.join(paths) or 'none'}."
            )
    chosen = {path for path in paths if any(fnmatch.fnmatchcase(path, g) for g in globs)}
    made = Made({}, {})
    affected = [entry for entry in entries if chosen.intersection(floating_paths(entry.tensor))]
    built = [(entry, _parametrizations(entry, chosen, made)) for entry in affected]
    for entry, parametrizations in built:
        for slot, fields in zip(entry.distinct_slots(), parametrizations, strict=True):
            register(slot, fields, undo)
    return [(entry, parametrizations[0]) for entry, parametrizations in built]


def _parametrizations(entry: Entry, chosen: set[str], made: Made) -> list[Fields]:
    """One for each slot: `functional_call` cannot put back a module that has two names."""
    name = entry.names[0]
    if any(isinstance(slot.module, parametrize.ParametrizationList) for slot in entry.slots):
        raise ArgumentError(
            f"sk.expose: {name} is the original of a parametrization.\n"
            "Expose it before adding the parametrization, or leave it out with `where`."
        )
    bare = strip(entry.tensor)
    parametrizations = [Fields(bare, chosen, made, name) for _ in entry.distinct_slots()]
    for fields in parametrizations:
        fields._sk_was_frozen = not entry.tensor.requires_grad
    for param in parametrizations[0].parameters():
        replaced.copy_attributes(entry.tensor, param)
        apply_annotations(param, annotations_of(entry.tensor))
    return parametrizations
