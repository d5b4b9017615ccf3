"""The subclass survives copies, checkpoints and the moves that a module makes."""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
from collections.abc import Callable, Iterator

import torch

from ..._core.pytree import inner_tensors, leaf_tensors
from ..outcomes import Skip, Wrong
from ..values import is_plain
from ..workers import is_local
from .trial import Check, Experiment, Layer, Trial, apply

copying = Check("copying")
saving = Check("saving")
modules = Check("modules")


def _nested(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    yield tensor
    for inner in inner_tensors(tensor).values():
        yield from _nested(inner)


def _copy(trial: Trial, duplicate: Callable[[torch.Tensor], torch.Tensor]) -> None:
    made = trial.pair()[0]
    trial.same_tensor("the copy", duplicate(made), made)


def _separate_copy(trial: Trial, duplicate: Callable[[torch.Tensor], torch.Tensor]) -> None:
    made, before = trial.pair()
    twin = duplicate(made)
    trial.same_tensor("the copy", twin, made)
    # A tensor that cannot be written to may share what it likes.
    with contextlib.suppress(Exception):
        twin.copy_(trial.wrap(before * 3))
    trial.same("after a write to its copy, the original", made, before, exact=True)


@contextlib.contextmanager
def _needs_import(tensor: torch.Tensor) -> Iterator[None]:
    """Skips a failure to pickle that comes only from where the class was defined."""
    try:
        yield
    except (AttributeError, pickle.PicklingError) as error:
        local = [type(t).__qualname__ for t in _nested(tensor) if is_local(type(t))]
        if any(f"{name}'" in str(error) for name in local):
            raise Skip(f"pickle cannot name the local class {local[0]}") from error
        raise


def pickled(tensor: torch.Tensor) -> torch.Tensor:
    with _needs_import(tensor):
        data = pickle.dumps(tensor)
    return pickle.loads(data)


def saved(tensor: torch.Tensor, weights_only: bool = False) -> torch.Tensor:
    file = io.BytesIO()
    with _needs_import(tensor):
        torch.save(tensor, file)
    file.seek(0)
    allowed = torch.serialization.get_safe_globals()
    # Leaving `safe_globals` removes what it was given, even if it was allowed before.
    classes = {type(t) for t in _nested(tensor) if not is_plain(t) and type(t) not in allowed}
    with torch.serialization.safe_globals(list(classes)):
        return torch.load(file, weights_only=weights_only)


def _by_operator(run: Callable[..., None], operator: Callable[..., torch.Tensor]) -> Experiment:
    def case(trial: Trial) -> None:
        if isinstance(trial.pair()[0], torch.nn.Parameter):
            raise Skip("what an operator makes of a parameter need not keep its class")
        run(trial, operator)

    return case


copying.cases["detach"] = _by_operator(_copy, lambda x: x.detach())
copying.cases["clone"] = _by_operator(_separate_copy, lambda x: x.clone())
copying.table(_copy, copy=copy.copy)
copying.table(_separate_copy, deepcopy=copy.deepcopy, pickle=pickled)
saving.table(_copy, torch_save=saved, weights_only=lambda x: saved(x, weights_only=True))


@saving.case
def _state_dict(trial: Trial) -> None:
    made = trial.pair()[0]
    trial.same("the entry", trial.layer(made).state_dict()["weight"], made, exact=True)


@saving.case
def _assign(trial: Trial) -> None:
    made, other = trial.pair()[0], trial.pair()[0]
    layer = trial.layer(other)
    layer.load_state_dict({"weight": made}, assign=True)
    trial.same_tensor("the assigned parameter", layer.weight, made)


def _load(trial: Trial, convert: Callable[[Trial, torch.Tensor], torch.Tensor]) -> None:
    made, before = trial.pair()
    layer, source = trial.layer(made), convert(trial, before * 3)
    layer.load_state_dict({"weight": source})
    trial.same_class("the loaded parameter", layer.weight, made)
    trial.holds("the loaded parameter", layer.weight, trial.value(source), before)


saving.table(_load, load_subclass=Trial.wrap, load_plain=lambda trial, plain: plain)


@saving.case
def _into_plain(trial: Trial) -> None:
    made, plain = trial.pair()
    trial.needs_plain_target(made)
    layer = trial.layer(trial.random())
    layer.load_state_dict({"weight": made})
    trial.same("the plain parameter", layer.weight, plain, exact=True)


def _kept(trial: Trial, move: Callable[[Layer], Layer]) -> None:
    made, plain = trial.pair()
    layer, batch = move(trial.layer(made)), trial.batch()
    if not isinstance(layer.weight, torch.nn.Parameter):
        raise Wrong("the weight is no longer a parameter")
    trial.same_tensor("the parameter", layer.weight, made)
    trial.same("the module's output", layer(batch), apply(plain, batch))


modules.table(
    _kept,
    parameter=lambda layer: layer,
    # A move that changes nothing, which is named after the default device.
    to_cpu=lambda layer: layer.to(layer.weight.device),
    deepcopy=copy.deepcopy,
)


def _moved(trial: Trial, move: Callable[[Layer], Layer], *, has_values: bool = True) -> None:
    made, plain = trial.pair()
    got, wanted = (move(trial.layer(t)).weight for t in (made, plain))
    trial.same_class("the moved parameter", got, made)
    if has_values and not wanted.is_meta:
        trial.same("the moved parameter", got, wanted)
    elif (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        raise Wrong(f"the moved parameter is {got.dtype} of shape {tuple(got.shape)}")
    for part in _nested(got):
        if part.device != wanted.device:
            raise Wrong(f"after a move to {wanted.device}, an inner tensor is on {part.device}")


modules.table(
    _moved,
    to_float64=lambda layer: layer.to(torch.float64),
    to_bfloat16=lambda layer: layer.to(torch.bfloat16),
    to_meta=lambda layer: layer.to("meta"),
)


@modules.case
def _to_empty(trial: Trial) -> None:
    _moved(trial, lambda layer: layer.to("meta").to_empty(device=trial.device), has_values=False)


@modules.case
def _share_memory(trial: Trial) -> None:
    made, plain = trial.pair()
    weight = trial.layer(made).share_memory().weight
    trial.same("the shared parameter", weight, plain, exact=True)
    if not all(part.is_shared() for part in leaf_tensors(weight)):
        raise Wrong("share_memory() left the data in private memory")
