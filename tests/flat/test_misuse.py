"""Uses that a buffer or an indirect parameter cannot serve are told so, and no others are."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.flat.models import batch, each_leaf, mlp


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "use",
    [
        lambda layer: torch.from_dlpack(torch.to_dlpack(layer.weight)),
        lambda layer: torch.empty(0).set_(layer.weight, 0, (2, 2), (2, 1)),
        lambda layer: torch.jit.save(torch.jit.script(layer), io.BytesIO()),
    ],
    ids=["dlpack", "set_", "jit.save"],
)
def test_reading_the_memory_of_an_indirect_parameter_raises(use):
    source, layer = nn.Parameter(torch.arange(4.0)), nn.Linear(2, 2)
    layer.weight = sk.IndirectParameter(lambda: source.view(2, 2), lambda: None)
    with pytest.raises(RuntimeError):
        use(layer)
    assert torch.from_dlpack(torch.to_dlpack(layer.weight.detach())).tolist() == [[0, 1], [2, 3]]


def test_an_outermost_wrapper_and_its_module_are_different_keys():
    model = sk.FlattenParamsWrapper(mlp())
    list(model.modules())
    assert len({model, model.module}) == 2
    list(nn.Sequential(model).modules())
    twin = copy.deepcopy(model)
    assert twin != twin.module


@pytest.mark.parametrize(("name", "count"), [("FusedLAMB", 1), ("Lars", 1), ("LambdaSGD", 0)])
def test_a_layerwise_optimizer_warns_on_buffers_only(name, count):
    model, cls = sk.FlattenParamsWrapper(mlp()), type(name, (torch.optim.SGD,), {})
    model(batch(0)).sum().backward()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        cls(model.parameters()).step()
        assert not seen
        cls(model.flat_parameters()).step()
    assert [w.category for w in seen] == [sk.SubclassWarning] * count


@each_leaf
@pytest.mark.filterwarnings("error")
def test_asking_a_buffer_for_an_attribute_of_its_members_warns(leaf):
    module = mlp()
    next(module.parameters()).no_decay = True
    model = sk.FlattenParamsWrapper(module, leaf=leaf)
    assert not hasattr(model.flat_param0, "main_grad")
    with pytest.warns(sk.SubclassWarning, match="no_decay"):
        assert not hasattr(model.flat_param0, "no_decay")
