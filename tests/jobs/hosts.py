"""Two hosts on this machine: network namespaces, joined by an interface named wire. They need root."""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import queue
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

FIRST = "10.9.0.1"


def enter(host):
    """Moves this thread, and those that it starts."""
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def ip(host, *commands):
    subprocess.run(["ip", "-n", host, "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def _open_tunnel(host):
    set_interface, without_headers = 0x400454CA, 0x1001
    enter(host)
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, set_interface, struct.pack("16sH22x", b"wire", without_headers))
    return end


def _carry(hosts, delay, ready):
    """Not every kernel has netem."""

    def take(end, packets):
        while packet := os.read(end, 2**16):
            packets.put((time.monotonic() + delay, packet))

    def give(end, packets):
        for due, packet in iter(packets.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            with contextlib.suppress(OSError):  # while that end is down
                os.write(end, packet)

    ends = list(ThreadPoolExecutor().map(_open_tunnel, hosts))
    for near, far in (ends, ends[::-1]):
        packets = queue.SimpleQueue()
        threading.Thread(target=take, args=(near, packets)).start()
        threading.Thread(target=give, args=(far, packets)).start()
    ready.set()
    threading.Event().wait()


@contextlib.contextmanager
def two_hosts(delay=0):
    """Yields their names. `delay` is in seconds, each way."""
    hosts = [f"freestep{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", host])
        if delay:
            processes = multiprocessing.get_context("spawn")
            carrier = processes.Process(target=_carry, args=(hosts, delay, ready := processes.Event()))
            carrier.start()
            stack.callback(carrier.kill)
            assert ready.wait(100)
        else:
            ip(hosts[0], f"link add wire type veth peer wire netns {hosts[1]}")
        for index, host in enumerate(hosts):
            ip(host, f"addr add 10.9.0.{index + 1}/24 dev wire", "link set wire mtu 9000 up", "link set lo up")
        yield hosts
