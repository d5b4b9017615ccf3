"""Generated kernels beside torchao, quanto and torch's packed kernels, as time over dense float32.

The first run builds about fifteen kernels, and the last table builds eight in an empty cache each
time. `--part` picks one of the three tables.
"""

import argparse
import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from by_hand import Int8ByHand
from timing import compare, device, machine, parse_arguments, peer, verdict
from torch import nn

import subclasskit as sk
from subclasskit.formats import MXFP8, NF4, Int4, Int8

WIDTH, GROUP, MODEL = 2048, 32, "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each format cycles through copies of its weight of this many bytes, so that none is in a cache.
BYTES = 96 * 2**20
TARGETS = {
    **{("Int8", 1): 0.6, ("Int4", 1): 0.45, ("NF4", 1): 1.5, ("MXFP8", 1): 1.5},
    **{(name, 64): 1.5 for name in ("Int8", "Int4")},
    **{(name, 512): 1.15 for name in ("Int8", "Int4")},
    **{("Int8", "token"): 0.8, ("Int4", "token"): 0.7},
}


def in_ours(cls):
    return lambda layers: sk.wrap(layers, cls.encode, nn.Linear)


def by_hand(layers):
    for layer in layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(Int8ByHand.encode(layer.weight), requires_grad=False)


def quantizers(formats):
    """For each way, a function that quantizes the linear layers of a module in place."""
    ways = {"float32": lambda layers: None} | {cls.__name__: in_ours(cls) for cls in formats}
    ways["int8 by hand"] = by_hand
    if ao := peer("torchao.quantization"):
        int4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP), ao.MappingType.ASYMMETRIC)
        ways["torchao int8"] = lambda m: ao.quantize_(m, ao.Int8WeightOnlyConfig(version=2))
        ways["torchao int4"] = lambda m: ao.quantize_(m, int4)
    if quanto := peer("optimum.quanto"):

        def in_quanto(weights):
            return lambda layers: (quanto.quantize(layers, weights=weights), quanto.freeze(layers))

        ways |= {"quanto int8": in_quanto("qint8"), "quanto int4": in_quanto("qint4")}
    return ways


def cycling(calls):
    turns = itertools.cycle(calls)
    return lambda x: next(turns)(x)


def packed_kernels(dense):
    """torch's own. They are made for bfloat16 inputs, so they are timed on those too."""
    int8, int4 = Int8.encode(dense), Int4.encode(dense)
    codes = torch.randint(16, dense.shape, dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    groups = torch.cat([int4.scale, int4.scale], -1).transpose(0, 1).contiguous()

    def eight(dtype):
        w, scale = int8.codes.clone(), int8.scale.flatten().to(dtype)
        return lambda x: torch.ops.aten._weight_int8pack_mm(x.to(dtype), w, scale)

    def four(dtype):
        w, scales = packed.clone(), groups.to(dtype, copy=True)
        return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x.to(dtype), w, GROUP, scales)

    return {
        f"torch int{bits}, {name}": cycling([make(dtype) for _ in range(BYTES // size)])
        for bits, make, size in ((8, eight, int8.codes.nbytes), (4, four, packed.nbytes))
        for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16))
    }


def print_table(columns, keys):
    print(f"{'':24}" + "".join(f"{title:>24}" for title in columns))
    for name in list(next(iter(columns.values())))[1:]:
        cells = []
        for times, key in zip(columns.values(), keys, strict=True):
            ratio, target = times.get(name, torch.nan) / times["float32"], TARGETS.get((name, key))
            cells.append(
                f"{ratio:.2f}" + (f" ({target} {verdict(ratio <= target)})" if target else "")
            )
        print(f"{name:24}" + "".join(f"{cell:>24}" for cell in cells).replace("nan", "   "))
    print(f"{'float32, ms':24}" + "".join(f"{t['float32'] * 1e3:24.2f}" for t in columns.values()))


def products():
    print(f"\nRows times {WIDTH} x {WIDTH}, with the weights out of cache.")
    dense, layers = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False, device=device())), {}
    for name, quantize in quantizers([Int8, Int4, NF4, MXFP8]).items():
        quantize(layer := copy.deepcopy(dense))
        bits = 32 if name == "float32" else 4 if "4" in name else 8
        count = 8 * BYTES // (bits * WIDTH**2)
        if " " in name:
            # They write a dense copy, which empties the caches by itself.
            layers[name] = layer[0]
        else:
            weights = [layer[0].weight.detach().clone() for _ in range(count)]
            layers[name] = cycling([lambda x, w=w: F.linear(x, w) for w in weights])
    if device().type == "cpu":
        layers |= packed_kernels(dense[0].weight.detach())
    columns, cases = {}, [(1, 1), (64, 1), (512, 1), (1, 2), (64, 2), (512, 2)]
    for rows, threads in cases:
        x = torch.randn(rows, WIDTH, device=device())
        # On many rows of float32, the packed kernels would take seconds a call.
        names = [name for name in layers if rows == 1 or not name.endswith(", float32")]
        work = {name: lambda layer=layers[name], x=x: layer(x) for name in names}
        title = f"{rows} x {WIDTH}, {threads} thread" + "s" * (threads > 1)
        columns[title] = compare(work, rounds={1: 9, 64: 5, 512: 3}[rows], threads=threads)
    print_table(columns, [threads == 1 and rows for rows, threads in cases])


class Stopwatch:
    """A streamer for `generate` that notes when each token arrives."""

    def __init__(self, clock):
        self.clock, self.times = clock, []

    def put(self, tokens):
        self.times.append(self.clock())

    def end(self):
        pass


def seconds_for_each_token(model, count, threads):
    torch.set_num_threads(threads)
    one_cpu = threads == 1 and device().type == "cpu"
    watch = Stopwatch(time.process_time if one_cpu else time.perf_counter)
    prompt = torch.tensor([[504, 3108, 282]], device=device())
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "streamer": watch}
    model.generate(prompt, min_new_tokens=count + 1, max_new_tokens=count + 1, **options)
    return torch.tensor(watch.times[1:], dtype=torch.float64).diff().tolist()


def load_model():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device())


def generation():
    print(f"\n{MODEL}, eager generate, each token after the first. The tied head stays float32.")
    dense, models = load_model(), {}
    for name, quantize in quantizers([Int8, Int4]).items():
        models[name] = copy.deepcopy(dense)
        quantize(models[name].model.layers)
    columns = {}
    for threads in (1, 2):
        times = {name: [] for name in models}
        for turn, (name, model) in itertools.product(range(4), models.items()):
            # The first turn builds kernels and fills caches, for every way alike.
            seconds = seconds_for_each_token(model, 5 if turn else 1, threads)
            times[name] += seconds if turn else []
        title = f"{threads} thread" + "s" * (threads > 1)
        columns[title] = {name: statistics.median(t) for name, t in times.items()}
    print_table(columns, ["token", None])
    times = columns["1 thread"]
    for name in ("Int8", "Int4"):
        if peers := [t for other, t in times.items() if other.endswith(f" {name.lower()}")]:
            ratio = min(peers) / times[name]
            print(f"{name} is {ratio:.1f}x as fast as its best peer: {verdict(ratio > 1)}.")


def first_token(name):
    """In a new process: the seconds to encode a loaded model, and then to get its first token."""
    model = load_model()
    start = time.perf_counter()
    if name != "float32":
        in_ours({"Int8": Int8, "Int4": Int4}[name])(model.model.layers)
    encoded = time.perf_counter()
    seconds_for_each_token(model, 0, 1)
    print(encoded - start, time.perf_counter() - encoded)


def start():
    def seconds(name, cache):
        command = [sys.executable, __file__, "--first-token", name, *sys.argv[1:]]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
        return [float(word) for word in done.stdout.split()[-2:]]

    print("\nSeconds from a loaded model to its first token. Target: within 3 s of float32.")
    print(f"{'':24}{'encoding':>12}{'first token':>14}")
    with tempfile.TemporaryDirectory() as cache:
        dense = sum(seconds("float32", cache))
        print(f"{'float32':24}{'':12}{dense:14.2f}")
        for name, process in itertools.product(("Int8", "Int4"), ("first", "second")):
            encoding, token = seconds(name, cache)
            met = f" {verdict(encoding + token - dense <= 3)}" if process == "second" else ""
            print(f"{f'{name}, {process} process':24}{encoding:12.2f}{token:14.2f}{met}")


@torch.no_grad()
def main():
    parts = {"products": products, "generation": generation, "start": start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts)
    parser.add_argument("--first-token", help=argparse.SUPPRESS)
    options = parse_arguments(parser)
    if options.first_token:
        return first_token(options.first_token)
    print(f"{machine()}, {torch.backends.cpu.get_cpu_capability()}")
    for name, part in parts.items():
        if options.part in (None, name) and (part is products or peer("transformers")):
            part()


if __name__ == "__main__":
    main()
