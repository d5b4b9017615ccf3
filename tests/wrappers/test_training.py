import copy

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.samples import Int8, Tagged
from tests.wrappers.kinds import assert_same, every_kind, main_kinds

OPTIMIZERS = {
    "SGD": lambda params, **form: torch.optim.SGD(params, 0.1, momentum=0.9, **form),
    "Adam": lambda params, **form: torch.optim.Adam(params, 0.01, amsgrad=True, **form),
    "AdamW": lambda params, **form: torch.optim.AdamW(params, 0.01, **form),
}
FORMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
every_optimizer = pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def models(make):
    plain = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    return sk.wrap(copy.deepcopy(plain), make, "*.weight"), plain


def train(model, optimizer, before_step=lambda model: None, autocast=False):
    for x in torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        with torch.autocast(torch.get_default_device().type, torch.bfloat16, enabled=autocast):
            out = model(x)
        out.float().square().sum().backward()
        before_step(model)
        optimizer.step()
    return out, *model.parameters()


@every_kind
@every_optimizer
@every_form
def test_optimizers_reach_the_plain_weights(make, build, form):
    ours, plain = models(make)
    layers = sk.layers(ours[0].weight)
    assert_same(*(train(m, build(m.parameters(), **form)) for m in (ours, plain)))
    assert sk.layers(ours[0].weight) == layers


@every_optimizer
@every_form
def test_optimizer_state_is_never_encoded(build, form):
    w = nn.Parameter(Int8.encode(torch.randn(4, 8)))
    plain = nn.Parameter(sk.materialize(w).detach())
    gradient = torch.randn(4, 8) * torch.logspace(-6, 0, 8)
    states = []
    for param in (w, plain):
        optimizer = build([param], **form)
        for _ in range(2):
            (param * gradient).sum().backward()
            optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        states.append([param.grad, *optimizer.state[param].values()])
    assert {type(t) for t in states[0]} == {torch.Tensor}
    assert_same(*states, rtol=0, atol=0)
    assert_same(w, plain, rtol=0, atol=0.05)


def test_nor_is_the_state_that_another_optimizer_makes_from_the_parameter():
    class Summing(torch.optim.Optimizer):
        def step(self):
            self.state[w]["sum"] = w.new_zeros(w.shape)

    w = nn.Parameter(Int8.encode(torch.randn(4, 8)))
    optimizer = Summing([w], {})
    optimizer.step()
    assert type(optimizer.state[w]["sum"]) is torch.Tensor


@main_kinds
@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping(make, foreach, clip):
    def clipped(model):
        clip(model.parameters(), 0.1, foreach=foreach)

    assert_same(*(train(m, torch.optim.SGD(m.parameters(), 0.1), clipped) for m in models(make)))


def test_clipping_over_weights_whose_static_fields_differ():
    ours, plain = models(lambda t: Tagged(t, str(t.shape)))
    for model in (ours, plain):
        sum(sk.materialize(p.square().sum()) for p in model.parameters()).backward()
    with pytest.raises(sk.SubclassError, match="merge"):
        nn.utils.clip_grad_norm_(ours.parameters(), 0.1)
    assert_same(ours[0].weight.grad, plain[0].weight.grad)


@every_kind
def test_autocast(make):
    found, wanted = (
        train(m, torch.optim.SGD(m.parameters(), 0.01), autocast=True) for m in models(make)
    )
    assert wanted[0].dtype == torch.bfloat16
    assert_same(found, wanted)


@main_kinds
def test_a_gradient_scaler_skips_an_infinite_step(make):
    results = []
    for model in models(make):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf")):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(4)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append([scaler.get_scale(), *model.parameters()])
    assert_same(*results)
