"""A dispatch mode for the package's own brief observations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .dispatcher import TorchDispatchMode, enable_conj_neg_keys
from .dynamo import never_compiled


class SilentMode(TorchDispatchMode):
    """Shows each operator to `observe`. It neither imports the compiler nor turns it off."""

    supports_higher_order_operators = True

    def observe(self, op: Any, args: Any, kwargs: Any) -> None:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @never_compiled(callees=True)
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.observe(op, args, kwargs or {})
        with enable_conj_neg_keys():
            return op(*args, **(kwargs or {}))


class UndoingDraws(SilentMode):
    """Puts back the generators that the block draws from, so that a seeded run stays the same.

    Unlike `fork_rng`, it leaves them to other threads if the block draws nothing.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.undo: list[Callable[[], object]] = []

    def observe(self, op: Any, args: Any, kwargs: Any) -> None:
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return
        generator = kwargs.get("generator") or torch.default_generator
        self.undo.append(partial(generator.set_state, generator.get_state()))
        if self.device.type not in ("cpu", "meta"):
            module = torch.get_device_module(self.device)
            state = module.get_rng_state(self.device)
            self.undo.append(partial(module.set_rng_state, state, self.device))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        while self.undo:
            self.undo.pop()()
