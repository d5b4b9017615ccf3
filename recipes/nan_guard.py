"""Find the first operator, and its module, to make a NaN, at the cost of one wait a step.

A loss that is NaN says nothing of where it went wrong, and anomaly detection only checks backward.
This probe keeps the largest element of each result, in forward, backward and the optimizer. That is
NaN exactly if some element is, so an attention mask of -inf passes. The values stay on the device
until `check` reads them all at once, and the probe can be compiled into the model.

The step has finished by then, so check before `optimizer.step()` to save the weights. A NaN in the
data is blamed on the first operator to pass it on, and so is one in uninitialised memory.
"""

import contextlib
import math

import torch
from torch import nn

import subclasskit as sk


def is_readable(t):
    has_maximum = t.is_complex() or (t.is_floating_point() and t.itemsize > 1)
    return has_maximum and t.layout == torch.strided and not t.is_meta and t.numel() > 0


@sk.probe(modules=True)
def largest(op, args, kwargs, out):
    if op.is_view or "empty" in op.name() or "resize" in op.name():
        return None
    # The foreach operators of an optimizer write to their first argument and return nothing.
    results = filter(is_readable, sk.tensors_in(args[:1] if out is None else out))
    found = [(t.abs() if t.is_complex() else t).amax() for t in results]
    return torch.stack(found).amax() if len(found) > 1 else next(iter(found), None)


def check(probe):
    """Raises if `probe`, which is a `largest()`, has seen a NaN since the last check."""
    records = list(probe.records)
    probe.clear()
    by_device = {}
    for record in records:
        by_device.setdefault(record.value.device, []).append(record.value)
    if not any(torch.stack(values).isnan().any() for values in by_device.values()):
        return
    overflow = ""
    for op, module, value in records:
        if value.isnan():
            raise FloatingPointError(f"{op} made a NaN in {module}{overflow}")
        if value == math.inf and not overflow:
            overflow = f", after {op} made an infinity in {module}"


@contextlib.contextmanager
def nan_guard():
    """Checks at the end of the block, which should be one step."""
    with largest() as probe:
        yield
    check(probe)


class Length(nn.Module):
    """Finite everywhere, but its gradient at zero is not."""

    def forward(self, x):
        return x.square().sum(-1).sqrt()


class Log(nn.Module):
    def forward(self, x):
        return x.log()


class Net(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4, bias=False), last

    def forward(self, x):
        return self.last(self.first(x))


def gradient(model, x):
    model.zero_grad()
    model(x).sum().backward()
    return model.first.weight.grad


def guarded(model, x):
    with nan_guard():
        gradient(model, x)


def compiled_and_guarded(model, x):
    probe = largest()
    # Leave `compiler` out for inductor, which is faster but takes longer to compile.
    backend = sk.compile_backend(probe, compiler="aot_eager")
    gradient(torch.compile(model, backend=backend, fullgraph=True), x)
    check(probe)


def main():
    torch.manual_seed(0)
    for last, x, expected in [
        (Log(), torch.randn(8, 4), "aten.log.default made a NaN in Net.last (forward)"),
        (
            Length(),
            torch.zeros(8, 4),
            "aten.mul.Tensor made a NaN in Net.last (backward), "
            "after aten.div.Tensor made an infinity in Net.last (backward)",
        ),
    ]:
        model = Net(last)
        assert model(x).isnan().any() or gradient(model, x).isnan().any()
        for step in (guarded, compiled_and_guarded):
            try:
                step(model, x)
            except FloatingPointError as error:
                assert str(error) == expected, error
            else:
                raise AssertionError("the guard missed a fault that plain torch shows")
        print(expected)
    print("The compiled model reports the same.")

    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    x, mask = torch.randn(3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    with nan_guard():
        out = layer(x, mask)
    torch.testing.assert_close(out, layer(x, mask))
    print("A transformer layer with a causal mask of -inf passes, and matches plain torch.")


if __name__ == "__main__":
    main()
