"""What an observer costs beside a hand-written pass-through mode, alone and four at a time."""

import contextlib

import torch
from timing import compare, machine, verdict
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
    x = torch.ones(4)

    def work():
        for _ in range(200):
            x + x

    return work


def training_step():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 2, 16)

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


def main():
    print(machine())
    for title, work in (("200 additions", additions()), ("a training step", training_step())):
        times = compare({name: under(make, work) for name, make in STACKS.items()})
        print(f"\n{title}")
        for name, seconds in times.items():
            print(f"  {name:34}{seconds * 1e3:7.2f} ms")
        for ours, theirs, target in (("1 observer", "1 by hand", 1), ("4 fused", "4 by hand", 2.8)):
            ratio = times[theirs] / times[ours]
            print(f"  {ours}: {ratio:.2f}x {theirs}, target {target}x: {verdict(ratio >= target)}")


if __name__ == "__main__":
    main()
