"""A KeyboardInterrupt at each line of the package in turn."""

import inspect
import os
import sys

import torch

import subclasskit as sk

ROOT = os.path.dirname(sk.__file__)


def _run(call, subject, stop_at):
    """Returns the lines that ran, in order."""
    lines = []

    def trace(frame, event, arg):
        code = frame.f_code
        # An error in a generator that is being closed would only be printed.
        if not code.co_filename.startswith(ROOT) or code.co_flags & inspect.CO_GENERATOR:
            return None
        # Its finalizers cannot raise either.
        if event == "line" and not code.co_filename.endswith("process_state.py"):
            lines.append((code, frame.f_lineno))
            if len(lines) - 1 == stop_at:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        result = call(subject)
    except KeyboardInterrupt:
        result = None
    finally:
        sys.settrace(previous)
    del result
    return lines


def interrupted(build, call):
    """Yields a new `build()` for the first and the last run of each line of `call` on it."""
    _run(call, build(), None)  # This fills the caches.
    lines = list(enumerate(_run(call, build(), None)))
    first, last = ({line: n for n, line in order} for order in (reversed(lines), lines))
    assert len(first) > 10
    for stop_at in sorted({*first.values(), *last.values()}):
        subject = build()
        _run(call, subject, stop_at)
        assert torch.is_grad_enabled()
        yield subject
