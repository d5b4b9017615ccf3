import collections
import copy
import dataclasses
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk
from tests.samples import Flipped, Int8, Tagged

MODES = ["reference", "copy", "deepcopy", "ref", "clone", "deepclone"]


@pytest.fixture
def torchopt():
    return pytest.importorskip("torchopt")


@sk.parameter
class InnerRate(nn.Parameter):
    rate: float = 0.1
    notes: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.twice = 2 * self.rate


def untied():
    return nn.Sequential(
        nn.Linear(3, 4),
        nn.BatchNorm1d(4, affine=False),
        nn.Tanh(),
        nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2, bias=False)),
    )


def tied(wrapper=None):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    sk.annotate(model, InnerRate, "*.weight", rate=0.3)
    return sk.wrap(model, wrapper, "*.weight") if wrapper else model


def history(tensor, originals):
    """The tensor's kind and its whole graph, with leaves known by their place in `originals`."""

    def place(t):
        return next((i for i, original in enumerate(originals) if original is t), "new")

    def walk(node):
        if hasattr(node, "variable"):
            return place(node.variable)
        return node and (node.name(), [walk(following) for following, _ in node.next_functions])

    return type(tensor), place(tensor), tensor.requires_grad, tensor.device, walk(tensor.grad_fn)


def described(containers, model):
    originals = [*model.parameters(), *model.buffers()]
    return [
        [{k: history(t, originals) for k, t in own.items() if t is not None} for own in kind]
        for kind in containers
    ]


# ---------------------------------------------------------------------------- against TorchOpt


@pytest.mark.parametrize("name", sorted(set(sk.training.__all__) - {"ModuleOptimizer"}))
def test_signatures_are_torchopts(name, torchopt):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (sk, torchopt.utils)
    )
    assert ours == theirs


@pytest.mark.parametrize("by", MODES)
@pytest.mark.parametrize(
    "options", [{}, {"detach_buffers": True}, {"device": "meta"}, {"device": "cpu"}], ids=str
)
def test_states_and_clones_have_torchopts_graphs(by, options, torchopt):
    model = untied()
    model[0].bias.requires_grad_(False)
    for with_buffers in (True, False):
        ours, theirs = (
            m.extract_state_dict(model, by=by, with_buffers=with_buffers, **options)
            for m in (sk, torchopt)
        )
        assert described(ours[:2], model) == described(theirs[:2], model)
        assert ours[2:] == theirs[2:]
    torch.testing.assert_close(ours.params, theirs.params)
    ours, theirs = (m.module_clone(model, by=by, **options) for m in (sk, torchopt))
    assert ours is not model and ours[3] is not model[3]
    containers = [sk.extract_module_containers(m) for m in (ours, theirs)]
    assert described(containers[0], model) == described(containers[1], model)


def test_containers_are_the_live_dicts(torchopt):
    model = untied()
    for with_buffers in (True, False):
        ours, theirs = (
            [[id(own) for own in kind] for kind in m.extract_module_containers(model, with_buffers)]
            for m in (sk, torchopt.utils)
        )
        assert ours == theirs


def test_visual_contents_are_torchopts(torchopt):
    for model in (untied(), sk.module_clone(untied(), by="copy")):
        ours, theirs = (
            m.extract_state_dict(model, enable_visual=True, visual_prefix="x.").visual_contents
            for m in (sk, torchopt)
        )
        assert len(ours) == 5 and ours == theirs


@pytest.mark.parametrize("by", ["reference", "copy"])
def test_a_meta_learning_loop_with_meta_adam(by, torchopt):
    def run(library):
        torch.manual_seed(0)
        model, scale = untied(), torch.tensor(1.5, requires_grad=True)
        inner, grads = torchopt.MetaAdam(model, lr=0.1, eps_root=1e-6), []
        for _ in range(2):
            saved = [
                library.extract_state_dict(t, by=by, detach_buffers=True) for t in (model, inner)
            ]
            for x in torch.randn(2, 5, 3):
                library.recover_state_dict(model, saved[0])
                library.recover_state_dict(inner, saved[1])
                inner.step((model(x) - scale).square().mean())
                grads += torch.autograd.grad(model(x).sin().sum(), scale, retain_graph=True)
            library.stop_gradient(model)
            library.stop_gradient(inner)
        assert all(t.is_leaf for t in torchopt.pytree.tree_leaves(inner.state_dict()))
        return grads, model.state_dict()

    torch.testing.assert_close(run(sk), run(torchopt), rtol=0, atol=0)


def test_an_optimizer_is_cloned_after_it_has_stepped(torchopt):
    model = untied()
    inner = torchopt.MetaAdam(model, lr=0.1)
    inner.step(model(torch.randn(5, 3)).sin().sum())
    twin_model, twin = sk.module_clone((model, inner), by="copy")
    assert twin.state_dict()[0][0].mu[0].grad_fn.name() == "CloneBackward0"
    x = torch.randn(5, 3)
    for m, optimizer in [(model, inner), (twin_model, twin)]:
        optimizer.step(m(x).sin().sum())
    torch.testing.assert_close(twin_model.state_dict(), model.state_dict())


def test_states_pass_between_the_two_libraries(torchopt):
    model, twin = untied(), untied()
    sk.recover_state_dict(twin, torchopt.extract_state_dict(model))
    assert twin[0].weight is model[0].weight
    torchopt.recover_state_dict(twin := untied(), sk.extract_state_dict(model))
    assert twin[0].weight is model[0].weight


def test_torchopt_differentiates_through_an_annotated_clone(torchopt):
    plain, x = untied(), torch.randn(5, 3)
    grads = []
    for model in (plain, sk.annotate(copy.deepcopy(plain), InnerRate)):
        clone = sk.module_clone(model, by="copy")
        inner = torchopt.MetaSGD(clone, lr=0.1, weight_decay=0.1, momentum=0.5)
        for _ in range(2):
            inner.step(clone(x).sin().sum())
        grads.append(torch.autograd.grad(clone(x).cos().sum(), list(model.parameters())))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


# ------------------------------------------------------------------ ties, annotations, wrappers


@pytest.mark.parametrize("by", MODES[:3])
@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("wrapper", [None, Tagged, lambda t: Tagged(Int8.encode(t))])
def test_every_copy_keeps_ties_annotations_and_wrappers(by, device, wrapper):
    model = tied(wrapper)
    weight = model[0].weight
    weight.twice = 0.6
    clone = sk.module_clone(model, by=by, device=device)
    state = sk.extract_state_dict(model, by=by, device=device)
    again = sk.module_clone(sk.extract_state_dict(model), by=by, device=device)
    copies = [
        (clone[0].weight, clone[2].weight),
        *([own["weight"] for own in s.params[:2]] for s in (state, again)),
        sk.module_clone([weight, weight], by=by, device=device),
    ]
    for first, second in copies:
        assert first is second
        assert (first is weight) == (by == "reference" and not device)
        assert type(first) is type(weight) and sk.layers(first) == sk.layers(weight)
        assert sk.annotations_of(first) == {InnerRate: {"rate": 0.3, "notes": []}}
        assert first.twice == 0.6
        assert (first.notes is weight.notes) == (first is weight)
        assert first.requires_grad and first.is_leaf == (by == "deepcopy" or first is weight)
        assert device or torch.equal(first, weight)


@pytest.mark.parametrize(
    "wrapper", [None, Tagged, Flipped.encode, lambda t: Tagged(Flipped.encode(t))]
)
@pytest.mark.parametrize("by", ["reference", "copy"])
def test_second_order_maml_equals_torch_func(wrapper, by):
    model = tied(wrapper).double()
    x, y, query, answer = torch.randn(4, 5, 3, dtype=torch.double)

    clone = sk.module_clone(model, by=by)
    for _ in range(2):
        params = list(clone.parameters())
        grads = torch.autograd.grad(F.mse_loss(clone(x), y), params, create_graph=True)
        new = {p: p - getattr(p, "rate", 0.1) * g for p, g in zip(params, grads, strict=True)}
        state = sk.extract_state_dict(clone)
        updated = tuple({key: new[p] for key, p in own.items()} for own in state.params)
        sk.recover_state_dict(clone, state._replace(params=updated))
    assert clone[0].weight is clone[2].weight and clone[0].weight.rate == 0.3
    F.mse_loss(clone(query), answer).backward()

    def loss(p, x, y):
        h = F.linear(F.linear(x, p["0.weight"], p["0.bias"]).tanh(), p["0.weight"], p["2.bias"])
        return F.mse_loss(F.linear(h.tanh(), p["4.weight"], p["4.bias"]), y)

    def meta_loss(p):
        for _ in range(2):
            g = torch.func.grad(loss)(p, x, y)
            p = {k: p[k] - (0.3 if "weight" in k else 0.1) * g[k] for k in p}
        return loss(p, query, answer)

    named = dict(model.named_parameters())
    expected = torch.func.grad(meta_loss)({k: sk.materialize(p.detach()) for k, p in named.items()})
    torch.testing.assert_close({k: sk.materialize(p.grad) for k, p in named.items()}, expected)


@pytest.mark.parametrize("by", ["copy", "deepcopy"])
def test_a_subclass_that_was_never_registered_survives(by):
    class Theirs(nn.Parameter):
        pass

    param = Theirs(torch.ones(2))
    param.colour = "red"
    twin = sk.module_clone(param, by=by)
    assert type(twin) is Theirs and twin.colour == "red" and twin is not param


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 3),
        lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: torch.jit.script(nn.Linear(3, 3)),
        lambda: sk.expose(sk.wrap(nn.Linear(3, 3), Flipped.encode)),
    ],
)
@pytest.mark.parametrize("by", ["reference", "copy"])
def test_gradients_reach_the_original_through_a_clone_of_a_clone(make, by):
    model, x = make(), torch.randn(2, 3)
    clone = sk.module_clone(sk.module_clone(model, by=by), by=by)
    grads = [torch.autograd.grad(m(x)[0].sum(), list(model.parameters())) for m in (model, clone)]
    torch.testing.assert_close(*grads)


def test_detached_buffers_are_fresh_at_every_recovery():
    model = untied()
    state = sk.extract_state_dict(model, detach_buffers=True)
    for _ in range(2):
        model(torch.randn(5, 3))
        sk.recover_state_dict(model, state)
        assert model[1].num_batches_tracked == 0


def test_trees_of_any_container():
    @dataclasses.dataclass(frozen=True)
    class Record:
        value: torch.Tensor

    class Table(dict):
        pass

    leaf = torch.ones(2, requires_grad=True)
    Pair = collections.namedtuple("Pair", "left right")
    tree = Table(a=Pair(leaf, None), b=[Record(leaf), 3], c=collections.deque([leaf]))
    twin = sk.module_clone(tree, by="copy")
    assert type(twin) is Table and twin["b"][1] == 3 and tree["a"].left is leaf
    assert twin["a"].left is twin["b"][0].value is twin["c"][0]
    assert twin["c"][0].grad_fn is not None
    assert sk.module_detach_(twin) is twin and twin["c"][0].grad_fn is None


def test_recovering_into_a_tree_or_a_state():
    model, other = untied(), untied()
    target = {"model": model, "state": sk.extract_state_dict(model), "list": [torch.ones(2)]}
    source = {"model": other, "state": sk.extract_state_dict(other), "list": [torch.zeros(2)]}
    sk.recover_state_dict(target, sk.extract_state_dict(source))
    assert model[0].weight is target["state"].params[0]["weight"] is other[0].weight
    assert target["list"][0] is source["list"][0]


# ------------------------------------------------------------------------------- stop_gradient


@pytest.mark.parametrize("wrapper", [lambda t: t, Tagged, Flipped.encode])
def test_stop_gradient_detaches_views_in_place(wrapper):
    leaf = torch.randn(2, 3, requires_grad=True)
    base = wrapper(leaf * 2)
    view = base[1]
    earlier = (view * view).sum()
    sk.stop_gradient((view,))
    assert view.is_leaf and view.requires_grad and base.grad_fn is not None
    (view * 3).sum().backward()
    assert leaf.grad is None and view.grad.tolist() == [3, 3, 3]
    earlier.backward()
    torch.testing.assert_close(leaf.grad[1], 8 * leaf[1])


@pytest.mark.parametrize("wrapper", [None, Tagged, Flipped.encode])
def test_stop_gradient_reaches_buffers_and_keeps_the_rest(wrapper):
    model = tied(wrapper)
    clone = sk.module_clone(model, by="copy")
    clone.register_buffer("memory", (model[0].bias * 2)[None])
    clone.register_buffer("count", torch.tensor(0))
    kind = type(clone[0].weight)
    sk.stop_gradient(clone)
    (clone(torch.randn(3)) + clone.memory).sum().backward()
    assert all(param.grad is None for param in model.parameters())
    assert all(param.grad is not None for param in clone.parameters())
    assert clone[0].weight is clone[2].weight and type(clone[0].weight) is kind
    assert not clone.count.requires_grad


def test_stop_gradient_takes_a_generator():
    clone = sk.module_clone(untied(), by="copy")
    sk.stop_gradient(clone.parameters())
    assert all(param.is_leaf for param in clone.parameters())


# ------------------------------------------------------------------------------------ misfits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[3].__setitem__(1, nn.Linear(4, 5, bias=False)), r"3\.1\.weight is .*\(5, 4\)"),
        (lambda m: m[3].__setitem__(1, nn.Linear(4, 2)), r"3\.1\.bias is in the state but not"),
        (lambda m: m[3].pop(1), r"3\.1\.weight is missing"),
        (lambda m: m.append(nn.Linear(2, 2)), "weight .* is in the state but not"),
        (lambda m: m[3][1].double(), r"3\.1\.weight is torch.float32"),
        (lambda m: m[3][0].register_buffer("extra", torch.ones(1)), r"3\.0\.extra"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model, other = untied(), untied()
    change(other)
    before = [*model.parameters(), *model.buffers()]
    with pytest.raises(sk.SubclassError, match=message):
        sk.recover_state_dict(model, sk.extract_state_dict(other))
    assert all(a is b for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))


def test_a_state_that_would_untie_the_target_is_refused():
    model = tied()
    weight, state = model[0].weight, sk.extract_state_dict(model)
    each_by_itself = tuple({key: p * 0.9 for key, p in own.items()} for own in state.params)
    with pytest.raises(sk.SubclassError, match=r"0\.weight and 2\.weight are tied"):
        sk.recover_state_dict(model, state._replace(params=each_by_itself))
    assert model[0].weight is model[2].weight is weight


def test_an_optimizer_state_that_does_not_fit_changes_nothing(torchopt):
    optimizers = []
    for width in (2, 5):
        model = nn.Linear(3, width)
        optimizers.append(torchopt.MetaAdam(model))
        optimizers[-1].step(model(torch.ones(3)).sum())
    before = optimizers[0].state_dict()
    for state in (sk.extract_state_dict(optimizers[1]), (), sk.extract_state_dict(model)):
        with pytest.raises(sk.SubclassError, match="MetaAdam"):
            sk.recover_state_dict(optimizers[0], state)
    assert optimizers[0].state_dict()[0] is before[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sk.module_clone(m, by="shallow"), "by='shallow'"),
        (lambda m: sk.extract_state_dict(m, device="abacus"), "device='abacus'"),
        (lambda m: sk.module_clone(nn.LazyLinear(2), by="copy"), "Run the model once"),
        (lambda m: sk.extract_state_dict("model"), "`target` is a str"),
        (lambda m: sk.stop_gradient(m.parameters), "`target` is a method"),
        (lambda m: sk.extract_module_containers([m]), "`module` is a list"),
        (lambda m: sk.recover_state_dict(m, m.state_dict()), "load_state_dict"),
        (lambda m: sk.recover_state_dict((torch.ones(1),), (torch.ones(1),)), "cannot be replaced"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sk.SubclassError, match=message):
        call(untied())


def test_a_copy_keeps_a_registered_class_and_its_attributes():
    class Foreign(nn.Parameter):
        pass

    sk.register(Foreign)
    model = nn.Linear(2, 2)
    model.weight = Foreign(model.weight.detach())
    model.weight.shard = [1, 2]
    for by in ("copy", "deepcopy"):
        weight = sk.module_clone(model, by=by).weight
        assert weight is not model.weight and torch.equal(weight, model.weight)
        assert sk.annotations_of(weight) == {Foreign: {"shard": [1, 2]}}
