"""The one runtime of this process, which all its engines share."""

import itertools
import weakref

import torch
import torch.distributed as dist

from freestep import gloo_exit
from freestep.native import native

# By default process group, since a process may destroy it and join another job.
_joined: weakref.WeakKeyDictionary[object, tuple[native.Runtime, "itertools.count[int]"]] = weakref.WeakKeyDictionary()


def join() -> tuple[native.Runtime, str]:
    """Collective. The runtime, and the name by which its errors refer to the engine that is being made."""
    group = dist.distributed_c10d._get_default_group()
    if group not in _joined:
        gloo_exit.install()
        timeout = group._get_backend(torch.device("cpu")).options._timeout
        joined = native.Runtime(dist.get_rank(), dist.get_world_size(), _all_gather, timeout.total_seconds())
        _joined[group] = joined, itertools.count(1)
    runtime, engines = _joined[group]
    return runtime, f"engine {next(engines)}"


def _all_gather(own: bytes) -> list[bytes]:
    messages = [b""] * dist.get_world_size()
    dist.all_gather_object(messages, own)
    return messages
