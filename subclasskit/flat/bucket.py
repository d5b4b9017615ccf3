"""Some parameters, the buffer that they share, and keeping the two linked."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import _compat
from ..errors import SubclassError
from ..wrappers import Wrapper
from .buffer import FlatParameter, require_like
from .classes import shared_annotations
from .gradients import Gatherer, Gradient, Grads
from .layout import Layout, dense_strides
from .payloads import dense, is_encoded, obstacle, outermost, payload, pointer_reader
from .planning import require_uniform
from .slots import START_AGAIN, Slots, successors

# Each step reads this from every member, and a member's own property is slower.
_requires_grad_of = _compat.raw_requires_grad.__get__


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """What is made here outlives the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _refuse_gradient(grad: torch.Tensor) -> None:
    raise SubclassError(
        'A loss was computed from a flat buffer, but with leaf="members" autograd sees only the '
        'members.\nCompute it from parameters(), or flatten with leaf="flat".'
    )


class Bucket:
    """A bucket whose members are the leaves of autograd. Backward runs no code of ours."""

    def __init__(
        self,
        model: nn.Module,
        members: Sequence[nn.Parameter],
        names: Sequence[list[str]],
        name: str,
        unused: str,
    ) -> None:
        self.model, self.name, self.unused = model, name, unused
        self.members, self.names = list(members), list(names)
        self.stepped = self.resized = self.in_step = self._just_stepped = False
        with lasting():
            for member in self.members:
                # A copy made under inference_mode has no count of writes, which autograd needs.
                if member.is_inference():
                    _renew(member)
            self._allocate(Layout(self.members, [dense_strides(payload(m)) for m in members]))
            self._link(fresh=True)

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
            # buffer on a slice, the owner and all that `solo` cut from it stay valid.
            memory = memory.new_empty(0).set_(self._owner[:])
        old = getattr(self, "flat", None)
        self.layout = layout
        if old is not None and old.is_meta == memory.is_meta:
            _compat.raw_grad.__set__(old, None)
            _compat.set_data(old, memory)
            return
        if old is not None:
            old._sk_retire()
        self.flat: FlatParameter = _compat.make_subclass(FlatParameter, memory, False)
        self._watched = False

    def _shared_memory(self, layout: Layout) -> torch.Tensor | None:
        """The buffer that the members are in already, if they came from another process."""
        first = payload(self.members[0])
        storage = first.untyped_storage()
        size = layout.numel * layout.dtype.itemsize
        if not (first.is_cpu and storage.is_shared() and storage.nbytes() == size):
            return None
        memory = first.new_empty(0).set_(storage)
        return memory if all(map(_sits_at, self.members, layout.views(memory))) else None

    def _link(self, fresh: bool) -> None:
        """Moves each member into the buffer, one at a time, so its old memory is freed at once."""
        views = self.layout.views(self.flat)
        if not fresh:
            # Members that traded memory would overwrite each other.
            for member, view in zip(self.members, views, strict=True):
                if self._inside(member) and not _sits_at(member, view):
                    member.data = payload(member).clone()
        for member, view in zip(self.members, views, strict=True):
            if not _sits_at(member, view):
                view.data.copy_(payload(member))
            member.data = view
        self._pointer = pointer_reader(self.members)
        self._slots = Slots(self.model, self.names)
        self._gatherer = Gatherer(self.layout, self.members)
        self._gradient = self._no_gradient = Gradient(None, [None] * len(self.members))
        self._join()
        self.flat._sk_inherit(shared_annotations(self.members))
        self.member_ids = set(map(id, self.members))
        self.trainable = list(map(_requires_grad_of, self.members))
        self._seen: object = self._state()

    def _inside(self, tensor: torch.Tensor) -> bool:
        if is_encoded(tensor):
            return False
        offset = tensor.data_ptr() - self.flat.data_ptr()
        return tensor.device == self.flat.device and 0 <= offset < self.flat.nbytes

    def _join(self) -> None:
        """Sets up what autograd knows about the buffer and the members."""
        self.flat._sk_serve(self, weakly=False)
        _compat.raw_grad.__set__(self.flat, None)
        self._enable_gradient(any(map(_requires_grad_of, self.members)))

    def _enable_gradient(self, enabled: bool) -> None:
        _compat.raw_requires_grad.__set__(self.flat, enabled)
        if enabled and not self._watched:
            self._watch()
            self._watched = True

    def _watch(self) -> None:
        self.flat.register_hook(_refuse_gradient)

    def loosen(self) -> None:
        """Undoes `_join`: the members are ordinary parameters until the next `repair`."""
        self._seen = None

    def dissolve(self) -> None:
        """Gives each member memory of its own again, for good."""
        with lasting():
            self.loosen()
            for member in self.members:
                self._evict(member)
            if self._gradient.flat is not None:
                for member in self.members:
                    if member.grad is not None:
                        member.grad = member.grad.clone()
        self.flat._sk_retire()
        self.flat.data = self.flat.new_empty(0)

    def _evict(self, member: nn.Parameter) -> None:
        if self._inside(member):
            member.data = payload(member).clone()

    def is_alias(self, index: int, tensor: object) -> bool:
        """Whether this is a detached member, rather than what a hook or a repair left."""
        member, place = self.members[index], self.layout.places[index]
        if not isinstance(tensor, torch.Tensor) or tensor is member or obstacle(tensor):
            return False
        start = self.flat.data_ptr() + place.offset * self.layout.dtype.itemsize
        found = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        return (
            found == (start, self.layout.dtype, place.shape, place.strides) and not tensor.is_meta
        )

    def solo(self, index: int) -> torch.Tensor:
        """A member's memory under a storage that covers nothing else, as serializers expect."""
        place, storage = self.layout.places[index], self.flat.untyped_storage()
        if self.flat.is_meta:
            return self.flat.new_empty_strided(place.shape, place.strides)
        if storage.data_ptr() == self._owner.data_ptr():
            storage = self._owner
        size = self.layout.dtype.itemsize
        part = storage[place.offset * size : (place.offset + place.numel) * size]
        return self.flat.new_empty(0).set_(part, 0, place.shape, place.strides)

    def prepare_to_pickle(self) -> None:
        """Pickle writes the whole storage of each tensor, once for every member."""
        self.repair()
        if not (self.flat.is_cpu and self.flat.is_shared()):
            with lasting():
                for index, member in enumerate(self.members):
                    member.data = self.solo(index)
            self._seen = None

    # ------------------------------------------------------------------------------ repair

    def _state(self) -> object:
        members = self.members
        return list(map(self._pointer, members)), list(map(_requires_grad_of, members))

    def _is_as_seen(self) -> bool:
        try:
            return self._state() == self._seen
        except RuntimeError:
            return False  # A member has no pointer any more, and `successors` will say why.

    def in_place(self) -> bool:
        """Whether the model still holds the members under the same names."""
        return self._slots.unchanged()

    def repair(self, retie: bool = False) -> None:
        """Links whatever came loose. The model's parameters are right; the buffer follows them."""
        if self.in_place() and self._is_as_seen():
            return
        members, names = successors(self.model, self.members, self.names, retie)
        require_uniform(members, [tied[0] for tied in names], self.name, START_AGAIN)
        with lasting():
            self.loosen()
            staying = set(map(id, members))
            for member in self.members:
                if id(member) not in staying:
                    self._evict(member)
            self.members, self.names = members, names
            layout = Layout(self.members, self._strides())
            self.resized |= layout.numel != self.layout.numel
            if fresh := not layout.matches(self.layout):
                self._allocate(layout)
            self._link(fresh)

    def _strides(self) -> list[tuple[int, ...]]:
        """The members' own strides, unless an optimizer's state depends on the present order."""
        strides = [dense_strides(payload(member)) for member in self.members]
        if not self.stepped:
            return strides
        for index, (member, place) in enumerate(zip(self.members, self.layout.places, strict=True)):
            if member.shape == place.shape and strides[index] != place.strides:
                strides[index] = place.strides
                warnings.warn(
                    f"{self.names[index][0]} keeps its memory format, because an optimizer has "
                    f"stepped {self.name} in that order. Change the format before training.",
                    stacklevel=2,
                )
        return strides

    def before_forward(self) -> None:
        """A replaced member keeps its part of the gradient, which would hide the replacement.

        That is not repaired yet, as `functional_call` only lends the model other tensors.
        """
        if self._gradient.flat is None:
            return
        if not self.in_place():
            self._forget_gradient()
            self._just_stepped = False
            return
        if self._gradient.was_rebound():
            self.gradient()  # Or backward would add to the memory that it left.
        if not self._just_stepped:
            self.repair()  # An update written by hand has no other occasion for it.

    def begin_step(self) -> None:
        self.in_step = self._gradient.parts[0] is not None

    @_compat.disable_dynamo
    def finish_step(self) -> None:
        """Tells autograd about the write: each member counts its own, apart from the buffer's."""
        self.in_step = False
        if self._gradient.flat is not None:
            self.stepped = self._just_stepped = True
            torch.autograd.graph.increment_version(self.members)

    # --------------------------------------------------------------------------- gradients

    def _member_grads(self) -> Grads:
        return [member.grad for member in self.members]

    def _hand_out(self, grads: Grads) -> None:
        for member, grad in zip(self.members, grads, strict=True):
            member.grad = grad

    def _adopt(self, gradient: Gradient) -> None:
        self._gradient, self.in_step = gradient, False
        self._hand_out(gradient.parts)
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
        if self._gradient.flat is None or not self._gradient.describes(grads):
            self._forget_gradient()
            # The next step repairs too, so a training loop need not pay for it twice.
            if self._just_stepped and (gradient := self._gatherer.refill(grads)):
                self._adopt(gradient)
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

    def _gather(self, grads: Grads) -> None:
        self._forget_gradient()
        present = [grad is not None for grad in grads]
        if any(present):
            with lasting():
                self._split_gradient(self._gatherer.pack(grads), present)

    @_compat.disable_dynamo
    def assign_gradient(self, grad: torch.Tensor | None) -> None:
        if grad is not None or not self._just_stepped:
            self.repair()
        if grad is None:
            self._adopt(self._no_gradient)
            return
        require_like(self.flat, grad, f"{self.name}.grad")
        if grad is self._gradient.flat and self._gradient.describes(self._member_grads()):
            # `flat.grad /= n` assigns the gradient to itself, which gives no member a new one.
            self._split_gradient(grad, self._gradient.having())
        else:
            self._split_gradient(grad, self.trainable)

    def _split_gradient(self, grad: Any, present: Sequence[bool]) -> None:
        with lasting():
            self._adopt(self._gatherer.split(dense(grad).contiguous(), present))


def _renew(member: torch.Tensor) -> None:
    if isinstance(member, Wrapper):
        raise SubclassError(
            f"A flattened model that holds a {outermost(member).__name__} cannot be copied or "
            "unpickled under inference_mode.\nDo that outside it."
        )
    _compat.swap_tensor_impl(member, nn.Parameter(payload(member).clone(), member.requires_grad))


def _sits_at(member: torch.Tensor, view: torch.Tensor) -> bool:
    same_memory = member.device == view.device and member.data_ptr() == view.data_ptr()
    return same_memory and member.stride() == view.stride()
