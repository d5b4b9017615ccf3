"""What modes cost: beside hand-written ones, compiled, on functions, and in the demo."""

import collections
import contextlib
import copy

import torch
import torch.nn.functional as F
from timing import compare, device, machine, parse_arguments, peer, verdict
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import subclasskit as sk
from recipes import nan_guard

aten = torch.ops.aten


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


class FunctionsPassThrough(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


@sk.observer
def look(op, args, kwargs, out):
    pass


@sk.observer(modules=True)
def locate(op, args, kwargs, out):
    sk.current_module()


@sk.mode
def unchanged(op, args, kwargs):
    return op(*args, **kwargs)


STACKS = {
    "no mode": lambda: [],
    "1 by hand": lambda: [PassThrough()],
    "1 observer": lambda: [look()],
    "1 mode": lambda: [unchanged()],
    "1 observer asking for the module": lambda: [locate()],
    "4 by hand": lambda: [PassThrough() for _ in range(4)],
    "4 fused": lambda: [sk.fuse(*[look() for _ in range(4)])],
}


def additions():
    x = torch.ones(4, device=device())

    def work():
        for _ in range(1000):
            x + x

    return work


def training_step():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, device=device())
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 2, 16, device=device())

    def work():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return work


def under(make, work):
    """The work with making, entering and leaving the modes included."""

    def run():
        with contextlib.ExitStack() as stack:
            for mode in make():
                stack.enter_context(mode)
            work()

    return run


def report(title, work):
    """Prints the times, and returns how many times faster ours are than those by hand."""
    times = compare({name: under(make, work) for name, make in STACKS.items()}, rounds=31)
    print(f"\n{title}")
    for name, seconds in times.items():
        print(f"  {name:34}{seconds * 1e3:8.3f} ms")
    one, four = times["1 by hand"] / times["1 observer"], times["4 by hand"] / times["4 fused"]
    print(f"  speed over hand-written: 1 observer {one:.2f}x, 4 fused {four:.2f}x")
    return one, four


@sk.mode(ops=[aten.mm, aten.addmm])
def low_precision(op, args, kwargs):
    out = op(*args, **kwargs)
    return out.to(torch.bfloat16).to(out.dtype)


@sk.function_mode(ops=[F.linear])
def on_linear(func, args, kwargs):
    return func(*args, **kwargs)


@sk.mode(ops=[aten.mm, aten.addmm])
def on_products(op, args, kwargs):
    return op(*args, **kwargs)


def report_ratios(title, work, targets, **options):
    """Prints each time over the first."""
    times = compare(work, **options)
    print(f"\n{title}")
    for name, seconds in times.items():
        ratio, target = seconds / next(iter(times.values())), targets.get(name)
        met = f"  at most {target}x: {verdict(ratio <= target)}" if target else ""
        print(f"  {name:34}{seconds * 1e3:8.3f} ms{ratio:7.2f}x{met}")


def compiled_training():
    layer = nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, device=device())
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3, foreach=True)
    x, probe = torch.randn(8, 64, 128, device=device()), nan_guard.largest()

    def loss():
        return layer(x).square().mean()

    def step(loss, mode=None, finish=lambda: None):
        def work():
            optimizer.zero_grad()
            with mode or contextlib.nullcontext():
                loss().backward()
            finish()
            optimizer.step()

        return work

    def compiled(*modes):
        backend = sk.compile_backend(*modes) if modes else "inductor"
        return torch.compile(loss, backend=backend, fullgraph=True)

    work = {
        "compiled": step(compiled()),
        "compiled with a rounding mode": step(compiled(low_precision())),
        "compiled with the NaN guard": step(compiled(probe), None, lambda: nan_guard.check(probe)),
        "eager": step(loss),
        "eager under a rounding mode": step(loss, low_precision()),
        "eager under the NaN guard": step(loss, probe, lambda: nan_guard.check(probe)),
    }
    targets = {"compiled with a rounding mode": 1.05, "compiled with the NaN guard": 1.25}
    report_ratios(
        "A training step of a transformer layer, 128 wide, on 8 x 64 tokens",
        work,
        targets,
        rounds=41,
    )


# The shape of SmolLM2-135M, with random weights.
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
# Here Python is most of the work, which is the worst case for a mode.
TOY = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 682,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def decoding(title, shape, targets):
    if (transformers := peer("transformers")) is None:
        return
    config = transformers.LlamaConfig(**shape)
    model = transformers.LlamaForCausalLM(config).to(device()).eval()
    prompt = torch.zeros(1, 1, dtype=torch.long, device=device())

    def decode():
        model.generate(prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False, pad_token_id=1)

    work = {
        "no mode": decode,
        "a function mode by hand": under(lambda: [FunctionsPassThrough()], decode),
        "a function mode on F.linear": on_linear()(decode),
        "a mode on mm and addmm": on_products()(decode),
    }
    report_ratios(f"Decoding with {title}", work, targets, rounds=11)


def demo():
    if device().type != "cpu" or (quickstart := peer("recipes.quickstart")) is None:
        return
    batches = torch.randint(100, (quickstart.STEPS, quickstart.BATCH, quickstart.CONTEXT + 1))
    model = quickstart.Transformer(100)
    plain = copy.deepcopy(model)
    quickstart.annotate_and_wrap(model)
    work = {
        "plain torch": lambda: list(quickstart.train_in_plain_torch(plain, batches)),
        "subclasskit": lambda: quickstart.train_under_modes(model, batches, collections.Counter()),
    }
    report_ratios("The training of the demo", work, {"subclasskit": 2}, rounds=5)


def dispatch():
    one, four = report("1000 additions, where dispatch is nearly all of the work", additions())
    print(f"  1 observer at least 1x: {verdict(one >= 1)}")
    print(f"  4 fused at least 2.8x: {verdict(four >= 2.8)}")
    report("A training step, whose kernels and Python cost both sides alike", training_step())
    report("An empty block", lambda: None)


def main():
    parse_arguments()
    print(machine())
    # Inductor writes its kernels for the number of threads at the time.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dispatch()
    decoding("a Llama shaped as SmolLM2-135M", SMOLLM2, {"a function mode on F.linear": 1.2})
    decoding("a toy Llama of 4 layers, 256 wide", TOY, {})
    demo()
    # Inductor has no kernels for the tests' second device.
    if device().type in ("cpu", "cuda"):
        compiled_training()


if __name__ == "__main__":
    main()
