"""Models whose graphs are awkward for an optimizer that steps during backward."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """Four layers, wired by `wiring(self, x)`."""

    def __init__(self, wiring, width=4):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(width, width) for _ in range(4))
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


def chain(m, x):
    return m.d(m.c(m.b(m.a(x).tanh()).tanh()).tanh())


def reused(m, x):
    return m.b(m.a(m.b(m.a(x).tanh()).tanh()).tanh()) * m.a(x)


def unused_branch(m, x):
    h = m.a(x).tanh()
    m.b(h)
    return m.c(h)


def checkpointed(m, x):
    for layer in (m.a, m.b, m.a, m.c):
        x = checkpoint(lambda h, f=layer: F.dropout(f(h).tanh(), 0.2), x, use_reentrant=False)
    return x


def checkpointed_with_unused_output(m, x):
    def block(h):
        h = m.a(h).tanh()
        return h, m.b(h).tanh()

    h, _ = checkpoint(block, x, use_reentrant=False)
    return checkpoint(block, m.c(h), use_reentrant=False)[1]


def reentrant(m, x):
    h = m.d(x)
    for layer in (m.a, m.b, m.a):
        h = checkpoint(layer, h, use_reentrant=True).tanh()
    return m.c(m.a(h))


def detached(m, x):
    return m.c(m.b(F.linear(m.a(x), m.b.weight.detach()).tanh()))


def through_data(m, x):
    return m.c(m.b((m.a(x) * m.b.weight.data[1]).tanh()))


def detached_and_packed(m, x):
    with torch.autograd.graph.save_on_cpu():
        return detached(m, x)


def in_place_on_a_view(m, x):
    return m.b(m.a(x[None]).relu_())[0]


WIRINGS = [
    chain,
    reused,
    unused_branch,
    checkpointed,
    checkpointed_with_unused_output,
    reentrant,
    detached,
    through_data,
    detached_and_packed,
    in_place_on_a_view,
]


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)


def adam(params):
    return torch.optim.AdamW(params, lr=0.05)


def fused_adam(params):
    return torch.optim.AdamW(params, lr=0.05, fused=True)


def assert_same_weights(model, twin):
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours, theirs), name
