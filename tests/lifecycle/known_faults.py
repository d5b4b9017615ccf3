"""KNOWN FAULTS: the combinations that the machine leaves out. This table should be empty.

A step is skipped if it has every word of a row. The words are the step's name, the values of its
options and those of `Life.features`. LIFECYCLE_KNOWN_FAULTS=run takes these steps too.
"""

import os

_NESTED = [
    "two transparent",
    "transparent around encoded",
    "encoded around transparent",
    "encoded around encoded",
    "encoded blocks",
]

KNOWN_FAULTS = [
    # Assigning to `.data` drops inner layers, and is lost on an exposed weight.
    *({how, f"on {kind}"} for how in (".data =", ".data = its own") for kind in _NESTED),
    *({how, "on exposed"} for how in (".data =", ".data = its own")),
    *({"vector_to_parameters", kind} for kind in _NESTED),
    # `loss.backward()` turns function rules off while a checkpoint is recomputed.
    *(
        {how, kind}
        for how in ("checkpoint", "reentrant checkpoint")
        for kind in ("function rule", "block-diagonal", "encoded blocks")
    ),
    # functional_call leaves the lent tensors in a tied, exposed model.
    {"functional_call", "clones", "tied and exposed"},
    # A foreach operator under a wrapper or a mode does not tell autograd of its writes.
    {"step_before_backward", "foreach SGD"},
    {"step_before_backward", "foreach AdamW"},
    # Autograd does not notice a write to a field.
    {"write_before_backward", "its field"},
    {"write_before_backward", "on exposed"},
    # Compiling fails once a plain parameter holds a transparent wrapper as its gradient.
    {"compile_and_accumulate", "onto gradients"},
    # Attention picks its kernel by the wrapper's strides, and the kernel gets other ones.
    {"attend_to_wrapper", "with gaps"},
]


def is_known_fault(words):
    if os.environ.get("LIFECYCLE_KNOWN_FAULTS") == "run":
        return False
    return any(row <= words for row in KNOWN_FAULTS)
