"""Changes that are made wholly or not at all, whatever raises or interrupts them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

# A function, followed by its arguments.
Step = tuple[Any, ...]

# A step that hangs must not make the process deaf to Ctrl-C.
_MAX_ATTEMPTS = 5


class Transaction:
    """A block that calls what `on_rollback` was given, last first, if it raises.

    An interrupt may come between any two lines, those of a rollback included. So a step is
    registered before the change that it undoes, and must do no harm if it runs twice.
    """

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def on_rollback(self, function: Callable[..., object], *args: Any) -> None:
        self._steps.append((function, *args))

    def save_python_state(self, tensor: torch.Tensor) -> None:
        """Has a rollback give `tensor` the class and the attributes that it has now."""
        self._steps.append((_restore, tensor, type(tensor), dict(vars(tensor))))

    def finish(self, steps: Sequence[Step]) -> None:
        """Ends the block with steps that cannot fail and are not undone: an interrupt waits."""
        self._steps = list(reversed(steps))
        self._run()

    def __enter__(self) -> Transaction:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is not None:
            try:
                self._run()
            finally:
                # Any steps are left only if an interrupt came outside the `try` of `_run`.
                self._run()
        self._steps.clear()

    def _run(self) -> None:
        """Runs every step, even past one that raises, and then raises the last such error."""
        steps, raised = self._steps, []
        attempts: dict[int, int] = {}
        while steps:
            try:
                while steps:
                    function, *args = steps[-1]
                    function(*args)
                    steps.pop()
            except BaseException as error:
                raised.append(error)
                count = attempts[len(steps)] = attempts.get(len(steps), 0) + 1
                if isinstance(error, Exception) or count == _MAX_ATTEMPTS:
                    del steps[-1:]
        if raised:
            try:
                raise raised[-1]
            finally:
                # The traceback holds this frame, which would close a cycle around the model.
                raised.clear()


def _restore(tensor: torch.Tensor, cls: type, attributes: dict[str, Any]) -> None:
    # An ordinary assignment would be taken for `swap_tensors`, which keeps the annotations.
    object.__setattr__(tensor, "__class__", cls)
    vars(tensor).clear()
    vars(tensor).update(attributes)
