import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.samples import Flipped, Int8, Tagged
from tests.training.models import (
    WIRINGS,
    Net,
    adam,
    assert_same_weights,
    chain,
    checkpointed,
    checkpointed_with_unused_output,
    detached,
    fused_adam,
    reused,
    sgd,
    unused_branch,
)


def loss_of(model, seed=0):
    torch.manual_seed(seed)
    return model(torch.randn(3, 4)).square().mean()


def ordinary_step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def train_both(model, twin, factory, steps=3):
    ours, theirs = sk.ModuleOptimizer(model, factory), factory(list(twin.parameters()))
    for step in range(steps):
        inputs = torch.randn(3, 4).expand(2, 3, 4).clone().requires_grad_()
        torch.manual_seed(step)
        ours.backward(model(inputs[0]).square().mean())
        torch.manual_seed(step)
        ordinary_step(theirs, twin(inputs[1]).square().mean())
        assert torch.equal(*inputs.grad)
        assert_same_weights(model, twin)
    assert all(param.grad is None for param in model.parameters())


def pair(wiring=chain):
    model = Net(wiring)
    return model, copy.deepcopy(model)


def most_gradients_alive(model, optimizer):
    counts = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: counts.append(sum(p.grad is not None for p in model.parameters()))
        )
    optimizer.backward(loss_of(model))
    return max(counts)


# ------------------------------------------------------------------------------ same weights


@pytest.mark.parametrize("factory", [sgd, adam, fused_adam])
@pytest.mark.parametrize("wiring", WIRINGS)
def test_weights_are_those_of_backward_then_step(wiring, factory):
    train_both(*pair(wiring), factory)


@given(
    st.lists(
        st.tuples(
            st.sampled_from("abcd"),
            st.integers(0, 9),
            st.sampled_from(["call", "checkpoint", "reentrant", "detached", "data"]),
        ),
        min_size=1,
        max_size=7,
    ),
    st.sets(st.sampled_from("abcd"), max_size=3),
    st.booleans(),
)
def test_any_graph_gives_the_same_weights(program, frozen, tied):
    def wiring(m, x):
        values = [x]
        for name, source, how in program:
            layer, h = getattr(m, name), values[-1 - source % min(len(values), 3)]
            if how in ("detached", "data"):
                h = h @ (layer.weight.data if how == "data" else layer.weight.detach())
            elif how == "call":
                h = layer(h)
            else:
                h = checkpoint(layer, h, use_reentrant=how == "reentrant")
            values.append(h.tanh())
        return values[-1] + values[len(values) // 2]

    model = Net(wiring)
    if tied:
        model.d.weight = model.a.weight
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    train_both(model, copy.deepcopy(model), fused_adam, steps=2)


def test_a_transformer_with_a_tied_head():
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(5, 4)
            self.body = nn.TransformerEncoderLayer(4, 2, 8)
            self.recurrent = nn.LSTM(4, 4)
            self.head = nn.Linear(4, 5, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, x):
            return self.head(self.recurrent(self.body(x + self.embed(torch.arange(3))))[0])

    model = Language()
    train_both(model, copy.deepcopy(model), adam)


@sk.parameter
class Marked(nn.Parameter):
    mark: int = 0


def block_diagonal(dense):
    return sk.BlockDiagonal(torch.stack([dense[:2, :2], dense[2:, 2:]]))


@sk.tensor
class Ruled(Int8):
    pass


@Ruled.implements(F.linear)
def _(input, weight, bias=None):
    if not isinstance(weight, Ruled):
        return NotImplemented
    out = F.linear(input, weight.codes.to(input.dtype)) * weight.scale.squeeze(-1)
    return out if bias is None else out + bias


@pytest.mark.parametrize(
    "wrapper", [Tagged, block_diagonal, Ruled.encode, lambda t: Tagged(Flipped.encode(t))]
)
@pytest.mark.parametrize(
    "wiring", [reused, checkpointed, checkpointed_with_unused_output, detached]
)
def test_wrapped_and_annotated_weights(wrapper, wiring):
    model = sk.annotate(sk.wrap(Net(wiring), wrapper, "*.weight"), Marked, mark=1)
    model.d.weight = model.a.weight
    kind = type(model.b.weight)
    train_both(model, copy.deepcopy(model), adam, steps=2)
    assert type(model.b.weight) is kind and model.b.weight.mark == 1


def test_exposed_fields():
    models = [sk.expose(sk.wrap(m, Int8.encode, "*.weight")) for m in pair(reused)]
    train_both(*models, adam)


def test_wrapped_weights_are_updated_early_even_after_a_cast():
    model = sk.wrap(Net(chain), Int8.encode, "*.weight")
    optimizer = sk.ModuleOptimizer(model, sgd)
    optimizer.backward(loss_of(model))
    model.to("cpu")
    assert most_gradients_alive(model, optimizer) == 2


def test_parameters_on_the_same_memory():
    model, twin = pair()
    for m in (model, twin):
        m.c.weight.data = m.a.weight.data
    train_both(model, twin, sgd)


def test_parameters_cut_from_one_tensor():
    model, twin = pair()
    for m in (model, twin):
        m.a.weight, m.b.weight = map(nn.Parameter, torch.stack([m.a.weight, m.b.weight]).detach())
    train_both(model, twin, sgd)


def test_lazy_modules_used_and_unused():
    model = Net(lambda m, x: m.b(m.a(x)))
    model.a, model.c = nn.LazyLinear(4), nn.LazyLinear(4)
    optimizer = sk.ModuleOptimizer(model, sgd)
    assert not optimizer.state
    optimizer.backward(loss_of(model))
    assert model.a.weight in optimizer.state and len(optimizer.state) == 4


def test_a_node_that_outlives_its_backward():
    class Passes(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, grad: grad)

    def wiring(m, x):
        return m.a(x) + m.kept

    model, twin = pair(wiring)
    for m in (model, twin):
        m.kept = Passes.apply(torch.ones(4, requires_grad=True))
    train_both(model, twin, sgd)


def test_sparse_gradients():
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 1))
    twin = copy.deepcopy(model)
    ours = sk.ModuleOptimizer(model, adam, {"0": torch.optim.SparseAdam})
    theirs = [torch.optim.SparseAdam(twin[0].parameters()), adam(twin[1].parameters())]
    ours.backward(model(torch.tensor([1, 3])).sum())
    twin(torch.tensor([1, 3])).sum().backward()
    for optimizer in theirs:
        optimizer.step()
    assert_same_weights(model, twin)


def test_compiled_models_and_compiled_blocks_in_checkpoints():
    block = torch.compile(lambda layer, h: layer(h).tanh(), backend="aot_eager", fullgraph=True)

    def wiring(m, x):
        h = checkpoint(block, m.b, block(m.a, x), use_reentrant=False)
        return block(m.d, block(m.c, h))

    train_both(*pair(wiring), sgd, steps=2)


def test_several_losses_and_one_that_is_not_scalar():
    model, twin = pair(lambda m, x: (m.b(m.a(x)), m.c(m.a(x)).sum(), m.d(x)))
    x, seed = torch.randn(2, 3, 4)
    sk.ModuleOptimizer(model, sgd).backward(model(x)[:2], [seed, None])
    torch.autograd.backward(twin(x)[:2], [seed, None])
    sgd(twin.parameters()).step()
    assert_same_weights(model, twin)


def test_a_gradient_for_a_loss_that_is_not_scalar():
    model, twin = pair()
    x, seed = torch.randn(2, 3, 4)
    sk.ModuleOptimizer(model, sgd).backward(model(x), seed)
    twin(x).backward(seed)
    sgd(twin.parameters()).step()
    assert_same_weights(model, twin)


@pytest.mark.parametrize("wiring", [chain, checkpointed])
def test_gradients_are_freed_as_backward_goes(wiring):
    model = Net(wiring)
    one_module, one_reused = 2, 2 * (wiring is not chain)
    assert most_gradients_alive(model, sk.ModuleOptimizer(model, sgd)) <= one_module + one_reused


def test_plain_backward_only_accumulates():
    model, twin = pair(unused_branch)
    ours, theirs = sk.ModuleOptimizer(model, adam), adam(twin.parameters())
    for m in (model, twin):
        chain(m, torch.ones(3, 4)).sum().backward()  # reaches b and d, which the next does not
    assert_same_weights(model, twin)
    ours.backward(loss_of(model))
    ordinary_step(theirs, loss_of(twin))
    assert_same_weights(model, twin)


def test_a_loss_through_two_models_steps_only_its_own():
    generator, critic = Net(chain), Net(chain)
    before = copy.deepcopy(critic)
    optimizers = [sk.ModuleOptimizer(m, sgd) for m in (generator, critic)]
    optimizers[0].backward(critic(generator(torch.randn(3, 4))).sum())
    assert_same_weights(critic, before)
    assert critic.a.weight.grad is not None


@pytest.mark.parametrize("during_backward", [True, False])
def test_clipping_by_value(during_backward):
    model, twin = pair()
    ours = sk.ModuleOptimizer(model, sgd, clip_value=0.01)
    ours.backward(loss_of(model)) if during_backward else ordinary_step(ours, loss_of(model))
    loss_of(twin).backward()
    assert twin.d.bias.grad.abs().max() > 0.01
    nn.utils.clip_grad_value_(twin.parameters(), 0.01)
    sgd(twin.parameters()).step()
    assert_same_weights(model, twin)


def test_plain_step_with_a_scaler_and_norm_clipping():
    model, twin = pair()
    for m, optimizer in [(model, sk.ModuleOptimizer(model, sgd)), (twin, sgd(twin.parameters()))]:
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(m)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(m.parameters(), 0.01)
        scaler.step(optimizer)
    assert_same_weights(model, twin)


def test_a_step_hook_sees_all_the_gradients_once():
    model, twin = pair()
    ours, theirs = sk.ModuleOptimizer(model, sgd), sgd(twin.parameters())
    norms = []
    for m, optimizer in [(model, ours), (twin, theirs)]:
        optimizer.register_step_pre_hook(
            lambda *_, m=m: norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.01))
        )
    ours.backward(loss_of(model))
    ordinary_step(theirs, loss_of(twin))
    assert len(norms) == 2
    assert_same_weights(model, twin)


# ------------------------------------------------------------------------- as a torch optimizer


def test_overrides_take_whole_subtrees_and_the_first_wins():
    model = nn.Sequential(Net(chain), Net(chain))
    twin = copy.deepcopy(model)
    ours = sk.ModuleOptimizer(model, sgd, {"1.[ab]": fused_adam, "1": adam})
    theirs = [
        sgd(twin[0].parameters()),
        fused_adam([*twin[1].a.parameters(), *twin[1].b.parameters()]),
        adam([*twin[1].c.parameters(), *twin[1].d.parameters()]),
    ]
    for step in range(2):
        ours.backward(loss_of(model, step))
        loss_of(twin, step).backward()
        for optimizer in theirs:
            optimizer.step()
        twin.zero_grad()
    assert_same_weights(model, twin)
    assert len(ours.state) == 16
    assert ours.state[model[1].d.bias]["step"] == 2


def two_groups(params):
    matrices, rest = ([p for p in params if p.dim() == dim] for dim in (2, 1))
    return adam([{"params": matrices}, {"params": rest, "lr": 0.01, "weight_decay": 0.0}])


def test_schedulers_reach_every_group_and_do_not_warn():
    model, twin = pair()
    ours, theirs = sk.ModuleOptimizer(model, two_groups), two_groups(list(twin.parameters()))
    schedules = [torch.optim.lr_scheduler.OneCycleLR(o, [0.1, 0.2], 9) for o in (ours, theirs)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(3):
            ours.backward(loss_of(model, step))
            ordinary_step(theirs, loss_of(twin, step))
            for schedule in schedules:
                schedule.step()
    assert_same_weights(model, twin)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_training_resumes(how):
    model = Net(reused)
    ours = sk.ModuleOptimizer(model, two_groups, {"b": sgd}, clip_value=0.05)
    ours.backward(loss_of(model))
    ours.param_groups[-1]["lr"] = 0.3
    if how == "state_dict":
        twin, file = copy.deepcopy(model), io.BytesIO()
        resumed = sk.ModuleOptimizer(twin, two_groups, {"b": sgd}, clip_value=0.05)
        torch.save(ours.state_dict(), file)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    elif how == "deepcopy":
        twin, resumed = copy.deepcopy((model, ours))
    else:
        twin, resumed = pickle.loads(pickle.dumps((model, ours)))
    for m, optimizer in [(model, ours), (twin, resumed)]:
        optimizer.param_groups[0]["lr"] = 0.2
        optimizer.backward(loss_of(m, 1))
    assert_same_weights(model, twin)


def test_a_state_that_does_not_fit_loads_nothing():
    model = Net(chain)
    ours = sk.ModuleOptimizer(model, sgd, {"d": adam})
    ours.backward(loss_of(model))
    with pytest.raises(sk.SubclassError, match=r"\[6, 2\].*\[8\]"):
        ours.load_state_dict(sgd(model.parameters()).state_dict())
    broken = copy.deepcopy(ours.state_dict())
    broken["param_groups"][0]["lr"] = 9.0
    del broken["state"][7]["step"]
    with pytest.raises(KeyError):
        ours.load_state_dict(broken)
    assert ours.param_groups[0]["lr"] == 0.1
    assert "step" in ours.state[model.d.bias]


def test_added_groups_and_unfrozen_layers_train():
    model, twin = pair()
    for m in (model, twin):
        m.a.requires_grad_(False)
    ours, theirs = sk.ModuleOptimizer(model, sgd), sgd(twin.parameters())
    scales = [nn.Parameter(torch.ones(())) for _ in range(2)]
    for m, optimizer, scale in zip((model, twin), (ours, theirs), scales, strict=True):
        m.a.requires_grad_()
        optimizer.add_param_group({"params": [scale], "lr": 0.5})
    ours.backward(loss_of(model) * scales[0])
    ordinary_step(theirs, loss_of(twin) * scales[1])
    assert_same_weights(model, twin)
    assert scales[0] == scales[1] != 1


def test_dropping_it_frees_the_model_without_the_collector():
    sgd(Net(chain).parameters())  # the first optimizer imports dynamo, which keeps its frames
    model = Net(chain)
    optimizer = sk.ModuleOptimizer(model, adam)
    gc.disable()
    try:
        optimizer.backward(loss_of(model))
        watched = [weakref.ref(item) for item in (model, model.a.weight, optimizer)]
        del model, optimizer
        assert [ref() for ref in watched] == [None] * 3
    finally:
        gc.enable()


# ---------------------------------------------------------------------------------- refusals


def test_norm_clipping_after_backward_raises_at_the_step():
    model = Net(chain)
    optimizer = sk.ModuleOptimizer(model, sgd)
    optimizer.backward(loss_of(model))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(sk.SubclassError, match="clip by norm"):
        optimizer.step()
    ordinary_step(optimizer, loss_of(model))


def test_a_scaled_loss_raises_before_any_update():
    model, twin = pair()
    optimizer, scaler = sk.ModuleOptimizer(model, sgd), torch.amp.GradScaler("cpu")
    with pytest.raises(sk.SubclassError, match="GradScaler"):
        optimizer.backward(scaler.scale(loss_of(model)) / 2)
    with pytest.raises(sk.SubclassError, match="GradScaler"):
        optimizer.backward(scaler.scale([loss_of(model), loss_of(model).double()]))
    assert_same_weights(model, twin)
    optimizer.backward(loss_of(model) * torch.tensor(1024.0))


def test_after_gc_freeze_a_model_may_scale_its_activations_by_a_power_of_two():
    gc.freeze()
    try:
        train_both(*pair(lambda m, x: m.b(m.a(x) * torch.tensor(128.0) / 128)), sgd)
    finally:
        gc.unfreeze()


def test_a_scaler_that_gc_freeze_hides_still_stops_a_scaled_loss():
    model, twin = pair()
    scaler = torch.amp.GradScaler("cpu")
    gc.freeze()
    try:
        for options in ({}, {"scaler": scaler}):
            optimizer = sk.ModuleOptimizer(model, sgd, **options)
            with pytest.raises(sk.SubclassError, match="scaler=scaler"):
                optimizer.backward(scaler.scale(loss_of(model)))
        assert_same_weights(model, twin)
        sk.ModuleOptimizer(model, sgd).backward(loss_of(model) * torch.tensor(0.5) * 1024.0)
    finally:
        gc.unfreeze()
    ordinary_step(sgd(twin.parameters()), loss_of(twin) * 512)
    assert_same_weights(model, twin)


@pytest.mark.parametrize("factory", [sgd, adam, fused_adam])
@pytest.mark.parametrize("enabled", [True, False])
def test_with_a_scaler_backward_is_the_plain_scaler_loop(factory, enabled, monkeypatch):
    model, twin = pair()
    ours, theirs = (torch.amp.GradScaler("cpu", growth_interval=2, enabled=enabled) for _ in "ab")
    optimizer, plain = sk.ModuleOptimizer(model, factory, scaler=ours), factory(twin.parameters())
    monkeypatch.delattr(gc, "get_objects")
    # The second weight overflows once it is scaled.
    for weight in (1.0, 1e38 if enabled else 2.0, 1.0, 0.5, 1.0):
        ours.scale(loss_of(model)).backward()
        optimizer.backward(loss_of(model) * torch.tensor(weight))
        for factor in (1.0, weight):
            theirs.scale(loss_of(twin) * factor).backward()
        theirs.step(plain)
        theirs.update()
        plain.zero_grad()
        assert_same_weights(model, twin)
        assert ours.get_scale() == theirs.get_scale()
        assert (ours.get_scale() == 2**15) or weight < 1e38
    assert pickle.loads(pickle.dumps(optimizer)).scaler.state_dict() == theirs.state_dict()


def test_a_scaler_must_be_a_grad_scaler():
    with pytest.raises(sk.SubclassError, match="scaler=1024"):
        sk.ModuleOptimizer(Net(chain), sgd, scaler=1024)


def test_without_a_process_group_it_registers_no_hook():
    model, tables = Net(chain), nn.modules.module._global_module_registration_hooks
    before = dict(tables)
    optimizer = sk.ModuleOptimizer(model, sgd)
    optimizer.backward(loss_of(model))
    assert tables.items() <= before.items()
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_scaler_that_is_made_later_is_found_without_a_search_at_every_step(monkeypatch):
    model, searches, search = Net(chain), [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or search())
    optimizer = sk.ModuleOptimizer(model, sgd)
    for _ in range(3):
        optimizer.backward(loss_of(model) * torch.tensor(0.5))
    assert len(searches) == 1
    for scale in (8.0, 16.0):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        with pytest.raises(sk.SubclassError, match="GradScaler"):
            optimizer.backward(scaler.scale(loss_of(model)))


def test_an_older_graph_notices_a_fused_update():
    model = Net(chain)
    first, second = loss_of(model), loss_of(model)
    sk.ModuleOptimizer(model, fused_adam).backward(first)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


class ReadsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = weakref.ref(layer)
        return x @ layer.weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.layer().weight.t(), None


class Replays(torch.autograd.Function):
    """A reentrant checkpoint by another name."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer, ctx.x = weakref.ref(layer), x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            out = ctx.layer()(ctx.x)
        out.backward(grad)
        return ctx.x.grad, None


def in_checkpoint(fn):
    return lambda h, layer: checkpoint(fn, h, layer, use_reentrant=False)


@pytest.mark.parametrize(
    "early_use",
    [
        in_checkpoint(lambda h, layer: F.linear(h, layer.weight.detach() * 2)),
        in_checkpoint(lambda h, layer: h * layer.weight.data[0]),
        in_checkpoint(lambda h, layer: h * layer(h).tanh().detach()),
        in_checkpoint(lambda h, layer: (h + layer.weight.sum().item()).sin()),
        ReadsInBackward.apply,
        Replays.apply,
    ],
)
def test_a_hidden_use_of_an_updated_weight_raises(early_use):
    model = Net(lambda m, x: m.b(early_use(m.a(x), m.b)))
    with pytest.raises(sk.SubclassError, match=r"(?s)b\.(weight|bias) .*after its update.*: b"):
        sk.ModuleOptimizer(model, sgd).backward(loss_of(model))
    assert not torch.overrides.has_torch_function((torch.ones(1),))


@pytest.mark.parametrize("key", ["run_function", "code", "module", "modules", "functions"])
def test_the_reentrant_checkpoint_of_another_library_is_waited_for(key):
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            kept = (lambda h: layer(h)) if key in ("code", "functions") else layer
            setattr(ctx, key, [kept] if key.endswith("s") else kept)
            ctx.x = x.detach().requires_grad_()
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                kept = getattr(ctx, key)
                (kept[0] if key.endswith("s") else kept)(ctx.x).backward(grad)
            return ctx.x.grad, None

    train_both(*pair(lambda m, x: m.b(Recompute.apply(m.a(x), m.b))), sgd)


def test_a_nested_backward_that_comes_first_is_waited_for():
    train_both(*pair(lambda m, x: Replays.apply(Replays.apply(m.b(m.a(x)), m.b), m.c)), sgd)


def test_an_error_names_the_updated_modules():
    def fail(_):
        raise ValueError("bad batch")

    def wiring(m, x):
        h = m.b(m.a(x))
        h.register_hook(fail)
        return m.d(m.c(h))

    model, before = pair(wiring)
    optimizer = sk.ModuleOptimizer(model, sgd)
    with pytest.raises(sk.SubclassError, match=r"bad batch\nAlready updated: d, c\.") as caught:
        optimizer.backward(loss_of(model))
    assert isinstance(caught.value.__cause__, ValueError)
    same = [torch.equal(getattr(model, n).weight, getattr(before, n).weight) for n in "abcd"]
    assert same == [True, True, False, False]

    loss = loss_of(model)
    loss.register_hook(fail)
    with pytest.raises(ValueError, match="Already updated: none"):
        optimizer.backward(loss)
    model.wiring = chain
    optimizer.backward(loss_of(model))
    assert len(optimizer.param_groups[0]["params"]) == 8


def test_an_optimizer_with_a_shared_counter_raises():
    class Counting(torch.optim.SGD):
        def step(self, closure=None):
            for group in self.param_groups:
                group["count"] = group.get("count", 0) + 1
            super().step()

    model = Net(chain)
    with pytest.raises(sk.SubclassError, match="Counting changes 'count'"):
        sk.ModuleOptimizer(model, Counting).backward(loss_of(model))


def test_a_replaced_parameter_raises():
    model = Net(chain)
    optimizer = sk.ModuleOptimizer(model, sgd)
    model.c = nn.Linear(4, 4)
    with pytest.raises(sk.SubclassError, match=r"c\.weight was replaced"):
        optimizer.backward(loss_of(model))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sk.ModuleOptimizer(m.parameters(), sgd), "not its parameters"),
        (lambda m: sk.ModuleOptimizer(nn.ReLU(), sgd), "no parameters"),
        (lambda m: sk.ModuleOptimizer(m, sgd(m.parameters())), "`factory` is a SGD"),
        (lambda m: sk.ModuleOptimizer(m, list), "returned a list"),
        (lambda m: sk.ModuleOptimizer(m, torch.optim.LBFGS), "LBFGS"),
        (lambda m: sk.ModuleOptimizer(m, sgd, [sgd]), "`overrides`"),
        (lambda m: sk.ModuleOptimizer(m, sgd, {"a.weight": sgd}), "'a.weight' gets no"),
        (lambda m: sk.ModuleOptimizer(m, sgd, {"a": sgd, "d": adam}), "a.weight is shared"),
        (lambda m: sk.ModuleOptimizer(m, lambda _: sgd(m.parameters()), {"b": sgd}), "twice"),
        (lambda m: sk.ModuleOptimizer(m, sgd, clip_value=-1), "clip_value"),
        (lambda m: sk.ModuleOptimizer(m, sgd).backward(1.0), "`loss` is a float"),
        (lambda m: sk.ModuleOptimizer(m, sgd).backward(loss_of(m).detach()), "require grad"),
        (lambda m: sk.ModuleOptimizer(m, sgd).backward(m(torch.ones(4))), r"shape \(4,\)"),
        (lambda m: sk.ModuleOptimizer(m, sgd).backward(loss_of(m), [None, None]), "2 gradients"),
        (
            lambda m: sk.ModuleOptimizer(m, sgd, {"b": sgd}).add_param_group({"params": m.b.bias}),
            "already has",
        ),
    ],
)
def test_bad_input(call, message):
    model = Net(chain)
    model.d.weight = model.a.weight
    with pytest.raises(sk.SubclassError, match=message):
        call(model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_split_over_cpu_and_gpu():
    model, twin = pair(lambda m, x: m.d(m.c(m.b(m.a(x).cuda()).tanh()).cpu()))
    for m in (model, twin):
        m.b.cuda(), m.c.cuda()
    train_both(model, twin, adam)
