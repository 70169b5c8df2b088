"""The one runtime of this process, which all its engines share."""

import dataclasses
import weakref

import torch
import torch.distributed as dist

from freestep import ending, gloo_exit, groups, network
from freestep.config import ConfigError, Options
from freestep.native import native

_PLACEMENTS = {"auto": None, "device": native.Placement.DEVICE, "host": native.Placement.HOST}


@dataclasses.dataclass
class _Joined:
    runtime: native.Runtime
    device: torch.device
    placement: str
    transport: str
    engines: int = 0


# By default process group, since a process may destroy it and join another job.
_joined: weakref.WeakKeyDictionary[object, _Joined] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Seat:
    """One engine's place in the runtime."""

    runtime: native.Runtime
    name: str  # by which errors refer to it
    options: Options


def join(device: torch.device, options: Options) -> Seat:
    """Collective."""
    group = dist.distributed_c10d._get_default_group()
    if group not in _joined:
        _joined[group] = _connect(group, device, options)
    joined = _joined[group]
    for key in ("placement", "transport"):
        wanted, first = getattr(options, key), getattr(joined, key)
        if device != joined.device or wanted not in ("auto", first):
            raise ConfigError(
                f'this engine is on {device} with "{key}" "{wanted}", but the first of this process is on '
                f'{joined.device} with "{first}". All engines of a process share one transport.'
            )
    joined.engines += 1
    return Seat(joined.runtime, f"engine {joined.engines}", options)


def _compute_threads(device: torch.device) -> int:
    return dist.get_world_size() * torch.get_num_threads() if device.type == "cpu" else 0


def _connect(group: dist.ProcessGroup, device: torch.device, options: Options) -> _Joined:
    gloo_exit.install()
    hosts, wishes = zip(*groups.all_gather((native.host_identity(), options.transport)), strict=True)
    if other := next((rank for rank, wish in enumerate(wishes) if wish != wishes[0]), 0):
        raise ConfigError(
            f'the transport is "{wishes[0]}" on rank 0, but "{wishes[other]}" on rank {other}. '
            "Set FREESTEP_TRANSPORT on all hosts, or on none."
        )
    one_host = len(set(hosts)) == 1
    transport = options.transport
    if transport == "auto":
        transport = "peer" if one_host and not options.deterministic else "collective"
    timeout = group._get_backend(group._device_types[0]).options._timeout
    job = native.Job(dist.get_rank(), dist.get_world_size(), device, timeout.total_seconds(), _compute_threads(device))
    if transport == "peer":
        runtime = native.join_peers(job, _PLACEMENTS[options.placement], groups.all_gather)
    else:
        address = network.own_address(one_host)
        on_nccl = device.type != "cpu" and groups.backend_of(group, device.type) == "nccl"
        gloo = None if on_nccl else network.connect_gloo(address, timeout)
        runtime = native.join_collective(job, network.connect_tree(address, options.link_seconds), gloo)
        groups.follow()
        groups.gate_making_and_ending()
        ending.install(runtime)
    return _Joined(runtime, device, options.placement, transport)
