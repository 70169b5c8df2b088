"""Starts this process's watchdog, and tells it what only Python knows."""

import functools
import secrets
import sys
import time
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from freestep import ending, groups
from freestep.config import Options
from freestep.native import native

_watched: weakref.WeakSet[object] = weakref.WeakSet()


def start(options: Options) -> None:
    """Collective. The first engine of a job sets the options."""
    world = dist.distributed_c10d._get_default_group()
    if world in _watched:
        return
    _watched.add(world)
    _install()
    native.start_watching(None)
    groups.follow()
    ending.install()
    names = groups.all_gather(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    observing, strict = options.mode == "observe", options.on_divergence == "error"
    dog = None
    try:
        identity = names[0], ending.as_text(Path(sys.argv[0]).name), dist.get_rank(), len(names)
        dog = native.Watchdog(*identity, observing, strict, options.stall_seconds)
    except RuntimeError as error:
        if observing or strict:
            raise
        # A full /tmp is no reason to stop training.
        print(f"{error}\nfreestep: rank {dist.get_rank()} runs without the watchdog", file=sys.stderr, flush=True)
    # Every record exists before any rank looks for it.
    groups.all_gather(None)
    native.start_watching(dog)


@functools.cache
def _install() -> None:
    stock_wait, stock_hook = dist.Work.wait, sys.excepthook

    def wait(work: Any, *timeout: Any, **named: Any) -> Any:
        # A wait with a timeout of its own is not for ever.
        return stock_wait(work, *timeout, **named) if timeout or named else native.wait(stock_wait, work)

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        stock_hook(kind, error, trace)
        # Only now, since the other ranks' exit makes a launcher kill this one. An interactive session goes on.
        if not sys.flags.inspect and not hasattr(sys, "ps1"):
            native.raised(ending.describe(error))

    torch.distributed.Work.wait = wait  # type: ignore[method-assign,assignment]
    sys.excepthook = hook
