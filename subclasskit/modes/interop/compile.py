"""Compiled functions run eagerly under a mode, and compiled again after it.

Left to itself, dynamo marks a function that it meets under a mode as eager for good.
"""

from __future__ import annotations

from typing import Any

from ... import _compat
from ..._core.process_state import ProcessSetting
from ..._core.warn import warn_once
from ..backend import BACKENDS
from ..stack import BLOCK_HOOKS, Block, entered_modes, function_modes_in, modes_in


def _needs_eager(modes: list[Any]) -> bool:
    # dynamo traces a function mode, but runs none of the hooks that track modules.
    return any([mode._sk_modules or not mode._sk_on_functions for mode in modes])


def _warn_of_missing_modes() -> None:
    entered = entered_modes()
    for backend in list(BACKENDS):
        for mode in backend.modes:
            if not any(mode is m if mode._sk_observes else mode._sk_equals(m) for m in entered):
                warn_once(
                    ("eager without", repr(mode)),
                    f"A compiled function runs eagerly in a mode's block. If its backend is "
                    f"{backend!r}, it now runs without {mode!r}.\nEnter that mode too, or give all "
                    "the modes to sk.compile_backend.",
                )


class _EagerUnderModes:
    """A compiler stance that is "force_eager" under our modes, and the user's own elsewhere.

    A fixed "force_eager" would reach other threads. It would also stop `torch.cond` and
    `flex_attention` from finding the tensors that their functions close over, and those would
    silently get no gradient.
    """

    def __init__(self, usual: Any) -> None:
        self.usual = usual

    @property
    def stance(self) -> str:
        modes = modes_in(_compat.user_modes()) + function_modes_in(_compat.function_modes())
        if _needs_eager(modes):
            if not _compat.capturing_higher_order_operator():
                return "force_eager"
            # Otherwise each call is captured anew. The mode undoes this when it runs.
            _compat.guard_against_modes(False)
        return self.usual.stance

    @property
    def skip_guard_eval_unsafe(self) -> bool:
        # Unlike `stance`, this is read for a compiled function and not for a disabled one.
        if BACKENDS and self.stance == "force_eager":
            _warn_of_missing_modes()
        return self.usual.skip_guard_eval_unsafe

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)


class _Stance(ProcessSetting):
    def start(self) -> None:
        current = _compat.compiler_stance()
        if not isinstance(current, _EagerUnderModes):
            _compat.set_compiler_stance(_EagerUnderModes(current))

    def stop(self) -> None:
        current = _compat.compiler_stance()
        if isinstance(current, _EagerUnderModes):
            _compat.set_compiler_stance(current.usual)

    def stay_eager_during(self, block: Block) -> None:
        if not _needs_eager(block.active):
            return

        # The guard is per thread, and a backward thread never closes the blocks it inherits.
        guarded = bool(block.outer) and any(
            outer.thread == block.thread and _needs_eager(outer.active) for outer in block.outer
        )

        def leave() -> None:
            _compat.guard_against_modes(guarded)
            self.release(block)

        block.cleanups.append(leave)
        self.acquire(block, block.thread)
        # The guard still keeps compiled code out if the user sets another stance in the block.
        _compat.guard_against_modes(True)


BLOCK_HOOKS.append(_Stance().stay_eager_during)
