"""leaf="flat": the buffer is the leaf of autograd, and its members hang from it.

The members get their history once, from a node that saves nothing and so serves every backward
pass. They stay real tensors on the buffer's memory: operators, custom Functions, checkpointing
and the compiler take them at full speed, with no lookup at each use.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from ..errors import SubclassError
from .bucket import Bucket, lasting
from .gradients import Grads, pack
from .member import enlist, release
from .parallel import refuse_later_ddp
from .payloads import dense

_grad_fn_of = _compat.raw_grad_fn.__get__


class _Hang(torch.autograd.Function):
    """Makes the members outputs of the buffer; marking them dirty keeps them the same objects."""

    @staticmethod
    def forward(
        ctx: Any, bucket: FlatLeafBucket, indices: Sequence[int], flat: Any, *members: Any
    ) -> Any:
        # The members own this node, and the collector cannot see a cycle through it.
        ctx.bucket, ctx.indices, ctx.layout = weakref.ref(bucket), indices, bucket.layout
        ctx.flat = flat
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*members)
        return members

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        parts: list[torch.Tensor | None] = [None] * len(ctx.layout.places)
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
        flat = pack(ctx.layout, parts) if bucket is None else bucket.receive(parts)
        return None, None, flat, *[None] * len(grads)


def _weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    find = weakref.WeakMethod(method)
    return lambda tensor: None if (bound := find()) is None else bound(tensor)


class FlatLeafBucket(Bucket):
    """Autograd fills the buffer's gradient, and `grads` holds what each member's `.grad` gives."""

    def _join(self) -> None:
        super()._join()
        refuse_later_ddp()
        # The members keep the bucket alive, and their node keeps the buffer.
        self.flat._sk_serve(self, weakly=True)
        self.grads = [member.grad for member in self.members]
        self._reached: set[int] = set()
        self._arriving: set[int] = set()
        trainable = [index for index, member in enumerate(self.members) if member.requires_grad]
        for member in self.members:
            member.grad = None
            member.requires_grad_(False)
        self.hang(trainable)
        for index, member in enumerate(self.members):
            enlist(member, self, index)

    def hang(self, indices: Sequence[int]) -> None:
        """Makes these members, which have no history, require grad through the buffer."""
        if not indices:
            return
        self._enable_gradient(True)
        members = [self.members[index] for index in indices]
        with lasting(), _compat.preserve_hooks_and_versions(members):
            _Hang.apply(self, indices, self.flat, *members)

    def loosen(self) -> None:
        super().loosen()
        with lasting():
            for member, grad in zip(self.members, self.grads, strict=True):
                release(member, grad)

    def before_forward(self) -> None:
        if self.in_place():
            self.repair()
        super().before_forward()

    def _state(self) -> object:
        return super()._state(), list(map(_grad_fn_of, self.members))

    def _member_grads(self) -> Grads:
        return self.grads

    def _hand_out(self, grads: Grads) -> None:
        self.grads = list(grads)

    # ---------------------------------------------------------------------------- backward

    def _watch(self) -> None:
        self.flat.register_hook(_weakly(self._before_accumulating))
        self.flat.register_post_accumulate_grad_hook(_weakly(self._after_accumulating))

    def receive(self, parts: list[torch.Tensor | None]) -> torch.Tensor:
        """Packs the gradients of the members that a backward pass reached."""
        self._require_own_history()
        self._require_complete(parts)
        self._reached.update(index for index, part in enumerate(parts) if part is not None)
        return self._gatherer.pack(parts)

    def _require_own_history(self) -> None:
        """torch refuses such a write to a leaf. On a member, it would enter every gradient."""
        for node, names in zip(map(_grad_fn_of, self.members), self.names, strict=True):
            if node is not None and not isinstance(node, torch.autograd.function.BackwardCFunction):
                self._reached.clear()
                self.repair()
                raise SubclassError(
                    f"{names[0]} was written in place while autograd was recording.\n"
                    "Write to parameters under torch.no_grad(), and run forward again."
                )

    def _require_complete(self, parts: Grads) -> None:
        """A parameter that took a member's place kept its gradient from the buffer."""
        if all(part is not None for part in parts) or self.in_place():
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
        # Also runs for torch.autograd.grad, which accumulates nothing.
        self._arriving, self._reached = self._reached, set()
        if not self._gradient.describes(self.grads):
            self._gather(self.grads)
        elif self._gradient.was_rebound():
            self._split_gradient(self._gradient.flat, self._gradient.having())

    def _after_accumulating(self, flat: torch.Tensor) -> None:
        grad = dense(_compat.raw_grad.__get__(flat))
        present = [
            has or index in self._arriving for index, has in enumerate(self._gradient.having())
        ]
        if not all(present):
            # A term computed from the buffer itself reaches members without passing their node.
            direct = not self._arriving
            views = self.layout.views(grad)
            present = [
                has or (trains and (direct or bool(view.any())))
                for has, trains, view in zip(present, self.trainable, views, strict=True)
            ]
        if grad is not self._gradient.flat or present != self._gradient.having():
            self._split_gradient(grad, present)
        for index in sorted(self._arriving):
            member = self.members[index]
            for hook in list(_compat.post_accumulate_grad_hooks(member).values()):
                hook(member)
