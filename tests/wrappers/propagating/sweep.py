"""Runs a twin and dual numbers through OpInfo, and compares their companions with plain torch."""

import collections
import inspect
import itertools
import random
import warnings
import zlib

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import subclasskit as sk
from subclasskit._compat.opinfo import leaves_output_uninitialised, opinfo_database
from subclasskit.testing.subject import clone_with_storage
from subclasskit.wrappers.spec import RULES
from tests.wrappers.propagating.kinds import Dual, Twin

# The first few samples are mostly scalars and empty tensors, and the last are slow to make.
LOOKED_AT = 12


class Unusable(Exception):
    """Plain torch gives no answer to compare with."""


class Call:
    def __init__(self, entry, sample):
        self.entry, self.tree = entry, (sample.input, sample.args, sample.kwargs)
        leaves = tree_leaves(self.tree)
        dense = [t for t in leaves if torch.is_tensor(t) and t.layout is torch.strided]
        self.operands = list({id(t): t for t in dense if t.is_floating_point()}.values())
        self.rest = [repr(t) for t in leaves if not any(t is each for each in self.operands)]

    def __call__(self, *operands):
        given = dict(zip(map(id, self.operands), operands, strict=True))
        first, args, kwargs = tree_map_only(torch.Tensor, lambda t: given.get(id(t), t), self.tree)
        torch.manual_seed(0)
        return tree_leaves(self.entry.op(first, *args, **kwargs))

    def is_like(self, other):
        layouts = [[(t.shape, t.stride()) for t in call.operands] for call in (self, other)]
        return self.rest == other.rest and layouts[0] == layouts[1]

    def copies(self):
        return [clone_with_storage(t) for t in self.operands]


def calls_of(entry, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    differentiable = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes(
        "cpu"
    )
    samples = entry.sample_inputs_func(entry, "cpu", torch.float32, differentiable)
    return [Call(entry, sample) for sample in itertools.islice(samples, LOOKED_AT)]


def plainly(function, *args):
    try:
        return function(*args)
    except Exception as error:
        raise Unusable from error


def forward(call, operands):
    for operand, sample in zip(operands, call.operands, strict=True):
        operand.requires_grad_(sample.requires_grad)
    return call(*operands)


def backward(results, operands, cotangents):
    outputs = [results[index] for index in cotangents]
    inputs = [t for t in operands if t.requires_grad]
    return torch.autograd.grad(outputs, inputs, list(cotangents.values()), allow_unused=True)


def assert_same(got, wanted, where=None):
    if torch.is_tensor(wanted) and where is not None:
        got, wanted = got[where], wanted[where]
    if wanted is None or isinstance(wanted, str):
        assert got == wanted
    else:
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3, equal_nan=True)


def assert_twin(results, *sides):
    for field, wanted in zip("ab", sides, strict=True):
        for got, each in zip(results, wanted, strict=True):
            assert_same(getattr(got, field) if isinstance(got, Twin) else got, each)


def outline(results):
    return [t.shape if torch.is_tensor(t) else t for t in results]


def compare_twin(call, other):
    """The two fields get different numbers, unless those give results of different shapes."""
    operands = [call.copies(), (other if call.is_like(other) else call).copies()]
    sides = [plainly(forward, call, each) for each in operands]
    if outline(sides[0]) != outline(sides[1]):
        return compare_twin(call, call)
    sources = [call, other if call.is_like(other) else call]
    twins = [Twin(a, b) for a, b in zip(*(source.copies() for source in sources), strict=True)]
    results = forward(call, twins)
    if leaves_output_uninitialised(call.entry) or call.entry.name.startswith("resize"):
        assert outline(results) == outline(sides[0])
        return
    assert_twin(results, *sides)
    assert_twin(twins, *operands)

    recorded = {i: t for i, t in enumerate(sides[0]) if torch.is_tensor(t) and t.requires_grad}
    if recorded:
        seeds = [{i: torch.randn_like(t) for i, t in recorded.items()} for _ in sides]
        try:
            wanted = [backward(*each) for each in zip(sides, operands, seeds, strict=True)]
        except RuntimeError:
            return
        both = {i: Twin(seeds[0][i], seeds[1][i]) for i in recorded}
        assert_twin(backward(results, twins, both), *wanted)


def compare_dual(call, other):
    if leaves_output_uninitialised(call.entry):
        raise Unusable
    # torch gives no derivative in some operands, such as the class weights of a loss.
    tangents = [torch.randn_like(t) * t.requires_grad for t in call.operands]

    def floating(*operands):
        results = call(*(t.clone() for t in operands))
        return [
            t for t in results if torch.is_tensor(t) and (t.is_floating_point() or t.is_complex())
        ]

    values, slopes = plainly(torch.func.jvp, floating, tuple(call.copies()), tuple(tangents))
    results = floating(*map(Dual, call.copies(), tangents))
    for got, value, slope in zip(results, values, slopes, strict=True):
        got = got if isinstance(got, Dual) else Dual.lift(got)
        assert_same(got.value, value)
        # Where the function is not finite, it has no derivative to agree on.
        assert_same(got.tangent, slope, where=value.isfinite())


def outcome(compare, pairs):
    """The worst of "wrong", "crashes", "raises", "equal" and "skipped", with its reason."""
    found = [("skipped", "")]
    for call, other in pairs:
        try:
            compare(call, other)
            found.append(("equal", ""))
        except Unusable:
            continue
        except AssertionError as error:
            found.append(("wrong", str(error)))
        except sk.SubclassError as error:
            found.append(("raises", str(error)))
        except Exception as error:
            found.append(("crashes", repr(error)))
    order = ("wrong", "crashes", "raises", "equal", "skipped")
    status, reason = min(found, key=lambda each: order.index(each[0]))
    return status, " ".join(reason.split())[:200]


def run(samples=2):
    """For "twin" and for "dual": the status of each OpInfo entry, and the reason."""
    outcomes = {"twin": {}, "dual": {}}
    for entry in opinfo_database():
        if not entry.supports_dtype(torch.float32, "cpu"):
            continue
        seed = zlib.crc32(entry.full_name.encode())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pairs = zip(calls_of(entry, seed), calls_of(entry, seed + 1), strict=False)
            pairs = [pair for pair in pairs if pair[0].operands]
            random.Random(seed).shuffle(pairs)
            outcomes["twin"][entry.full_name] = outcome(compare_twin, pairs[:samples])
            outcomes["dual"][entry.full_name] = outcome(compare_dual, pairs[:samples])
    return outcomes


def lines_of(cls):
    return len([line for line in inspect.getsourcelines(cls)[0] if line.strip()])


def ruled_operators(cls):
    entries = RULES.entries.values()
    return {op.overloadpacket for op, rules in entries for rule in rules if cls in rule.classes}


if __name__ == "__main__":
    print(f"Twin has {lines_of(Twin)} lines, and Dual {len(ruled_operators(Dual))} rules.")
    for kind, outcomes in run(LOOKED_AT).items():
        print(kind, dict(collections.Counter(status for status, _ in outcomes.values())))
