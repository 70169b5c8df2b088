"""Connects the ranks of the collective transport: a tree of sockets for votes, and a Gloo group if it needs one."""

import contextlib
import datetime
import ipaddress
import math
import os
import secrets
import socket
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from freestep.config import ConfigError
from freestep.groups import all_gather
from freestep.native import native

_CONNECT_SECONDS = 60
_ADVICE = "Set GLOO_SOCKET_IFNAME to an interface over which all hosts reach each other, on any port."


class _Listener(NamedTuple):
    host: str
    address: str
    port: int
    secret: bytes  # by which this rank's parent knows it


def own_address(one_host: bool) -> str:
    """Collective. A host's name often stands for a loopback address, so the way to rank 0 decides."""
    master = all_gather(os.environ.get("MASTER_ADDR") or socket.gethostname())[0]
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        address = _address_of(interface)
    else:
        address = "127.0.0.1" if one_host else _address_towards(master)
    public = [each for each in all_gather(address) if not ipaddress.ip_address(each).is_loopback]
    if one_host or address in public:
        return address
    if not public:
        raise ConfigError(f"the ranks are on several hosts, but know only loopback addresses. {_ADVICE}")
    return _address_towards(public[0])


def _address_of(interface: str) -> str:
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in psutil.net_if_addrs().get(interface, ()):
            if entry.family == family:
                return entry.address
    raise ConfigError(f"GLOO_SOCKET_IFNAME is {interface!r}, but no interface of that name has an address")


def _address_towards(host: str) -> str:
    try:
        family, *_, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # only asks for the route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ConfigError(f"there is no route to {host}: {error}. {_ADVICE}") from error


def connect_tree(address: str, link_seconds: float) -> list[native.Link]:
    """Collective. The port is open only until this rank's children have come."""
    rank = dist.get_rank()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as server:
        ranks = all_gather(_Listener(socket.gethostname(), address, server.getsockname()[1], secrets.token_bytes(16)))
        awaited = {ranks[each].secret: each for each in range(1, len(ranks)) if native.parent_of(each) == rank}
        sockets = {}
        if rank > 0:
            parent = native.parent_of(rank)
            sockets[parent] = _call(parent, ranks[parent], ranks[rank].secret)
        sockets |= _answer(server, awaited)
    return [native.Link(peer, ranks[peer].host, _keep_alive(each, link_seconds)) for peer, each in sockets.items()]


def _call(rank: int, listener: _Listener, secret: bytes) -> socket.socket:
    try:
        connection = socket.create_connection((listener.address, listener.port), _CONNECT_SECONDS)
        connection.sendall(secret)
    except OSError as error:
        where = f"rank {rank} on {listener.host} at {listener.address}, port {listener.port}"
        raise ConnectionError(f"freestep: cannot reach {where}: {error}. {_ADVICE}") from error
    return connection


def _answer(server: socket.socket, awaited: dict[bytes, int]) -> dict[int, socket.socket]:
    server.settimeout(_CONNECT_SECONDS)
    children = {}
    while awaited:
        try:
            connection, _ = server.accept()
        except TimeoutError as error:
            late = ", ".join(map(str, awaited.values()))
            raise ConnectionError(f"freestep: rank {late} did not reach rank {dist.get_rank()}. {_ADVICE}") from error
        # A port scanner is no reason to fail.
        with connection, contextlib.suppress(OSError, KeyError):
            connection.settimeout(5)
            child = awaited.pop(connection.recv(16))
            children[child] = connection.dup()
    return children


def _keep_alive(connection: socket.socket, seconds: float) -> int:
    """The descriptor, on which the kernel reports an error once the other host has not answered for `seconds`."""
    connection.setblocking(True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, math.ceil(min(seconds, 2e6) * 1000))
    return connection.detach()


def connect_gloo(address: str, timeout: datetime.timedelta) -> Any:
    """Collective. torch does not list this group, so it outlives `destroy_process_group`."""
    c10d: Any = torch._C._distributed_c10d
    options = c10d.ProcessGroupGloo._Options()
    options._devices = [c10d.ProcessGroupGloo.create_device(hostname=address)]
    options._timeout, options._threads = timeout, 1
    store = c10d.PrefixStore(all_gather(secrets.token_hex(8))[0], dist.distributed_c10d._get_default_store())
    return c10d.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), options)
