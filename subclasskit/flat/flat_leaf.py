"""leaf="flat": the buffer is the leaf of autograd, and its members are outputs of it.

The members get their history once, from a node that saves nothing and so serves every backward
pass. They stay real tensors on the buffer's memory: operators, custom Functions, checkpointing
and the compiler take them at full speed, with no lookup at each use.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _compat
from .._compat import distributed
from .._core.ddp import DDPFinder, ddps_over, new_ddp_checks
from ..errors import SubclassError
from ..parameters import annotations_of
from .bucket import Bucket
from .buffer import require_like
from .contexts import in_normal_mode, uninterrupted, without_modes
from .gradients import Grads
from .indirect import IndirectParameter
from .leaf_state import MEMBER_KEYS, LeafState, cut_history, refuse_earlier_graphs
from .unwrapping import dense, set_annotated_class, unannotated_class
from .versions import ReportsWrites

_grad_fn_of = _compat.raw_grad_fn.__get__


class Member(ReportsWrites, torch.Tensor):
    """A parameter whose `grad_fn` leads to the flat buffer, but which reports `is_leaf=True`."""

    # It is None on the stand-in that the compiler traces with.
    _sk_bucket: FlatLeafBucket | None = None
    _sk_index: int

    # They are repeated here so that they come before a wrapper's in the MRO.
    __copy__ = IndirectParameter.__copy__
    __deepcopy__ = IndirectParameter.__deepcopy__
    __reduce_ex__ = IndirectParameter.__reduce_ex__

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return True

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        return None

    @property
    def grad_dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.dtype

    @property
    def grad(self) -> torch.Tensor | None:
        bucket = self._sk_bucket
        return _compat.raw_grad.__get__(self) if bucket is None else bucket.grads[self._sk_index]

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if (bucket := self._sk_bucket) is None:
            _compat.raw_grad.__set__(self, value)
            return
        if value is not None:
            require_like(self, value, f"{bucket.names[self._sk_index][0]}.grad")
        bucket.grads[self._sk_index] = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def requires_grad(self) -> bool:
        return _compat.raw_requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if self._sk_bucket is None:
            _compat.raw_requires_grad.__set__(self, value)
        elif value and not self.requires_grad:
            self._sk_bucket.attach_to_flat_grad([self._sk_index])
        elif not value:
            cut_history(self)

    def requires_grad_(self, requires_grad: bool = True) -> Member:
        self.requires_grad = requires_grad
        return self

    def retain_grad(self) -> None:
        """Does nothing, as on any leaf."""

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        handle: RemovableHandle = super().register_hook(hook)
        hooked = getattr(_grad_fn_of(self), "hooked_members", None)
        if hooked is not None and self._sk_index not in hooked:
            with _compat.preserve_hooks_and_versions([self]):
                hooked.add(self._sk_index)
        return handle

    def _sk_written(self) -> None:
        if self._sk_bucket is not None:
            self._sk_bucket.versions.member_written()

    def register_post_accumulate_grad_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        hooks = _compat.post_accumulate_grad_hooks(self)
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def _sk_without_annotations(self) -> torch.Tensor:
        return torch.Tensor.detach(self)

    def _sk_plain_copy(self) -> nn.Parameter:
        param = nn.Parameter(self._sk_without_annotations(), self.requires_grad)
        for key, value in vars(self).items():
            if key not in MEMBER_KEYS:
                vars(param).setdefault(key, value)
        return set_annotated_class(param, unannotated_class(self), annotations_of(self))


class FlatMember(Member, IndirectParameter):
    """An indirect parameter that is resolved once, since its value never moves."""

    _sk_holds_plain_data = True
    __torch_function__ = nn.Parameter.__torch_function__
    __torch_dispatch__ = torch.Tensor.__torch_dispatch__  # type: ignore[assignment]

    def __new__(cls, data: Any = None, requires_grad: bool = True, **state: Any) -> Any:
        # Libraries remake a parameter by calling its type; the bucket links the new one.
        return nn.Parameter(data, requires_grad)


_compat.allow_foreach(FlatMember, like=nn.Parameter)


@functools.cache
def _member_class(cls: type) -> type:
    if cls is nn.Parameter:
        return FlatMember

    def unflatten(*args: Any) -> torch.Tensor:
        out: torch.Tensor = cls.__tensor_unflatten__(*args)  # type: ignore[attr-defined]
        # A compiled function requires its inputs to have the class that it was traced with.
        if _compat.is_fake(out):
            set_annotated_class(out, _member_class(cls), annotations_of(out))
        return out

    body = {
        "__module__": __name__,
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__tensor_unflatten__": staticmethod(unflatten),
    }
    # The wrapper comes before IndirectParameter, so that it handles the operators.
    return type(f"Flat{cls.__name__}", (Member, cls, IndirectParameter), body)


def _refuse_ddp(ddp: nn.Module) -> None:
    if any(isinstance(p, Member) and p.requires_grad for p in distributed.ddp_parameters(ddp)):
        raise SubclassError(_DDP_REFUSAL)


_DDP_REFUSAL = (
    'DistributedDataParallel reduces the gradients of leaves, and with leaf="flat" its '
    'parameters are not leaves, so the ranks would diverge.\nFlatten with leaf="members".'
)
# The check runs before a new DDP's reducer fails on a member with an obscure error.
new_ddp_checks.append(_refuse_ddp)


class _AttachToFlatGrad(torch.autograd.Function):
    """Makes the members outputs of the buffer; marking them dirty keeps them the same objects."""

    @staticmethod
    def forward(
        ctx: Any, bucket: FlatLeafBucket, indices: Sequence[int], flat: Any, *members: Any
    ) -> Any:
        # The members own this node, and the collector cannot see a cycle through it.
        ctx.bucket, ctx.indices, ctx.layout = weakref.ref(bucket), indices, bucket.layout
        ctx.flat, ctx.hooked_members = flat, set()
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*members)
        return members

    @staticmethod
    @without_modes
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        parts: list[torch.Tensor | None] = [None] * len(ctx.layout.specs)
        for index, grad in zip(ctx.indices, grads, strict=True):
            parts[index] = grad
        bucket = ctx.bucket()
        if ctx.flat._sk_retired or (bucket is not None and bucket.layout is not ctx.layout):
            raise SubclassError(
                "The model was converted or unflattened between forward and backward.\n"
                "Run forward again."
            )
        if not _compat.will_engine_execute_node(ctx.next_functions[0][0]):
            raise SubclassError(
                'backward(inputs=...) was given members of a buffer, but with leaf="flat" '
                "gradients accumulate only in the buffer.\n"
                'Pass flat_parameters() as the inputs, or flatten with leaf="members".'
            )
        flat = ctx.layout.pack(parts) if bucket is None else bucket.receive(parts)
        return None, None, flat, *[None] * len(grads)


def _weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    find = weakref.WeakMethod(method)
    return lambda tensor: None if (bound := find()) is None else bound(tensor)


class FlatLeafBucket(Bucket):
    """Autograd fills the buffer's gradient, and `grads` holds what each member's `.grad` gives."""

    def __init__(
        self, model: nn.Module, members: Sequence[nn.Parameter], *args: Any, link: bool = True
    ) -> None:
        # A DDP that exists already is found in the model now, or else by its next forward.
        self._ddp_finder = DDPFinder(model, members)
        if ddps_over(ids := set(map(id, members))):
            gc.collect()  # A DDP that was dropped does not count.
            if ddps_over(ids):
                raise SubclassError(_DDP_REFUSAL)
        self.grads: list[torch.Tensor | None] = [None] * len(members)
        # While members are being linked or unlinked, what it takes to make them leaves again.
        self._in_transit: list[LeafState] = []
        super().__init__(model, members, *args, link=link)

    def _link_autograd(self) -> None:
        super()._link_autograd()
        # The members keep the bucket alive, and their node keeps the buffer.
        self.flat._sk_set_bucket(self, weakly=True)
        self.grads = [member.grad for member in self.members]
        self._reached: set[int] = set()
        self._arriving: set[int] = set()
        self._packed: torch.Tensor | None = None
        self._only_from_members = True
        trainable = [index for index, member in enumerate(self.members) if member.requires_grad]
        self._in_transit = list(map(LeafState.of, self.members, self.grads))
        for index in trainable:
            refuse_earlier_graphs(self.members[index], self.names[index][0])
        for member in self.members:
            member.grad = None
            member.requires_grad_(False)
        self.attach_to_flat_grad(trainable)
        for index, member in enumerate(self.members):
            vars(member).update(_sk_bucket=self, _sk_index=index)
            cls = _member_class(unannotated_class(member))
            set_annotated_class(member, cls, annotations_of(member))
        self._in_transit = []

    @in_normal_mode
    def attach_to_flat_grad(self, indices: Sequence[int]) -> None:
        """Makes these members, which have no history, require grad through the buffer."""
        if not indices:
            return
        self._enable_gradient(True)
        members = [self.members[index] for index in indices]
        # For each output that has a table of hooks, the engine copies the gradients of them all.
        hooked = {index for index in indices if _compat.backward_hooks(self.members[index])}
        with (
            _compat.preserve_versions(members),
            _compat.preserve_hooks_and_versions([self.members[index] for index in hooked]),
        ):
            _AttachToFlatGrad.apply(self, indices, self.flat, *members)
        _grad_fn_of(members[0]).hooked_members.update(hooked)

    @uninterrupted
    @in_normal_mode
    def unlink(self) -> None:
        super().unlink()
        # `Module.to` may have swapped a member for an ordinary parameter.
        self._in_transit = self._in_transit or [
            LeafState.of(member, grad)
            for member, grad in zip(self.members, self.grads, strict=True)
            if isinstance(member, Member)
        ]
        for state in self._in_transit:
            state.restore()
        self._in_transit = []

    def before_forward(self) -> None:
        if self._model.snapshot.unchanged():
            self.repair()
        super().before_forward()

    def _state(self) -> object:
        return super()._state(), list(map(_grad_fn_of, self.members))

    def _member_grads(self) -> Grads:
        return self.grads

    def _set_member_grads(self, grads: Grads) -> None:
        self.grads = list(grads)

    # ---------------------------------------------------------------------------- backward

    def _register_hooks(self) -> None:
        _compat.backward_hooks(self.flat)[-1] = _weakly(self._before_accumulating)
        _compat.post_accumulate_grad_hooks(self.flat)[-1] = _weakly(self._after_accumulating)

    def receive(self, parts: list[torch.Tensor | None]) -> torch.Tensor:
        """Packs the gradients of the members that a backward pass reached."""
        self._ddp_finder.finish_search()
        if ddps_over(self.member_ids):
            raise SubclassError(_DDP_REFUSAL)
        self._require_own_history()
        self._require_complete(parts)
        self._reached.update(index for index, part in enumerate(parts) if part is not None)
        self._packed = self._packer.pack(parts)
        return self._packed

    def _require_own_history(self) -> None:
        """torch refuses a recorded write to a leaf. On a member it would enter every gradient."""
        for node, names in zip(map(_grad_fn_of, self.members), self.names, strict=True):
            if node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
                self._reached.clear()
                self.repair()
                raise SubclassError(
                    f"{names[0]} was written in place while autograd was recording.\n"
                    "Write to parameters under torch.no_grad(), and run forward again."
                )

    def _require_complete(self, parts: Grads) -> None:
        """Raises if a parameter has replaced a member, as the buffer misses its gradient."""
        if all(part is not None for part in parts) or self._model.snapshot.unchanged():
            return
        now = dict(self.model.named_parameters(remove_duplicate=False))
        for member, part, names in zip(self.members, parts, self.names, strict=True):
            newcomer = now.get(names[0], member)
            if part is None and newcomer is not member and newcomer.requires_grad:
                self._reached.clear()
                raise SubclassError(
                    f"{names[0]} was replaced after flattening, so this forward pass did not "
                    f"reach {self.name} through it.\nCall flat_parameters() after replacing a "
                    "parameter, to link the new one, and run forward again."
                )

    def _before_accumulating(self, grad: torch.Tensor) -> None:
        # This also runs for torch.autograd.grad, which accumulates nothing.
        self._arriving, self._reached = self._reached, set()
        self._only_from_members, self._packed = grad is self._packed, None
        if not self._gradient.has_parts(self.grads):
            self._gather(self.grads)
        elif self._gradient.was_rebound():
            self._split_gradient(self._gradient.flat, self._gradient.present())

    def _after_accumulating(self, flat: torch.Tensor) -> None:
        self._split_accumulated(flat)
        for index in sorted(self._arriving):
            member = self.members[index]
            for hook in list(_compat.post_accumulate_grad_hooks(member).values()):
                hook(member)

    @without_modes
    def _split_accumulated(self, flat: torch.Tensor) -> None:
        grad = dense(_compat.raw_grad.__get__(flat))
        present = [
            has or index in self._arriving for index, has in enumerate(self._gradient.present())
        ]
        if not (self._only_from_members or all(present)):
            # A term computed from the buffer itself reaches members without passing their node.
            # Only an error for an unused member is worth the wait for a device to say which.
            direct = not self._arriving or (self.unused == "zero" and not grad.is_cpu)
            views = self.layout.views(grad)
            present = [
                has or (trains and (direct or bool(view.any())))
                for has, trains, view in zip(present, self.trainable, views, strict=True)
            ]
        if grad is not self._gradient.flat or present != self._gradient.present():
            self._split_gradient(grad, present)
