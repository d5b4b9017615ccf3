"""What a wrapper costs: for one operator, through a rule, by rows, compiled, and in memory."""

import copy
import gc
import sys
import weakref

import torch
import torch.nn.functional as F
from timing import compare, device, machine, parse_arguments, peer, verdict
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import subclasskit as sk


@sk.tensor
class Tagged:
    elem: torch.Tensor
    label: str = ""


@sk.tensor
class Int8:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return cls((dense / scale).round().clamp(-127, 127).to(torch.int8), scale)


@Int8.implements(F.linear)
def _(input, weight, bias=None):
    """The operators that torchao runs for a weight-only int8 layer."""
    rows = torch.mm(input.reshape(-1, input.shape[-1]), weight.codes.t().to(input.dtype))
    out = rows * weight.scale.to(rows.dtype).flatten()
    out = out.reshape(*input.shape[:-1], weight.codes.shape[0])
    if bias is not None:
        out += bias
    return out.to(input.dtype)


@sk.tensor(rowwise=True)
class RowwiseInt8(Int8):
    pass


class ByHand(torch.Tensor):
    """The usual way to write a wrapper."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, elem):
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            elem.shape,
            elem.stride(),
            elem.storage_offset(),
            None,
            elem.dtype,
            device=elem.device,
        )
        self.elem = elem
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inner_args = tree_map_only(ByHand, lambda t: t.elem, args)
        inner_kwargs = tree_map_only(ByHand, lambda t: t.elem, kwargs)
        out = tree_map_only(torch.Tensor, ByHand, op(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(op, args, kwargs, out)


class Empty(ByHand):
    """The floor: getting to `__torch_dispatch__` and back, with no more than a new result made."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return args[0] if op is ADD_ else torch.Tensor._make_subclass(torch.Tensor, RESULT)


ADD_ = torch.ops.aten.add_.Tensor
RESULT = torch.zeros(8, 8)
CALLS = {
    "add": lambda a, b: lambda: a + b,
    "mm": lambda a, b: lambda: torch.mm(a, b),
    "view": lambda a, b: lambda: a.view(64),
    "add_": lambda a, b: lambda: a.add_(b),
}


def operators():
    print("One operator on 8x8, in microseconds. Target: 4x faster than by hand.")
    print(f"{'':6}{'plain':>8}{'floor':>8}{'ours':>8}{'by hand':>9}{'ratio':>8}")
    kinds = {"plain": torch.clone, "floor": Empty, "ours": Tagged, "by hand": ByHand}
    for name, call in CALLS.items():
        a, b = torch.randn(8, 8, device=device()), torch.zeros(8, 8, device=device())
        work = {k: call(make(a.clone()), make(b.clone())) for k, make in kinds.items()}
        plain, floor, ours, hand = (seconds * 1e6 for seconds in compare(work).values())
        ratio = hand / ours
        times = f"{plain:8.1f}{floor:8.1f}{ours:8.1f}{hand:9.1f}"
        print(f"{name:6}{times}{ratio:7.1f}x {verdict(ratio >= 4)}")
        if name == "add":
            over_floor = ours / floor
    print(f"add over the floor: {over_floor:.2f}x, target 2x: {verdict(over_floor <= 2)}")


def linear_without_rule():
    @sk.tensor
    class NoRule:
        codes: torch.Tensor
        scale: torch.Tensor

        def materialize(self):
            return self.codes.to(self.scale.dtype) * self.scale

    x, dense = torch.randn(2, 8, 8, device=device())
    bias, encoded = dense[0].clone(), Int8.encode(dense)
    codes, scale = encoded.codes, encoded.scale
    weight = NoRule(codes, scale)
    work = {
        "ours": lambda: F.linear(x, weight, bias),
        "by hand": lambda: F.linear(x, codes.to(scale.dtype) * scale, bias),
    }
    torch.testing.assert_close(*(fn() for fn in work.values()), rtol=0, atol=0)
    a, b = (seconds * 1e6 for seconds in compare(work).values())
    print("\nF.linear on 8x8 with no rule, in microseconds. Target: 3x decoding by hand.")
    print(f"ours {a:6.1f}  by hand {b:6.1f}  {a / b:.2f}x {verdict(a <= 3 * b)}")


def linear_rule():
    if not (torchao := peer("torchao.quantization")):
        return
    print(
        "\nF.linear through a rule, in microseconds. Target: no slower than torchao's Int8Tensor."
    )
    for rows, width in ((1, 32), (8, 64), (16, 128)):
        theirs = nn.Linear(width, width, device=device()).requires_grad_(False)
        ours = copy.deepcopy(theirs)
        torchao.quantize_(theirs, torchao.Int8WeightOnlyConfig(version=2))
        sk.wrap(ours, lambda _, w=theirs.weight: Int8(w.qdata, w.scale), "weight")
        x = torch.randn(rows, width, device=device())
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0)
        work = {m: lambda x=x, w=m.weight, b=m.bias: F.linear(x, w, b) for m in (ours, theirs)}
        a, b = (seconds * 1e6 for seconds in compare(work).values())
        print(
            f"{rows:3} x {width:<4} ours {a:6.1f}  torchao {b:6.1f}  {a / b:.2f}x {verdict(a <= b)}"
        )


def by_rows():
    def table(cls, rows):
        codes = torch.randint(-127, 128, (rows, 1024), dtype=torch.int8, device=device())
        return cls(codes, torch.rand(rows, 1, device=device()))

    row, ids = torch.randn(1024, device=device()), torch.arange(0, 256, 8, device=device())
    calls = {
        "one-row write": lambda w: lambda: w.__setitem__(100, row),
        "lookup of 32": lambda w: lambda: F.embedding(ids, w),
    }
    print("\nA row-wise int8 table, in microseconds. Target: 65,536 rows within 1.5x of 256.")
    tables = {rows: table(RowwiseInt8, rows) for rows in (65_536, 256)}
    for name, call in calls.items():
        a, b = (
            seconds * 1e6 for seconds in compare({n: call(w) for n, w in tables.items()}).values()
        )
        print(f"{name:14} large {a:6.1f}  small {b:6.1f}  {a / b:.2f}x {verdict(a <= 1.5 * b)}")

    print("A one-row write to 4,096 x 1,024. Target: 50x faster than undeclared.")
    work = {cls: calls["one-row write"](table(cls, 4096)) for cls in (RowwiseInt8, Int8)}
    a, b = (seconds * 1e6 for seconds in compare(work).values())
    print(f"row-wise {a:6.1f}  undeclared {b:8.1f}  {b / a:.0f}x {verdict(b >= 50 * a)}")


def training_step(model, x, compiled):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loss_of(x):
        return sk.materialize(model(x).square().mean())

    if compiled:
        # Inductor generates no code for the second device.
        backend = "aot_eager" if device().type == "second" else "inductor"
        loss_of = torch.compile(loss_of, backend=backend, fullgraph=True, dynamic=False)

    def step():
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.step()

    return step


def compiled_step():
    print("\nA compiled training step of a 4-layer MLP, in milliseconds. Target: within 10%.")
    for batch, width in ((256, 512), (64, 256), (8, 32)):
        plain = nn.Sequential(*[m for _ in range(4) for m in (nn.Linear(width, width), nn.GELU())])
        wrapped = sk.wrap(copy.deepcopy(plain.to(device())), Tagged, "*.weight")
        x = torch.randn(batch, width, device=device())
        work = {model: training_step(model, x, compiled=True) for model in (wrapped, plain)}
        a, b = (seconds * 1e3 for seconds in compare(work, seconds=0.1).values())
        size = f"batch {batch}, width {width}"
        print(f"{size:22} ours {a:6.2f}  plain {b:6.2f}  {a / b:.2f}x {verdict(a <= 1.1 * b)}")


def live_tensors():
    gc.collect()
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


def memory():
    print("\nMemory")
    copies = []

    @sk.tensor
    class Watched(Int8):
        def materialize(self):
            dense = super().materialize()
            copies.append(weakref.ref(dense.untyped_storage()))
            return dense

    weight = nn.Parameter(Watched.encode(torch.randn(64, 64, device=device())))
    gc.disable()
    loss = (torch.randn(4, 64, device=device(), requires_grad=True) @ weight).sin().sum() + weight[
        1
    ].sum()
    alive = sum(ref() is not None for ref in copies)
    loss.backward()
    torch.optim.AdamW([weight]).step()
    alive += sum(ref() is not None for ref in copies)
    gc.enable()
    print(
        f"dense copies that outlived their operator: {alive} of {len(copies)} {verdict(not alive)}"
    )

    model = sk.wrap(nn.Linear(8, 8, device=device()), lambda t: Tagged(Int8.encode(t)), "weight")
    step = training_step(model, torch.randn(4, 8, device=device()), compiled=False)
    readings = []
    for steps in (1000, 10_000):
        for _ in range(steps):
            step()
        # The interpreter's cache of attribute names fills slowly, up to a fixed size.
        sys._clear_type_cache()
        readings.append((live_tensors(), sys.getallocatedblocks()))
    tensors, blocks = (after - before for before, after in zip(*readings, strict=True))
    # Anything that leaked once in a hundred steps would show.
    met = tensors == 0 and blocks < 100
    print(f"after 10,000 steps: {tensors:+} tensors, {blocks:+} Python allocations {verdict(met)}")


if __name__ == "__main__":
    parse_arguments()
    print(machine())
    operators()
    linear_without_rule()
    linear_rule()
    by_rows()
    compiled_step()
    memory()
