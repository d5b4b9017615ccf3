"""A small model, the kinds of weight it may have, and training it alone or on several ranks."""

import functools
import math

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import subclasskit as sk
from subclasskit import formats
from tests.distributed.ranks import DEVICE
from tests.samples import Flipped, Int8, LowRank, Tagged

STEPS = 3


@sk.parameter
class Role(nn.Parameter):
    role: str = "unset"


@sk.tensor
class PerTensor(torch.Tensor):
    """One scale for all rows, which `encode` cannot find for a tensor with no elements."""

    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().max().clamp(min=1e-12) / 127
        return cls((dense / scale).round().to(torch.int8), scale)


@sk.tensor
class Grouped(torch.Tensor):
    """A scale for every four elements, whatever the rows are. The shape is a static field."""

    codes: torch.Tensor
    scale: torch.Tensor
    dims: tuple

    def materialize(self):
        return (self.codes * self.scale).flatten()[: torch.Size(self.dims).numel()].view(self.dims)

    @classmethod
    def encode(cls, dense):
        groups = nn.functional.pad(dense.flatten(), (0, -dense.numel() % 4)).view(-1, 4)
        scale = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        return cls((groups / scale).round().to(torch.int8), scale, tuple(dense.shape))


@sk.tensor
class Scaled(torch.Tensor):
    """Its scale is a static field, which no collective carries."""

    codes: torch.Tensor
    scale: float

    def materialize(self):
        return self.codes * self.scale


@sk.tensor
class Fixed(torch.Tensor):
    """Splits by rows, and has no `encode`."""

    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes * self.scale


def fixed(dense):
    return Fixed(**sk.fields_of(Int8.encode(dense)))


@sk.tensor
class Masked(torch.Tensor):
    """It has no `encode`: a write keeps the mask."""

    entries: torch.Tensor
    mask: torch.Tensor

    def materialize(self):
        return self.entries * self.mask

    def reencode(self, dense):
        return Masked(dense, self.mask)


@sk.tensor
class Listed(torch.Tensor):
    """It has each kind of field that `sk.field` and containers add."""

    units: list[torch.Tensor]
    scale: torch.Tensor = sk.field(keep_dtype=True)
    owner: object = sk.field(default=None, persistent=False)

    def materialize(self):
        return (self.units[0] + self.units[1]) * self.scale

    @classmethod
    def encode(cls, dense):
        return cls([dense / 4, dense / 4], dense.new_full((len(dense), 1), 2.0))


class Net(nn.Module):
    """Its forward records the class and the annotations of the weight that it sees."""

    def __init__(self, hidden=8, out=4, width=4):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, out)
        self.seen = []
        self.up.register_forward_pre_hook(self._look)

    def _look(self, module, args):
        if not torch.compiler.is_compiling():
            self.seen.append((sk.layers(local(module.weight)), sk.annotations_of(module.weight)))

    def forward(self, x):
        return self.down(self.up(x).tanh())


def low_rank(dense):
    # Their product is exact, whichever kernel forms it.
    dense = (256 * dense).round() / 256
    return LowRank(dense[:, :2].clone(), dense[:2].clone())


@sk.tensor
class Adapted(torch.Tensor):
    """A quantized base and two factors, as in QLoRA."""

    base: torch.Tensor
    factors: list[torch.Tensor]

    def materialize(self):
        return sk.materialize(self.base) + self.factors[0] @ self.factors[1]


def adapted(model):
    def adapt(dense):
        return Adapted(formats.Int4.encode(dense), [0 * dense[:, :2], dense[:2].clone()])

    return sk.expose(wrapped(adapt)(model), fields="factors.*")


def block_diagonal(dense):
    return sk.BlockDiagonal.from_dense(dense, math.gcd(*dense.shape))


def wrapped(fn, trained=True):
    def prepare(model):
        model.up.weight.requires_grad_(trained)
        model.down.weight.requires_grad_(trained)
        return sk.wrap(model, fn, "*.weight")

    return prepare


KINDS = {
    "plain": lambda model: model,
    "transparent": wrapped(lambda t: Tagged(t, "weight")),
    "encoded": wrapped(Int8.encode),
    "frozen": wrapped(Int8.encode, trained=False),
    "lossless": wrapped(Flipped.encode),
    "nested": wrapped(lambda t: Tagged(Int8.encode(t), "weight")),
    "tagged fields": wrapped(lambda t: Int8.encode(Tagged(t)), trained=False),
    "per tensor": wrapped(PerTensor.encode, trained=False),
    "grouped": wrapped(Grouped.encode),
    "masked": wrapped(lambda t: Masked(t, t > -0.2)),
    "fixed": wrapped(fixed, trained=False),
    "listed": wrapped(Listed.encode),
    "read-only": wrapped(low_rank, trained=False),
    "exposed": lambda model: sk.expose(wrapped(low_rank)(model)),
    "block diagonal": wrapped(block_diagonal),
    "exposed blocks": lambda model: sk.expose(wrapped(block_diagonal)(model), fields="blocks"),
}
# These need rows of whole groups, as `WIDE` has for up to four ranks.
FORMATS = {name: wrapped(getattr(formats, name).encode, False) for name in formats.__all__}
GROUPED = FORMATS | {"trained Int4": wrapped(formats.Int4.encode), "adapted": adapted}
WIDE = {"width": 32, "hidden": 128, "out": 8}


def build(kind="plain", seed=0, device=DEVICE, **sizes):
    """The model with weights of this kind. Each parameter is annotated with its own name."""
    torch.manual_seed(seed)
    with torch.device(device):
        model = (KINDS | GROUPED)[kind](Net(**(WIDE if kind in GROUPED else {}) | sizes))
    for name, param in model.named_parameters():
        sk.annotate(param, Role, role=name)
    return sk.preserve(model)


def linear(fn, rows, columns, *, trained=False, device=DEVICE):
    torch.manual_seed(0)
    layer = nn.Linear(columns, rows, bias=False, device=device).requires_grad_(trained)
    return sk.wrap(layer, fn)


def flatten(model, **options):
    return sk.FlattenParamsWrapper(model, [list(model.parameters())], **options)


@functools.cache
def mesh(*shape):
    names = ("dp", "tp") if shape else None
    return init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=names)


def shard(model, over=None, **options):
    # The root is not freed after forward, so only a layer below it is gathered again in backward.
    fully_shard(model.up, mesh=over or mesh(), **options)
    return fully_shard(model, mesh=over or mesh(), **options)


def parallelize(model, over=None):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, over or mesh(), plan)


def compile_forward(model):
    """FSDP's hooks stay outside. Compiled with them, the whole call would be left eager."""
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    return model


def batch_of(model, step, rank):
    width = next(m for m in model.modules() if isinstance(m, nn.Linear)).in_features
    return torch.randn(5, width, generator=torch.Generator().manual_seed(10 * step + rank)).to(
        DEVICE
    )


def loss_of(model, step, rank):
    return (sk.materialize(model(batch_of(model, step, rank))) - 1).square().mean()


def sgd(params):
    return torch.optim.SGD([p for p in params if p.requires_grad], lr=0.2, momentum=0.5)


def train(model, batches=None, optimizer=None, steps=range(STEPS)):
    """Steps on the mean loss of these ranks' batches; by default, of this rank's."""
    batches = [dist.get_rank()] if batches is None else batches
    optimizer = optimizer or sgd(model.parameters())
    for step in steps:
        for rank in batches:
            (loss_of(model, step, rank) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def alone(model, **options):
    """The oracle: one process that trains on the batches of all ranks."""
    return train(model, range(dist.get_world_size()), **options)


def on_mesh(model, dp, tp):
    """Tensor parallelism over `tp` ranks inside FSDP2 over `dp`, each only if it is above one."""
    both = mesh(dp, tp)
    model = parallelize(model, both["tp"]) if tp > 1 else model
    return shard(model, both["dp"]) if dp > 1 else model


def train_on_mesh(model, reference, dp, tp, optimizer=sgd):
    train(model, [mesh(dp, tp)["dp"].get_local_rank()], optimizer(list(model.parameters())))
    train(reference, range(dp), optimizer(list(reference.parameters())))


def traffic(work):
    """Runs `work`, and lists each collective's name with the bytes of its largest tensor."""
    found = []

    @sk.observer
    def count(op, args, kwargs, out):
        if "c10d" in str(op) and "wait" not in str(op) and (tensors := sk.tensors_in(args, out)):
            found.append((str(op), max(t.nbytes for t in tensors)))

    with count():
        work()
    return found


def bytes_gathered(layer):
    """Shards the layer, and gives the size of the one all-gather in its forward."""
    gathered = []

    @sk.observer
    def count(op, args, kwargs, out):
        if "allgather" in str(op):
            gathered.append(args[0].nbytes)

    x = torch.randn(2, layer.in_features, device=DEVICE)
    expected = layer(x)
    fully_shard(layer, mesh=mesh())
    with count():
        assert_equal(layer(x), expected)
    (size,) = gathered
    return size


def save_on_one(state, path):
    if dist.get_rank() == 0:
        dcp.save(state, checkpoint_id=path, no_dist=True)
    dist.barrier()


def save_later(state, checkpoint_id):
    dcp.async_save(state, checkpoint_id=checkpoint_id, async_stager=sk.WrapperStager()).result()


def load(model, path, **options):
    state = model.state_dict()
    dcp.load(state, checkpoint_id=path, **options)
    model.load_state_dict(state)
    return model


def local(t):
    return t.to_local() if isinstance(t, DTensor) else t


def values(model):
    """The whole dense value of each parameter."""
    whole = (p.detach().full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [sk.materialize(t.detach()).detach().clone() for t in whole]


def layers(model):
    """The wrappers of each parameter. A shard has one more around its `BlockDiagonal`."""
    found = (sk.layers(local(param)) for param in model.parameters())
    return [[cls for cls in each if cls.__name__ != "BlockDiagonalShard"] for each in found]


def roles(model):
    return [sk.annotations_of(param) for param in model.parameters()]


def assert_same_on_all_ranks(tensors):
    ours = torch.cat([t.flatten().double() for t in tensors])
    every = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
    dist.all_gather(every, ours)
    assert_equal(every[1:], every[:-1])


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def assert_trained_alike(model, reference, start, on_all_ranks=True):
    """Checks values, wrappers and annotations, and that training did move the weights."""
    got = values(model)
    torch.testing.assert_close(got, values(reference))
    if on_all_ranks:
        assert_same_on_all_ranks(got)
    assert layers(model) == layers(reference), layers(model)
    assert roles(model) == roles(reference), roles(model)
    moved = [not torch.equal(now, before) for now, before in zip(got, start, strict=True)]
    assert moved == [param.requires_grad for param in reference.parameters()], moved
