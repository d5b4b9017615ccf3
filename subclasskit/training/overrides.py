"""Dividing a model's parameters among the default optimizer factory and its overrides."""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._core import module_tree
from ..errors import ArgumentError
from .joint import parameters_of

Factory = Callable[[list[nn.Parameter]], Optimizer]


@dataclass
class ParameterInfo:
    """A parameter and the names of its modules. A tied one belongs to the first of them."""

    param: nn.Parameter
    key: str
    modules: list[str]

    @property
    def name(self) -> str:
        return f"{self.modules[0]}.{self.key}" if self.modules[0] else self.key


def parameter_infos(model: nn.Module) -> list[ParameterInfo]:
    slots = module_tree.named_slots(module_tree.named_modules(model, attribute_paths=True))
    found = {
        id(tensor): (held[0].key, [name.rpartition(".")[0] for name in names])
        for tensor, names, held in module_tree.unique_tensors(slots)
    }
    # A module may offer optimizers other parameters than it holds, by overriding named_parameters.
    offered = {id(param): param for param in model.parameters()}
    return [ParameterInfo(p, *found.get(key, ("a parameter", [""]))) for key, p in offered.items()]


def build_optimizers(
    infos: list[ParameterInfo], factory: Factory, overrides: Mapping[str, Factory]
) -> list[Optimizer]:
    """One optimizer for each factory that has parameters, the default one first."""
    shares: dict[str | None, list[nn.Parameter]] = {None: [], **{glob: [] for glob in overrides}}
    for info in infos:
        globs = {_first_match(module, overrides) for module in info.modules} - {None}
        if len(globs) > 1:
            raise ArgumentError(
                f"ModuleOptimizer: {info.name} is shared by the modules {info.modules}, which "
                f"different overrides match: {sorted(map(str, globs))}.\nKeep one of them."
            )
        shares[globs.pop() if globs else None].append(info.param)
    for glob in overrides:
        if not shares[glob]:
            names = list(dict.fromkeys(info.modules[0] for info in infos))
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
