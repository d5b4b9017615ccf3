"""A twin of the model in plain torch, and the comparison with it."""

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_map_only

import subclasskit as sk

from .stacks import STACKS, Averaged, Net, following_fields

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 0.1}


class Weight:
    """What one parameter of the model should be. Tied names share one."""

    def __init__(self, value):
        self.kind, self.layers, self.annotations, self.exposed = "plain", None, {}, False
        # The tensors that an optimizer steps, by the path of the exposed field or else by "".
        self.leaves = {"": nn.Parameter(value)}

    @property
    def stack(self):
        return STACKS[self.kind]

    def value(self):
        if self.exposed:
            return self.stack.exposure.decode(self.leaves, self.written)
        leaf, trained = self.leaves[""], self.stack.trained
        return leaf if trained is None else torch.where(trained, leaf, leaf.detach())

    @torch.no_grad()
    def write(self, value):
        self.written = self.stack.stores(value)
        fields = self.stack.exposure.encode(self.written) if self.exposed else {"": self.written}
        for path, field in fields.items():
            self.leaves[path].copy_(field)

    def wrap(self, kind):
        self.kind = kind
        value = self.leaves[""].detach().clone()
        self.layers = layers_of(self.stack.wrap(value))
        self.write(value if self.stack.trained is None else value * self.stack.trained)

    def expose(self):
        self.written = self.leaves[""].detach()
        fields = self.stack.exposure.encode(self.written)
        self.leaves, self.exposed = {path: nn.Parameter(t) for path, t in fields.items()}, True

    def cast(self, dtype):
        if self.exposed:
            self.written = self.written.to(dtype)
        for leaf in self.leaves.values():
            # A cast converts floating fields only, so integer codes lose nothing to it.
            if not (self.stack.rounding and dtype is torch.bfloat16):
                leaf.data = leaf.data.to(dtype)
            if leaf.grad is not None:
                leaf.grad.data = leaf.grad.data.to(dtype)


class Twin:
    def __init__(self, net):
        self.net = Net(net.attends, device="meta")
        made = {param: Weight(param.detach().clone()) for param in net.parameters()}
        self.weights = {name: made[p] for name, p in net.named_parameters(remove_duplicate=False)}

    def distinct(self):
        """Each weight once, by its first name."""
        first = {}
        for name, weight in self.weights.items():
            first.setdefault(weight, name)
        return {name: weight for weight, name in first.items()}

    def parameters(self):
        return [leaf for weight in self.distinct().values() for leaf in weight.leaves.values()]

    def zero_grad(self):
        for leaf in self.parameters():
            leaf.grad = None

    def __call__(self, *inputs, lent=None):
        """`lent` maps weights to the plain tensors that stand in for them."""
        lent = lent or {}
        values = {name: lent[w] if w in lent else w.value() for name, w in self.weights.items()}
        for name, weight in self.weights.items():
            if weight.stack.shift and weight not in lent:
                bias = name.replace("weight", "bias")
                values[bias] = values[bias] + weight.stack.shift
        return torch.func.functional_call(self.net, values, inputs, tie_weights=False)


def layers_of(t):
    """The wrapper classes and static fields of a tensor, through every field."""
    if not sk.layers(t):
        return None
    return sk.layers(t)[0], tree_map_only(torch.Tensor, layers_of, sk.fields_of(t))


def slot(net, name):
    module, key = name.split(".")
    return getattr(net, module), key


def leaves_of(net, name, weight):
    """The model's parameters that answer to `weight.leaves`."""
    module, key = slot(net, name)
    assert parametrize.is_parametrized(module, key) == weight.exposed, f"{name}: exposure"
    if not weight.exposed:
        return {"": getattr(module, key)}
    return {path: module.parametrizations[key][0].get_parameter(path) for path in weight.leaves}


def assert_matches(what, actual, expected, precision=None, slack=0.0):
    """Returns the dense value of `actual`."""
    assert (actual is None) == (expected is None), f"{what} is {actual}, and should be {expected}"
    if actual is None:
        return None
    with torch.no_grad():
        dense = sk.materialize(actual)
        for t in (actual, dense):
            found, wanted = ((x.shape, x.dtype, x.device) for x in (t, expected))
            assert found == wanted, f"{what} is {found}, and should be {wanted}"
        allowed = TOLERANCES[precision or expected.dtype] * (1 + expected.abs().max().item())
        error = (dense - expected).abs().max().item()
    assert error <= allowed + slack, f"{what} is off by {error}:\n{dense}\nshould be\n{expected}"
    return dense


def compare(model, net, twin, precision=None, writes=1):
    """Checks values, gradients, layers, annotations and ties.

    The twin then takes the model's last bits, so that rounding errors do not add up over a life.
    `precision` is the dtype that the gradients were computed in, and `writes` is how many times
    an encoding may have rounded since the last comparison.
    """
    seen = {}
    for name, weight in twin.weights.items():
        leaves = leaves_of(net, name, weight)
        if weight in seen:
            assert all(leaves[path] is seen[weight][path] for path in leaves), f"{name} is untied"
            continue
        seen[weight] = leaves
        shown = getattr(*slot(net, name))
        assert layers_of(shown) == weight.layers, f"{name} has the layers {layers_of(shown)}"
        if weight.exposed:
            assert_matches(name, shown, weight.value())
        for path, param in leaves.items():
            leaf, what = weight.leaves[path], f"{name} {path}".strip()
            assert isinstance(param, nn.Parameter), f"{what} is a {type(param)}"
            assert param.requires_grad == leaf.requires_grad, f"{what}: requires_grad"
            found = sk.annotations_of(param)
            if Averaged in found:
                torch.testing.assert_close(found[Averaged], following_fields(param), rtol=0, atol=0)
                found[Averaged] = {}
            assert found == weight.annotations, f"{what}: annotations"
            slack = writes * weight.stack.rounding
            leaf.data.copy_(assert_matches(what, param, leaf, slack=slack))
            grad = assert_matches(f"the gradient of {what}", param.grad, leaf.grad, precision)
            if grad is not None:
                leaf.grad.copy_(grad)
    expected = {id(param) for leaves in seen.values() for param in leaves.values()}
    assert len(expected) == len(twin.parameters()), "two parameters have become one"
    assert {id(param) for param in model.parameters()} == expected, "the model has other parameters"
