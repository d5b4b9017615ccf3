"""Training on flat buffers, and the top Hessian eigenvalue by power iteration.

An optimizer pays a fixed cost for each tensor, so a model of many small tensors spends much of its
step there. Second-order methods have a related chore: they want the weights as one vector, and get
a list. `sk.FlattenParamsWrapper` moves the parameters into a few buffers and leaves the model as it
was. The optimizer then steps the buffers, and with `leaf="flat"` autograd differentiates with
respect to one, so a Hessian-vector product is two calls of `torch.autograd.grad`.

Limits: flattening saves no time on large tensors, and suits only optimizers that treat each element
alone. Power iteration finds the eigenvalue of largest magnitude, and is slow when the next one is
close to it.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk


@sk.parameter
class NoDecay(nn.Parameter):
    pass


def train(model, params, x, y, steps=40):
    """The same loop for `parameters()` and `flat_parameters()`: buffers carry annotations too."""
    params = list(params)
    decayed = [p for p in params if not isinstance(p, NoDecay)]
    spared = [p for p in params if isinstance(p, NoDecay)]
    groups = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()


def top_eigenvalue(loss, flat, tolerance=1e-6, steps=1000):
    """The eigenvalue of largest magnitude of the Hessian of `loss` with respect to `flat`."""
    (grad,) = torch.autograd.grad(loss, flat, create_graph=True)
    product = torch.randn_like(flat)
    for _ in range(steps):
        vector = product / product.norm()
        (product,) = torch.autograd.grad(grad, flat, vector, retain_graph=True)
        value = vector @ product
        if (product - value * vector).norm() <= tolerance * value.abs():
            return value
    raise RuntimeError(f"Power iteration did not converge in {steps} steps.")


def eigenvalues_of_the_whole_hessian(model, x, y):
    named = dict(model.named_parameters())

    def loss(vector):
        parts = vector.split([p.numel() for p in named.values()])
        params = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
        return F.mse_loss(torch.func.functional_call(model, params, x), y)

    weights = nn.utils.parameters_to_vector(named.values())
    return torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, weights))


def main():
    torch.manual_seed(0)
    blocks = [part for _ in range(4) for part in (nn.Linear(6, 6), nn.LayerNorm(6), nn.Tanh())]
    plain = sk.annotate(nn.Sequential(*blocks, nn.Linear(6, 1)).double(), NoDecay, "*.bias")
    x = torch.randn(64, 6, dtype=torch.float64)
    y = x[:, :1] * x[:, 1:2]

    model = sk.FlattenParamsWrapper(copy.deepcopy(plain))
    train(model, model.flat_parameters(), x, y)
    train(plain, plain.parameters(), x, y)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    tensors, buffers = len(list(plain.parameters())), len(list(model.flat_parameters()))
    print(f"Stepping {buffers} buffers gives the weights that stepping {tensors} tensors gives.")

    # One bucket for everything, whatever the annotations, so that the Hessian is the whole one.
    module = model.unflatten()
    model = sk.FlattenParamsWrapper(module, [module.parameters()], leaf="flat")
    found = top_eigenvalue(F.mse_loss(model(x), y), model.flat_param0)
    expected = max(eigenvalues_of_the_whole_hessian(plain, x, y), key=abs)
    torch.testing.assert_close(found, expected)
    print(f"Top Hessian eigenvalue: {found:.6f} by power iteration, {expected:.6f} by eigvalsh.")


if __name__ == "__main__":
    main()
