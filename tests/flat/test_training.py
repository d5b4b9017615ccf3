"""An optimizer on either view of a flattened model reaches the plain model's numbers."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import _foreach_supported_types
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.flat.models import (
    LEAVES,
    Branching,
    NoDecay,
    adamw,
    assert_same,
    assert_trains_alike,
    batch,
    each_leaf,
    each_optimizer,
    grads,
    loss_of,
    mlp,
    pair,
    tied,
    train,
    values,
)


@each_leaf
@each_optimizer
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("build", [mlp, tied])
def test_adamw(leaf, over, options, build):
    plain, wrapper = pair(build(), leaf)
    assert_trains_alike(wrapper, plain, over, make=lambda params: adamw(params, **options))


@each_leaf
def test_sgd_is_bit_identical(leaf):
    plain, wrapper = pair(mlp(), leaf)
    train(plain, torch.optim.SGD(plain.parameters(), lr=0.125))
    train(wrapper, torch.optim.SGD(wrapper.flat_parameters(), lr=0.125))
    torch.testing.assert_close(values(wrapper), values(plain), rtol=0, atol=0)


def act(action, model, flats, optimizer, seed):
    members = list(model.parameters())
    match action:
        case "backward":
            loss_of(model, seed).backward()
        case "step":
            optimizer.step()
        case "optimizer.zero_grad" | "optimizer.zero_":
            optimizer.zero_grad(set_to_none=action.endswith("grad"))
        case "model.zero_grad" | "model.zero_":
            model.zero_grad(set_to_none=action.endswith("grad"))
        case "clip buffers" | "clip members":
            nn.utils.clip_grad_norm_(flats if action == "clip buffers" else members, 0.1)
        case "assign buffers" | "assign members":
            for param in flats if action == "assign buffers" else members:
                param.grad = None if param.grad is None else param.grad * 2
        case "rebind buffers" | "rebind one":
            for param in flats if action == "rebind buffers" else members[1:2]:
                if param.grad is not None:
                    param.grad.data = param.grad.data * 3
        case "rebind values":
            members[0].data = members[0].data * 0.9
        case "no-op cast":
            model.double()


ACTIONS = ["backward", "step"] * 3 + [
    *("optimizer.zero_grad", "optimizer.zero_", "model.zero_grad", "model.zero_"),
    *("clip buffers", "clip members", "assign buffers", "assign members"),
    *("rebind one", "rebind values", "no-op cast"),
]


@given(
    st.lists(st.sampled_from(ACTIONS), min_size=8, max_size=20),
    st.sampled_from(LEAVES),
    st.booleans(),
)
def test_any_order_of_calls(actions, leaf, steps_buffers):
    torch.manual_seed(0)
    plain, wrapper = pair(mlp().double(), leaf)
    runs = [(plain, list(plain.parameters())), (wrapper, list(wrapper.flat_parameters()))]
    for model, flats in runs:
        stepped = flats if steps_buffers else model.parameters()
        optimizer = torch.optim.SGD(stepped, lr=0.1, momentum=0.9, weight_decay=0.1)
        for seed, action in enumerate([*actions, "backward", "step"]):
            act(action, model, flats, optimizer, seed)
    torch.testing.assert_close(grads(wrapper), grads(plain))
    assert_same(wrapper, plain)


@each_leaf
def test_clipping_in_two_calls_sees_a_change_between_them(leaf):
    plain, wrapper = pair(mlp(), leaf)
    for model, flats in (plain, list(plain.parameters())), (wrapper, [wrapper.flat_param0]):
        loss_of(model).backward()
        norm = nn.utils.get_total_norm([p.grad for p in flats])
        model[0].bias.grad = torch.ones(7)
        nn.utils.clip_grads_with_norm_(flats, 0.1, norm)
    torch.testing.assert_close(grads(wrapper), grads(plain))


@each_leaf
@pytest.mark.parametrize("name", ["Adadelta", "Adagrad", "Adamax", "NAdam", "RMSprop", "Rprop"])
def test_other_elementwise_optimizers(leaf, name):
    plain, wrapper = pair(mlp().double(), leaf)
    assert_trains_alike(wrapper, plain, make=getattr(torch.optim, name))


@each_leaf
def test_an_update_by_hand_follows_an_unlinked_member(leaf):
    plain, wrapper = pair(mlp(), leaf)
    for model, flats in (plain, list(plain.parameters())), (wrapper, [wrapper.flat_param0]):
        for step in range(3):
            model.zero_grad(set_to_none=False)
            model[0].bias.data = model[0].bias.data / 2
            loss_of(model, step).backward()
            for flat in flats:
                flat.data.sub_(flat.grad, alpha=0.1)
    assert_same(wrapper, plain)


@each_leaf
def test_the_members_hold_the_clipped_gradients_step_after_step(leaf):
    plain, wrapper = pair(mlp(), leaf)
    runs = [(plain, list(plain.parameters())), (wrapper, list(wrapper.flat_parameters()))]
    optimizers = [adamw(params, fused=True) for _, params in runs]
    for step in range(4):
        for (model, params), optimizer in zip(runs, optimizers, strict=True):
            (optimizer if step % 2 else model).zero_grad()
            for part in range(2):
                loss_of(model, 2 * step + part).backward()
            assert nn.utils.clip_grad_norm_(params, 0.1) > 0.1
            optimizer.step()
        torch.testing.assert_close(grads(wrapper), grads(plain))
    assert_same(wrapper, plain)


@each_leaf
def test_rebinding_the_flat_gradient_reaches_the_members(leaf):
    plain, wrapper = pair(mlp(), leaf)
    for model, flats in (plain, list(plain.parameters())), (wrapper, [wrapper.flat_param0]):
        optimizer = torch.optim.SGD(flats, lr=0.1)
        for action in ("backward", "rebind buffers", "backward", "step", "rebind buffers", "step"):
            act(action, model, flats, optimizer, 0)
    assert_same(wrapper, plain)


@each_leaf
@pytest.mark.parametrize("hold", [lambda g: g, torch.Tensor.detach], ids=["itself", "alias"])
@pytest.mark.parametrize("whose", ["member", "buffer"])
def test_a_gradient_kept_from_an_earlier_step_does_not_change(leaf, hold, whose):
    _, wrapper = pair(mlp(), leaf)
    optimizer = adamw(wrapper.flat_parameters())
    train(wrapper, optimizer, 1)
    kept = hold((wrapper.flat_param0 if whose == "buffer" else wrapper.module[0].weight).grad)
    expected = kept.clone()
    train(wrapper, optimizer)
    assert torch.equal(kept, expected)


@each_leaf
def test_gradient_memory_is_reused_when_nobody_holds_it(leaf):
    _, wrapper = pair(mlp(), leaf)
    optimizer, pointers = adamw(wrapper.flat_parameters()), set()
    for _ in range(4):
        train(wrapper, optimizer, 1)
        pointers.add(wrapper.flat_param0.grad.data_ptr())
    assert len(pointers) == 1


@each_leaf
def test_an_overflow_leaves_nothing_behind_in_the_gaps(leaf):
    _, wrapper = pair(mlp(), leaf)
    (loss_of(wrapper) * torch.inf).backward()
    nn.utils.clip_grad_norm_(wrapper.flat_param0, 1.0)
    torch.optim.SGD(wrapper.flat_parameters()).step()
    wrapper.load_state_dict(mlp().state_dict())
    wrapper.zero_grad()
    loss_of(wrapper).backward()
    assert wrapper.flat_param0.grad.isfinite().all()


@each_leaf
def test_a_member_without_a_gradient_is_named_at_the_step(leaf):
    plain, wrapper = pair(Branching(), leaf)
    optimizer = adamw(wrapper.flat_parameters())
    loss_of(wrapper).backward()
    with pytest.raises(sk.SubclassError, match=r"extra\.weight, extra\.bias got no gradient"):
        optimizer.step()
    assert_same(wrapper, plain)
    assert wrapper.extra.weight.grad is None
    optimizer.zero_grad()
    assert wrapper.trunk.weight.grad is None
    with pytest.raises(sk.SubclassError, match=r"extra\.weight"):
        optimizer.step(lambda: loss_of(wrapper).backward())


@each_leaf
@pytest.mark.parametrize("unused", ["raise", "zero"])
def test_a_buffer_with_no_gradient_at_all_is_skipped(leaf, unused):
    model = Branching()
    buckets = [model.trunk.parameters(), model.extra.parameters()]
    plain, wrapper = pair(model, leaf, param_buckets=buckets, unused=unused)
    assert_trains_alike(wrapper, plain, loss=lambda m, i: m(batch(i), i == 1).sum())


@each_leaf
def test_a_member_that_falls_out_of_use_later_is_named(leaf):
    _, wrapper = pair(Branching(), leaf)
    optimizer = adamw(wrapper.flat_parameters())
    train(wrapper, optimizer, loss=lambda m, i: m(batch(i), True).sum())
    with pytest.raises(sk.SubclassError, match=r"extra\.weight, extra\.bias got no gradient"):
        train(wrapper, optimizer, 1)


@each_leaf
def test_buffers_and_members_leave_foreach_on(leaf):
    _, wrapper = pair(sk.annotate(mlp(), NoDecay, "*.bias"), leaf)
    classes = {type(p) for p in (*wrapper.parameters(), *wrapper.flat_parameters())}
    assert classes <= set(_foreach_supported_types)


@each_leaf
def test_an_optimizer_on_members_skips_unused_ones(leaf):
    plain, wrapper = pair(Branching(), leaf)
    assert_trains_alike(wrapper, plain, "parameters", lambda m, i: m(batch(i), i == 1).sum())


@each_leaf
def test_unused_zero_is_a_zero_gradient(leaf):
    plain, wrapper = pair(Branching(), leaf, unused="zero")

    def loss(model, step):
        out = model(batch(step), step == 0).square().sum()
        return out + 0 * sum(p.sum() for p in model.parameters()) if model is plain else out

    assert_trains_alike(wrapper, plain, loss=loss)


@each_leaf
def test_clearing_one_member_then_accumulating(leaf):
    plain, wrapper = pair(mlp(), leaf)
    for model in plain, wrapper:
        loss_of(model).backward()
        assert model is plain or wrapper.flat_param0.grad is not None
        model.get_parameter("0.bias").grad = None
        loss_of(model, 1).backward()
    torch.testing.assert_close(grads(wrapper), grads(plain))


@each_leaf
def test_lbfgs(leaf):
    plain, wrapper = pair(mlp().double(), leaf)
    for model, params in (plain, plain.parameters()), (wrapper, wrapper.flat_parameters()):
        optimizer = torch.optim.LBFGS(params, max_iter=4)

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        optimizer.step(closure=closure)
    assert_same(wrapper, plain)


@each_leaf
def test_an_update_written_by_hand(leaf):
    plain, wrapper = pair(mlp(), leaf)
    train(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    for step in range(3):
        wrapper.zero_grad()
        loss_of(wrapper, step).backward()
        with torch.no_grad():
            wrapper.flat_param0 -= 0.1 * wrapper.flat_param0.grad
    assert_same(wrapper, plain)


@each_leaf
def test_backward_notices_a_step_since_forward(leaf):
    _, wrapper = pair(mlp(), leaf)
    optimizer = adamw(wrapper.flat_parameters(), fused=True)
    loss = loss_of(wrapper)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_leaf
def test_a_step_that_raised_leaves_no_stale_gradient(leaf):
    class Failing(torch.optim.SGD):
        def step(self):
            raise KeyboardInterrupt

    plain, wrapper = pair(mlp(), leaf)
    flat = wrapper.flat_param0
    loss_of(wrapper).backward()
    with pytest.raises(KeyboardInterrupt):
        Failing([flat]).step()
    wrapper.zero_grad()
    loss_of(wrapper, 1).backward()
    loss_of(plain, 1).backward()
    expected = nn.utils.get_total_norm([p.grad for p in plain.parameters()])
    torch.testing.assert_close(flat.grad.norm(), expected)


@each_leaf
def test_optimizers_that_cannot_be_right_are_refused(leaf):
    plain, wrapper = pair(mlp(), leaf)
    loss_of(wrapper).backward()
    with pytest.raises(sk.SubclassError, match="Adafactor looks at the shape"):
        torch.optim.Adafactor(wrapper.flat_parameters()).step()
    with pytest.raises(ValueError, match="2D"):
        torch.optim.Muon(wrapper.flat_parameters())
    with pytest.raises(sk.SubclassError, match=r"step 0\.weight twice"):
        adamw([wrapper.flat_param0, wrapper.module[0].weight]).step()
    assert_trains_alike(wrapper, plain, "parameters", make=torch.optim.Adafactor)


@each_leaf
def test_hooks_and_earlier_optimizers_stay_valid(leaf):
    plain = mlp()
    model, seen = copy.deepcopy(plain), []
    optimizer = adamw(model.parameters())
    for each in plain, model:
        each[0].weight.register_hook(lambda grad: grad.clamp(min=0))
    model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    wrapper = sk.FlattenParamsWrapper(model, leaf=leaf)
    for each in plain, model:
        each[3].weight.register_hook(lambda grad: grad + 1)
    model[3].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    reference = adamw(plain.parameters())
    for flattened in wrapper, wrapper.float(), None:
        train(plain, reference, 1)
        train(flattened or wrapper.unflatten(), optimizer, 1)
        assert_same(model, plain)
    assert len(seen) == 6
    expected = {(3,): plain[3].bias.grad, (7,): plain[0].bias.grad}
    torch.testing.assert_close({tuple(grad.shape): grad for grad in seen[-2:]}, expected)


@each_leaf
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(leaf, reentrant):
    def loss(model, step):
        layers = list(model.children())
        x = layers[0](batch(step))
        for layer in layers[1:]:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x.square().mean()

    plain, wrapper = pair(mlp(), leaf)
    assert_trains_alike(wrapper, plain, loss=loss)


@each_leaf
@each_optimizer
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_and_autocast(leaf, over, fused):
    plain, wrapper = pair(mlp(), leaf)
    for model, params in (plain, plain.parameters()), (wrapper, getattr(wrapper, over)()):
        optimizer, scaler = adamw(params, fused=fused), torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad()
            with torch.autocast(torch.get_default_device().type, torch.bfloat16):
                loss = loss_of(model, step).float() * (torch.inf if step == 1 else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**15
    assert_same(wrapper, plain)


@each_leaf
@each_optimizer
def test_lstm(leaf, over):
    plain, wrapper = pair(nn.LSTM(5, 4, num_layers=2), leaf)
    assert_trains_alike(wrapper, plain, over, lambda m, i: m(batch(i))[0].square().sum())
    plain.double(), wrapper.double()
    assert_trains_alike(wrapper, plain, over, lambda m, i: m(batch(i).double())[0].sum())


@each_leaf
@each_optimizer
@pytest.mark.parametrize("chosen", [False, True])
def test_sparse_embedding_gradients(leaf, over, chosen):
    model = nn.Sequential(nn.Embedding(9, 5, sparse=True), nn.Linear(5, 2))
    plain, wrapper = pair(model, leaf, param_buckets=[model.parameters()] if chosen else None)

    def loss(model, step):
        return model(torch.tensor([step, 4, 4])).square().sum()

    assert_trains_alike(wrapper, plain, over, loss, lambda ps: torch.optim.SGD(ps, lr=0.1))


@each_leaf
def test_sparse_adam_gets_sparse_gradients_by_default(leaf):
    plain, wrapper = pair(nn.Embedding(9, 5, sparse=True), leaf)

    def loss(model, step):
        return model(torch.tensor([step, 4])).square().sum()

    assert_trains_alike(wrapper, plain, loss=loss, make=torch.optim.SparseAdam)


@each_leaf
@each_optimizer
def test_channels_last_under_fused_adamw(leaf, over):
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    plain, wrapper = pair(model, leaf)
    assert wrapper.weight.stride() == plain.weight.stride()

    def loss(model, step):
        return model(batch(step, (2, 3, 5, 5))).square().mean()

    assert_trains_alike(wrapper, plain, over, loss, lambda params: adamw(params, fused=True))


@each_leaf
def test_complex_and_scalar_members(leaf):
    model = nn.ParameterList([torch.randn(3, 2, dtype=torch.cfloat), torch.tensor(2.0 + 1j)])
    plain, wrapper = pair(model, leaf)

    def loss(model, step):
        matrix, scale = model.parameters()
        return (matrix.conj() * scale - step).abs().sum()

    assert_trains_alike(wrapper, plain, loss=loss, make=lambda ps: torch.optim.SGD(ps, lr=0.1))


@each_leaf
@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph(leaf):
    plain, wrapper = pair(mlp(), leaf)
    for model, flats in (plain, list(plain.parameters())), (wrapper, [wrapper.flat_param0]):
        loss_of(model).backward(create_graph=True)
        penalty = sum(p.grad.square().sum() for p in flats)
        penalty = penalty + model.get_parameter("0.weight").grad.sum()
        model.zero_grad()
        penalty.backward()
    torch.testing.assert_close(grads(wrapper), grads(plain))


def test_a_loss_on_the_buffer_is_refused_when_members_are_the_leaves():
    _, wrapper = pair(mlp())
    with pytest.raises(sk.SubclassError, match='leaf="flat"'):
        wrapper.flat_param0.square().sum().backward()


@each_leaf
@each_optimizer
def test_compile(leaf, over):
    torch.compiler.reset()
    plain, wrapper = pair(tied(), leaf)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(wrapper, backend=backend, fullgraph=True)
    train(plain, adamw(plain.parameters()))
    train(compiled, adamw(getattr(wrapper, over)()))
    assert_same(wrapper, plain)
    assert len(graphs) == 1


@each_leaf
def test_a_compiled_optimizer_step(leaf):
    torch.compiler.reset()
    plain, wrapper = pair(mlp(), leaf)
    train(plain, adamw(plain.parameters()))
    optimizer = adamw(wrapper.flat_parameters())
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for seed in range(3):
        wrapper.zero_grad()
        loss_of(wrapper, seed).backward()
        step()
    assert_same(wrapper, plain)


@each_leaf
def test_other_optimizers_still_compile_whole(leaf):
    torch.compiler.reset()
    pair(mlp(), leaf)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_of(model).backward()
    expected = model[0].weight.detach() - 0.1 * model[0].weight.grad
    explanation = torch._dynamo.explain(lambda: optimizer.step())()
    assert explanation.graph_count == 1
    torch.testing.assert_close(model[0].weight.detach(), expected)


@each_leaf
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(leaf):
    plain, wrapper = pair(mlp(), leaf)
    plain.cuda(), wrapper.cuda()
    assert_trains_alike(wrapper, plain, loss=lambda m, i: m(batch(i).cuda()).square().mean())
    torch.testing.assert_close(wrapper.state_dict(), plain.state_dict())
