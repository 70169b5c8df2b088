"""What the gate and the watchdog need to know of torch's process groups."""

import functools
import weakref
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from freestep.native import native

_Value = TypeVar("_Value")

# Default groups. A process may destroy its own, and join another job.
_followed: weakref.WeakSet[object] = weakref.WeakSet()


def all_gather(own: _Value) -> list[_Value]:
    values = [own] * dist.get_world_size()
    dist.all_gather_object(values, own)
    return values


def follow() -> None:
    """Makes the groups of the present job known."""
    _followed.add(c10d._get_default_group())
    native.describe_groups_with(_describe)


def backend_of(group: Any, device_type: str) -> str:
    return _backend(c10d._world.pg_backend_config[group], device_type)


@functools.cache
def _backend(config: str, device_type: str) -> str:
    """Of a config such as "cpu:gloo,cuda:nccl"."""
    backends = dict(pair.split(":") for pair in config.split(","))
    return backends.get(device_type, next(iter(backends.values())))


def _describe(group: Any, device_type: str) -> tuple[str, list[int], int, bool, bool] | None:
    ranks = c10d._world.pg_group_ranks.get(group)
    if ranks is None or dist.group.WORLD not in _followed:
        return None  # made by hand, or part of a later job
    backend = backend_of(group, device_type)
    name, members = f"{backend} group {group.group_name}", sorted(ranks, key=ranks.__getitem__)
    return name, members, group.rank(), backend == "nccl", group is dist.group.WORLD


@functools.cache
def gate_making_and_ending() -> None:
    """Both can wait for the group's other ranks, and neither is an operator."""
    stock_make, stock_end = c10d._new_process_group_helper, dist.ProcessGroup.shutdown

    def make(*args: Any, **kwargs: Any) -> Any:
        world: Any = dist.group.WORLD
        if world in _followed:
            members, name = args[2], args[5]
            # With a device bound, NCCL splits the default group, and all its ranks take part.
            if not members or world.bound_device_id:
                members = list(range(world.size()))
            if world.rank() in members:
                native.gate("torch.distributed.new_group", f"{name} {members}", len(members), False)
        return stock_make(*args, **kwargs)

    def end(group: Any) -> None:
        if dist.group.WORLD in _followed:
            native.gate("torch.distributed.destroy_process_group", group.group_name, group.size(), True)
        if group is dist.group.WORLD:
            native.open_gate()
        stock_end(group)

    c10d._new_process_group_helper = make
    dist.ProcessGroup.shutdown = end  # type: ignore[method-assign,assignment]
