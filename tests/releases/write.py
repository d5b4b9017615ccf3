"""Writes a folder of everything that the installed subclasskit can pickle or export.

    python -m tests.releases.write tests/releases/version2

A folder that a release wrote is never written again, and this refuses to replace a file.
"""

import pickle
import sys
from pathlib import Path

import cloudpickle
import torch
from torch import nn

import subclasskit as sk
from tests.releases import classes
from tests.releases.classes import Follows, Labelled, Net, NoDecay, Scaled, Sharded, adam, sgd

ERRORS = ("SubclassError", "DefinitionError", "ArgumentError", "DispatchError")


def values(*shape):
    """Varied numbers that are exact in floating point and need no random generator."""
    return ((torch.arange(torch.Size(shape).numel()) * 7 % 11 - 4) / 8).view(shape)


def filled(model):
    with torch.no_grad():
        for index, tensor in enumerate([*model.parameters(), *model.buffers()]):
            tensor.copy_(values(*tensor.shape) + index / 16)
    return model


def plain():
    return filled(Net())


def annotated():
    model = plain()
    sk.annotate(model.first.weight, Sharded, shard_dim=1)
    sk.annotate(model, NoDecay, "*.bias")
    return model


def mixed():
    return sk.wrap(annotated(), lambda value: Labelled(value, "head"), "head.*")


def codes(*shape):
    return (values(*shape) * 8).to(torch.int8)


def quantized():
    model = annotated()
    model.head.weight = Sharded(Scaled(codes(2, 4), values(2, 1)), requires_grad=False)
    return model


def loss_of(model):
    return model(values(3, 4)).square().mean()


def train(model, *optimizers, steps=2):
    for _ in range(steps):
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def flat(leaf, make=mixed):
    model = sk.FlattenParamsWrapper(make(), leaf=leaf)
    optimizer = adam(model.flat_parameters())
    train(model, optimizer)
    return model, optimizer


def flat_with_one_bucket():
    module = annotated()
    bucket = [module.first.bias, module.second.bias]
    model = sk.FlattenParamsWrapper(module, [bucket], unused="zero")
    optimizer = adam(model.parameters())
    train(model, optimizer)
    return model, optimizer


def module_optimizer():
    model = mixed()
    optimizer = sk.ModuleOptimizer(model, adam, {"head": sgd}, clip_value=0.25)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for _ in range(2):
        optimizer.backward(loss_of(model))
        scheduler.step()
    return model, optimizer, scheduler


def flexi_linear(blocks):
    options = {"add_identity": True, "colmajor_output": True, "f_act": "relu"}
    return filled(sk.FlexiLinear(4, 6 if blocks > 0 else 4, True, num_subspaces=blocks, **options))


def block_diagonal_layer():
    layer = nn.Linear(4, 4, bias=False)
    layer.weight = NoDecay(sk.BlockDiagonal(values(2, 2, 2)))
    return layer


def linked():
    model = annotated()
    sk.annotate(model.head.weight, Follows, other=model.shift)
    return model


def place():
    with classes.Places() as mode:
        loss_of(plain())
    return mode


def indirect_parameter():
    source = nn.Parameter(values(6))
    return sk.IndirectParameter(lambda: source[2:].view(2, 2), lambda: None)


def error(name):
    made = getattr(sk, name)("The cause.\nThe way out.")
    made.add_note("A note.")
    return made


def local_modes():
    """cloudpickle stores the classes themselves, with all that subclasskit put on them."""

    @sk.mode
    def scale(op, args, kwargs, *, by):
        out = op(*args, **kwargs)
        return out * by if str(op) == "aten.mm.default" else out

    class Count(sk.Mode):
        calls = 0

        def observe(self, op, args, kwargs, out):
            self.calls += 1

    return scale(by=3.0), Count()


def fused():
    observers = classes.log_ops(log=[]), classes.log_ops(log=[])
    return sk.fuse(classes.scale_products(by=3.0), classes.ShiftProducts(1.0), *observers)


def mode_tensors():
    mode = classes.scale_products(by=3.0)
    return sk.ModeTensor(values(2, 2), mode), sk.ModeTensor(values(2, 3), mode)


def report():
    options = {"shape": (2, 2), "isolate": False, "checks": ["copying"]}
    wrong = sk.check(lambda t: Labelled(t + 1), **options | {"checks": ["value"]})
    return sk.check(Labelled, **options), wrong


# An exposed model, sk.wrapping(...) and the counter of sk.fallbacks() cannot be pickled.
OBJECTS = {
    "flat_members": lambda: flat("members"),
    "flat_flat": lambda: flat("flat"),
    "flat_one_bucket": flat_with_one_bucket,
    "flat_optimizer_alone": lambda: flat("members")[1],
    "flat_state_dicts": lambda: [each.state_dict() for each in flat("members")],
    "module_optimizer": module_optimizer,
    "module_optimizer_state_dicts": lambda: [each.state_dict() for each in module_optimizer()],
    "module_state": lambda: sk.extract_state_dict(mixed(), by="deepcopy", detach_buffers=True),
    "flexi_linear": lambda: (flexi_linear(-1), flexi_linear(2)),
    "block_diagonal": lambda: (sk.BlockDiagonal(values(2, 2, 3)) + 0.5, block_diagonal_layer()),
    "exposed_parametrizations": lambda: sk.expose(quantized()).head.parametrizations,
    "exposed_state_dict": lambda: sk.expose(quantized()).state_dict(),
    "wrapper_views": lambda: (
        Scaled(codes(2, 4), values(2, 1)).t()[1:],
        Scaled(codes(2, 4), values(2, 1)).double(),
    ),
    "manifest": lambda: sk.manifest(linked()),
    "summary": lambda: sk.summary(quantized()),
    "reports": report,
    "places": place,
    "function_mode": lambda: classes.scale_products(by=3.0),
    "class_mode": lambda: classes.ShiftProducts(1.0),
    "fused_mode": fused,
    "mode_tensors": mode_tensors,
    "combined_classes": lambda: (sk.combine(NoDecay, Sharded), sk.combine(NoDecay, Labelled)),
    "errors": lambda: [error(name) for name in ERRORS],
    "exports": lambda: {name: getattr(sk, name) for name in sk.__all__},
    "indirect_parameter": indirect_parameter,
}

PROGRAMS = {
    "block_diag_addmm": lambda: flexi_linear(2),
    "block_diagonal": block_diagonal_layer,
    "annotated": annotated,
    "transparent": mixed,
    "quantized": quantized,
    "flat": lambda: sk.FlattenParamsWrapper(annotated()),
}

# These are also written by torch.save, which keeps shared memory where pickle does not.
SAVED_BY_TORCH = [name for name in OBJECTS if name.startswith(("flat", "module", "flexi", "block"))]


def exported(model):
    program = torch.export.export(model, (values(3, 4),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
    return program


def main(folder):
    folder.mkdir(exist_ok=True)
    for name, make in OBJECTS.items():
        with open(folder / f"{name}.pickle", "xb") as file:
            pickle.dump(make(), file)
    for name in SAVED_BY_TORCH:
        with open(folder / f"{name}.pt", "xb") as file:
            torch.save(OBJECTS[name](), file)
    for name, make in PROGRAMS.items():
        with open(folder / f"{name}.pt2", "xb") as file:
            torch.export.save(exported(make()), file)
    with open(folder / "local_modes.cloudpickle", "xb") as file:
        cloudpickle.dump(local_modes(), file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
