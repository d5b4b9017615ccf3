"""The companions of a propagating wrapper stay with their elements, and none is dropped.

Where elements only move, plain torch on each companion is the reference. What a rule computes is
the class's own affair, but it must depend on every companion and treat all positions alike.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._core.protocols import WrapperTensor
from ...errors import SubclassError
from ...wrappers import fields_of, layers
from ..outcomes import NO_COMPANIONS, Skip, Wrong, skip_on_error
from ..values import companion_names
from .execution import compiled_anew
from .persistence import pickled, saved
from .trial import Check, Trial

Tensor = torch.Tensor
companions = Check("companions")


def _core(t: Tensor) -> Any:
    return t._sk_unwrap_transparent() if isinstance(t, WrapperTensor) else t


def _tensors(trial: Trial, t: Tensor) -> dict[str, Tensor]:
    """Copies of the value and the companions, by name."""
    fields = fields_of(_core(t)) if companion_names(_core(t)) else {"": t}
    return {name: trial.value(field) for name, field in fields.items() if torch.is_tensor(field)}


def _sample(trial: Trial) -> Tensor:
    """A wrapper whose companions differ from place to place, and from what `lift` would give."""
    made = trial.wrap(trial.random())
    names = companion_names(_core(made))
    if not names:
        raise Skip(NO_COMPANIONS)
    for name in names:
        _vary(made, name)
    return made


def _vary(made: Tensor, name: str, flag: bool | None = None) -> None:
    """Changes one companion in place, in a direction that the class's constructor accepts."""
    core = _core(made)
    fields = fields_of(core)
    old = fields[name]
    if old.dtype == torch.bool:
        options = [torch.rand(old.shape) < (0.5 if flag is None else flag)]
    else:
        noise = (torch.rand(old.shape) * 2 + 0.5).to(old.device, old.dtype)
        options = [old + noise, old - noise]
    given = {field.name: fields[field.name] for field in core._sk_fields if field.init}
    for new in options:
        with contextlib.suppress(Exception):
            layers(core)[0](**given | ({name: new.to(old.device)} if name in given else {}))
            old.copy_(new)
            return
    raise Skip(f"the class refuses other values for `{name}`")


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    """A refusal drops nothing, and the other checks report it."""
    try:
        yield
    except SubclassError as error:
        raise Skip(str(error).partition("\n")[0]) from error


def _require(trial: Trial, result: Tensor, wanted: dict[str, Tensor], what: str = "") -> None:
    got = _tensors(trial, result)
    if got.keys() != wanted.keys():
        raise Wrong(f"the result is a {type(result).__name__}, so the companions were dropped")
    for name, expected in wanted.items():
        trial.same(f"{what}`{name}`", got[name], expected, exact=True)


def _moved(trial: Trial, move: Callable[[Tensor, Tensor], Tensor]) -> None:
    x, y = _sample(trial), _sample(trial)
    first, second = _tensors(trial, x), _tensors(trial, y)
    with skip_on_error("plain torch raises"):
        wanted = {name: move(first[name], second[name]) for name in first}
    with _if_supported():
        _require(trial, move(x, y), wanted)


def _alternate(x: Tensor) -> Tensor:
    return (torch.arange(x.numel(), device=x.device) % 3 == 0).view(x.shape)


def _set_rows(x: Tensor, y: Tensor) -> Tensor:
    x[1:] = y[:-1]
    return x


def _set_data(x: Tensor, y: Tensor) -> Tensor:
    x.data = y
    return x


companions.table(
    _moved,
    transpose=lambda x, y: x.transpose(0, -1),
    t=lambda x, y: x.t(),
    view=lambda x, y: x.view(x.shape[::-1]),
    reshape_transposed=lambda x, y: x.transpose(0, -1).reshape(-1),
    select=lambda x, y: x[-1],
    slice=lambda x, y: x[..., 1::2],
    expand=lambda x, y: x.expand(2, *x.shape),
    chunk=lambda x, y: x.chunk(2)[-1],
    flip=lambda x, y: x.flip(0),
    index=lambda x, y: x[torch.tensor([-1, 0, 0], device=x.device)],
    index_select=lambda x, y: x.index_select(0, torch.tensor([1, 0], device=x.device)),
    gather=lambda x, y: x.gather(0, _alternate(x).long()),
    cat=lambda x, y: torch.cat([x, y]),
    stack=lambda x, y: torch.stack([x, y], -1),
    where=lambda x, y: torch.where(_alternate(x), x, y),
    clone=lambda x, y: x.clone(),
    detach=lambda x, y: x.detach(),
    to=lambda x, y: x.to(x.device, copy=True),
    copy=lambda x, y: x.copy_(y),
    setitem=_set_rows,
    assign_data=_set_data,
    deepcopy=lambda x, y: copy.deepcopy(x),
    pickle=lambda x, y: pickled(x),
    torch_save=lambda x, y: saved(x),
)


@companions.case
def _cast(trial: Trial) -> None:
    x = _sample(trial)
    with _if_supported():
        result = x.to(torch.promote_types(x.dtype, torch.float64))
    dtypes = {name: t.dtype for name, t in _tensors(trial, result).items()}
    _require(trial, result, {n: t.to(dtypes.get(n)) for n, t in _tensors(trial, x).items()})


def _rejoin(x: Tensor, y: Tensor) -> Tensor:
    return torch.cat([x[1:], y[:1]])


@companions.case
def _compile(trial: Trial) -> None:
    x, y = _sample(trial), _sample(trial)
    wanted = _tensors(trial, _rejoin(x, y))
    _require(trial, compiled_anew(trial, _rejoin, dynamic=False)(x, y), wanted)


def _uses_companions(trial: Trial, function: Callable[..., Tensor], count: int = 1) -> None:
    for name in companion_names(_core(_sample(trial))):
        operands = [_sample(trial) for _ in range(count)]
        for index, varied in enumerate(operands):
            results = []
            # A mask that is partly set can give the same `any` or `all` each time.
            for flag in (True, False, None):
                _vary(varied, name, flag)
                with _if_supported():
                    results.append(_tensors(trial, function(*operands)))
            if all(_alike(results[0], other) for other in results[1:]):
                raise Wrong(f"the result ignores `{name}` of operand {index}, so that was dropped")


def _alike(a: dict[str, Tensor], b: dict[str, Tensor]) -> bool:
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def _elementwise(trial: Trial, function: Callable[..., Tensor], count: int = 1) -> None:
    _uses_companions(trial, function, count)
    operands = [_sample(trial) for _ in range(count)]
    order = torch.randperm(operands[0].numel()).to(operands[0].device)

    def shuffled(t: Tensor) -> Tensor:
        return t.flatten()[order].view(t.shape)

    before = _tensors(trial, function(*operands))
    for name in before.keys() & fields_of(_core(operands[0])):
        for x in operands:
            field = fields_of(_core(x))[name]
            field.copy_(shuffled(field))
    if len(before) > 1:
        wanted = {name: shuffled(t) for name, t in before.items()}
        _require(trial, function(*operands), wanted, "with the elements in another order, ")


companions.table(
    _elementwise,
    neg=lambda x: -x,
    exp=lambda x: x.exp(),
    relu=lambda x: x.relu(),
    add_scalar=lambda x: x + 2,
    mul_scalar=lambda x: x * -3,
)
companions.table(functools.partial(_elementwise, count=2), add=torch.add, mul=torch.mul)
companions.table(
    _uses_companions,
    sum=lambda x: x.sum(0),
    matmul=lambda x: x @ torch.ones(x.shape[-1], 2, dtype=x.dtype, device=x.device),
)


def _in_place(trial: Trial, name: str) -> None:
    x, y = _sample(trial), _sample(trial)
    with _if_supported():
        wanted = _tensors(trial, getattr(x, name)(y))
        getattr(x, f"{name}_")(y)
    if len(wanted) > 1:
        _require(trial, x, wanted, f"after {name}_, ")


companions.table(_in_place, add_in_place="add", mul_in_place="mul")
