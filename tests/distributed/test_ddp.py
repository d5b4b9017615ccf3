import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.distributed.models import (
    KINDS,
    Scaled,
    alone,
    assert_equal,
    assert_same_on_all_ranks,
    assert_trained_alike,
    build,
    compile_forward,
    loss_of,
    sgd,
    train,
    values,
)
from tests.distributed.ranks import DEVICE, on_two_ranks
from tests.samples import Int8, Tagged


@sk.tensor
class Sparse(torch.Tensor):
    """The sizes of its fields depend on the value."""

    where_: torch.Tensor
    kept: torch.Tensor
    length: int

    def materialize(self):
        return self.kept.new_zeros(self.length).index_put((self.where_,), self.kept)


@pytest.mark.parametrize("kind", KINDS)
@on_two_ranks
def test_ranks_that_start_apart_train_as_one_process(kind):
    model, reference = build(kind, seed=dist.get_rank()), build(kind)
    start = values(reference)
    ddp = DDP(model, gradient_as_bucket_view=True)
    assert_equal(values(model), start)
    assert_trained_alike(train(ddp), alone(reference), start)


@pytest.mark.parametrize("kind", ["transparent", "encoded", "block diagonal"])
@on_two_ranks
def test_accumulating_without_sync_and_finding_unused_parameters(kind):
    model, reference = build(kind), build(kind)
    for net in (model, reference):
        net.spare = nn.Parameter(net.up.weight.detach().clone())
    ddp, optimizers = DDP(model, find_unused_parameters=True), [sgd(model.parameters())]
    optimizers.append(sgd(reference.parameters()))
    for step in (0, 2):
        with ddp.no_sync():
            loss_of(ddp, step, dist.get_rank()).backward()
        loss_of(ddp, step + 1, dist.get_rank()).backward()
        sum(loss_of(reference, step + i, rank) / 2 for i in (0, 1) for rank in (0, 1)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(values(model), values(reference))
    assert model.spare.grad is None


@on_two_ranks
def test_a_compiled_model():
    model, reference = build("nested", seed=dist.get_rank()), build("nested")
    start = values(reference)
    assert_trained_alike(train(DDP(compile_forward(model))), alone(reference), start)


@on_two_ranks
def test_adam_keeps_block_diagonal_gradients_and_weights():
    model, reference = build("block diagonal"), build("block diagonal")
    start, ddp = values(model), DDP(model)
    train(ddp, optimizer=torch.optim.Adam(model.parameters(), lr=0.01))
    alone(reference, optimizer=torch.optim.Adam(reference.parameters(), lr=0.01))
    assert_trained_alike(model, reference, start)
    loss_of(ddp, 0, dist.get_rank()).backward()
    assert isinstance(model.up.weight.grad, sk.BlockDiagonal)


@on_two_ranks
def test_wrappers_with_unequal_static_fields_share_a_bucket():
    model = build(seed=dist.get_rank())
    model.first = nn.Parameter(Tagged(torch.randn(3, device=DEVICE), "first"))
    model.second = nn.Parameter(Tagged(torch.randn(3, device=DEVICE), "second"))
    DDP(model)
    assert_same_on_all_ranks(values(model))
    assert (model.first.label, model.second.label) == ("first", "second")
    with pytest.raises(sk.SubclassError, match="merge"):
        torch.cat([model.first, model.second])


@on_two_ranks
def test_an_encoded_weight_alone_in_its_bucket_is_broadcast_exactly():
    def layer(seed):
        torch.manual_seed(seed)
        return sk.wrap(nn.Linear(64, 64, bias=False, device=DEVICE), Int8.encode)

    model, source = layer(dist.get_rank()), layer(0)
    DDP(model)
    assert_equal(sk.fields_of(model.weight), sk.fields_of(source.weight))


@on_two_ranks
def test_a_static_field_that_differs_between_ranks_is_refused_on_all_of_them():
    model = build()
    model.register_buffer("scaled", Scaled(torch.ones(2, device=DEVICE), 1.0))
    DDP(model)
    model.scaled = Scaled(torch.ones(2, device=DEVICE), 1.0 + dist.get_rank())
    with pytest.raises(sk.SubclassError, match=r"only the tensors of a Scaled.*'scale'"):
        DDP(model)


@on_two_ranks
def test_encoded_buffers_follow_rank_zero_even_in_size():
    count = 2 + dist.get_rank()
    model = build()
    fields = torch.arange(count, device=DEVICE), torch.full((count,), 1.0 * count, device=DEVICE)
    model.register_buffer("sparse", Sparse(*fields, 4))
    ddp = DDP(model)
    assert model.sparse.tolist() == [2, 2, 0, 0]
    model.sparse.kept.add_(1 + dist.get_rank())
    loss_of(ddp, 0, 0).backward()
    assert model.sparse.tolist() == [3, 3, 0, 0]
