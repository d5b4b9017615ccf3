"""Whatever works on another library's bare tensor works on the annotated one."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.masked import MaskedTensor, masked_tensor
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from tests.parameters.annotations import MARKS, NoDecay, Sharded, marked, saved_and_loaded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


class Unit(torch.Tensor):
    """The simplest subclass: torch's default `__torch_function__` and an attribute."""

    def label(self):
        return self.unit


def dense():
    return torch.arange(64.0).reshape(8, 8).sin()


def unit(request):
    t = dense().as_subclass(Unit)
    t.unit = "m"
    return t


def fake(request):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return dense()


def torchao_int8(request):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = nn.Linear(8, 8)
    layer.weight.data = dense()
    quantize_(layer, Int8WeightOnlyConfig())
    return layer.weight.detach()


def quanto_int8(request):
    from optimum.quanto import AbsmaxOptimizer, qint8, quantize_weight

    return quantize_weight(dense(), qint8, 0, AbsmaxOptimizer()(dense(), qint8, 0))


def dtensor(request):
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(dense(), request.getfixturevalue("mesh"), [Shard(0)])


OFFSETS = torch.tensor([0, 3, 8])
KINDS = {
    "two": lambda request: TwoTensor(dense(), dense() * 2),
    "unit": unit,
    "fake": fake,
    "dtensor": dtensor,
    "torchao": torchao_int8,
    "quanto": quanto_int8,
    "masked": lambda request: masked_tensor(dense(), dense() > 0),
    "jagged": lambda request: torch.nested.nested_tensor_from_jagged(dense(), OFFSETS),
    "coo": lambda request: dense().to_sparse(),
    "csr": lambda request: dense().to_sparse_csr(),
}


def holding(p):
    module = nn.Module()
    module.weight = p
    return module


def gradient(p):
    (p.requires_grad_() * 2).sum().backward()
    return p.grad


def written(p):
    with torch.no_grad():
        assert p.mul_(2) is p
    return p.data


def copied_into(p):
    with torch.no_grad():
        p.copy_(p.data.clone())
    return p.data


def transposed_in_place(p):
    with torch.no_grad():
        p.t_()
    return p.stride(), p.data


def loaded(p):
    module = holding(p)
    module.load_state_dict(copy.deepcopy(module.state_dict()))
    return module.weight.data


def in_inference(p):
    with torch.inference_mode():
        return F.linear(dense(), p)


def compiled(p):
    torch.compiler.reset()
    # Quantized weights take part only in a product, and these two never meet a plain tensor.
    alone = p.is_nested or hasattr(p, "placements")
    use = (lambda w: w.sin() * 2) if alone else (lambda w: F.linear(dense(), w))
    return torch.compile(use, backend="aot_eager", fullgraph=True)(p)


USES = {
    "add": lambda p: p + p,
    "add to bare": lambda p: p.data + p,
    "scale": lambda p: p * 2,
    "sin": lambda p: p.sin(),
    "sum": lambda p: p.sum(),
    "t": lambda p: p.t(),
    "slice": lambda p: p[:4],
    "clone": lambda p: p.clone(),
    "contiguous": lambda p: p.contiguous().data,
    "data": lambda p: p.data,
    "to": lambda p: p.to(torch.float64),
    "cat": lambda p: torch.cat([p, p]),
    "linear": lambda p: F.linear(dense(), p),
    "dequantize": lambda p: p.dequantize().data,
    "equal": lambda p: (torch.equal(p, p.data), torch.equal(p.data, p), p.equal(p.data)),
    "geometry": lambda p: (p.shape, p.dim(), p.layout, p.dtype, p.device),
    "gradient": gradient,
    "write": written,
    "copy_": copied_into,
    "t_": transposed_in_place,
    "load_state_dict": loaded,
    "inference": in_inference,
    "compile": compiled,
}
KEEPS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda p: pickle.loads(pickle.dumps(p)),
    "torch.load": saved_and_loaded,
    "Parameter": lambda p: nn.Parameter(p, requires_grad=False),
    "no-op to": lambda p: holding(p).to("cpu").weight,
    "cast": lambda p: holding(p).double().weight,
    "meta": lambda p: sk.preserve(holding(p)).to("meta").weight,
}


def contents(value):
    """Plain data that is equal for equal tensors of any of these classes."""
    if not isinstance(value, torch.Tensor):
        return [contents(item) for item in value] if type(value) is tuple else value
    if isinstance(value, FakeTensor) or value.is_meta:
        return value.shape, value.dtype
    if isinstance(value, MaskedTensor):
        return contents((value._masked_data, value.get_mask()))
    if hasattr(value, "__tensor_flatten__"):
        return contents(tuple(getattr(value, name) for name in value.__tensor_flatten__()[0]))
    return value.dtype, value.to_dense().tolist()


def working(uses, make):
    """The uses that work on the bare parameter, each with its result."""
    for name, use in uses.items():
        try:
            result = use(nn.Parameter(make(), requires_grad=False))
            contents(result)
        except Exception:
            continue
        yield name, use, result


@pytest.mark.parametrize("kind", KINDS)
def test_results_are_those_of_the_bare_tensor(kind, request):
    def make():
        return KINDS[kind](request)

    # Dynamo knows a FakeTensor by its exact type.
    uses = {name: use for name, use in USES.items() if (kind, name) != ("fake", "compile")}
    found = list(working(uses, make))
    assert len(found) >= 8
    if kind in ("two", "dtensor", "torchao", "quanto", "jagged"):
        assert "compile" in [name for name, _, _ in found]
    for name, use, expected in found:
        p = marked(make(), False)
        got = use(p)
        assert type(got) is type(expected), name
        assert contents(got) == contents(expected), name
        assert sk.annotations_of(p) == MARKS, name


@pytest.mark.parametrize("kind", KINDS)
def test_annotations_survive_what_the_bare_tensor_does(kind, request):
    def make():
        return KINDS[kind](request)

    found = list(working(KEEPS, make))
    assert len(found) >= 4
    for name, keep, expected in found:
        got = keep(marked(make(), False))
        assert sk.annotations_of(got) == MARKS, name
        assert isinstance(got, type(expected)) and not got.requires_grad, name
        assert contents(sk.strip(got)) == contents(expected), name


@pytest.mark.parametrize("kind", KINDS)
def test_annotating_in_place_and_stripping(kind, request):
    t = KINDS[kind](request)
    p = nn.Parameter(t, requires_grad=False)
    before = type(p)
    assert sk.annotate(sk.annotate(p, NoDecay, reason="norm"), Sharded, shard_dim=1) is p
    assert type(p) is type(marked(t)) is sk.combine(type(t), Sharded, NoDecay)
    assert "Sharded(shard_dim=1)" in repr(p)
    assert type(sk.strip(p)) is before and isinstance(sk.strip(p), nn.Parameter)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "fake"])
def test_threads_never_see_another_class(kind, request):
    p = marked(KINDS[kind](request), False)
    cls, expected = type(p), contents(sk.strip(p).clone())

    def work(_):
        return type(p) is cls and contents(p.clone()) == expected

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(40)))


def test_a_subclass_keeps_its_own_attributes_and_methods(request):
    p = marked(unit(request))
    assert p.label() == copy.copy(p).label() == sk.strip(p).label() == "m"


def test_a_field_cannot_take_the_name_of_an_inner_tensor():
    @sk.parameter
    class Clashing:
        a: int = 0

    p = nn.Parameter(TwoTensor(dense(), dense()))
    with pytest.raises(sk.SubclassError, match="TwoTensor and Clashing both define `a`"):
        sk.annotate(p, Clashing)
    assert type(p) is TwoTensor and torch.equal(p.a, dense())


def test_a_method_that_tests_its_type_still_passes_gradients():
    class Picky(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args, kwargs):
            assert all(t is Picky for t in types)
            return super().__torch_dispatch__(func, types, args, kwargs)

        def doubled(self):
            return [self * 2], type(self).__name__

    p = marked(Picky(dense(), dense()))
    p.doubled()[0][0].sum().backward()
    assert p.grad.a.eq(2).all()
    with torch.no_grad():
        assert p.doubled()[1] == "Picky"


def test_quanto_writes_its_own_state_dict(request):
    p, state = marked(quanto_int8(request), False), {}
    p.save_to_state_dict(state, "w.", False)
    assert sorted(state) == ["w._data", "w._scale"]


def test_an_uninitialized_parameter_takes_annotations():
    p = marked(nn.UninitializedParameter())
    for lazy in (p, copy.deepcopy(p), pickle.loads(pickle.dumps(p))):
        assert nn.parameter.is_lazy(lazy) and "Sharded" in repr(lazy)
        with pytest.raises(ValueError, match="uninitialized"):
            lazy + 1
        lazy.materialize((2, 3))
        assert type(lazy) is sk.combine(Sharded, NoDecay)
        assert sk.annotations_of(lazy) == MARKS and lazy.shape == (2, 3)


def test_dtensor_keeps_its_own_dispatch_and_foreach(request):
    from torch.distributed.tensor import DTensor
    from torch.optim.optimizer import _foreach_supported_types

    cls = type(marked(dtensor(request)))
    assert cls.__torch_dispatch__.__func__ is DTensor.__torch_dispatch__.__func__
    assert cls in _foreach_supported_types


def fully_sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh)


def parallelized(model, mesh):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


@pytest.mark.parametrize("distribute", [fully_sharded, parallelized])
def test_a_preserved_model_is_distributed_and_trained(distribute, mesh):
    from torch.distributed.tensor import DTensor

    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model = distribute(sk.annotate(copy.deepcopy(plain), Sharded, shard_dim=1), mesh)
    seen = []
    model[0].register_forward_hook(lambda layer, *_: seen.append(layer.weight.gain()))
    for net in (plain, model):
        optimizer = torch.optim.AdamW(net.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            net(dense()).square().mean().backward()
            optimizer.step()
    assert seen == [2, 2]
    for got, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert type(got) is sk.combine(DTensor, Sharded) and got.shard_dim == 1
        torch.testing.assert_close(got.full_tensor(), expected)
