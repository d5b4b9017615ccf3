"""A bucket keeps some parameters, its members, linked to the flat buffer that they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.warn import warn_once
from ..errors import SubclassError
from ..wrappers import Wrapper
from .bucketing import require_uniform
from .buffer import FlatParameter, require_like
from .contexts import in_normal_mode, uninterrupted
from .gradients import Gradient, GradientPacker, Grads
from .layout import Layout, dense_strides, is_same_view
from .model_changes import START_AGAIN, WeakModel, current_members, model_of
from .step_hooks import watch_optimizers
from .unwrapping import (
    dense,
    is_inside,
    location_reader,
    plain_data,
    shared_annotations,
    unannotated_class,
    why_not_flattenable,
)
from .versions import Versions

# Each step reads this from every member, and a member's own property is slower.
_requires_grad_of = _compat.raw_requires_grad.__get__

# Where a storage is a range of addresses, so that a part of it can be a storage too.
_SLICES_STORAGES = ("cpu", "cuda")


def _refuse_gradient(grad: torch.Tensor) -> None:
    raise SubclassError(
        'A loss was computed from a flat buffer, but with leaf="members" autograd sees only the '
        'members.\nCompute it from parameters(), or flatten with leaf="flat".'
    )


class PendingCopies:
    """Puts members back on their views once it is pickled after them, or dropped by an error."""

    def __init__(self, members: Sequence[nn.Parameter], views: Sequence[torch.Tensor]) -> None:
        self._pairs = list(zip(members, views, strict=True))

    @in_normal_mode
    def put_back(self) -> None:
        while self._pairs:
            member, view = self._pairs[-1]
            member.data = view
            self._pairs.pop()

    def __reduce__(self) -> Any:
        self.put_back()
        return tuple, ()

    def __del__(self) -> None:
        self.put_back()


class Bucket:
    """A bucket whose members are the leaves of autograd."""

    def __init__(
        self,
        model: nn.Module,
        members: Sequence[nn.Parameter],
        names: Sequence[list[str]],
        name: str,
        unused: str,
        *,
        link: bool = True,
    ) -> None:
        self.name, self.unused = name, unused
        self.members, self.names = list(members), list(names)
        self.stepped = self.resized = self.in_step = self._just_stepped = False
        self._model = WeakModel(model, names, self._release)
        self.versions = Versions()
        # A copy's model may have no other holder, as when an optimizer is pickled alone.
        self.held_model = model if link else None
        self._gradient = self._no_gradient = Gradient(None, [None] * len(self.members))
        if link:
            self.flatten()

    @in_normal_mode
    def flatten(self) -> None:
        """Links the members for the first time. `unflatten` undoes any part of it."""
        for member in self.members:
            # A copy made under inference_mode has no version counter, which autograd needs.
            if member.is_inference():
                _leave_inference_mode(member)
        self._allocate(Layout(self.members, self._strides()))
        self._link(fresh=True)

    @property
    def model(self) -> nn.Module:
        if (model := self._model.root()) is None:
            model = self.held_model = model_of(self.members, self.names)
        return model

    def _release(self) -> None:
        """Breaks the cycles through this bucket, once no module is left that could train."""
        if hasattr(self, "flat") and not self.flat._sk_retired:
            self.unlink()
            self.flat._sk_set_bucket(self, weakly=True)

    def __reduce__(self) -> Any:
        arguments = self.model, self.members, self.names, self.name, self.unused
        return type(self), arguments, {"stepped": self.stepped, "resized": self.resized}

    # ------------------------------------------------------------------------------ memory

    def _allocate(self, layout: Layout) -> None:
        memory = self._shared_memory(layout)
        if memory is None:
            memory = layout.empty().zero_()
        self._owner = memory.untyped_storage()
        if layout.device.type == "cpu" and not self._owner.is_shared():
            # share_memory_() frees the memory of the storage that it is called on. With the
            # buffer on a slice, the owner and each `member_storage_view` of it stay valid.
            memory = memory.new_empty(0).set_(self._owner[:])
        old = getattr(self, "flat", None)
        if old is not None and old.is_meta == memory.is_meta:
            _compat.raw_grad.__set__(old, None)
            _compat.set_data(old, memory)
        else:
            if old is not None:
                old._sk_retire()
            flat = _compat.make_subclass(FlatParameter, memory, False)
            watch_optimizers(flat)
            self.flat: FlatParameter = flat
        # This comes last, so that a repair that starts again allocates again.
        self.layout = layout

    def _shared_memory(self, layout: Layout) -> torch.Tensor | None:
        """The buffer that the members are in already, if they came from another process."""
        first = plain_data(self.members[0])
        storage = first.untyped_storage()
        size = layout.numel * layout.dtype.itemsize
        if not (first.is_cpu and storage.is_shared() and storage.nbytes() == size):
            return None
        memory = first.new_empty(0).set_(storage)
        return memory if all(map(is_same_view, self.members, layout.views(memory))) else None

    def _link(self, fresh: bool) -> None:
        """Moves each member into the buffer, one at a time, so its old memory is freed at once."""
        views = self.layout.views(self.flat)
        self.versions.follow(self.flat, self.members)
        if not fresh:
            # Members that traded memory would overwrite each other.
            for member, view in zip(self.members, views, strict=True):
                if is_inside(member, self.flat) and not is_same_view(member, view):
                    member.data = plain_data(member).clone()
        for member, view in zip(self.members, views, strict=True):
            if not is_same_view(member, view):
                self.versions.member_written()
                view.data.copy_(plain_data(member))
            member.data = view
        self._locate = location_reader(self.members)
        self._model = WeakModel(self.model, self.names, self._release)
        self._packer = GradientPacker(self.layout, self.members)
        self._gradient = self._no_gradient = Gradient(None, [None] * len(self.members))
        self._link_autograd()
        self.flat._sk_inherit_annotations(shared_annotations(self.members))
        self.member_ids = set(map(id, self.members))
        self.trainable = list(map(_requires_grad_of, self.members))
        self._seen: object = self._state()

    def _link_autograd(self) -> None:
        """Sets up the autograd state of the buffer and the members."""
        self.flat._sk_set_bucket(self, weakly=False)
        _compat.raw_grad.__set__(self.flat, None)
        self._enable_gradient(any(map(_requires_grad_of, self.members)))

    def _enable_gradient(self, enabled: bool) -> None:
        _compat.raw_requires_grad.__set__(self.flat, enabled)
        if enabled:
            self._register_hooks()

    def _register_hooks(self) -> None:
        # Under a fixed key, a hook is there once however often it is registered.
        _compat.backward_hooks(self.flat)[-1] = _refuse_gradient

    def unlink(self) -> None:
        """Makes the members ordinary parameters until the next `repair`."""
        self._seen = None

    @in_normal_mode
    def unflatten(self) -> None:
        """Gives each member memory of its own again, for good."""
        if not hasattr(self, "flat"):
            return
        self.unlink()
        for member in self.members:
            self._move_out(member)
            if self._gradient.flat is not None and member.grad is not None:
                member.grad = member.grad.clone()
        self.flat._sk_retire()
        self.flat.data = self.flat.new_empty(0)

    def _move_out(self, member: nn.Parameter) -> None:
        if is_inside(member, self.flat):
            member.data = plain_data(member).clone()

    @property
    def has_member_storages(self) -> bool:
        return self.flat.is_meta or self.flat.device.type in _SLICES_STORAGES

    def is_alias(self, index: int, tensor: object) -> bool:
        """Whether this is a detached member, rather than what a hook or a repair left."""
        member, spec = self.members[index], self.layout.specs[index]
        if not isinstance(tensor, torch.Tensor) or tensor is member or why_not_flattenable(tensor):
            return False
        if tensor.is_meta or tensor.dtype != self.layout.dtype:
            return False
        return is_same_view(tensor, self.flat.detach().as_strided(*spec))

    def member_storage_view(self, index: int) -> torch.Tensor:
        """A member's memory under a storage that covers nothing else, as serializers expect."""
        spec, storage = self.layout.specs[index], self.flat.untyped_storage()
        if self.flat.is_meta:
            return self.flat.new_empty_strided(spec.shape, spec.strides)
        if storage.data_ptr() == self._owner.data_ptr():
            storage = self._owner
        size = self.layout.dtype.itemsize
        part = storage[spec.offset * size : (spec.offset + spec.numel) * size]
        return self.flat.new_empty(0).set_(part, 0, spec.shape, spec.strides)

    @in_normal_mode
    def prepare_to_pickle(self) -> PendingCopies | None:
        """Pickle writes the whole storage of each tensor, once for every member."""
        self.repair()
        if not self.has_member_storages:
            copies = PendingCopies(self.members, self.layout.views(self.flat))
            for member in self.members:
                member.data = plain_data(member).clone()
            return copies
        if not (self.flat.is_cpu and self.flat.is_shared()):
            self._seen = None
            for index, member in enumerate(self.members):
                member.data = self.member_storage_view(index)
        return None

    # ------------------------------------------------------------------------------ repair

    def _state(self) -> object:
        members = self.members
        return self._locate(members), list(map(_requires_grad_of, members))

    def repair(self, retie: bool = False) -> None:
        """Links the members again if the model has changed. The model's values win."""
        try:
            if self._model.snapshot.unchanged() and self._state() == self._seen:
                return
        except RuntimeError:
            pass  # A member has no pointer any more, and `current_members` will say why.
        self._relink(retie)

    @uninterrupted
    @in_normal_mode
    def _relink(self, retie: bool) -> None:
        members, names = current_members(self.model, self.members, self.names, retie)
        require_uniform(members, [tied[0] for tied in names], self.name, START_AGAIN)
        self.unlink()
        staying = set(map(id, members))
        for member in self.members:
            if id(member) not in staying:
                # A graph may have saved a view of it, whose memory goes to its replacement.
                torch.autograd.graph.increment_version(member)
                self._move_out(member)
        self.members, self.names = members, names
        layout = Layout(self.members, self._strides())
        self.resized |= layout.numel != self.layout.numel
        if fresh := not layout.matches(self.layout):
            self._allocate(layout)
        self._link(fresh)

    def _strides(self) -> list[tuple[int, ...]]:
        """The members' own strides, unless an optimizer's state depends on the present order."""
        strides = [dense_strides(plain_data(member)) for member in self.members]
        if not self.stepped:
            return strides
        for index, (member, spec) in enumerate(zip(self.members, self.layout.specs, strict=True)):
            if member.shape == spec.shape and strides[index] != spec.strides:
                strides[index] = spec.strides
                warn_once(
                    ("flat memory format", self.names[index][0]),
                    f"{self.names[index][0]} keeps its memory format, because an optimizer has "
                    f"stepped {self.name} in that order. Change the format before training.",
                    stacklevel=2,
                )
        return strides

    def before_forward(self) -> None:
        """Forgets the gradient if a member was replaced, as its part would hide the replacement.

        The member is not linked yet, since `functional_call` only lends the model other tensors.
        """
        if self._gradient.flat is None:
            return
        if not self._model.snapshot.unchanged():
            self._forget_gradient()
            self._just_stepped = False
            return
        if self._gradient.was_rebound():
            self.gradient()  # Otherwise backward would add to the gradient's old memory.
        if not self._just_stepped:
            self.repair()  # No step hook does this for an update that is written by hand.

    def begin_step(self) -> None:
        self.in_step = self._gradient.parts[0] is not None

    @_compat.disable_dynamo
    def finish_step(self) -> None:
        """Tells autograd about the write, as the members do not share the buffer's version."""
        self.in_step = False
        if self._gradient.flat is not None:
            self.stepped = self._just_stepped = True
            torch.autograd.graph.increment_version(self.flat)  # A fused step does not.
            self.versions.buffer_written()

    # --------------------------------------------------------------------------- gradients

    def _member_grads(self) -> Grads:
        return [member.grad for member in self.members]

    def _set_member_grads(self, grads: Grads) -> None:
        for member, grad in zip(self.members, grads, strict=True):
            member.grad = grad

    def _set_gradient(self, gradient: Gradient) -> None:
        self._gradient, self.in_step = gradient, False
        self._set_member_grads(gradient.parts)
        _compat.raw_grad.__set__(self.flat, gradient.flat)

    @_compat.disable_dynamo
    def gradient(self) -> Gradient:
        """The members' gradients as one, gathered if any has changed since the last call."""
        # An optimizer reads `.grad` several times in a step, and nothing else runs in between.
        # The first member shows whether a step that raised has since been followed by other work.
        if self.in_step and self.members[0].grad is self._gradient.parts[0]:
            return self._gradient
        self.in_step = False
        grads = self._member_grads()
        if self._gradient.flat is None or not self._gradient.has_parts(grads):
            self._forget_gradient()
            # The next step repairs too, so a training loop need not pay for it twice.
            if self._just_stepped and (gradient := self._packer.refill(grads)):
                self._set_gradient(gradient)
            else:
                self.repair()
                self._gather(self._member_grads())
            self._just_stepped = False
        elif self._gradient.was_rebound():
            self.assign_gradient(self._gradient.flat)
        return self._gradient

    def _forget_gradient(self) -> None:
        self._gradient = self._no_gradient
        _compat.raw_grad.__set__(self.flat, None)

    @in_normal_mode
    def _gather(self, grads: Grads) -> None:
        self._forget_gradient()
        present = [grad is not None for grad in grads]
        if any(present):
            self._split_gradient(self._packer.pack(grads), present)

    @_compat.disable_dynamo
    def assign_gradient(self, grad: torch.Tensor | None) -> None:
        if grad is not None or not self._just_stepped:
            self.repair()
        if grad is None:
            self._set_gradient(self._no_gradient)
            return
        require_like(self.flat, grad, f"{self.name}.grad")
        if grad is self._gradient.flat and self._gradient.has_parts(self._member_grads()):
            # `flat.grad /= n` assigns the gradient to itself, which gives no member a new one.
            self._split_gradient(grad, self._gradient.present())
        else:
            self._split_gradient(grad, self.trainable)

    @in_normal_mode
    def _split_gradient(self, grad: Any, present: Sequence[bool]) -> None:
        self._set_gradient(self._packer.split(dense(grad).contiguous(), present))


def _leave_inference_mode(member: torch.Tensor) -> None:
    if isinstance(member, Wrapper):
        raise SubclassError(
            f"A flattened model that holds a {unannotated_class(member).__name__} cannot be "
            "copied or unpickled under inference_mode.\nDo that outside it."
        )
    _compat.swap_tensor_impl(member, nn.Parameter(plain_data(member).clone(), member.requires_grad))
