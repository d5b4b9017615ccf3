"""Each look at a frame answers yes to torch's real call, and no to a near miss."""

import copy
import io
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from subclasskit._compat import callers


class Asking(TorchDispatchMode):
    """Collects the answer to `question` at each operator."""

    def __init__(self, question):
        super().__init__()
        self.question, self.answers = question, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.answers.append(self.question())
        return op(*args, **kwargs or {})


def answers(question, action):
    with Asking(question) as mode:
        action()
    assert mode.answers
    return mode.answers


def test_calling_package():
    class Copied:
        def __deepcopy__(self, memo):
            return callers.calling_package()

    assert copy.deepcopy(Copied()) == "copy"
    assert Copied().__deepcopy__({}) == "tests"


def test_called_by_method_of():
    def ask(cls):
        return callers.called_by_method_of(cls)

    class Base:
        def method(self, cls):
            return ask(cls)

    class Derived(Base):
        pass

    class Bas:
        pass

    assert [Base().method(cls) for cls in (Base, Derived, Bas)] == [True, True, False]
    assert not ask(Base)


def test_called_by_parameter_constructor():
    seen = []

    class Probe(torch.Tensor):
        def detach(self):
            seen.append(callers.called_by_parameter_constructor())
            return super().detach()

        def __setattr__(self, name, value):
            seen.append(callers.called_by_parameter_constructor())
            super().__setattr__(name, value)

    probe = torch.ones(1).as_subclass(Probe)
    nn.Parameter(probe)
    probe.detach()._is_param = True
    assert seen == [True, True, False, False]


def test_called_by_functional_call():
    seen = []

    class Table(dict):
        def __setitem__(self, name, value):
            seen.append(callers.called_by_functional_call())
            super().__setitem__(name, value)

    layer = nn.Linear(1, 1)
    vars(layer)["_parameters"] = Table(layer._parameters)
    torch.func.functional_call(layer, {"bias": torch.ones(1)}, torch.ones(1))
    layer.bias = nn.Parameter(torch.ones(1))
    assert seen == [True, True, False]


def test_called_by_clip_grad_norm_scaling():
    seen = []

    class Probe(nn.Parameter):
        @property
        def grad(self):
            seen.append(callers.called_by_clip_grad_norm_scaling())
            return torch.ones(1)

    nn.utils.clip_grad_norm_([Probe(torch.ones(1))], 1.0)
    # The gradients are read for their norm first, and for scaling last.
    assert seen == sorted(seen)
    assert set(seen) == {False, True}
    seen.clear()
    nn.utils.clip_grads_with_norm_([Probe(torch.ones(1))], 1.0, torch.tensor(2.0))
    nn.utils.clip_grad_value_([Probe(torch.ones(1))], 1.0)
    assert set(seen) == {False}


def test_in_to_empty():
    layer = nn.Linear(1, 1)
    assert all(answers(callers.in_to_empty, lambda: layer.to_empty(device="cpu")))
    assert not any(answers(callers.in_to_empty, layer.double))


def loading(tensor):
    torch.save(tensor, file := io.BytesIO())
    return lambda: torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: lambda t=torch.ones(1): copy.deepcopy(t),  # noqa: B008
        lambda: loading(torch.ones(1)),
        lambda: loading(torch.ones(1, dtype=torch.uint16)),
        lambda: loading(torch.ones(1, device="meta")),
        lambda: nn.UninitializedParameter,
        lambda: nn.UninitializedBuffer,
        lambda: lambda p=nn.UninitializedParameter(): p.materialize((1,)),  # noqa: B008
    ],
)
def test_in_tensor_rebuild(prepare):
    assert any(answers(callers.in_tensor_rebuild, prepare()))
    assert not any(answers(callers.in_tensor_rebuild, lambda: torch.empty(1).clone()))


def test_what_is_read_from_bytecode():
    class Methods(nn.Module):
        def tests_type(self, other):
            return type(other) is Methods

        def extends(self):
            return super().train().type(torch.float32)

    assert callers.calls_type(Methods.tests_type)
    assert not callers.calls_type(Methods.extends)
    assert "train" in callers.names_beside_super(Methods.extends)
    assert callers.names_beside_super(Methods.tests_type) == ()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_the_same_object_in_forward_and_in_recomputation(reentrant):
    seen = []

    def ask():
        running = callers.checkpoints_in_forward() + callers.autograd_functions_in_forward()
        seen.append((running, callers.checkpoint_in_recomputation()))

    def body(x):
        ask()
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: ask())
    with torch.autograd.graph.save_on_cpu():
        ask()
    checkpoint(body, x, use_reentrant=reentrant).backward()
    (region,) = seen[1][0]
    assert seen == [([], None), ([region], None), ([], region), ([], None)]
    if reentrant:
        assert callers.function_of(region) is CheckpointFunction
    else:
        assert callable(region.recompute_fn)
    assert callers.function_of(x.sin().grad_fn) is object


def test_an_ordinary_forward_is_no_autograd_function():
    def forward(ctx):
        with torch.autograd.forward_ad._set_fwd_grad_enabled(False):
            return callers.autograd_functions_in_forward()

    assert forward(types.SimpleNamespace()) == []


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_fsdp_caller(mesh):
    from torch.distributed.fsdp import fully_shard

    seen = []

    def new_zeros(self, *args, **kwargs):
        caller = callers.fsdp_caller()
        seen.append(caller and (callers.fsdp_shard_request(caller), callers.fsdp_owner(caller)))
        return torch.Tensor.new_zeros(self, *args, **kwargs)

    class Probe(torch.Tensor):
        pass

    Probe.new_zeros = new_zeros
    torch.ones(1).as_subclass(Probe).new_zeros(1)
    assert seen.pop() is None
    layer = nn.Linear(2, 2, bias=False)
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Probe))
    fully_shard(layer, mesh=mesh)
    ((request, owner),) = seen
    assert request == (owner, "Linear.weight", 0, 0, 1, True, torch.device("cpu"), mesh.get_group())
    assert "new_zeros" in type(owner).reset_sharded_param.__code__.co_names


def test_ddp_broadcast(mesh):
    layer, group = nn.BatchNorm1d(2), dist.group.WORLD
    assert (group, 0) in answers(
        callers.ddp_broadcast, lambda: nn.parallel.DistributedDataParallel(layer)
    )
    ddp = nn.parallel.DistributedDataParallel(layer)
    assert (group, 0) in answers(callers.ddp_broadcast, lambda: ddp(torch.ones(2, 2)))
    assert not any(answers(callers.ddp_broadcast, lambda: dist.broadcast(torch.ones(1), 0)))


def test_in_distribute_module_and_in_distribute_tensor(mesh):
    from torch.distributed import tensor as dtensor

    def distribute_tensor():
        return torch.ones(2)

    model, x, placements = nn.Sequential(nn.Linear(2, 2)), torch.ones(2), [dtensor.Shard(0)]
    in_module, in_tensor = callers.in_distribute_module, callers.in_distribute_tensor
    assert any(answers(in_module, lambda: dtensor.distribute_module(model, mesh)))
    assert not any(answers(in_module, lambda: dtensor.distribute_tensor(x, mesh)))
    assert any(answers(in_tensor, lambda: dtensor.distribute_tensor(x, mesh, placements)))
    assert not any(answers(in_tensor, distribute_tensor))
