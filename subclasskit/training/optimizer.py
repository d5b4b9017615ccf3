"""An optimizer that updates each module during backward and frees its gradients."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._compat import distributed
from .._core import pytree
from .._core.ddp import DDPFinder, ddps_over, in_process_group
from .._core.memory import MemoryIndex
from ..errors import ArgumentError, SubclassError
from .backward_graph import BackwardGraph, read_graph
from .ddp_amp_guards import ScaledLossCheck, require_reduction
from .joint import JointOptimizer, parameters_of
from .overrides import Factory, build_optimizers, parameter_infos
from .step_in_backward import OptimizedParameter, StepInBackward


class ModuleOptimizer(JointOptimizer):
    """Updates each module inside `backward`, so its gradients never all exist at once.

    `optimizer.backward(loss)` gives the weights of `loss.backward()`, `step()` and `zero_grad()`.
    Those three also work as usual, for accumulation, norm clipping and `GradScaler`.

    Args:
        model: The module to train.
        factory: Builds a torch optimizer from a list of parameters.
        overrides: Other factories, by glob on module names. A glob takes the modules that it
            matches and everything inside them, and the first that matches wins.
        clip_value: Clamps each element of the gradients to this size before every update.
        scaler: A `GradScaler` with which `backward` scales the loss, steps and updates the scale.
    """

    scaler: torch.amp.GradScaler | None = None
    _ddp_finder: DDPFinder | None = None
    _consumed = False  # Whether the last update was made by `backward`.

    def __init__(
        self,
        model: nn.Module,
        factory: Factory,
        overrides: Mapping[str, Factory] | None = None,
        *,
        clip_value: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        infos = parameter_infos(model) if isinstance(model, nn.Module) else []
        if not infos:
            raise ArgumentError(
                f"ModuleOptimizer: `model` is a {type(model).__name__} that holds no parameters "
                "by name.\nPass the torch.nn.Module to train, not its parameters()."
            )
        overrides = {} if overrides is None else overrides
        if not isinstance(overrides, Mapping) or not all(isinstance(g, str) for g in overrides):
            raise ArgumentError(
                f"ModuleOptimizer: `overrides` is {overrides!r}.\n"
                'Pass a dict from globs on module names to factories, such as {"head": factory}.'
            )
        if clip_value is not None and not (isinstance(clip_value, int | float) and clip_value > 0):
            raise ArgumentError(
                f"ModuleOptimizer: clip_value={clip_value!r}.\nPass a positive number, or None."
            )
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise ArgumentError(
                f"ModuleOptimizer: scaler={scaler!r}.\nPass a torch.amp.GradScaler, or None."
            )
        super().__init__(build_optimizers(infos, factory, overrides))
        self.clip_value, self.scaler = clip_value, scaler
        self._model, self._infos = model, infos
        self._look_for_ddp()

    def _look_for_ddp(self) -> DDPFinder | None:
        """Starts the search once there is a process group, without which there is no DDP."""
        if self._ddp_finder is None and in_process_group():
            self._ddp_finder = DDPFinder(self._model, self._model.parameters())
        return self._ddp_finder

    @functools.cached_property
    def _refuse_scaled_loss(self) -> ScaledLossCheck:
        return ScaledLossCheck()

    def __getstate__(self) -> dict[str, Any]:
        keys = ("clip_value", "scaler", "_model", "_infos")
        return super().__getstate__() | {key: getattr(self, key) for key in keys}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_places" in state:  # Version 1 wrote these names.
            state["_infos"] = state.pop("_places")
            del state["_surroundings"]
        super().__setstate__(state)

    @_compat.disable_dynamo
    def backward(
        self,
        loss: torch.Tensor | Sequence[torch.Tensor],
        gradient: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        """Runs backward, updates every parameter that has a gradient, and frees the gradients.

        Gradients that earlier calls of `loss.backward()` left are part of the update. `loss` and
        `gradient` are as in `torch.autograd.backward`: one tensor or several. With a `scaler`,
        pass the loss unscaled.
        """
        losses, gradients = _checked(loss, gradient)
        entries = self._entries()
        memory = MemoryIndex(
            (key, leaf) for key, e in entries.items() for leaf in pytree.leaf_tensors(e.param)
        )
        graph = read_graph(losses, memory)
        self._refuse_scaled_loss(graph.factors, self.scaler)
        if any(e.param.requires_grad for k, e in entries.items() if k not in graph.accumulators):
            self._refuse_replaced(entries)

        # DDP returns the reduced gradients as backward ends, and one infinite gradient makes a
        # scaler skip the whole step. So under either of them no update is early.
        all_ddps_known = (finder := self._look_for_ddp()) is None or finder.finish_search()
        ddps = ddps_over(entries.keys())
        scaler = self.scaler if self.scaler is not None and self.scaler.is_enabled() else None
        waits = ddps or not all_ddps_known or scaler or self._has_step_hooks()
        early = [] if waits else _independent(entries, graph, memory)
        steps = StepInBackward(entries, self.clip_value)
        progress = ""
        try:
            with contextlib.ExitStack() as stack:
                for ddp in ddps:
                    stack.enter_context(require_reduction(ddp))
                stack.enter_context(steps.attached(graph, early))
                torch.autograd.backward(scaler.scale(losses) if scaler else losses, gradients)
            rest = [entry for entry in entries.values() if entry.param.grad is not None]
            progress = f" The step that failed was for: {_modules(rest)}." if rest else ""
            self._consumed = False
            if scaler:
                scaler.step(self)
                scaler.update()
            else:
                self.step()  # Schedulers and hooks count the calls, even if nothing is left.
        except BaseException as error:
            report = f"Already updated: {_modules(list(steps.updated.values()))}.{progress}"
            if not steps.updated or not isinstance(error, Exception):
                error.add_note(f"ModuleOptimizer.backward stopped. {report}")
                raise
            # A handler that retries on the original error would update these modules twice.
            raise SubclassError(
                f"ModuleOptimizer.backward stopped part of the way: {type(error).__name__}: "
                f"{error}\n{report} Restore a checkpoint, or call zero_grad() to go on as it is."
            ) from error
        torch.autograd.graph.increment_version([entry.param for entry in rest])
        self.zero_grad()
        self._consumed = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """An ordinary step on the gradients that `loss.backward()` left. It does not free them."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        ready = [[p for p in parameters_of(part) if p.grad is not None] for part in self._parts]
        if self._consumed and not any(ready):
            raise SubclassError(
                "ModuleOptimizer.step: optimizer.backward(loss) has already made this update and "
                "freed the gradients, so nothing done to them since has had any effect.\n"
                "Drop step(), or use loss.backward() if you clip by norm or reduce the gradients."
            )
        self._consumed = False
        for part, params in zip(self._parts, ready, strict=True):
            if params and self.clip_value is not None:
                nn.utils.clip_grad_value_(params, self.clip_value)
            if params:
                part.step()
        return loss

    def _entries(self) -> dict[int, OptimizedParameter]:
        infos = {id(info.param): info for info in self._infos}
        entries = {}
        for part in self._parts:
            for index, group in enumerate(part.param_groups):
                for param in itertools.filterfalse(nn.parameter.is_lazy, group["params"]):
                    info = infos.get(id(param))
                    name = info.name if info else f"a parameter of shape {tuple(param.shape)}"
                    module = (info.modules[0] or "the model itself") if info else name
                    entries[id(param)] = OptimizedParameter(param, name, module, part, index)
        return entries

    def _refuse_replaced(self, entries: Mapping[int, OptimizedParameter]) -> None:
        now = {id(param): param for param in self._model.parameters()}
        known = {id(info.param) for info in self._infos} | entries.keys()
        if not any(p.is_leaf and p.requires_grad for key, p in now.items() if key not in known):
            return
        for info in self._infos:
            # FSDP2 puts the gathered parameter in a sharded one's slot from forward to backward.
            if id(info.param) not in now and not hasattr(info.param, "device_mesh"):
                raise SubclassError(
                    f"ModuleOptimizer.backward: {info.name} was replaced after the optimizer was "
                    "built, so it would not be trained.\n"
                    "Build the optimizer after wrapping, sharding or loading the model."
                )

    def _has_step_hooks(self) -> bool:
        """Whether some hook expects to be called once, with all the gradients in place."""
        hooks = _compat.optimizer_hooks
        inner = (hooks(part, "step_pre") + hooks(part, "step_post") for part in self._parts)
        return bool(hooks(self, "step_pre")) or any(inner)


def _independent(
    entries: Mapping[int, OptimizedParameter], graph: BackwardGraph, memory: MemoryIndex[int]
) -> list[OptimizedParameter]:
    """The parameters that can be updated during backward. The rest get an ordinary step after."""
    params = [entry.param for entry in entries.values()]
    linked = {key for group in memory.groups() for key in group}
    linked |= _compat.sharing_a_version_counter(params)
    return [
        entry
        for key, entry in entries.items()
        if key in graph.accumulators
        and key not in linked
        and not distributed.is_fsdp1_parameter(entry.param)
    ]


def _modules(entries: list[OptimizedParameter]) -> str:
    return ", ".join(dict.fromkeys(entry.module for entry in entries)) or "none"


def _checked(loss: Any, gradient: Any) -> tuple[list[torch.Tensor], list[Any]]:
    losses = list(loss) if isinstance(loss, list | tuple) and loss else [loss]
    gradients = list(gradient) if isinstance(gradient, list | tuple) else [gradient]
    if gradient is None:
        gradients *= len(losses)
    if len(gradients) != len(losses):
        raise ArgumentError(
            f"ModuleOptimizer.backward: {len(losses)} losses came with {len(gradients)} gradients."
            "\nPass one gradient for each loss, or None for a scalar."
        )
    for one, seed in zip(losses, gradients, strict=True):
        if not isinstance(one, torch.Tensor) or not one.requires_grad:
            raise ArgumentError(
                f"ModuleOptimizer.backward: `loss` is a {type(one).__name__} that does not require "
                "grad.\nPass a tensor that was computed from the model, with gradients enabled."
            )
        if (one.numel() != 1) if seed is None else (getattr(seed, "shape", None) != one.shape):
            raise ArgumentError(
                f"ModuleOptimizer.backward: `loss` has shape {tuple(one.shape)}.\n"
                "Pass a `gradient` of that shape, or reduce the loss to a scalar."
            )
    return losses, gradients
