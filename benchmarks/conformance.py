"""Prints what sk.check finds in our sample wrappers and in other libraries' tensors, as Markdown.

A cell counts the cases that passed out of those that ran, and then the failures by kind.
"""

import argparse
import sys
from importlib.metadata import version

import torch
from by_hand import Int8ByHand
from timing import device, parse_arguments, peer
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Tagged


def low_rank(dense):
    if dense.dim() != 2 or dense.dtype == torch.bool:
        raise ValueError("matrices of numbers only")
    return LowRank(dense, torch.eye(dense.shape[1], dtype=dense.dtype))


def torchao_int8(dense):
    from torchao.quantization import Int8Tensor, PerRow

    if dense.dim() != 2:
        raise ValueError("matrices only")
    return Int8Tensor.from_hp(dense, PerRow())


def quanto_int8(dense):
    from optimum import quanto

    if dense.dim() != 2:
        raise ValueError("matrices only")
    scale = quanto.AbsmaxOptimizer()(dense, quanto.qint8, 0)
    return quanto.quantize_weight(dense, quanto.qint8, 0, scale)


EIGHT_BITS = 0.01
SUBJECTS = {
    "`Tagged`": (Tagged, 0),
    "`Flipped`": (Flipped.encode, 0),
    "`Tagged(Flipped)`": (lambda dense: Tagged(Flipped.encode(dense)), 0),
    "`Int8`": (Int8.encode, EIGHT_BITS),
    "`Tagged(Int8)`": (lambda dense: Tagged(Int8.encode(dense)), EIGHT_BITS),
    "`LowRank` (read-only)": (low_rank, 0),
    "torch `TwoTensor`": (lambda dense: TwoTensor(dense, dense.clone()), 0),
    "int8 by hand": (Int8ByHand.encode, EIGHT_BITS),
}
# By distribution: the module, the column and the encoder.
PEERS = {
    "torchao": ("torchao", "torchao int8", torchao_int8),
    "optimum-quanto": ("optimum.quanto", "quanto int8", quanto_int8),
}


def cell(cases):
    statuses = [case.status for case in cases if case.status != "skipped"]
    if not statuses:
        return "skipped"
    parts = [f"{statuses.count('passed')}/{len(statuses)}"]
    for status, mark in (("wrong", "**"), ("crashed", "**"), ("raises", "")):
        if status in statuses:
            parts.append(f"{mark}{statuses.count(status)} {status}{mark}")
    return ", ".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opinfo", action="store_true", help="add the OpInfo sweeps (minutes)")
    parser.add_argument("--max-samples", type=int, help="for each operator of those sweeps")
    parser.add_argument("--backend", default="aot_eager", help="for torch.compile")
    options = vars(parse_arguments(parser))
    if options.pop("device") != "cpu":
        options["device"] = device()
    peers = {name: row for name, (module, *row) in PEERS.items() if peer(module)}
    subjects = SUBJECTS | {column: (make, EIGHT_BITS) for column, make in peers.values()}

    reports = []
    for done, (name, (make, tolerance)) in enumerate(subjects.items(), 1):
        print(f"[{done}/{len(subjects)}] {name}", file=sys.stderr)
        reports.append(sk.check(make, tolerance=tolerance, **options))

    rows = [["Check", *subjects], ["---"] * (len(subjects) + 1)]
    for results in zip(*reports, strict=True):
        rows.append([results[0].name, *(cell(result.cases) for result in results)])
    rows.append(
        ["all", *(cell(c for result in report for c in result.cases) for report in reports)]
    )
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", *peers))
    print(f"\n{versions}; float32 on {device()}; compiled with {options['backend']}.")


if __name__ == "__main__":
    main()
