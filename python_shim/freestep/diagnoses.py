"""Two failures that look like ZeRO's, and are not."""

import collections
import functools
import itertools
import sys
import traceback

from torch import nn


def explain_checkpoint(error: RuntimeError, model: nn.Module) -> str | None:
    """The cause, if `error` is from a reentrant checkpoint whose outputs need no gradient."""
    if "none of output has requires_grad=True" not in str(error):
        return None
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    function = getattr(frame.f_locals.get("ctx"), "run_function", None)
    while isinstance(function, functools.partial):
        function = function.func
    cells = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    candidates = [function, getattr(function, "__self__", None), *cells]
    names = {id(module): name for name, module in model.named_modules() if name}
    layer = next((names[id(each)] for each in candidates if id(each) in names), getattr(function, "__qualname__", "?"))
    return (
        f"freestep: {error}. The cause is reentrant checkpointing around {layer}, not ZeRO: an input of it needs a "
        "gradient, but it is frozen and its output does not depend on that input. Checkpoint with "
        'use_reentrant=False (in the Trainer, gradient_checkpointing_kwargs={"use_reentrant": False}), or leave this '
        "layer out of checkpointing."
    )


class NoneDrift:
    """Before Python 3.12, the interpreter aborts when the reference count of None reaches zero."""

    _WINDOW = 4  # steps

    def __init__(self) -> None:
        self._counts: collections.deque[int] = collections.deque(maxlen=4 * self._WINDOW)
        self._told = False

    def after_step(self, step: int, count: int) -> str | None:
        """A warning, once, if `count` falls steadily. Garbage collection makes it jump, so windows are compared."""
        self._counts.append(count)
        if self._told or len(self._counts) != self._counts.maxlen:
            return None
        counts = list(self._counts)
        lows = [min(counts[at : at + self._WINDOW]) for at in range(0, len(counts), self._WINDOW)]
        drops = [earlier - later for earlier, later in itertools.pairwise(lows)]
        if min(drops) < self._WINDOW or max(drops) > 2 * min(drops):
            return None
        self._told = True
        rate = sum(drops) / len(drops) / self._WINDOW
        return (
            f"freestep: the reference count of None falls by about {rate:.0f} a step, and is {count} at step {step}. "
            f"At this rate Python aborts in none_dealloc near step {step + int(count / rate)}. The cause is not ZeRO, "
            "but a C extension that returns None without a reference, often one built for a newer Python. Reinstall "
            "it for this version, or use Python 3.12 or later."
        )


def none_count() -> int | None:
    return sys.getrefcount(None) if sys.version_info < (3, 12) else None
