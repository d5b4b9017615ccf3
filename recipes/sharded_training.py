"""A transformer whose parallel plan is read from its parameters. Run it with torchrun:

    torchrun --standalone --nproc-per-node 2 recipes/sharded_training.py

The problem: a parallel plan is usually a table of module names, kept apart from the model. It
goes stale when a layer is renamed or added, and a checkpoint does not carry it.

The idea: each weight says how it may be split, in a `Sharded` annotation. `parallelize` knows no
layer by name: it derives the tensor-parallel styles, FSDP's units and FSDP's dimension from the
annotations, which are still there once tensor parallelism has replaced the parameters. The run
trains with tensor parallelism, saves, and resumes on a mesh of another shape from a model on the
meta device. Its losses and weights are compared with one process of plain torch.

Limits: only Linear and Embedding are split, and the annotations must pair up, so that a layer
whose output is split feeds one whose input is. The number of ranks must be 1, 2, 4, 8 or 16,
to divide the batch and the widths. Several machines need a `--checkpoint` that all can reach.
"""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

import subclasskit as sk

VOCABULARY, WIDTH, HEAD, LENGTH, BATCH = 32, 32, 8, 8, 16


@sk.parameter(name="recipes.sharded_training.Sharded")
class Sharded(nn.Parameter):
    """A weight that tensor parallelism splits along `shard_dim`."""

    shard_dim: int = 0
    # Whether a layer whose output is split must gather it again.
    whole_output: bool = False


def sharded(layer: nn.Module, shard_dim: int, whole_output: bool = False) -> nn.Module:
    return sk.annotate(layer, Sharded, "weight", shard_dim=shard_dim, whole_output=whole_output)


class Block(nn.Module):
    def __init__(self, mark) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = mark(nn.Linear(WIDTH, 3 * WIDTH, bias=False), 0)
        self.mix = mark(nn.Linear(WIDTH, WIDTH, bias=False), 1)
        self.up = mark(nn.Linear(WIDTH, 4 * WIDTH), 0)
        self.down = mark(nn.Linear(4 * WIDTH, WIDTH), 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The heads come first, so a rank's share of the features is a number of whole heads.
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """With the default `mark` it is plain torch."""

    def __init__(self, mark=lambda layer, *args, **kwargs: layer) -> None:
        super().__init__()
        self.embedding = mark(nn.Embedding(VOCABULARY, WIDTH), 1, whole_output=True)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) / 10)
        self.blocks = nn.Sequential(Block(mark), Block(mark))
        self.head = mark(nn.Linear(WIDTH, VOCABULARY, bias=False), 0, whole_output=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens) + self.positions)).log_softmax(-1)


def style_of(layer: nn.Module) -> ParallelStyle:
    weight = layer.weight
    output_dim = 1 if isinstance(layer, nn.Embedding) else 0
    if weight.shard_dim == output_dim:
        return ColwiseParallel(output_layouts=Replicate() if weight.whole_output else None)
    return RowwiseParallel(input_layouts=Replicate() if isinstance(layer, nn.Embedding) else None)


def parallelize(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    split = [name for name, p in model.named_parameters() if isinstance(p, Sharded)]
    layers = [name.rpartition(".")[0] for name in split]
    if mesh["tp"].size() > 1:
        plan = {name: style_of(model.get_submodule(name)) for name in layers}
        parallelize_module(model, mesh["tp"], plan)

    def other_dim(param: nn.Parameter) -> Shard:
        return Shard(1 - param.shard_dim if isinstance(param, Sharded) else 0)

    # FSDP gathers the layers of one parent together, and needs children before their parents.
    units = {name.rpartition(".")[0] for name in layers} | {""}
    for name in sorted(units, reverse=True):
        fully_shard(model.get_submodule(name), mesh=mesh["dp"], shard_placement_fn=other_dim)
    return model


def batch_of(step: int) -> torch.Tensor:
    """Sequences that count up from a random token in a random stride."""
    generator = torch.Generator().manual_seed(step)
    start = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    stride = torch.randint(1, 3, (BATCH, 1), generator=generator)
    return (start + stride * torch.arange(LENGTH + 1)) % VOCABULARY


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=5e-3, eps=1e-6)


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, steps: range, dp: DeviceMesh | None = None
) -> list[float]:
    """The loss at each step, over the whole batch. Each rank of `dp` takes its part of that."""
    losses, device = [], next(model.parameters()).device
    for step in steps:
        tokens = batch_of(step).to(device)
        if dp is not None:
            tokens = tokens.chunk(dp.size())[dp.get_local_rank()]
        loss = F.nll_loss(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if dp is not None:
            dist.all_reduce(loss, group=dp.get_group())
            loss /= dp.size()
        losses.append(loss.item())
    return losses


def save(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        sk.manifest(model).save(folder / "manifest.json")
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "moments": moments}, checkpoint_id=folder)


def resume(folder: Path, mesh: DeviceMesh) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Builds a model with no memory and no annotations. Both come from the checkpoint."""
    with torch.device("meta"):
        model = Transformer()
    sk.Manifest.load(folder / "manifest.json").apply(model)
    parallelize(sk.preserve(model), mesh).to_empty(device=mesh.device_type)
    optimizer = optimizer_for(model)
    weights, moments = get_state_dict(model, optimizer)
    state = {"weights": weights, "moments": moments}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"]
    )
    return model, optimizer


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def show(model: nn.Module, mesh: DeviceMesh) -> None:
    say(f"\n{mesh['dp'].size()} data-parallel x {mesh['tp'].size()} tensor-parallel ranks")
    for name, p in model.named_parameters():
        if isinstance(p, Sharded) and not name.startswith("blocks.1"):
            shapes = f"{tuple(p.to_local().shape)} of {tuple(p.shape)}"
            say(f"  {name:20} shard_dim={p.shard_dim}  each rank holds {shapes}")


def run(device: str, folder: Path, steps: int) -> None:
    world, half = dist.get_world_size(), steps // 2
    tp = min(world, 2)
    mesh = init_device_mesh(device, (world // tp, tp), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = parallelize(Transformer(sharded).to(device), mesh)
    show(model, mesh)
    optimizer = optimizer_for(model)
    losses = train(model, optimizer, range(half), mesh["dp"])
    save(model, optimizer, folder)

    mesh = init_device_mesh(device, (world, 1), mesh_dim_names=("dp", "tp"))
    model, optimizer = resume(folder, mesh)
    show(model, mesh)
    losses += train(model, optimizer, range(half, steps), mesh["dp"])

    torch.manual_seed(0)
    plain = Transformer().to(device)
    expected = train(plain, optimizer_for(plain), range(steps))
    say("\nstep  sharded  one process")
    for step in sorted({0, half - 1, half, steps - 1}):
        note = "  resumed" if step == half else ""
        say(f"{step:4}  {losses[step]:7.4f}  {expected[step]:11.4f}{note}")
    weights = [p.detach().full_tensor() for p in model.parameters()]
    wanted = [p.detach() for p in plain.parameters()]
    gap = max((a - b).abs().max().item() for a, b in zip(weights, wanted, strict=True))
    say(f"largest difference in a weight: {gap:.1e}")
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(weights, wanted, rtol=0, atol=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--checkpoint", type=Path, help="a folder to keep it in")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error(f"start it with: torchrun --standalone --nproc-per-node 2 {__file__}")
    if args.steps < 2 or BATCH % int(os.environ["WORLD_SIZE"]):
        parser.error(f"it needs 2 steps or more, and a number of ranks that divides {BATCH}")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(dist.destroy_process_group)
        folders = [args.checkpoint]
        if args.checkpoint is None and dist.get_rank() == 0:
            folders = [Path(cleanup.enter_context(tempfile.TemporaryDirectory()))]
        dist.broadcast_object_list(folders)
        run("cuda" if on_gpus else "cpu", folders[0], args.steps)


if __name__ == "__main__":
    main()
