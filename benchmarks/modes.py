"""What an observer costs beside a hand-written pass-through mode, alone and four at a time."""

import contextlib

import torch
from timing import compare, device, machine, parse_arguments, verdict
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import subclasskit as sk


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@sk.observer
def look(op, args, kwargs, out):
    pass


@sk.observer(modules=True)
def locate(op, args, kwargs, out):
    sk.current_module()


@sk.mode
def unchanged(op, args, kwargs):
    return op(*args, **kwargs)


STACKS = {
    "no mode": lambda: [],
    "1 by hand": lambda: [PassThrough()],
    "1 observer": lambda: [look()],
    "1 mode": lambda: [unchanged()],
    "1 observer asking for the module": lambda: [locate()],
    "4 by hand": lambda: [PassThrough() for _ in range(4)],
    "4 fused": lambda: [sk.fuse(*[look() for _ in range(4)])],
}


def additions():
    x = torch.ones(4, device=device())

    def work():
        for _ in range(1000):
            x + x

    return work


def training_step():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, device=device())
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 2, 16, device=device())

    def work():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return work


def under(make, work):
    """The work with making, entering and leaving the modes included."""

    def run():
        with contextlib.ExitStack() as stack:
            for mode in make():
                stack.enter_context(mode)
            work()

    return run


def report(title, work):
    """Prints the times, and returns how many times faster ours are than those by hand."""
    times = compare({name: under(make, work) for name, make in STACKS.items()}, rounds=31)
    print(f"\n{title}")
    for name, seconds in times.items():
        print(f"  {name:34}{seconds * 1e3:8.3f} ms")
    one, four = times["1 by hand"] / times["1 observer"], times["4 by hand"] / times["4 fused"]
    print(f"  speed over hand-written: 1 observer {one:.2f}x, 4 fused {four:.2f}x")
    return one, four


def main():
    parse_arguments()
    print(machine())
    one, four = report("1000 additions, where dispatch is nearly all of the work", additions())
    print(f"  1 observer at least 1x: {verdict(one >= 1)}")
    print(f"  4 fused at least 2.8x: {verdict(four >= 2.8)}")
    report("A training step, whose kernels and Python cost both sides alike", training_step())
    report("An empty block", lambda: None)


if __name__ == "__main__":
    main()
