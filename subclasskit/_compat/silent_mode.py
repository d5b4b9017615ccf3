"""A dispatch mode for the package's own brief observations."""

from __future__ import annotations

from typing import Any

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
