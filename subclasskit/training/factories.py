"""Sharing a model's parameters out among optimizer factories."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..errors import ArgumentError
from .joint import parameters_of

Factory = Callable[[list[nn.Parameter]], Optimizer]


@dataclass
class Place:
    """Where a parameter sits. A tied one belongs to the first module that holds it."""

    param: nn.Parameter
    key: str
    modules: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.modules[0]}.{self.key}" if self.modules[0] else self.key


def places_in(model: nn.Module) -> list[Place]:
    # A module may hide some of what it holds from optimizers, by overriding named_parameters.
    offered = {id(param): param for param in model.parameters()}
    found: dict[int, Place] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for key, param in nn.Module.named_parameters(module, recurse=False):
            found.setdefault(id(param), Place(param, key)).modules.append(name)
    return [
        found.get(number) or Place(param, "a parameter", [""]) for number, param in offered.items()
    ]


def build(
    places: list[Place], factory: Factory, overrides: Mapping[str, Factory]
) -> list[Optimizer]:
    """One optimizer for each factory that has parameters, the default one first."""
    shares: dict[str | None, list[nn.Parameter]] = {None: [], **{glob: [] for glob in overrides}}
    for place in places:
        globs = {_first_match(module, overrides) for module in place.modules} - {None}
        if len(globs) > 1:
            raise ArgumentError(
                f"ModuleOptimizer: {place.name} is shared by the modules {place.modules}, which "
                f"different overrides match: {sorted(map(str, globs))}.\nKeep one of them."
            )
        shares[globs.pop() if globs else None].append(place.param)
    for glob in overrides:
        if not shares[glob]:
            names = list(dict.fromkeys(place.modules[0] for place in places))
            raise ArgumentError(
                f"ModuleOptimizer: the override {glob!r} gets no parameters.\nMatch a whole module "
                f"name that no earlier override matches, such as one of {names[:6]}."
            )
    parts = [
        _make(factory if glob is None else overrides[glob], params, glob)
        for glob, params in shares.items()
        if params
    ]
    taken = [id(param) for part in parts for param in parameters_of(part)]
    if len(taken) != len(set(taken)):
        raise ArgumentError(
            "ModuleOptimizer: a parameter would be stepped twice.\n"
            "Each factory must build its optimizer from the parameters that it is given."
        )
    return parts


def _first_match(module: str, overrides: Mapping[str, Factory]) -> str | None:
    words = module.split(".")
    names = [".".join(words[:length]) for length in range(len(words) + 1)]
    matches = (g for g in overrides if any(fnmatch.fnmatchcase(name, g) for name in names))
    return next(matches, None)


def _make(factory: Any, params: list[nn.Parameter], glob: str | None) -> Optimizer:
    subject = "`factory`" if glob is None else f"the override {glob!r}"
    made = factory(params) if callable(factory) else factory
    if not callable(factory) or not isinstance(made, Optimizer):
        raise ArgumentError(
            f"ModuleOptimizer: {subject} {'returned' if callable(factory) else 'is'} a "
            f"{type(made).__name__}.\n"
            "Pass a function such as lambda params: torch.optim.SGD(params, lr=0.1)."
        )
    closure = inspect.signature(type(made).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ArgumentError(
            f"ModuleOptimizer: {type(made).__name__} evaluates the whole model several times in a "
            "step, so it cannot update one module at a time.\nUse it directly."
        )
    return made
