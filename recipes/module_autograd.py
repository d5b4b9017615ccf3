"""Backpropagation at the level of modules, with nothing hidden.

Autograd builds one graph of operators for the whole model, and the optimizer waits for all of it.
Here each call of a module, a pass, keeps only its own small graph. Its outputs are `Node` tensors
that remember where they came from, and that is all it takes to link the passes. A pass computes
its vector-Jacobian product once its children have reported, and a module updates itself once all
its passes are in.

Limits: every operator must run inside a module, even an addition or the loss; modules take
tensors by position and share no parameters. `sk.ModuleOptimizer` has none of these limits.
"""

import copy
from dataclasses import dataclass, field

import torch
from torch import nn

import subclasskit as sk


@sk.tensor
class Node:
    value: torch.Tensor
    module: str = ""
    pass_number: int = 0
    position: int = 0


@dataclass(eq=False)
class Pass:
    """One call of one module."""

    module: str
    number: int
    inputs: list  # leaves, so that the small graph ends here
    parents: list  # for each input, (pass, output position), or None for data
    outputs: tuple
    nodes: tuple
    grads: dict = field(default_factory=dict)  # by output position; an unused output has none
    children: int = 0  # how many have yet to report


class ModuleGraph:
    def __init__(self, modules, factory):
        params = [p for module in modules.values() for p in module.parameters()]
        if len(params) != len(set(params)):
            raise ValueError("Two modules share a parameter. Make them one module.")
        self.modules = modules
        self.optimizers = {
            name: factory(own) for name, m in modules.items() if (own := list(m.parameters()))
        }
        self.passes = {name: [] for name in modules}

    def __call__(self, name, *args):
        """Runs one module, cut off from the graphs of the others."""
        parents = [self.producer(arg) if isinstance(arg, Node) else None for arg in args]
        inputs = [
            arg.value.detach().requires_grad_(arg.is_floating_point()) if parent else arg
            for arg, parent in zip(args, parents, strict=True)
        ]
        result = self.modules[name](*inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        number = len(self.passes[name])
        nodes = tuple(Node(out.detach().clone(), name, number, i) for i, out in enumerate(outputs))
        self.passes[name].append(Pass(name, number, inputs, parents, outputs, nodes))
        for parent, _ in filter(None, parents):
            parent.children += 1
        return nodes if isinstance(result, tuple) else nodes[0]

    def producer(self, node):
        parent = self.passes[node.module][node.pass_number]
        # A transparent wrapper hands its fields on to results, so `2 * node` is a Node too.
        changed = not node.value.allclose(parent.outputs[node.position], 0, 0, equal_nan=True)
        if node is not parent.nodes[node.position] or changed:
            raise ValueError(f"An operator ran on an output of {node.module}, outside any module.")
        return parent, node.position

    def backward(self, loss, gradient=None):
        """Updates every module, and returns their names in the order that they were updated."""
        if gradient is None and loss.numel() != 1:
            raise ValueError("A loss that is not a scalar needs a gradient.")
        last, position = self.producer(loss)
        last.grads[position] = torch.ones_like(loss.value) if gradient is None else gradient
        remaining = {name: len(passes) for name, passes in self.passes.items()}
        # A pass that nothing used is ready too: its parents wait to hear that it has no gradient.
        ready = [one for passes in self.passes.values() for one in passes if not one.children]
        updated = []
        while ready:
            one = ready.pop()
            used = [i for i in one.grads if one.outputs[i].requires_grad]
            if used:
                torch.autograd.backward(
                    [one.outputs[i] for i in used], [one.grads[i] for i in used]
                )
            for leaf, link in zip(one.inputs, one.parents, strict=True):
                if link:
                    parent, position = link
                    if leaf.grad is not None:
                        parent.grads[position] = parent.grads.get(position, 0) + leaf.grad
                    parent.children -= 1
                    if not parent.children:
                        ready.append(parent)
            remaining[one.module] -= 1
            trained = any(p.grad is not None for p in self.modules[one.module].parameters())
            if trained and not remaining[one.module]:
                self.optimizers[one.module].step()
                self.optimizers[one.module].zero_grad()
                updated.append(one.module)
        self.passes = {name: [] for name in self.modules}
        return updated

    def __str__(self):
        def source(link):
            return f"{link[0].module}#{link[0].number}[{link[1]}]" if link else "data"

        every = (one for passes in self.passes.values() for one in passes)
        return "\n".join(
            f"{one.module}#{one.number} <- {', '.join(map(source, one.parents))}" for one in every
        )


class Split(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh().chunk(3, -1)


def network(call, x, target):
    left, right, _unused = call("split", x)
    left = call("shared", call("shared", left))
    call("probe", right)  # nothing depends on this one
    return call("loss", call("join", left, call("shared", right)), target)


def main():
    torch.manual_seed(0)
    modules = nn.ModuleDict(
        {
            "split": Split(4, 24),
            "shared": nn.Sequential(nn.Linear(8, 8), nn.Tanh()),
            "probe": nn.Linear(8, 1),
            "join": nn.Bilinear(8, 8, 1),
            "loss": nn.MSELoss(),
        }
    ).double()
    plain = copy.deepcopy(modules)

    def factory(params):
        return torch.optim.AdamW(params, lr=0.02)

    graph, optimizer = ModuleGraph(modules, factory), factory(plain.parameters())
    x = torch.randn(64, 4, dtype=torch.double)
    target = x[:, :1] * x[:, 1:2]
    for step in range(41):
        loss = network(graph, x, target)
        if step == 0:
            print(graph)
        order = graph.backward(loss)

        network(lambda name, *args: plain[name](*args), x, target).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step:2}: loss {loss.item():.4f}, updated {' -> '.join(order)}")

    torch.testing.assert_close(modules.state_dict(), plain.state_dict())
    print("The weights match ordinary training.")


if __name__ == "__main__":
    main()
