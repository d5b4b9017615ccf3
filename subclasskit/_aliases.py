"""The import paths that released pickles and exported programs name, which stay valid for good."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

# Each module that has moved, with the names in it that are not exports and where they are now.
MOVED: dict[str, dict[str, str]] = {
    "models.annotating": {},
    "models.checkpoints": {},
    "models.checkpoints.loading": {},
    "models.checkpoints.saving": {},
    "models.exposing": {"Fields": "models.fields.Fields"},
    "models.links": {"Link": "serialization.links.Link"},
    "models.manifests": {},
    "models.preserving": {"Slots": "models.preserve.PreservedParameters"},
    "models.rewrapping": {},
    "models.summaries": {"Row": "models.summary.Row", "Summary": "models.summary.Summary"},
    "modes.base": {},
    "modes.functions": {"FunctionMode": "modes.decorators.DecoratedMode"},
    "modes.stacking": {"_Fused": "modes.compose._Fused"},
    "modes.tracking": {"Place": "modes.module_tracker.CurrentModule"},
    "parameters.combining": {},
    "parameters.defining": {},
    "parameters.state": {},
    "training.factories": {"Place": "training.overrides.ParameterInfo"},
    "training.surroundings": {"Surroundings": "_compat.optim.GradScalerScan"},
    "wrappers.base": {},
    "wrappers.definition": {},
    "wrappers.implementing": {},
    "wrappers.watching": {},
}


def _resolve(path: str) -> Any:
    module, _, name = f"{__package__}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


class _Alias(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        moved = MOVED[self.__name__.partition(".")[2]]
        if name not in moved and name not in _resolve("__all__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return _resolve(moved.get(name, name))


def install() -> None:
    """Makes the old modules importable. The packages above them must be imported already."""
    for old in MOVED:
        name = f"{__package__}.{old}"
        parent, _, child = name.rpartition(".")
        sys.modules[name] = _Alias(name)
        setattr(sys.modules[parent], child, sys.modules[name])
