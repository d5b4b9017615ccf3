"""Work goes to the caller's stream. Only CUDA can show a race; the second device shows errors."""

import copy

import torch

import subclasskit as sk
from tests.device import DEVICE, host_syncs, needs_accelerator
from tests.devices.stacks import Training, assert_same_weights, every_stack, mlp
from tests.wrappers.kinds import main_kinds

pytestmark = needs_accelerator


def hold_up_the_stream():
    """About 50 ms, in which a kernel on any other stream would run too early."""
    if DEVICE.type == "cuda":
        torch.cuda._sleep(100_000_000)


@every_stack
def test_training_on_a_side_stream(stack):
    model, batches = mlp(), torch.randn(3, 4, 8, device=DEVICE)
    plain, ours = Training("plain", copy.deepcopy(model), DEVICE), Training(stack, model, DEVICE)
    main, side = torch.accelerator.current_stream(), torch.Stream(DEVICE)
    late = torch.full_like(batches, torch.nan)
    side.wait_stream(main)
    with side:
        for x, batch in zip(late, batches, strict=True):
            hold_up_the_stream()
            ours.step(x.copy_(batch))
    main.wait_stream(side)
    for batch in batches:
        plain.step(batch)
    assert_same_weights(ours, plain)


@main_kinds
def test_a_prefetched_wrapper_outlives_its_use_on_another_stream(make):
    dense = torch.randn(64, 64)
    pinned = make(dense.clone()).pin_memory()
    assert pinned.is_pinned()
    main, side = torch.accelerator.current_stream(), torch.Stream(DEVICE)
    with side, host_syncs() as waits:
        weight = pinned.to(DEVICE, non_blocking=True)
    assert not waits
    assert type(weight) is type(pinned)
    main.wait_stream(side)
    weight.record_stream(main)
    hold_up_the_stream()
    doubled = weight * 2
    del weight
    # If `record_stream` missed a field, these take its memory before the product has read it.
    with side:
        litter = [torch.full((64, 64), torch.nan, device=DEVICE) for _ in range(4)]
    torch.accelerator.synchronize()
    del litter
    assert torch.equal(sk.materialize(doubled).cpu(), dense * 2)
