import copy
import pickle

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.flat.models import Rate, adamw, assert_same, train


@pytest.fixture
def source():
    return nn.Parameter(torch.arange(20.0) / 10)


def window(source, start=0, shape=(3, 5)):
    def cut(tensor):
        return tensor[start : start + torch.Size(shape).numel()].view(shape)

    return sk.IndirectParameter(
        lambda: cut(source), lambda: None if source.grad is None else cut(source.grad)
    )


def test_it_is_resolved_at_each_use():
    held = [torch.ones(2)]
    param = sk.IndirectParameter(lambda: held[0], lambda: None)
    held[0] = torch.arange(3.0).double()
    assert (param.shape, param.dtype, param.tolist()) == ((3,), torch.float64, [0, 1, 2])
    assert param.data_ptr() == held[0].data_ptr()
    assert torch.cat([param, param]).sum() == 6 and type(param + 1) is torch.Tensor
    assert isinstance(param, nn.Parameter) and "0., 1., 2." in repr(param)


def test_it_keeps_no_storage():
    held = [torch.ones(2)]
    param = sk.IndirectParameter(lambda: held[0], lambda: None)
    memory = torch.multiprocessing.reductions.StorageWeakRef(held[0].untyped_storage())
    held[0] = torch.zeros(2)
    assert memory.expired() and param.sum() == 0


def test_writes_reach_the_source(source):
    param = window(source)
    with torch.no_grad():
        assert param.zero_() is param
        param += 1
        param[0] = 5
        torch.mul(param, 2, out=param)
    assert isinstance(param, sk.IndirectParameter)
    assert source[:15].tolist() == [10] * 5 + [2] * 10
    param.data = torch.ones(3, 5)
    param.data.mul_(3)
    assert source[:15].tolist() == [3] * 15
    with pytest.raises(RuntimeError, match="leaf Variable"):
        param.add_(1)


def test_a_write_to_a_computed_value_is_an_error(source):
    param = sk.IndirectParameter(lambda: 2 * source, lambda: 2 * torch.ones(20))
    with torch.no_grad(), pytest.raises(sk.SubclassError, match="`indir` returns a new copy"):
        param.add_(1)
    with pytest.raises(sk.SubclassError, match="`indir` returns a new copy"):
        adamw([param], fused=True).step()
    with pytest.raises(sk.SubclassError, match="`grad_indir` returns a new copy"):
        param.grad = torch.ones(20)
    with pytest.raises(sk.SubclassError, match="`grad_indir` returns a new copy"):
        param.grad = None


def test_gradients_are_read_and_assigned_in_the_source(source):
    param = window(source)
    assert param.grad is None
    param.grad = torch.ones(3, 5)
    (2 * param).sum().backward()
    assert source.grad.tolist() == [3] * 15 + [0] * 5 and param.grad.sum() == 45
    source.grad[-1] = 7
    param.grad = None
    assert param.grad is None and source.grad.sum() == 7
    (0 * param).sum().backward()
    assert param.grad.sum() == 0


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_module_of_them_trains(source, options):
    plain, model = nn.Linear(5, 3), nn.Linear(5, 3)
    model.weight, model.bias = window(source), window(source, 16, (3,))
    model.float().load_state_dict(plain.state_dict())
    train(plain, adamw(plain.parameters(), **options))
    train(model, adamw(model.parameters(), **options))
    assert_same(model, plain)
    torch.testing.assert_close(source[16:19], plain.bias)
    assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}


def test_compile(source):
    torch.compiler.reset()
    model = nn.Linear(5, 3, bias=False)
    model.weight = window(source)
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(2):
        source.data = source.data + 1
        out = compiled(torch.ones(5))
        torch.testing.assert_close(out, source[:15].view(3, 5).sum(1))
        out.sum().backward()
    assert source.grad.tolist() == [2] * 15 + [0] * 5


def test_a_custom_function_passes_the_gradient_on(source):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    Square.apply(window(source)).sum().backward()
    torch.testing.assert_close(source.grad[:15], 2 * source[:15])


def test_freezing(source):
    param = window(source).requires_grad_(False)
    assert not (param * 2).requires_grad and source.requires_grad
    param.requires_grad = True
    assert (param * 2).requires_grad and param.is_leaf


@pytest.mark.parametrize("in_place", [False, True])
def test_annotations(source, in_place):
    param = window(source)
    param = sk.annotate(param, Rate, scale=2.0) if in_place else Rate(param, scale=2.0)
    assert isinstance(param, sk.IndirectParameter) and param.scale == 2
    source.data = torch.ones(20)
    param.sum().backward()
    assert param.sum() == 15 and source.grad.sum() == 15 and param.grad.sum() == 15
    assert type(param.detach()) is torch.Tensor
    for twin in copy.deepcopy(param), pickle.loads(pickle.dumps(param)):
        assert type(twin) is Rate and twin.scale == 2 and torch.equal(twin, param)
        assert twin.data_ptr() != source.data_ptr()


def test_errors(source):
    with pytest.raises(sk.SubclassError, match="`indir` is a Parameter"):
        sk.IndirectParameter(source, lambda: None)
    with pytest.raises(sk.SubclassError, match="`grad_indir` is a NoneType"):
        sk.IndirectParameter(lambda: source, None)
    with pytest.raises(sk.SubclassError, match="`indir` returned a list"):
        sk.IndirectParameter(list, list)
    param = window(source)
    with pytest.raises(sk.SubclassError, match=r"shape \(3, 5\) on cpu, and was given"):
        param.grad = torch.ones(5)
    with pytest.raises(sk.SubclassError, match="Convert its source"):
        nn.ParameterList([param]).double()
    with pytest.raises(sk.SubclassError, match="nowhere to keep a gradient"):
        sk.IndirectParameter(lambda: torch.ones(2), lambda: None).grad = torch.ones(2)
    for use in (
        lambda: param.register_hook(print),
        lambda: torch.autograd.grad(param.sum(), param),
        lambda: param.sum().backward(inputs=[param]),
    ):
        with pytest.raises(sk.SubclassError, match="needs a tensor that autograd sees"):
            use()


def test_it_shows_its_functions():
    value, grad = torch.ones(2), torch.zeros(2)
    param = sk.IndirectParameter(value.detach, grad.detach)
    assert (param.indir, param.grad_indir) == (value.detach, grad.detach)
    param.indir, param.grad_indir = param.grad_indir, param.indir
    assert (param.tolist(), param.grad.tolist()) == ([0, 0], [1, 1])
