"""ModuleOptimizer on two ranks with different data. One pair of processes runs every case."""

import contextlib
import datetime
import os
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.training.models import Net, adam, chain, sgd, unused_branch

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
STEPS = 3


def build(wiring=chain, device="cpu"):
    torch.manual_seed(0)
    return Net(wiring).to(device)


def loss_of(model, step, rank, micro=0):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    x = torch.randn(3, 4, generator=generator)
    return model(x.to(next(model.parameters()).device)).square().mean()


def single_process(wiring=chain, micro_batches=1):
    model = build(wiring)
    optimizers = [sgd([p for n, p in model.named_parameters() if n[0] != "c"])]
    optimizers.append(adam(model.c.parameters()))
    for step in range(STEPS):
        for micro in range(micro_batches):
            (sum(loss_of(model, step, rank, micro) for rank in range(2)) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [param.detach().cpu().clone() for param in whole]


def optimizer_for(model):
    return sk.ModuleOptimizer(model, sgd, {"*c": adam})


def train(model, optimizer, rank, accumulate=None):
    for step in range(STEPS):
        if accumulate:
            with accumulate():
                loss_of(model, step, rank, micro=1).backward()
        optimizer.backward(loss_of(model, step, rank))
    return weights(model)


def refusal(model, optimizer, make_loss):
    before = weights(model)
    with pytest.raises(sk.SubclassError) as caught:
        optimizer.backward(make_loss())
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    return str(caught.value)


# Each case takes (rank, device) and returns the weights, or the message of a refusal.


def on_the_ddp_module(wiring=chain, **options):
    def case(rank, device):
        ddp = DDP(build(wiring, device), **options)
        return train(ddp, optimizer_for(ddp), rank)

    return case


def on_the_inner_module(rank, device):
    ddp = DDP(build(device=device))
    return train(ddp, optimizer_for(ddp.module), rank)


def before_ddp_was_built(rank, device):
    model = build(device=device)
    optimizer = optimizer_for(model)
    return train(DDP(model), optimizer, rank)


def with_a_communication_hook(rank, device):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    ddp = DDP(build(device=device), gradient_as_bucket_view=True)
    ddp.register_comm_hook(None, allreduce_hook)
    return train(ddp, optimizer_for(ddp), rank)


def with_no_sync(**options):
    def case(rank, device):
        ddp = DDP(build(device=device), **options)
        return train(ddp, optimizer_for(ddp.module), rank, ddp.no_sync)

    return case


def accumulating_in_the_buckets(rank, device):
    ddp = DDP(build(device=device), gradient_as_bucket_view=True)
    return train(ddp, optimizer_for(ddp), rank, contextlib.nullcontext)


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.a.weight.device.type, (2,))
    for part in (model.a, model.c, model):
        fully_shard(part, mesh=mesh)
    return model


def under_fsdp2(rank, device):
    model = sharded(build(device=device))
    return train(model, optimizer_for(model), rank)


def stepping_under_no_sync(rank, device):
    ddp = DDP(build(device=device))

    def make_loss():
        with ddp.no_sync():
            return loss_of(ddp, 0, rank)

    return refusal(ddp, optimizer_for(ddp.module), make_loss)


def calling_the_inner_module(rank, device):
    ddp = DDP(build(device=device))
    optimizer = optimizer_for(ddp.module)
    optimizer.backward(loss_of(ddp, 0, rank))
    return refusal(ddp, optimizer, lambda: loss_of(ddp.module, 1, rank))


def unused_parameters_not_declared(rank, device):
    ddp = DDP(build(unused_branch, device))
    return refusal(ddp, optimizer_for(ddp), lambda: loss_of(ddp, 0, rank))


def built_before_fsdp2(rank, device):
    model = build(device=device)
    optimizer = optimizer_for(model)
    return refusal(sharded(model), optimizer, lambda: loss_of(model, 0, rank))


TRAINS = {
    "on the DDP module": (on_the_ddp_module(), {}),
    "on the inner module": (on_the_inner_module, {}),
    "before DDP was built": (before_ddp_was_built, {}),
    "bucket views": (on_the_ddp_module(gradient_as_bucket_view=True), {}),
    "static graph": (on_the_ddp_module(static_graph=True), {}),
    "unused parameters": (
        on_the_ddp_module(unused_branch, find_unused_parameters=True),
        {"wiring": unused_branch},
    ),
    "communication hook": (with_a_communication_hook, {}),
    "no_sync": (with_no_sync(), {"micro_batches": 2}),
    "no_sync, bucket views": (with_no_sync(gradient_as_bucket_view=True), {"micro_batches": 2}),
    "accumulating in the buckets": (accumulating_in_the_buckets, {"micro_batches": 2}),
    "FSDP2": (under_fsdp2, {}),
}
REFUSES = {
    "stepping under no_sync": (stepping_under_no_sync, "did not reduce"),
    "calling the inner module": (calling_the_inner_module, "did not reduce"),
    "unused parameters not declared": (unused_parameters_not_declared, "find_unused_parameters"),
    "built before FSDP2": (built_before_fsdp2, "was replaced"),
}


def run_rank(rank, backend, folder):
    torch.set_num_threads(1)
    device = "cpu" if backend == "gloo" else f"cuda:{rank}"
    if backend == "nccl":
        torch.cuda.set_device(device)
    loopback = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size=2, rank=rank)
    results = {}
    for name, (case, _) in (TRAINS | REFUSES).items():
        try:
            results[name] = case(rank, device)
        except (Exception, pytest.fail.Exception):
            results[name] = {"failed": traceback.format_exc()}
    torch.save(results, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=TWO_GPUS)])
def test_two_ranks_match_one_process_or_refuse(backend, tmp_path):
    # One test, so that parallel test runners do not each start a pair.
    mp.spawn(run_rank, (backend, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for name, result in (*first.items(), *second.items()):
        assert not isinstance(result, dict), f"{name}: {result['failed']}"
    for name, (_, setup) in TRAINS.items():
        label = f"{name}: {{}}".format
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0, msg=label)
        torch.testing.assert_close(first[name], single_process(**setup), msg=label)
    for name, (_, message) in REFUSES.items():
        assert message in first[name] and message in second[name], name
