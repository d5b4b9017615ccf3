"""Several optimizers that look like one."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _compat
from .._core.transaction import Transaction
from ..errors import ArgumentError


class JointOptimizer(Optimizer):
    """Shows the groups and state of its parts. It reads them anew, as loading replaces them."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        # Schedulers look here for momentum or betas, and then set it in every group.
        defaults = {
            key: value
            for key, value in parts[0].defaults.items()
            if all(key in part.defaults for part in parts)
        }
        # Optimizer.__init__ would make groups of its own; this sets up the hooks and nothing else.
        self.__setstate__({"defaults": defaults, "_parts": list(parts)})

    _parts: list[Optimizer]

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "_parts": self._parts}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self._parts for group in part.param_groups]

    @property
    def state(self) -> MutableMapping[Any, Any]:  # type: ignore[override]
        return self._parts[0].state if len(self._parts) == 1 else _JointState(self._parts)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group to the first optimizer, which is the default one."""
        first = self._parts[0]
        first.add_param_group(param_group)
        added = {id(param) for param in first.param_groups[-1]["params"]}
        if any(id(param) in added for part in self._parts[1:] for param in parameters_of(part)):
            first.param_groups.pop()
            raise ArgumentError(
                f"{type(self).__name__}.add_param_group: an override already has one of these "
                "parameters.\nAdd each parameter once."
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self._parts:
            part.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """In torch's usual format, with the parameters numbered through all the groups."""
        for hook in _compat.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        joint: dict[str, Any] = {"state": {}, "param_groups": []}
        offset = 0
        for part in self._parts:
            own = part.state_dict()
            numbers = {old: offset + i for i, old in enumerate(_numbers_in(own["param_groups"]))}
            own = _renumbered(own["param_groups"], own, numbers)
            joint["state"] |= own.pop("state")
            joint["param_groups"] += own.pop("param_groups")
            joint |= own
            offset += len(numbers)
        for hook in _compat.optimizer_hooks(self, "state_dict_post"):
            joint = hook(self, joint) or joint
        return joint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads all the optimizers, or none."""
        state_dict = dict(state_dict)
        for hook in _compat.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        groups = list(state_dict.get("param_groups", []))
        ours, theirs = ([len(g["params"]) for g in each] for each in (self.param_groups, groups))
        if ours != theirs:
            raise ArgumentError(
                f"{type(self).__name__}.load_state_dict: its groups have {ours} parameters, and "
                f"those of the state have {theirs}.\nBuild it with the same model and overrides."
            )
        with Transaction() as undo:
            for part in self._parts:
                undo.on_rollback(vars(part).update, dict(vars(part)))
                own, groups = groups[: len(part.param_groups)], groups[len(part.param_groups) :]
                numbers = {old: new for new, old in enumerate(_numbers_in(own))}
                part.load_state_dict(_renumbered(own, state_dict, numbers))
        for hook in _compat.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _numbers_in(groups: list[dict[str, Any]]) -> list[Any]:
    return [number for group in groups for number in group["params"]]


def _renumbered(
    groups: list[dict[str, Any]], saved: dict[str, Any], numbers: dict[Any, int]
) -> dict[str, Any]:
    """`saved` with only these groups. State that belongs to no parameter is kept."""
    others = set(_numbers_in(saved["param_groups"])) - numbers.keys()
    return {
        **saved,
        "state": {numbers.get(k, k): v for k, v in saved["state"].items() if k not in others},
        "param_groups": [{**g, "params": [numbers[n] for n in g["params"]]} for g in groups],
    }


class _JointState(MutableMapping[Any, Any]):
    def __init__(self, parts: list[Optimizer]) -> None:
        self._parts = parts

    def _holder(self, key: Any) -> Any:
        for part in self._parts:
            if key in part.state:
                return part.state
        owners = (part for part in self._parts if any(p is key for p in parameters_of(part)))
        return next(owners, self._parts[0]).state

    def __contains__(self, key: object) -> bool:
        return any(key in part.state for part in self._parts)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __getitem__(self, key: Any) -> Any:
        return self._holder(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holder(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holder(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return (key for part in self._parts for key in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._parts)
