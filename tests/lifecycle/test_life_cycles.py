"""Whole life cycles of random stacks give what plain torch gives.

LIFECYCLE_EXAMPLES and LIFECYCLE_SEED choose another run, which then prints what it drew.
"""

import os

import hypothesis
import pytest
from hypothesis.stateful import run_state_machine_as_test

from .machine import LifeCycle, drawn

EXAMPLES = 800
STEPS_IN_A_LIFE = 8


@pytest.mark.filterwarnings("ignore")
def test_life_cycles(capsys):
    examples = int(os.environ.get("LIFECYCLE_EXAMPLES", EXAMPLES))
    seed = int(os.environ.get("LIFECYCLE_SEED", 0))
    settings = hypothesis.settings(
        max_examples=examples, stateful_step_count=STEPS_IN_A_LIFE, report_multiple_bugs=False
    )
    drawn.clear()
    run_state_machine_as_test(hypothesis.seed(seed)(lambda: LifeCycle()), settings=settings)
    lives = drawn.pop("life cycles")
    assert lives >= examples
    if "LIFECYCLE_EXAMPLES" in os.environ:
        with capsys.disabled():
            print("", *(f"{count:7} {what}" for what, count in sorted(drawn.items())), sep="\n")
            print(f"{lives} life cycles passed with seed {seed}")
