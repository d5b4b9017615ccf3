"""Peak tensor memory and time of `ModuleOptimizer.backward` against backward, then step.

Run: python benchmarks/module_optimizer.py
"""

from __future__ import annotations

import copy
import functools

import torch
from timing import compare, device, machine, parse_arguments, verdict
from torch import nn

import subclasskit as sk

MEMORY_TARGET, TIME_TARGET = 0.6, 1.15


def peak_bytes(step, resident):
    """The most bytes alive during one step: what the allocator reports, plus `resident`."""
    return _peak_growth(step) + sum(t.nbytes for t in resident if t.device == device())


def _peak_growth(step):
    if device().type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        step()
        return torch.accelerator.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    alive = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        alive += event.nbytes()
        peak = max(peak, alive)
    return peak


def measure(model, loss_of, factory, rounds):
    """Returns (ordinary, ours) for peak bytes and for seconds."""
    twin = copy.deepcopy(model.to(device()))
    plain, ours = factory(list(twin.parameters())), sk.ModuleOptimizer(model, factory)

    def ordinary():
        loss_of(twin).backward()
        plain.step()
        plain.zero_grad()

    def early():
        ours.backward(loss_of(model))

    peaks = []
    for step, net, optimizer in [(ordinary, twin, plain), (early, model, ours)]:
        step()  # creates the optimizer's state
        state = [tensor for own in optimizer.state.values() for tensor in own.values()]
        peaks.append(peak_bytes(step, [*net.parameters(), *state]))
    # Some of a GPU's kernels add in no fixed order.
    same = functools.partial(torch.allclose, atol=1e-5) if device().type == "cuda" else torch.equal
    if not all(map(same, model.parameters(), twin.parameters())):
        raise SystemExit("The weights differ.")
    times = compare({"ordinary": ordinary, "ours": early}, rounds=rounds)
    return peaks, list(times.values())


def report(name, model, loss_of, factory, rounds):
    (plain, ours), (plain_time, our_time) = measure(model, loss_of, factory, rounds)
    print(
        f"{name:36}{plain / 2**20:7.1f} -> {ours / 2**20:7.1f} MiB  {ours / plain:.2f}x"
        f"{plain_time * 1e3:10.1f} -> {our_time * 1e3:7.1f} ms  {our_time / plain_time:.2f}x",
        flush=True,
    )
    return ours / plain, our_time / plain_time


def sgd(params):
    return torch.optim.SGD(params, lr=1e-4)


def mlp(name, width, batch, factory, rounds):
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(width, width), nn.ReLU())))
    x = torch.randn(batch, width, device=device())
    return report(name, model, lambda net: net(x).square().mean(), factory, rounds)


def distilgpt2():
    try:
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except (ImportError, OSError) as error:
        print(f"distilgpt2 was not run: {error}")
        return
    tokens = torch.randint(model.config.vocab_size, (1, 32), device=device())

    def loss_of(net):
        return net(tokens, labels=tokens).loss

    report("distilgpt2, 32 tokens, SGD", model, loss_of, sgd, rounds=3)


def main():
    parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(machine())
    print("peak tensor memory and time of one step, ordinary -> ModuleOptimizer")
    memory, time = mlp("12 x 1024 MLP, batch 8, SGD", 1024, 8, sgd, rounds=21)
    mlp("12 x 1024 MLP, batch 8, AdamW", 1024, 8, torch.optim.AdamW, rounds=3)
    mlp("12 x 128 MLP, batch 4096, SGD", 128, 4096, sgd, rounds=5)
    mlp("12 x 32 MLP, batch 8, SGD", 32, 8, sgd, rounds=21)
    distilgpt2()
    print(f"memory {memory:.2f}x, at most {MEMORY_TARGET}x: {verdict(memory <= MEMORY_TARGET)}")
    print(f"time {time:.2f}x, at most {TIME_TARGET}x: {verdict(time <= TIME_TARGET)}")
    print("Nothing is saved where activations set the peak, and little where one tied weight does.")


if __name__ == "__main__":
    main()
