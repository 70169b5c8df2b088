"""Puts freestep's saved-tensor hooks in front of all others.

Only the innermost hooks see a saved tensor. Those of non-reentrant checkpointing, or of activation
offloading, would keep a Parameter that is empty by the time that backward asks for it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from freestep.native import native


def _in_front(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    hook = functools.partial(ours, theirs)
    # Checkpointing recognises its own hooks by their attributes.
    hook.__dict__ = getattr(theirs, "__dict__", {})
    return hook


def _enter(self: torch.autograd.graph.saved_tensors_hooks) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(
        _in_front(native.pack, self.pack_hook), _in_front(native.unpack, self.unpack_hook)
    )


def install() -> None:
    torch.autograd.graph.saved_tensors_hooks.__enter__ = _enter  # type: ignore[method-assign]
