"""What a user does to a model. Each step acts on both sides, and the machine then compares them."""

import contextlib
import copy
import dataclasses
import io
import os
import pickle
import tempfile
from collections.abc import Callable

import torch
from torch import nn

import subclasskit as sk
from tests.device import DEVICE

from .oracle import assert_matches, leaves_of, slot
from .stacks import ANNOTATIONS, MODES, NAMES, STACKS, Net
from .writes import WRITES

CHECKPOINTS = {"no checkpoint": None, "checkpoint": False, "reentrant checkpoint": True}


@dataclasses.dataclass(frozen=True)
class Step:
    run: Callable
    when: Callable
    often: int
    options: dict


STEPS = {}


def step(when=lambda life: True, often=1, **options):
    """Adds a step. Each option lists the values that are drawn for the argument of its name."""

    def add(run):
        STEPS[run.__name__] = Step(run, when, often, options)
        return run

    return add


def loss_of(out):
    return out.to(torch.promote_types(out.dtype, torch.float32)).cos().mean()


def backward_both(life, ours, plain=None, contexts=MODES["no mode"], precision=None):
    """Runs forward and backward on each side, and compares the results and the input's gradient."""
    results = []
    sides = zip((ours, plain or life.twin), contexts, life.batch(), strict=True)
    for forward, context, (tokens, x) in sides:
        with context():
            with torch.autocast(DEVICE.type, precision, enabled=precision is not None):
                out = forward(tokens, x)
            loss_of(out).backward()
        results.append((out, x.grad))
    for what, pair in zip(("output", "input's gradient"), zip(*results, strict=True), strict=True):
        assert_matches(f"the {what}", *pair, precision)
    life.precision = precision


def step_both(life):
    for optimizer in life.optimizers():
        optimizer.step()
    life.writes += 2  # AdamW writes once to decay and once to update.


@torch.no_grad()
def scribble(model):
    for param in model.parameters():
        if param.requires_grad:
            param.mul_(-3)


def through_torch_save(value, weights_only):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


# Training


@step(often=2, mode=list(MODES), recompute=list(CHECKPOINTS), autocast=["exact", "autocast"])
def accumulate(life, mode, recompute, autocast):
    low = torch.bfloat16 if autocast == "autocast" and life.dtype is torch.float32 else None
    reentrant = CHECKPOINTS[recompute]
    backward_both(life, lambda *x: life.model(*x, reentrant), None, MODES[mode], low)


@step(often=3, recompute=list(CHECKPOINTS), then=["keep gradients", "set to None", "zero"])
def train(life, recompute, then):
    (ours, plain), reentrant = life.optimizers(), CHECKPOINTS[recompute]
    if life.stepped == "ModuleOptimizer" and then == "set to None":
        inputs, same = life.batch()
        ours.backward(loss_of(life.model(*inputs, reentrant)))
        loss_of(life.twin(*same)).backward()
        plain.step()
        plain.zero_grad()
        life.writes += 2
        assert_matches("the input's gradient", inputs[1].grad, same[1].grad)
        return
    backward_both(life, lambda *x: life.model(*x, reentrant))
    step_both(life)
    if then != "keep gradients":
        ours.zero_grad(set_to_none=then == "set to None")
        plain.zero_grad(set_to_none=then == "set to None")


def has_gradients(life):
    return any(leaf.grad is not None for leaf in life.twin.parameters())


@step(has_gradients, by=["norm", "value"], foreach=[None, True])
def clip_and_step(life, by, foreach):
    sides = life.stepped_parameters(), life.twin.parameters()
    if by == "norm":
        norms = [nn.utils.clip_grad_norm_(params, 0.1, foreach=foreach) for params in sides]
        assert_matches("the norm", *norms)
    else:
        for params in sides:
            nn.utils.clip_grad_value_(params, 0.02, foreach=foreach)
    life.check()
    step_both(life)


def backward_around(life, change):
    """Backward uses the values that forward saw, or raises torch's error."""
    inputs, same = life.batch()
    loss = loss_of(life.model(*inputs))
    leaves = [leaf for _, leaf in life.pairs()]
    expected = torch.autograd.grad(loss_of(life.twin(*same)), [same[1], *leaves])
    change()
    life.zero_grad()
    try:
        loss.backward()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        life.zero_grad()
    else:
        assert_matches("the input's gradient", inputs[1].grad, expected[0])
        for leaf, grad in zip(leaves, expected[1:], strict=True):
            leaf.grad = grad.clone()


@step(name=NAMES, through=["the weight", "its parameter", "its field", "a flat buffer"])
def write_before_backward(life, name, through):
    weight = life.twin.weights[name]
    if not weight.stack.writable or (through == "a flat buffer" and not life.flat):
        return

    # Reading a buffer links the members that were replaced, which is refused after a forward.
    buffer = life.model.flat_param0 if through == "a flat buffer" else None

    @torch.no_grad()
    def negate():
        target = life.tensor(name)
        if through == "its parameter":
            target = next(iter(leaves_of(life.net, name, weight).values()))
        elif through == "a flat buffer":
            target = buffer
        while through == "its field" and sk.layers(target):
            target = next(iter(sk.tensors_in(sk.fields_of(target))))
        target.neg_()

    backward_around(life, negate)
    negate()
    if weight.exposed and through == "the weight":
        # The value is as it was, but it has been encoded anew.
        weight.write(weight.value())


# torch's fused kernels do not tell autograd of their writes, so plain torch is no oracle for them.
@step(lambda life: "fused" not in life.optimizer_name)
def step_before_backward(life):
    backward_both(life, life.model)
    backward_around(life, lambda: step_both(life))


@step(lambda life: not life.net.attends)  # torch's fused attention has no second derivative.
def penalize_gradient(life):
    for model, (tokens, x) in zip((life.model, life.twin), life.batch(), strict=True):
        (grad,) = torch.autograd.grad(loss_of(model(tokens, x)), x, create_graph=True)
        (grad * 8).square().sum().backward()


@step(overflow=[False, True])
def train_with_scaler(life, overflow):
    if overflow and life.optimizer_name == "fused SGD":
        return  # When torch skips the first step, it leaves the momentum uninitialized.
    life.zero_grad()
    sides = zip((life.model, life.twin), life.optimizers(), life.batch(), strict=True)
    for model, optimizer, inputs in sides:
        scaler = torch.amp.GradScaler(DEVICE.type)
        scaler.scale(loss_of(model(*inputs)) * (torch.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
    life.writes += 2


@step(context=["no_grad", "inference_mode"], mode=list(MODES))
def evaluate(life, context, mode):
    results = []
    for model, entered, inputs in zip(
        (life.model, life.twin), MODES[mode], life.batch(), strict=True
    ):
        with getattr(torch, context)(), entered():
            results.append(model(*inputs))
    assert_matches("the output", *results)


@step(kind=["transparent", "encoded", "encoded around encoded", "with gaps"])
def attend_to_wrapper(life, kind):
    """The network's keys are a view of a weight. These reach the kernel as they were built."""
    queries, keys = life.random(2, 1, 1, 4, 4)
    attend = nn.functional.scaled_dot_product_attention
    wrapped = STACKS[kind].wrap(keys.clone())
    assert_matches("attention", attend(queries, wrapped, keys), attend(queries, keys, keys))


# One compilation takes as long as dozens of whole life cycles.
@step(lambda life: life.seed % 32 == 17, gradients=["after zero_grad", "onto gradients"])
def compile_and_accumulate(life, gradients):
    if gradients == "after zero_grad":
        life.zero_grad()
    torch.compiler.reset()
    backward_both(life, torch.compile(life.model, backend="aot_eager"))


@step(lend=["parameters", "clones"])
def functional_call(life, lend):
    params = life.model.named_parameters()
    lent = {name: param.clone() if lend == "clones" else param for name, param in params}
    backward_both(life, lambda *x: torch.func.functional_call(life.model, lent, x))


@step(name=NAMES)
def lend_plain_tensor(life, name):
    weight = life.twin.weights[name]
    if weight.exposed:
        return  # torch writes a value that is lent to a parametrized name into the model.
    ours = life.random(*weight.value().shape).requires_grad_()
    plain = ours.detach().clone().requires_grad_()
    backward_both(
        life,
        lambda *x: torch.func.functional_call(life.net, {name: ours}, x),
        lambda *x: life.twin(*x, lent={weight: plain}),
    )
    assert_matches("the gradient of the lent tensor", ours.grad, plain.grad)
    life.check()
    life.restart()  # A flat buffer refuses a step while one member has no gradient.


@step(by=["reference", "copy"])
def accumulate_through_clone(life, by):
    backward_both(life, sk.module_clone(life.model, by=by))


# Writes


@step(often=4, name=NAMES, how=list(WRITES))
def write(life, name, how):
    weight, target = life.twin.weights[name], life.tensor(name)
    source = life.random(*target.shape)
    # A random fill follows the order of memory, so the twin's tensor takes the same strides.
    plain = torch.empty_strided(target.shape, target.stride(), dtype=life.dtype, device=DEVICE)
    with torch.no_grad():
        if not weight.stack.writable:
            with life.refused("encode"):
                WRITES[how](target, source)
            return
        if weight.exposed and weight.kind == "row-wise":
            # Rows that are not written keep their trained fields, but the twin encodes all anew.
            target.copy_(weight.value())
        for tensor in (target, plain.copy_(weight.value())):
            torch.manual_seed(life.seed)
            WRITES[how](tensor, source.clone())
    weight.write(plain)
    life.writes += 1


@step(name=NAMES, how=["copy_", ".data =", "load_state_dict"])
def write_same_stack(life, name, how):
    weight, target = life.twin.weights[name], life.tensor(name)
    source = life.random(*target.shape)
    wrapped = (weight.stack.wrap or torch.clone)(source.clone())
    if how == ".data =":
        target.data = wrapped
    elif how == "copy_" or weight.exposed:
        target.detach().copy_(wrapped)
    else:
        life.model.load_state_dict({name: wrapped}, strict=False)
    weight.write(source)
    life.writes += 1


@step(name=NAMES)
def load_dense(life, name):
    weight = life.twin.weights[name]
    source = life.random(*weight.value().shape)
    if weight.exposed:
        setattr(*slot(life.net, name), source.clone())
    elif weight.stack.writable:
        life.model.load_state_dict({name: source.clone()}, strict=False)
    else:
        return
    weight.write(source)
    life.writes += 1


@step()
def vector_to_parameters(life):
    ours, plain = zip(*life.pairs(), strict=True)
    # parameters_to_vector takes contiguous tensors only.
    vectors = [torch.cat([p.detach().flatten() for p in params]) for params in (ours, plain)]
    assert_matches("the vector", *vectors)
    for params in (ours, plain):
        nn.utils.vector_to_parameters(vectors[1] * 0.75, params)
    life.writes += 1


# Copies, files and casts

COPIES = {
    "deepcopy": copy.deepcopy,
    "module_clone": lambda model: sk.module_clone(model, by="deepcopy"),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": lambda model: through_torch_save(model, weights_only=False),
}


@step(how=list(COPIES))
def go_on_with_copy(life, how):
    if how in ("pickle", "torch.save") and "exposed" in life.features():
        return  # torch pickles no parametrized module.
    life.restart()
    original = life.model
    life.adopt(COPIES[how](original))
    scribble(original)


@step(through=["deepcopy", "torch.save"], assign=["in place", "assign"])
def restore_state_dict(life, through, assign):
    state = life.model.state_dict()
    state = copy.deepcopy(state) if through == "deepcopy" else through_torch_save(state, True)
    scribble(life.model)
    if assign == "assign":
        life.restart()
    life.model.load_state_dict(state, assign=assign == "assign")
    if assign == "assign":
        life.tie()  # torch gives each name a parameter of its own.


@step(lambda life: "read-only" not in life.features())
def restore_from_meta(life):
    life.restart()
    state = copy.deepcopy(life.model.state_dict())
    life.model.to("meta")
    life.model.to_empty(device=DEVICE)
    life.tie()  # torch gives each name a parameter of its own.
    life.model.load_state_dict(state)


@step()
def extract_and_recover(life):
    life.restart()
    state = sk.extract_state_dict(life.model, by="deepcopy")
    scribble(life.model)
    sk.recover_state_dict(life.model, state)


@step(lambda life: life.has_optimizers)
def resume_optimizer(life):
    states = [through_torch_save(optimizer.state_dict(), True) for optimizer in life.optimizers()]
    life.drop_optimizers()
    for optimizer, state in zip(life.optimizers(), states, strict=True):
        optimizer.load_state_dict(state)


@step(into=["itself", "a plain model", "a meta model"])
def save_and_load(life, into):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.safetensors")
        sk.save(life.model, path)
        scribble(life.model)
        if into == "itself":
            life.zero_grad()
            sk.load(life.model, path)
        else:
            fresh = Net(life.net.attends, "meta" if into == "a meta model" else DEVICE)
            life.adopt(sk.load(fresh, path, device=DEVICE))


CASTS = {
    "same device": [],
    "float64": [torch.float64],
    "float32": [torch.float32],
    "through bfloat16": [torch.bfloat16, torch.float32],
}


@step(to=list(CASTS))
def cast(life, to):
    life.model.to(DEVICE)
    for dtype in CASTS[to]:
        life.model.to(dtype)
        for weight in life.twin.distinct().values():
            weight.cast(dtype)
        life.dtype = dtype
        life.drop_optimizers()


# Changes of the stack


@step(lambda life: not life.flat, name=NAMES, kind=list(STACKS), expose=[False, True])
def wrap(life, name, kind, expose):
    life.restart()
    life.wrap(name, kind)
    if expose:
        life.expose(name)


@step(lambda life: not life.flat, name=NAMES, annotations=list(ANNOTATIONS)[1:])
def annotate(life, name, annotations):
    if not life.twin.weights[name].exposed:
        life.annotate(name, annotations)


@step(leaf=["members", "flat"])
def flatten_or_unflatten(life, leaf):
    if life.flat:
        life.model, life.flat = life.model.unflatten(), None
        life.drop_optimizers()
    else:
        life.flatten(leaf)


@step(lambda life: not life.flat, name=NAMES)
def flatten_one_parameter(life, name):
    weight = life.twin.weights[name]
    refusal = life.refused(name.split(".")[1]) if weight.stack.encoded else contextlib.nullcontext()
    if not weight.exposed:
        with refusal:
            sk.FlattenParamsWrapper(life.net, [[life.tensor(name)]]).unflatten()
