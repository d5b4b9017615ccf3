"""A tensor that names the operator and the line that tried to write to it.

`requires_grad=False` does not stop a write, and a constant that something changed in place shows
up much later, as wrong numbers. Every write to an encoded wrapper ends in `reencode`, whether it
comes through a view, `out=`, `.data` or an optimizer, so raising there stops them all before
anything has changed. Reading costs no copy, and gives plain tensors.

The tensor that was wrapped can still be written to, and `sk.materialize` returns it. A clone is
read-only too. A `ReadOnly` can still be replaced by another through `.data`, or through views of
the whole of both if their labels are the same.
"""

import traceback
from pathlib import Path

import torch
from torch import nn

import subclasskit as sk

LIBRARIES = {Path(package.__file__).parent for package in (torch, sk)}


class ReadOnlyError(RuntimeError):
    pass


def refusal(label):
    """The error, with the nearest line that is neither torch's, subclasskit's nor the wrapper's."""
    callers = reversed(traceback.extract_stack()[:-2])
    frame = next(f for f in callers if LIBRARIES.isdisjoint(Path(f.filename).parents))
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    return ReadOnlyError(f"{label} is read-only, and {place} writes to it: {frame.line}")


@sk.tensor
class ReadOnly:
    elem: torch.Tensor
    label: str = "the tensor"

    def materialize(self):
        return self.elem

    def reencode(self, dense):
        raise refusal(self.label)  # subclasskit adds a note that names the operator


# Between two wrappers of one class, copy_ would copy the fields and encode nothing.
@ReadOnly.implements(torch.ops.aten.copy_)
def _(target, source, non_blocking=False):
    if not isinstance(target, ReadOnly):
        return NotImplemented
    error = refusal(target.label)
    error.add_note("The write was made by aten.copy_.default.")
    raise error


class Positions(nn.Module):
    """Adds a fixed table to its input."""

    def __init__(self, table):
        super().__init__()
        self.table = nn.Buffer(table)

    def forward(self, x):
        return x + self.table[: len(x)]

    def forward_with_a_bug(self, x):
        out = self.table[: len(x)]
        out += x
        return out


def main():
    torch.manual_seed(0)
    table, x = torch.randn(8, 4), torch.randn(3, 4)
    plain, guarded = Positions(table.clone()), Positions(ReadOnly(table.clone(), "Positions.table"))
    torch.testing.assert_close(guarded(x), plain(x), rtol=0, atol=0)
    print("Reading matches plain torch.")

    plain.forward_with_a_bug(x)
    print(f"In plain torch the bug silently changes {(plain.table != table).sum()} values. Here:")
    try:
        guarded.forward_with_a_bug(x)
    except ReadOnlyError as error:
        print(f"ReadOnlyError: {error}", *error.__notes__, sep="\n")
    else:
        raise AssertionError("the write was let through")
    assert torch.equal(guarded.table, table)


if __name__ == "__main__":
    main()
