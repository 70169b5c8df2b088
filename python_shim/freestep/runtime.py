"""The one runtime of this process, which all its engines share."""

import dataclasses
import weakref

import torch
import torch.distributed as dist

from freestep import gloo_exit
from freestep.config import ConfigError, Options
from freestep.native import native

_PLACEMENTS = {"auto": None, "device": native.Placement.DEVICE, "host": native.Placement.HOST}


@dataclasses.dataclass
class _Joined:
    runtime: native.Runtime
    device: torch.device
    placement: str
    engines: int = 0


# By default process group, since a process may destroy it and join another job.
_joined: weakref.WeakKeyDictionary[object, _Joined] = weakref.WeakKeyDictionary()


def join(device: torch.device, options: Options) -> tuple[native.Runtime, str]:
    """Collective. The runtime, and the name by which its errors refer to the engine that is being made."""
    group = dist.distributed_c10d._get_default_group()
    if group not in _joined:
        gloo_exit.install()
        timeout = group._get_backend(group._device_types[0]).options._timeout.total_seconds()
        placement = _PLACEMENTS[options.placement]
        runtime = native.Runtime(dist.get_rank(), dist.get_world_size(), device, placement, timeout, _all_gather)
        _joined[group] = _Joined(runtime, device, options.placement)
    joined = _joined[group]
    if device != joined.device or options.placement not in ("auto", joined.placement):
        raise ConfigError(
            f'this engine is on {device} with "placement" "{options.placement}", but the first of this process is on '
            f'{joined.device} with "{joined.placement}". All engines of a process share one transport.'
        )
    joined.engines += 1
    return joined.runtime, f"engine {joined.engines}"


def _all_gather(own: bytes) -> list[bytes]:
    messages = [b""] * dist.get_world_size()
    dist.all_gather_object(messages, own)
    return messages
