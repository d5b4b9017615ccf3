"""Flat models, indirect parameters and their optimizers on the device under test."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.device import DEVICE, OTHER_DEVICE, host_syncs
from tests.flat.models import Branching, adamw, assert_linked, batch, each_leaf, mlp, train, values


def loss_of(model, seed=0):
    return model(batch(seed).to(next(model.parameters()).device)).square().mean()


def assert_same(model, plain):
    torch.testing.assert_close(values(model), values(plain), check_device=False)


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_leaf
@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        reloaded,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.cpu().to(DEVICE),
        lambda model: model.to(OTHER_DEVICE or "cpu"),
    ],
    ids=["deepcopy", "torch.save", "pickle", "there and back", "elsewhere"],
)
def test_a_copied_or_moved_model_trains_like_the_plain_one(leaf, change):
    plain = mlp()
    model = change(sk.FlattenParamsWrapper(copy.deepcopy(plain).to(DEVICE), leaf=leaf))
    assert_linked(model)
    train(plain, adamw(plain.parameters()), loss=loss_of)
    train(model, adamw(model.flat_parameters()), loss=loss_of)
    torch.testing.assert_close(reloaded(model.state_dict()), plain.state_dict(), check_device=False)
    assert_same(model.unflatten(), plain)


@each_leaf
def test_state_dict_entries_are_the_members(leaf):
    model = sk.FlattenParamsWrapper(mlp().to(DEVICE), leaf=leaf)
    for entry in model.state_dict().values():
        entry.fill_(2)
    assert all((value == 2).all() for value in values(model).values())


@each_leaf
def test_new_memory_is_noticed_even_if_its_pointer_is_the_members(leaf):
    model = sk.FlattenParamsWrapper(nn.Linear(1024, 8).to(DEVICE), leaf=leaf)
    # With handles, the buffer's pointer plus the offset of the bias is a later allocation's.
    new = [torch.full((8,), 3.0, device=DEVICE) for _ in range(100)]
    model.bias.data = next((t for t in new if t.data_ptr() == model.bias.data_ptr()), new[0])
    assert model.flat_param0[-8:].tolist() == [3] * 8


def indirect(count):
    source = nn.Parameter(torch.ones(count, 4, device=DEVICE))
    return source, [
        sk.IndirectParameter(
            lambda i=i: source[i], lambda i=i: None if source.grad is None else source.grad[i]
        )
        for i in range(count)
    ]


def test_a_cleared_gradient_comes_back_through_the_source():
    source, params = indirect(2)
    for _ in range(2):
        source.sum().backward()
        assert [p.grad.tolist() for p in params] == [[1] * 4] * 2
        for param in params:
            param.grad = None
        assert [p.grad for p in params] == [None, None]


def test_block_diagonal_products_follow_autocast():
    x, blocks = torch.ones(2, 4, device=DEVICE), torch.ones(2, 2, 2, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert sk.block_diag_addmm(None, x, blocks).dtype == torch.bfloat16


@pytest.mark.parametrize("off_block", [0.0, 0.5])
def test_a_trained_product_of_two_block_diagonals(off_block):
    blocks = batch(0, (2, 3, 3)).to(DEVICE)
    w = nn.Parameter(sk.BlockDiagonal(blocks, blocks.new_tensor(off_block)))
    dense = sk.materialize(w).detach().requires_grad_()
    losses = [sk.materialize(m @ m).diagonal().square().sum() for m in (w, dense)]
    torch.autograd.backward(losses)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(w.grad.blocks, sk.BlockDiagonal.from_dense(dense.grad, 2).blocks)


@sk.parameter
class Marked(nn.Parameter):
    pass


@sk.tensor
class Clear:
    elem: torch.Tensor


@sk.tensor
class Doubled:
    half_value: torch.Tensor

    def materialize(self):
        return self.half_value * 2

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2)


@sk.observer
def watch(op, args, kwargs, out):
    pass


def block_diagonal(model):
    model.extra.weight = nn.Parameter(sk.BlockDiagonal(torch.rand(3, 1, 1, device=DEVICE)))
    return model


def exposed(model):
    sk.expose(sk.wrap(model, Doubled.encode, "*.weight"))
    return model


STACKS = {
    "plain": lambda model: model,
    "annotated": lambda model: sk.annotate(model, Marked),
    "transparent": lambda model: sk.wrap(model, Clear),
    "encoded": lambda model: sk.wrap(model, Doubled.encode, "*.weight"),
    "exposed": exposed,
    "block-diagonal": block_diagonal,
}


def assert_no_wait(step):
    step()
    step()
    with host_syncs() as seen:
        step()
    assert not seen


def stepper(loss, params):
    optimizer = torch.optim.AdamW(params := list(params))

    def step():
        optimizer.zero_grad()
        loss().backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("how", ["plain", "members", "flat", "ModuleOptimizer", "mode"])
def test_a_steady_step_does_not_wait(stack, how):
    model, x = STACKS[stack](Branching().to(DEVICE)), batch(0).to(DEVICE)
    if how in ("members", "flat"):
        model = sk.FlattenParamsWrapper(model, leaf=how)

    def loss():
        return model(x, use_extra=True).square().mean()

    if how == "ModuleOptimizer":
        optimizer = sk.ModuleOptimizer(model, torch.optim.AdamW, clip_value=1.0)
        assert_no_wait(lambda: optimizer.backward(loss()))
        return
    step = stepper(loss, getattr(model, "flat_parameters", model.parameters)())
    if how == "mode":
        with watch():
            assert_no_wait(step)
    else:
        assert_no_wait(step)


@each_leaf
def test_unused_members_cause_no_wait(leaf):
    model = sk.FlattenParamsWrapper(Branching().to(DEVICE), leaf=leaf, unused="zero")
    x, flat = batch(0).to(DEVICE), model.flat_param0
    assert_no_wait(stepper(lambda: model(x).sum(), [flat]))
    assert model.extra.bias.grad is None
    if leaf == "flat":
        assert_no_wait(stepper(lambda: model(x).sum() + flat.square().sum(), [flat]))


def test_unused_indirect_parameters_cause_no_wait():
    _, params = indirect(3)
    assert_no_wait(stepper(lambda: params[0].sum(), params))


@pytest.mark.parametrize("use", ["w * 2", "w @ w", "w * scale"])
def test_block_diagonal_arithmetic_causes_no_wait(use):
    w = nn.Parameter(sk.BlockDiagonal(torch.rand(2, 2, 2, device=DEVICE)))
    scale, x = nn.Parameter(torch.ones((), device=DEVICE)), torch.ones(4, device=DEVICE)
    uses = {"w * 2": lambda: w * 2, "w @ w": lambda: w @ w, "w * scale": lambda: w * scale}
    assert_no_wait(stepper(lambda: (x @ uses[use]()).sum(), [w, scale]))


def test_a_living_scaler_makes_a_module_optimizer_wait_only_once():
    model, x = mlp().to(DEVICE), batch(0).to(DEVICE)
    scaler, weight = torch.amp.GradScaler(DEVICE.type), torch.full((), 0.5, device=DEVICE)
    optimizer = sk.ModuleOptimizer(model, torch.optim.AdamW)
    with pytest.raises(sk.SubclassError, match="GradScaler"):
        optimizer.backward(scaler.scale([model(x).sum()]))
    assert_no_wait(lambda: optimizer.backward(model(x).sum() * weight))
    with pytest.raises(sk.SubclassError, match="GradScaler"):
        optimizer.backward(scaler.scale(model(x).sum()))
