"""Hooks in torch's process-wide tables."""

import collections
import contextlib

from subclasskit._core.process_state import GlobalHook


def test_two_hooks_in_one_table_both_run_and_both_go():
    table, first, second = collections.OrderedDict(), [], []

    def step(number):
        for hook in table.values():
            hook(number)

    with contextlib.ExitStack() as outer:
        GlobalHook(table, first.append).hold(outer)
        with contextlib.ExitStack() as inner:
            GlobalHook(table, second.append).hold(inner)
            step(1)
        step(2)
    assert (first, second, table) == ([1, 2], [1], {})
