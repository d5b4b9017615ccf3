"""Second-order meta-learning (MAML) with `sk.module_clone`.

MAML looks for weights that fit a new task after a few gradient steps, so it differentiates through
those steps. An ordinary optimizer writes in place and leaves nothing to differentiate. Here each
task adapts a clone of the model whose tensors stay in the graph. The model is ordinary module code,
and its tied weight and its annotated inner learning rates carry over to every step.

Limits: memory grows with the number of inner steps, and the tasks run one after another, where
`torch.func.vmap` would batch them.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk

INNER_STEPS = 2


@sk.parameter
class InnerRate(nn.Parameter):
    inner_lr: float = 0.01


def adapt(model, x, y):
    """A clone of the model after a few steps on (x, y). Gradients flow back through the steps."""
    clone = sk.module_clone(model, by="copy")
    for _ in range(INNER_STEPS):
        params = list(clone.parameters())  # a tied weight appears once
        grads = torch.autograd.grad(F.mse_loss(clone(x), y), params, create_graph=True)
        stepped = {p: p - p.inner_lr * grad for p, grad in zip(params, grads, strict=True)}
        state = sk.extract_state_dict(clone)
        new = tuple({name: stepped[p] for name, p in own.items()} for own in state.params)
        sk.recover_state_dict(clone, state._replace(params=new))
    return clone


def meta_loss(model, tasks):
    losses = [F.mse_loss(adapt(model, x, y)(query), answer) for x, y, query, answer in tasks]
    return torch.stack(losses).mean()


def sine_task():
    """Ten points to learn a sine wave from, and ten to be tested on."""
    amplitude, phase = 0.5 + 2 * torch.rand(()), math.pi * torch.rand(())
    x, query = 6 * torch.rand(2, 10, 1) - 3
    return x, amplitude * torch.sin(x + phase), query, amplitude * torch.sin(query + phase)


def meta_gradient_by_torch_func(model, task):
    x, y, query, answer = task
    rates = {name: param.inner_lr for name, param in model.named_parameters()}

    def loss(params, x, y):
        return F.mse_loss(torch.func.functional_call(model, params, x), y)

    def after_adapting(params):
        for _ in range(INNER_STEPS):
            grads = torch.func.grad(loss)(params, x, y)
            params = {name: params[name] - rates[name] * grads[name] for name in params}
        return loss(params, query, answer)

    return torch.func.grad(after_adapting)({n: p.detach() for n, p in model.named_parameters()})


def main():
    torch.manual_seed(0)
    hidden = [part for _ in range(2) for part in (nn.Linear(32, 32), nn.Tanh())]
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), *hidden, nn.Linear(32, 1))
    model[4].weight = model[2].weight
    sk.annotate(model, InnerRate)
    sk.annotate(model, InnerRate, where="*.bias", inner_lr=0.05)

    task = sine_task()
    meta_loss(model, [task]).backward()
    ours = {name: param.grad for name, param in model.named_parameters()}
    torch.testing.assert_close(ours, meta_gradient_by_torch_func(model, task))
    print("The meta-gradient matches torch.func.")

    held_out = [sine_task() for _ in range(30)]
    before = meta_loss(model, held_out).item()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        meta_loss(model, [sine_task() for _ in range(3)]).backward()
        optimizer.step()
    unadapted = sum(F.mse_loss(model(query), answer).item() for *_, query, answer in held_out)
    print(f"Squared error on {len(held_out)} new sine waves:")
    print(f"  random weights, after {INNER_STEPS} steps:       {before:.3f}")
    print(f"  meta-learned weights, as they are:   {unadapted / len(held_out):.3f}")
    after = meta_loss(model, held_out).item()
    print(f"  meta-learned weights, after {INNER_STEPS} steps: {after:.3f}")


if __name__ == "__main__":
    main()
