import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import subclasskit as sk
from tests.distributed.models import assert_equal, assert_same_on_all_ranks
from tests.distributed.ranks import DEVICE, on_two_ranks
from tests.samples import Flipped, Int8, LowRank, Tagged


def of_rank(*shape):
    generator = torch.Generator().manual_seed(dist.get_rank() + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE)


def encoded_in_transparent(t):
    return Tagged(Flipped.encode(t))


def view_of_encoded(t):
    return Flipped.encode(torch.cat([t, t]))[len(t) :]


def all_reduce_later(a, b, both):
    dist.all_reduce(a, async_op=True).wait()


def all_reduce_functionally(a, b, both):
    group = dist.group.WORLD.group_name
    functional.wait_tensor(torch.ops._c10d_functional.all_reduce_(a, "sum", group))
    b.copy_(functional.wait_tensor(functional.all_reduce(b, "sum", dist.group.WORLD)))


def is_root():
    return dist.get_rank() == 0


CALLS = {
    "broadcast": lambda a, b, both: dist.broadcast(a, 1),
    "all_reduce": lambda a, b, both: dist.all_reduce(a),
    "all_reduce, async": all_reduce_later,
    "all_reduce, functional": all_reduce_functionally,
    "all_gather": lambda a, b, both: dist.all_gather([both[:2], both[2:]], a),
    "all_gather_into_tensor": lambda a, b, both: dist.all_gather_into_tensor(both, a),
    "reduce_scatter_tensor": lambda a, b, both: dist.reduce_scatter_tensor(a, both),
    "all_to_all_single": lambda a, b, both: dist.all_to_all_single(b, a),
    "scatter": lambda a, b, both: dist.scatter(a, list(both.chunk(2)) if is_root() else None, 0),
    "gather": lambda a, b, both: dist.gather(a, list(both.chunk(2)) if is_root() else None, 0),
}


@pytest.mark.parametrize("make", [Tagged, Flipped.encode, encoded_in_transparent, view_of_encoded])
@pytest.mark.parametrize("call", CALLS)
@on_two_ranks
def test_a_collective_changes_wrappers_as_it_does_plain_tensors(call, make):
    plain = [of_rank(2, 3), of_rank(2, 3) + 1, of_rank(4, 3)]
    wrappers = [make(t.clone()) for t in plain]
    CALLS[call](*plain)
    CALLS[call](*wrappers)
    assert_equal([sk.materialize(w) for w in wrappers], plain)


@on_two_ranks
def test_a_lossy_broadcast_leaves_the_ranks_equal():
    w = Int8.encode(of_rank(16, 16))
    dist.broadcast(w, 0)
    assert_same_on_all_ranks(sk.fields_of(w).values())


@on_two_ranks
def test_the_operands_of_a_collective_need_not_have_equal_static_fields():
    outputs = [Tagged(torch.zeros(1, device=DEVICE), label) for label in "ab"]
    dist.all_gather(outputs, Tagged(torch.full((1,), 5.0 + dist.get_rank(), device=DEVICE), "c"))
    assert [(t.label, t.item()) for t in outputs] == [("a", 5), ("b", 6)]


@on_two_ranks
def test_a_wrapper_that_cannot_be_written_to_is_refused_but_can_be_sent():
    w = LowRank(torch.ones(2, 1, device=DEVICE), torch.ones(1, 3, device=DEVICE))
    with pytest.raises(sk.SubclassError, match="cannot be written to"):
        dist.all_reduce(w)
    if is_root():
        dist.send(w, 1)
        return
    with pytest.raises(sk.SubclassError, match="Receive into a dense tensor"):
        dist.recv(Flipped.encode(of_rank(2, 3)), 0)
    received = Tagged(of_rank(2, 3))
    dist.recv(received, 0)
    assert received.tolist() == w.tolist()


@on_two_ranks
def test_strict_forbids_sending_a_dense_copy():
    with sk.strict(), pytest.raises(sk.SubclassError, match="dense copy of Int8"):
        dist.all_reduce(Int8.encode(of_rank(2, 3)))


@on_two_ranks
def test_scattering_encoded_wrappers_into_a_plain_tensor_raises_rather_than_crashes():
    # Each rank is alone in a group, so that none waits for the one that raised.
    group, _ = dist.new_subgroups(1, backend="gloo")
    pieces = [Int8.encode(torch.ones(2, 3))]
    with pytest.raises(RuntimeError, match="data pointer"):
        dist.scatter(torch.empty(2, 3), pieces, group=group, group_src=0)
