"""bfloat16 parameters, each with a float32 copy and a momentum that go wherever it goes.

bfloat16 has 8 significant bits, so a step under about 0.2% of a weight rounds to nothing. The cure
is to step a float32 master copy, usually kept in a list beside the model, which `model.to(device)`
and the checkpoint then miss. Here it is a field of the parameter: `follows=True` moves and saves it
with the parameter, and `keep_dtype=True` keeps casts away from it.

Each step overwrites the parameter from its master. So initialize the model before `add_masters`,
and make any later write to the master. Loading a checkpoint that has no masters raises.
"""

import copy
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk

RATE, MOMENTUM, STEPS = 2e-4, 0.9, 200


@sk.parameter
class Mastered(nn.Parameter):
    master: torch.Tensor = sk.field(follows=True, keep_dtype=True)
    momentum: torch.Tensor = sk.field(follows=True, keep_dtype=True)


def add_masters(model):
    for p in model.parameters():
        master = p.detach().to(torch.float32, copy=True)
        sk.annotate(p, Mastered, master=master, momentum=torch.zeros_like(master))
    return sk.preserve(model)


@torch.no_grad()
def step(model):
    for p in model.parameters():
        p.momentum.mul_(MOMENTUM).add_(p.grad)
        p.copy_(p.master.sub_(p.momentum, alpha=RATE))


def step_in_plain_torch(masters):
    optimizer = torch.optim.SGD(masters, lr=RATE, momentum=MOMENTUM)

    @torch.no_grad()
    def step(model):
        for p, master in zip(model.parameters(), masters, strict=True):
            master.grad = p.grad.to(master.dtype)
        optimizer.step()
        for p, master in zip(model.parameters(), masters, strict=True):
            p.copy_(master)

    return step


def make_model():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


def main():
    torch.manual_seed(0)
    start, x = make_model(), torch.randn(64, 16).bfloat16()
    y = x[:, :4].float().sin()

    def train(model, step, steps):
        for _ in range(steps):
            model.zero_grad()
            F.mse_loss(model(x).float(), y).backward()
            step(model)
        return F.mse_loss(model(x).float(), y).item()

    model = add_masters(copy.deepcopy(start)).bfloat16()
    print(f"{'at the start':36}{train(model, step, 0):.4f}")
    train(model, step, STEPS // 2)
    with tempfile.TemporaryDirectory() as folder:
        sk.save(model, Path(folder, "model.safetensors"))
        with torch.device("meta"):
            resumed = make_model().bfloat16()
        sk.load(resumed, Path(folder, "model.safetensors"))
    print(f"{'Mastered, resumed halfway':36}{train(resumed, step, STEPS // 2):.4f}")

    for dtype in (torch.bfloat16, torch.float32):
        masters = [p.detach().to(dtype, copy=True) for p in start.parameters()]
        loss = train(copy.deepcopy(start).bfloat16(), step_in_plain_torch(masters), STEPS)
        print(f"{f'plain torch, steps in {dtype}'.replace('torch.', ''):36}{loss:.4f}")

    torch.testing.assert_close([p.master for p in resumed.parameters()], masters, rtol=0, atol=0)
    print("The masters match plain torch bit for bit. The first layer's state dict holds:")
    for name, t in resumed[0].state_dict().items():
        print(f"  {name:18}{t.dtype}")


if __name__ == "__main__":
    main()
