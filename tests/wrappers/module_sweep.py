"""Runs each of torch's modules with wrapped parameters, buffers and inputs, beside the plain one.

It is a program, because importing torch's database of modules changes global settings. It prints
the number of comparisons and the failures as JSON.
"""

import contextlib
import copy
import json
import sys
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import subclasskit as sk
from tests.wrappers.kinds import KINDS

CONTEXTS = {
    "training": contextlib.nullcontext,
    "eval": torch.no_grad,
    "inference": torch.inference_mode,
}


def wrapped(module, make):
    if next(module.parameters(), None) is not None:
        sk.wrap(module, make)
    for part in module.modules():
        for name, buffer in part.named_buffers(recurse=False):
            setattr(part, name, make(buffer))
    return module


def outcome(module, call, context, make):
    """The results, the buffers afterwards and, in training, the gradients."""

    def fresh(t):
        return make(t.detach().clone()).requires_grad_(t.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, fresh, (call.args, call.kwargs))
    torch.manual_seed(0)
    with CONTEXTS[context]():
        found = [t for t in tree_leaves(module(*args, **kwargs)) if torch.is_tensor(t)]
    inputs = [t for t in (*tree_leaves((args, kwargs)), *module.parameters()) if torch.is_tensor(t)]
    inputs = [t for t in inputs if t.requires_grad]
    terms = [t.sin().sum() for t in found if t.requires_grad]
    if context == "training" and terms:
        found += torch.autograd.grad(sum(terms), inputs, allow_unused=True)
    return tree_map_only(
        torch.Tensor, lambda t: sk.materialize(t.detach()), [*found, *module.buffers()]
    )


def main(kind, limit):
    compared, failures = 0, []
    for info in module_db:
        for context in CONTEXTS:
            training = context == "training"
            samples = info.module_inputs_func(info, "cpu", torch.float32, True, training)
            samples = [sample for sample in samples if sample.forward_input is not None]
            for sample in samples[:: max(1, -(-len(samples) // limit))]:
                options, call = sample.constructor_input, sample.forward_input
                plain = info.module_cls(*options.args, **options.kwargs).float().train(training)
                try:
                    if info.is_lazy:
                        outcome(plain, call, "eval", torch.clone)
                    ours = wrapped(copy.deepcopy(plain), KINDS[kind])
                    wanted = outcome(plain, call, context, lambda t: t)
                except RuntimeError as error:
                    if "leaf Variable" in str(error):
                        # The module works in place, which plain torch refuses on these inputs.
                        continue
                    raise
                compared += 1
                try:
                    found = outcome(ours, call, context, KINDS[kind])
                    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
                except Exception as error:
                    failures.append(f"{info.name} in {context} ({sample.desc}): {error!r:.300}")
    print(json.dumps({"compared": compared, "failures": failures}, indent=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1], int(sys.argv[2]))
