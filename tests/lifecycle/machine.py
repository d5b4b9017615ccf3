"""The state machine: it draws a stack, then steps, and compares with the twin after each."""

import collections
import contextlib

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from .life import Life
from .stacks import ANNOTATIONS, OPTIMIZERS, PLACED, TIES, watch
from .steps import STEPS

drawn = collections.Counter()


def one_of(values):
    return st.sampled_from(list(values))


class LifeCycle(RuleBasedStateMachine):
    @initialize(
        seed=st.integers(0, 2**16),
        attends=one_of([False, False, True]),
        ties=one_of(TIES),
        weights=st.lists(
            st.tuples(one_of(PLACED), one_of(ANNOTATIONS), st.booleans()),
            min_size=1,
            max_size=3,
        ),
        frozen=one_of([None, None, None, "embed.weight", "head.bias"]),
        flat=one_of([None, None, "members", "flat"]),
        optimizer=one_of(OPTIMIZERS),
        stepped=one_of(["parameters", "buffers", "ModuleOptimizer"]),
        watched=one_of([False] * 7 + [True]),
    )
    def build(self, seed, attends, ties, weights, frozen, flat, optimizer, stepped, watched):
        life = self.life = Life(seed, attends, ties, optimizer, stepped)
        self.context = watch if watched else contextlib.nullcontext
        for (name, kind), annotations, exposed in weights:
            if not life.twin.weights[name].exposed:
                life.annotate(name, annotations)
                life.wrap(name, kind)
            if exposed:
                life.expose(name)
        if frozen:
            life.freeze(frozen)
        if flat:
            life.flatten(flat)
        life.check()
        # Most weights are plain, so steps on one weight are aimed at those that were drawn.
        self.names = [name for (name, _), *_ in weights]
        drawn["life cycles"] += 1
        drawn.update(f"stack: {word}" for word in life.features())

    def take(self, step, options):
        if "name" in options and isinstance(options["name"], int):
            options["name"] = self.names[options["name"] % len(self.names)]
        with self.context():
            STEPS[step].run(self.life, **options)
        self.life.check()
        drawn[f"step: {step}"] += 1
        drawn.update(f"step: {step}, {k}={v}" for k, v in options.items() if k != "name")


def _add_rule(name, step, alias):
    def take(self, **options):
        self.take(name, options)

    take.__name__ = take.__qualname__ = alias
    options = {key: one_of(values) for key, values in step.options.items()}
    if "name" in options:
        options["name"] = one_of([0, 1, 2] * 5 + list(step.options["name"]))
    applies = precondition(lambda self: step.when(self.life))
    setattr(LifeCycle, alias, applies(rule(**options)(take)))


# Hypothesis draws rules evenly, so a step that should come more often is several rules.
for _name, _step in STEPS.items():
    for _copy in range(_step.often):
        _add_rule(_name, _step, f"{_name}_{_copy}" if _copy else _name)
