"""Find the first operator, and its module, to make a NaN or an infinity.

A loss that is NaN says nothing of where it went wrong, and anomaly detection only checks backward.
This mode raises at the first operator, in forward, backward or the optimizer, whose result has a
kind of non-finite value that its inputs did not. An attention mask of -inf therefore passes, and
the NaN from a row that is masked entirely does not.

It reads every input and result, which is slow and waits for the device. Uninitialised memory that
happens to hold a NaN can hide a fault or be blamed for one.
"""

import torch
from torch import nn

import subclasskit as sk

NOTHING, INFINITY, NAN = range(3)


def worst(*values):
    """The worst kind of value among the tensors and numbers."""
    numbers = [torch.tensor(v, dtype=torch.float64) for v in values if isinstance(v, float)]
    tensors = [
        t for t in sk.tensors_in(*values, numbers) if t.is_floating_point() or t.is_complex()
    ]
    readable = [t for t in tensors if t.layout == torch.strided and not t.is_meta]
    faults = (NAN if t.isnan().any() else INFINITY for t in readable if not t.isfinite().all())
    return max(faults, default=NOTHING)


@sk.mode(modules=True)
def nan_guard(op, args, kwargs):
    if op.is_view or "empty" in op.name() or "resize" in op.name():
        return op(*args, **kwargs)
    # Before the call, since an in-place operator overwrites its input.
    given = worst(*args, *kwargs.values())
    out = op(*args, **kwargs)
    # The foreach operators of an optimizer write to their first argument and return nothing.
    made = worst(args[:1] if out is None else out)
    if made > given:
        kind = "a NaN" if made == NAN else "an infinity"
        raise FloatingPointError(f"{op} made {kind} in {sk.current_module()}")
    return out


class Length(nn.Module):
    """Finite everywhere, but its gradient at zero is not."""

    def forward(self, x):
        return x.square().sum(-1).sqrt()


class Log(nn.Module):
    def forward(self, x):
        return x.log()


def gradient(model, x):
    model.zero_grad()
    model(x).sum().backward()
    return model[0].weight.grad


def main():
    torch.manual_seed(0)
    for last, x, expected in [
        (Log(), torch.randn(8, 4), "aten.log.default made a NaN in Sequential.1 (forward)"),
        (
            Length(),
            torch.zeros(8, 4),
            "aten.div.Tensor made an infinity in Sequential.1 (backward)",
        ),
    ]:
        model = nn.Sequential(nn.Linear(4, 4, bias=False), last)
        assert not (model(x).isfinite().all() and gradient(model, x).isfinite().all())
        try:
            with nan_guard():
                gradient(model, x)
        except FloatingPointError as error:
            print(error)
            assert str(error) == expected
        else:
            raise AssertionError("the guard missed a fault that plain torch shows")

    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    x, mask = torch.randn(3, 4), nn.Transformer.generate_square_subsequent_mask(3)
    with nan_guard():
        guarded = layer(x, mask)
    torch.testing.assert_close(guarded, layer(x, mask))
    print("A transformer layer with a causal mask of -inf passes, and matches plain torch.")


if __name__ == "__main__":
    main()
