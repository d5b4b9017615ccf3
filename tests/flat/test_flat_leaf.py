"""What leaf="flat" adds: autograd with respect to the buffer."""

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.flat.models import (
    Branching,
    NoDecay,
    assert_trains_alike,
    batch,
    grads,
    loss_of,
    mlp,
    pair,
    tied,
)
from tests.samples import Tagged


def parts(wrapper, vector):
    """`vector` cut as the buffer is."""
    start = wrapper.flat_param0.data_ptr()
    offsets = [(p, (p.data_ptr() - start) // p.itemsize) for p in wrapper.parameters()]
    return [vector.as_strided(p.shape, p.stride(), offset) for p, offset in offsets]


def test_the_buffer_is_the_only_leaf():
    _, wrapper = pair(mlp(), "flat")
    leaves, nodes = set(), [loss_of(wrapper).grad_fn]
    while nodes:
        node = nodes.pop()
        leaves |= {id(node.variable)} if hasattr(node, "variable") else set()
        nodes += [following for following, _ in node.next_functions if following is not None]
    assert leaves == {id(wrapper.flat_param0)}


@pytest.mark.parametrize("build", [mlp, tied, lambda: sk.wrap(mlp(), Tagged, "*.weight")])
def test_gradient_and_hessian_vector_product(build):
    plain, wrapper = pair(build().double(), "flat")
    flat, params = wrapper.flat_param0, list(plain.parameters())
    vector = torch.randn_like(flat)
    (grad,) = torch.autograd.grad(loss_of(wrapper), flat, create_graph=True)
    (product,) = torch.autograd.grad(grad, flat, vector)
    expected = torch.autograd.grad(loss_of(plain), params, create_graph=True)
    products = torch.autograd.grad(expected, params, parts(wrapper, vector))
    torch.testing.assert_close(parts(wrapper, grad), list(map(sk.materialize, expected)))
    torch.testing.assert_close(parts(wrapper, product), list(map(sk.materialize, products)))
    assert flat.grad is None and all(p.grad is None for p in wrapper.parameters())


def test_a_batch_of_gradients():
    _, wrapper = pair(mlp(), "flat")
    flat, out = wrapper.flat_param0, wrapper(batch(0))[0]
    rows = [torch.autograd.grad(one, flat, retain_graph=True)[0] for one in out]
    (jacobian,) = torch.autograd.grad(out, flat, torch.eye(3), is_grads_batched=True)
    torch.testing.assert_close(jacobian, torch.stack(rows))


def test_a_gradient_for_one_member():
    plain, wrapper = pair(mlp(), "flat")
    for model in plain, wrapper:
        model[0].weight.register_hook(lambda grad: grad + 1)
    found, expected = (torch.autograd.grad(loss_of(m), m[0].weight) for m in (wrapper, plain))
    torch.testing.assert_close(found, expected)


def test_backward_takes_the_buffer_as_its_input_and_refuses_a_member():
    plain, wrapper = pair(mlp(), "flat")
    with pytest.raises(sk.SubclassError, match=r"Pass flat_parameters\(\) as the inputs"):
        loss_of(wrapper).backward(inputs=list(wrapper.parameters()))
    loss_of(wrapper).backward(inputs=list(wrapper.flat_parameters()))
    loss_of(plain).backward()
    torch.testing.assert_close(grads(wrapper), grads(plain))
    assert_trains_alike(wrapper.unflatten(), plain, "parameters")


def test_hooks_of_unused_members_do_not_run():
    _, wrapper = pair(Branching(), "flat")
    seen = []
    for name, param in wrapper.named_parameters():
        param.register_hook(lambda grad, name=name: seen.append(name))
    loss_of(wrapper).backward()
    assert sorted(seen) == ["trunk.bias", "trunk.weight"]


def test_a_write_that_autograd_recorded_is_reported():
    plain, wrapper = pair(mlp(), "flat")
    wrapper[0].weight.mul_(2)
    plain[0].weight.data.mul_(2)
    with pytest.raises(sk.SubclassError, match=r"0\.weight was written in place"):
        loss_of(wrapper.module).backward()
    assert_trains_alike(wrapper.module, plain, "parameters")


@pytest.mark.parametrize("thawed", [False, True])
def test_backward_builds_one_buffer(thawed):
    _, wrapper = pair(nn.Sequential(*(nn.Linear(5, 5) for _ in range(20))), "flat")
    if thawed:
        wrapper.requires_grad_(False).requires_grad_(True)
    loss, size, memory = loss_of(wrapper), wrapper.flat_param0.numel(), []

    @sk.observer
    def large(op, args, kwargs, out):
        if isinstance(out, torch.Tensor) and out.numel() >= size:
            memory.append(out.untyped_storage())

    with large():
        loss.backward()
    assert len({storage.data_ptr() for storage in memory}) == 1


def test_a_penalty_on_the_buffer_reaches_unused_members():
    plain, wrapper = pair(Branching(), "flat")

    def loss(model, step):
        params = plain.parameters() if model is plain else model.flat_parameters()
        return loss_of(model, step) + sum(p.square().sum() for p in params)

    assert_trains_alike(wrapper, plain, loss=loss)
    assert_trains_alike(wrapper, plain, "parameters", loss)


def test_autograd_grad_marks_no_member_as_used():
    _, wrapper = pair(Branching(), "flat")
    torch.autograd.grad(wrapper(batch(0), True).sum(), wrapper.flat_param0)
    loss_of(wrapper).backward()
    assert wrapper.extra.weight.grad is None


def test_a_custom_function_takes_a_member():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    _, wrapper = pair(nn.Linear(2, 2, bias=False), "flat")
    (grad,) = torch.autograd.grad(Double.apply(wrapper.weight).sum(), wrapper.flat_param0)
    assert grad.tolist() == [2] * 4


def test_annotations_are_readable_in_forward_and_make_ordinary_parameters():
    _, wrapper = pair(sk.annotate(mlp(), NoDecay, "0.bias"), "flat")
    seen = []
    wrapper[0].register_forward_pre_hook(lambda module, args: seen.append(module.bias))
    wrapper(batch(0))
    assert isinstance(seen[0], NoDecay) and isinstance(seen[0], sk.IndirectParameter)
    assert type(sk.strip(seen[0])) is nn.Parameter and type(NoDecay(wrapper[0].weight)) is NoDecay


def test_a_no_op_cast_between_forward_and_backward():
    plain, wrapper = pair(mlp(), "flat")
    loss = loss_of(wrapper)
    wrapper.cpu()
    loss.backward(), loss_of(plain).backward()
    torch.testing.assert_close(grads(wrapper), grads(plain))


def test_unflattening_between_forward_and_backward_is_reported():
    _, wrapper = pair(nn.Linear(5, 3), "flat")
    loss = loss_of(wrapper)
    wrapper.unflatten()
    with pytest.raises(sk.SubclassError, match="between forward and backward"):
        loss.backward()
