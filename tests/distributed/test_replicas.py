"""Set-ups that could lose an encoding or leave the ranks apart give the right result or raise."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import distribute_module
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.distributed.models import (
    Masked,
    Net,
    Role,
    alone,
    assert_equal,
    assert_same_on_all_ranks,
    assert_trained_alike,
    build,
    layers,
    linear,
    local,
    mesh,
    shard,
    train,
    values,
)
from tests.distributed.ranks import DEVICE, on_four_ranks, on_two_ranks
from tests.samples import Int8


def zero(params, **options):
    return ZeroRedundancyOptimizer(list(params), torch.optim.SGD, lr=0.2, momentum=0.5, **options)


@pytest.mark.parametrize("kind", ["lossless", "nested", "block diagonal", "trained Int4"])
@on_two_ranks
def test_bucket_views_of_encoded_weights_are_refused(kind):
    model = build(kind)
    with pytest.raises(sk.SubclassError, match="parameters_as_bucket_view=False"):
        zero(DDP(model).parameters(), parameters_as_bucket_view=True)
    assert layers(model) == layers(build(kind))
    assert_equal(values(model), values(build(kind)))


@pytest.mark.parametrize("kind", ["plain", "transparent", "exposed"])
@on_two_ranks
def test_bucket_views_of_weights_with_memory_train_as_one_process(kind):
    model, reference = build(kind), build(kind)
    start = values(reference)
    train(DDP(model), optimizer=zero(model.parameters(), parameters_as_bucket_view=True))
    assert_trained_alike(model, alone(reference), start)


@on_two_ranks
def test_an_ordinary_assignment_to_data_is_not_taken_for_a_bucket():
    model = build("lossless")
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(2 * sk.materialize(vector), model.parameters())
    assert_equal(values(model), [2 * value for value in values(build("lossless"))])


def first_fsdp(model, **options):
    return FullyShardedDataParallel(
        model, device_id=torch.empty(0, device=DEVICE).device, **options
    )


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("kind", ["transparent", "encoded", "masked", "block diagonal"])
@on_two_ranks
def test_the_first_fsdp_refuses_wrappers(kind, use_orig_params):
    with pytest.raises(sk.SubclassError, match="use fully_shard"):
        first_fsdp(sk.unpreserve(build(kind)), use_orig_params=use_orig_params)


@on_two_ranks
def test_the_first_fsdp_leaves_ignored_wrappers_alone():
    model, x = build("frozen"), torch.randn(3, 4, device=DEVICE)
    wanted = model(x)
    ignored = [model.up.weight, model.down.weight]
    assert_equal(first_fsdp(model, ignored_states=ignored, use_orig_params=True)(x), wanted)
    assert sk.layers(model.up.weight) == [Int8]


@pytest.mark.parametrize("kind", ["plain", "exposed"])
@on_two_ranks
def test_the_first_fsdp_keeps_annotations_only_with_the_original_parameters(kind):
    with pytest.raises(sk.SubclassError, match="use_orig_params=True"):
        first_fsdp(build(kind))
    model = train(first_fsdp(build(kind), use_orig_params=True))
    with FullyShardedDataParallel.summon_full_params(model):
        torch.testing.assert_close(values(model), values(alone(build(kind))))
        assert all(isinstance(param, Role) for param in model.parameters())


def rounded_with(cls, noise, dense):
    scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 126
    return cls((dense / scale + noise).floor().to(torch.int8), scale)


@sk.tensor
class Stochastic(Int8):
    @classmethod
    def encode(cls, dense):
        return rounded_with(cls, torch.rand_like(dense), dense)


@sk.tensor
class OwnNoise(Int8):
    @classmethod
    def encode(cls, dense):
        return rounded_with(cls, random.SystemRandom().random(), dense)


@pytest.mark.parametrize("spread", ["DDP", "DDP, no init_sync", "HSDP", "replicate"])
@on_four_ranks
def test_replicas_that_round_at_random_round_alike(spread):
    # A class of its own, since what one case learns about it would serve the next.
    cls = sk.tensor(type(f"Stochastic{spread}", (Stochastic,), {}))
    model = sk.wrap(Net().to(DEVICE), cls.encode, "*.weight")
    start = values(model)
    torch.manual_seed(dist.get_rank())
    state = torch.get_rng_state()
    if spread.startswith("DDP"):
        train(DDP(model, init_sync=spread == "DDP"))
    else:
        train(shard(model, mesh(2, 2)) if spread == "HSDP" else replicate(model, mesh=mesh()))
    assert_equal(torch.get_rng_state(), state)
    assert_same_on_all_ranks(values(model))
    assert not torch.equal(values(model)[0], start[0])
    assert sk.layers(local(model.up.weight)) == [cls]


@on_two_ranks
def test_seeding_from_the_value_still_rounds_without_bias():
    layer = sk.wrap(nn.Linear(4096, 1, device=DEVICE), Stochastic.encode, "weight")
    DDP(layer)
    value = torch.full_like(layer.weight.scale, 0.25).repeat(1, 4096)
    value[0, 0] = 126
    with torch.no_grad():
        layer.weight.copy_(value)
    assert abs(layer.weight.codes[0, 1:].float().mean() - 0.25) < 0.03


@on_two_ranks
def test_a_model_that_is_replicated_on_the_meta_device_rounds_alike():
    cls = sk.tensor(type("StochasticOnMeta", (Stochastic,), {}))
    layer = distribute_module(linear(cls.encode, 8, 8, device="meta"), mesh())
    weight, value = local(layer.to_empty(device=DEVICE).weight), torch.randn(8, 8, device=DEVICE)
    torch.manual_seed(dist.get_rank())
    weight.copy_(value)
    assert_same_on_all_ranks([weight.codes])


@sk.tensor
class NoisyMasked(Masked):
    def reencode(self, dense):
        return NoisyMasked(dense + torch.rand_like(dense) / 1000, self.mask)


@on_two_ranks
def test_ranks_that_start_apart_are_not_taken_to_draw_apart():
    torch.manual_seed(dist.get_rank())
    model = sk.wrap(Net().to(DEVICE), lambda t: NoisyMasked(t, t > 0), "*.weight")
    assert_same_on_all_ranks(values(train(DDP(model))))


@sk.tensor
class OwnGenerator(Int8):
    generator = torch.Generator()

    @classmethod
    def encode(cls, dense):
        noise = torch.rand(dense.shape, generator=cls.generator)
        return rounded_with(cls, noise.to(dense.device), dense)


SPREADS = {
    "DDP": DDP,
    "DDP, no init_sync": lambda model: DDP(model, init_sync=False),
    "replicate": lambda model: replicate(model, mesh=mesh()),
    "distribute_module": lambda model: distribute_module(model, mesh()),
}


@pytest.mark.parametrize("fn", [OwnNoise.encode, OwnGenerator.encode], ids=["random", "generator"])
@pytest.mark.parametrize("spread", SPREADS)
@on_two_ranks
def test_noise_from_another_source_is_refused(spread, fn):
    OwnGenerator.generator.manual_seed(dist.get_rank())
    model = sk.wrap(Net(width=256).to(DEVICE), fn, "up.weight")
    with pytest.raises(sk.SubclassError, match="copies would drift apart"):
        SPREADS[spread](model)
