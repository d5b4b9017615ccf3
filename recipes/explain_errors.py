"""Add the operator, the module and each tensor's shape, dtype and device to any error.

"mat1 and mat2 must have the same dtype" does not say which of a hundred layers it means, and an
error in backward has no useful traceback at all. This mode catches whatever an operator raises and
attaches a note to it. The error keeps its type, so handlers for it still work.

Checks that torch makes before it dispatches, such as those in Python code, are not annotated. An
error from an asynchronous GPU kernel surfaces at some later operator.
"""

import traceback

import torch
from torch import nn

import subclasskit as sk


def describe(value):
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(describe, value))}]"
    return repr(value)


@sk.mode(modules=True)
def explain_errors(op, args, kwargs):
    try:
        return op(*args, **kwargs)
    except Exception as error:
        arguments = [*map(describe, args), *(f"{k}={describe(v)}" for k, v in kwargs.items())]
        error.add_note(f"in {sk.current_module()}: {op}({', '.join(arguments)})")
        raise


def error_from(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def main():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2).double())
    for ids, expected in [
        (torch.tensor([3, 10]), "Sequential.0 (forward): aten.embedding.default(float32[10, 4]"),
        (torch.tensor([3, 9]), "Sequential.3 (forward): aten.addmm.default(float64[2] on cpu"),
    ]:
        plain, explained = error_from(model, ids), error_from(explain_errors()(model), ids)
        print(*traceback.format_exception_only(explained), sep="")
        assert (type(explained), str(explained)) == (type(plain), str(plain))
        assert expected in explained.__notes__[0]
    print("Apart from the notes, the errors match plain torch.")


if __name__ == "__main__":
    main()
