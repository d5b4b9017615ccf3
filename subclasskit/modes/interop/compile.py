"""Compiled functions run eagerly under a mode, and compiled again after it.

Left to itself, dynamo marks a function that it meets under a mode as eager for good.
"""

from __future__ import annotations

from typing import Any

from ... import _compat
from ..._core.process_state import ProcessSetting
from ..stack import BLOCK_HOOKS, Block, modes_in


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
        if modes_in(_compat.user_modes()):
            if not _compat.capturing_higher_order_operator():
                return "force_eager"
            # Otherwise each call is captured anew. The mode undoes this when it runs.
            _compat.guard_against_modes(False)
        return self.usual.stance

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
        def leave() -> None:
            # The guard is per thread, and a backward thread never closes the blocks it inherits.
            _compat.guard_against_modes(any(b.thread == block.thread for b in block.outer))
            self.release(block)

        block.cleanups.append(leave)
        self.acquire(block, block.thread)
        # The guard still keeps compiled code out if the user sets another stance in the block.
        _compat.guard_against_modes(True)


BLOCK_HOOKS.append(_Stance().stay_eager_during)
