"""Bytes sent and memory on each rank under FSDP2, for float32, Int8 and Int4 weights.

The ranks are gloo processes on the CPU. Each shards a model on the meta device and fills it from a
float32 checkpoint. Nothing is timed.
"""

import ctypes
import multiprocessing
import os
import platform
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from timing import device, machine, parse_arguments, resident, verdict
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import subclasskit as sk
from subclasskit.formats import Int4, Int8

FORMATS = {"float32": None, "Int8": Int8.encode, "Int4": Int4.encode}
BLOCKS, WIDTH, ROWS = 12, 1024, 16
PARAMETERS = 2 * BLOCKS * WIDTH**2
MIB, GIB = 2**20, 2**30
M_MMAP_THRESHOLD = -3
# A dense decoder of 70 billion parameters: its blocks, and its largest matrix within a block.
LARGE, LARGE_BLOCKS, LARGE_MATRIX = 70e9, 80, 8192 * 28672


def build(encode, blocks=BLOCKS):
    def layer():
        return nn.Linear(WIDTH, WIDTH, bias=False)

    model = nn.Sequential(*(nn.Sequential(layer(), nn.Tanh(), layer()) for _ in range(blocks)))
    return model if encode is None else sk.wrap(model, encode)


def allocations(work, mapped):
    """What `work` leaves allocated and the most that it has at once, as torch's allocator says."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    alive = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        # Mapping a file is reported too, though it allocates nothing.
        alive += 0 if abs(event.nbytes()) == mapped.stat().st_size else event.nbytes()
        peak = max(peak, alive)
    return alive, peak


def resident_growth(work):
    """The most that `work` adds to the process, in any thread.

    gloo's threads free a step's buffers, which the profiler misses.
    """
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def traffic(work):
    """The bytes that `work` gathers, and those that this rank must send for all its collectives."""
    gathered, reduced = [], []

    @sk.observer
    def count(op, args, kwargs, out):
        if op.namespace == "c10d":
            (gathered if "allgather" in op.name() else reduced).append(
                max(t.nbytes for t in sk.tensors_in(args))
            )

    with count():
        work()
    return sum(gathered), (sum(gathered) + sum(reduced)) * (1 - 1 / dist.get_world_size())


def measure(encode, checkpoint, mesh):
    with torch.device("meta"):
        model = build(encode)
    x = torch.randn(ROWS, WIDTH)

    def load():
        for block in model:
            fully_shard(block, mesh=mesh)
        sk.load(fully_shard(model, mesh=mesh), checkpoint)

    def forward():
        with torch.no_grad():
            model(x)

    def step():
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    resting, loading = allocations(load, checkpoint)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (gathered, sent), (_, sent_in_step) = traffic(forward), traffic(step)
    # The first two writes to an encoded weight are checked for what they lose.
    step()
    peak_in_step = resting + resident_growth(step)
    peak = resting + allocations(forward, checkpoint)[1]
    return [resting, loading, peak, peak_in_step, gathered, sent, sent_in_step]


def run_rank(rank, world, folder):
    store = (folder / f"store{world}").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world)
    mesh = init_device_mesh("cpu", (world,))
    found = {name: measure(fn, folder / "model.safetensors", mesh) for name, fn in FORMATS.items()}
    torch.save(found, folder / f"rank{rank}")
    dist.destroy_process_group()


def on_ranks(world, folder):
    # Forked ranks have the kernels that this process has built.
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(r, world, folder)) for r in range(world)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit("a rank failed")
    return [torch.load(folder / f"rank{rank}") for rank in range(world)]


def calculated(parameters, blocks, matrix, world, per_weight):
    """The memory at rest and the peak in forward, from the bytes that one weight takes."""
    resting = parameters * per_weight / world
    # FSDP2 holds three blocks' worth of gathered weights. Decoding takes up to two dense matrices.
    decoding = 2 * 4 * matrix if per_weight < 4 else 0
    return resting, resting + 3 * parameters / blocks * per_weight + decoding


def report(results, encoded):
    print(f"{PARAMETERS:,} parameters in {BLOCKS} blocks, {ROWS} rows of input, SGD. In MiB:")
    head = ["resting", "peak: load", "forward", "step", "gathered", "sent: fwd", "step"]
    print(f"{'':8}{'ranks':>6}{'rank':>5}", *(f"{title:>10}" for title in head))
    for name in FORMATS:
        for world, ranks in results.items():
            for rank, found in enumerate(ranks):
                print(f"{name:8}{world:6}{rank:5}", *(f"{n / MIB:10.1f}" for n in found[name]))

    print("\nThe worst rank, over the encoded size or its share (within 10%)")
    for name, size in encoded.items():
        for world, ranks in results.items():
            worst = map(max, zip(*(found[name] for found in ranks), strict=True))
            resting, _, peak, _, gathered, *_ = worst
            ratios = {"resting": resting * world / size}
            ratios |= {"gathered": gathered / size} if world > 1 else {}
            shown = [f"{k} {v:.3f}x {verdict(abs(v - 1) <= 0.1)}" for k, v in ratios.items()]
            _, wanted = calculated(PARAMETERS, BLOCKS, WIDTH**2, world, size / PARAMETERS)
            print(f"{name:8}{world:2}: {', '.join(shown)}; peak {peak / wanted:.2f}x calculated")

    print("\nCalculated for 70 billion parameters, in GiB: resting, forward's peak, sent by it")
    for name in FORMATS:
        per_weight = max(found[name][0] for found in results[4]) * 4 / PARAMETERS
        for world in (8, 64):
            sizes = calculated(LARGE, LARGE_BLOCKS, LARGE_MATRIX, world, per_weight)
            shown = (f"{n / GIB:7.1f}" for n in (*sizes, sizes[0] * (world - 1)))
            print(f"{name:8}{per_weight:.3f} bytes a weight, {world:2} devices:", *shown)


def main():
    parse_arguments()
    print(machine())
    if device().type != "cpu" or platform.libc_ver()[0] != "glibc":
        print("This benchmark runs only on the CPU, and with glibc.")
        return
    # A freed tensor then leaves the process at once, so resident memory is that of the live ones.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**15)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    # The steps are too small to change a rounded weight, which does not matter here.
    warnings.simplefilter("ignore", sk.SubclassWarning)
    encoded = {}
    for name, encode in FORMATS.items():
        block = build(encode, 1)
        block(torch.randn(ROWS, WIDTH)).sum().backward()
        encoded[name] = BLOCKS * sk.summary(block).stored_bytes
    with tempfile.TemporaryDirectory() as name:
        save_file(build(None).state_dict(), Path(name) / "model.safetensors")
        report({world: on_ranks(world, Path(name)) for world in (1, 2, 4)}, encoded)


if __name__ == "__main__":
    main()
