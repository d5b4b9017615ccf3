"""One model and its twin, with what the steps need to act on both."""

import contextlib

import pytest
import torch

import subclasskit as sk
from tests.device import DEVICE

from .oracle import Twin, compare, leaves_of, slot
from .stacks import ANNOTATIONS, OPTIMIZERS, STACKS, TIES, WIDTH, Net


class Life:
    def __init__(self, seed, attends, ties, optimizer, stepped):
        torch.manual_seed(seed)
        self.seed, self.ties, self.optimizer_name, self.stepped = seed, ties, optimizer, stepped
        self.dtype, self.flat = torch.float32, None
        # `net` holds the layers. `model` is what a user calls, which may be a wrapper around it.
        self.model = self.net = Net(attends)
        self.tie()
        self.twin = Twin(self.net)
        self._optimizers, self.precision, self.writes = None, None, 0

    def features(self, name=None):
        """Words for what the model is made of, and with "on " for what the weight `name` is."""
        words = {DEVICE.type, self.ties, self.optimizer_name, self.stepped}
        words |= {f"leaf={self.flat}", "flat"} if self.flat else set()
        words |= {"attention"} if self.net.attends else set()
        weights = list(self.twin.weights.values())
        for weight in weights:
            own = {weight.kind}
            own |= {"annotated"} if weight.annotations else set()
            own |= {"tied"} if weights.count(weight) > 1 else set()
            own |= {"exposed"} if weight.exposed else set()
            own |= {"tied and exposed"} if {"tied", "exposed"} <= own else set()
            words |= own
            if weight is self.twin.weights.get(name):
                words |= {f"on {word}" for word in own}
        return words

    def check(self):
        compare(self.model, self.net, self.twin, self.precision, self.writes)
        self.precision, self.writes = None, 0

    @contextlib.contextmanager
    def refused(self, words):
        """The block must raise. The twin is left alone, so the next check finds any change."""
        with pytest.raises(sk.SubclassError, match=words):
            yield

    def random(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=DEVICE)

    def batch(self):
        """The same inputs for the model and for the twin."""
        tokens, x = torch.randint(WIDTH, (3,), device=DEVICE), self.random(3, WIDTH)
        return (tokens, x.clone().requires_grad_()), (tokens, x.requires_grad_())

    def tensor(self, name):
        return getattr(*slot(self.net, name))

    def pairs(self):
        """Each trainable parameter of the model beside its leaf in the twin."""
        return [
            (param, weight.leaves[path])
            for name, weight in self.twin.distinct().items()
            for path, param in leaves_of(self.net, name, weight).items()
            if param.requires_grad
        ]

    def stepped_parameters(self):
        on_buffers = self.flat and self.stepped == "buffers"
        return list(self.model.flat_parameters() if on_buffers else self.model.parameters())

    def optimizers(self):
        """The model's optimizer and the twin's, which keep their state from step to step."""
        if self._optimizers is None:
            cls, options = OPTIMIZERS[self.optimizer_name]
            if self.stepped == "ModuleOptimizer":
                ours = sk.ModuleOptimizer(self.model, lambda params: cls(params, **options))
            else:
                ours = cls(self.stepped_parameters(), **options)
            self._optimizers = ours, cls(self.twin.parameters(), **options)
        return self._optimizers

    @property
    def has_optimizers(self):
        return self._optimizers is not None

    def drop_optimizers(self):
        self._optimizers = None

    def zero_grad(self):
        self.model.zero_grad()
        self.twin.zero_grad()

    def restart(self):
        """Drops the gradients and the optimizers, as a user does when parameters are replaced."""
        self.zero_grad()
        self.drop_optimizers()

    def adopt(self, model):
        """Goes on with another object, which has no gradients."""
        flat = isinstance(model, sk.FlattenParamsWrapper)
        self.model, self.net = model, model.module if flat else model
        self.flat = self.flat if flat else None
        self.twin.zero_grad()
        self.drop_optimizers()

    def tie(self):
        for name, source in TIES[self.ties].items():
            if not torch.nn.utils.parametrize.is_parametrized(*slot(self.net, name)):
                setattr(*slot(self.net, name), self.tensor(source))

    def freeze(self, name):
        weight = self.twin.weights[name]
        for leaf in (*leaves_of(self.net, name, weight).values(), *weight.leaves.values()):
            leaf.requires_grad_(False)

    def annotate(self, name, annotations):
        weight = self.twin.weights[name]
        for cls, fields in ANNOTATIONS[annotations].items():
            sk.annotate(self.net, cls, name, **fields)
            weight.annotations = {**weight.annotations, cls: fields}

    def wrap(self, name, kind):
        weight, stack = self.twin.weights[name], STACKS[kind]
        if not stack.wrap or weight.stack.wrap or name not in stack.names:
            return
        sk.wrap(self.net, stack.wrap, name)
        weight.wrap(kind)
        self.writes += 1
        if not stack.writable:
            self.freeze(name)

    def expose(self, name):
        weight = self.twin.weights[name]
        if weight.exposed or not weight.stack.exposure:
            return
        weight.expose()
        sk.expose(self.net, name, fields=list(weight.leaves))
        if weight.annotations:
            sk.preserve(self.net)  # The modules that hold the fields are new.

    def flatten(self, leaf):
        self.model, self.flat = sk.FlattenParamsWrapper(self.net, leaf=leaf), leaf
        self.drop_optimizers()
