"""Starts this process's watchdog, and tells it what only Python knows."""

import functools
import secrets
import sys
import time
import traceback
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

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
    names = [""] * dist.get_world_size()
    dist.all_gather_object(names, f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
    observing, strict = options.mode == "observe", options.on_divergence == "error"
    dog = None
    try:
        identity = names[0], _text(Path(sys.argv[0]).name), dist.get_rank(), len(names)
        dog = native.Watchdog(*identity, observing, strict, options.stall_seconds)
    except RuntimeError as error:
        if observing or strict:
            raise
        # A full /tmp is no reason to stop training.
        print(f"{error}\nfreestep: rank {dist.get_rank()} runs without the watchdog", file=sys.stderr, flush=True)
    # Every record exists before any rank looks for it.
    dist.all_gather_object(names, "")
    native.start_watching(dog)


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _describe_group(group: Any, device_type: str) -> tuple[str, list[int], int, bool] | None:
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group)
    if ranks is None or dist.group.WORLD not in _watched:
        return None  # made by hand, or part of a later job
    backend = _backend(dist.distributed_c10d._world.pg_backend_config[group], device_type)
    return f"{backend} group {group.group_name}", sorted(ranks, key=ranks.__getitem__), group.rank(), backend == "nccl"


@functools.cache
def _backend(config: str, device_type: str) -> str:
    """Of a config such as "cpu:gloo,cuda:nccl"."""
    backends = dict(pair.split(":") for pair in config.split(","))
    return backends.get(device_type, next(iter(backends.values())))


@functools.cache
def _install() -> None:
    native.describe_groups_with(_describe_group)
    stock_wait, stock_hook = dist.Work.wait, sys.excepthook

    def wait(work: Any, *timeout: Any, **named: Any) -> Any:
        # A wait with a timeout of its own is not for ever.
        return stock_wait(work, *timeout, **named) if timeout or named else native.wait(stock_wait, work)

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        stock_hook(kind, error, trace)
        # Only now, since the other ranks' exit makes a launcher kill this one. An interactive session goes on.
        if not sys.flags.inspect and not hasattr(sys, "ps1"):
            native.raised(_text("".join(traceback.format_exception_only(error)).strip()))

    torch.distributed.Work.wait = wait  # type: ignore[method-assign,assignment]
    sys.excepthook = hook
