"""Keeps a job that has finished from aborting as it exits.

A Gloo worker thread wakes the caller of a collective first, and releases its tensors afterwards, for which it
needs the GIL. If Python has begun to shut down by then, the process dies with "terminate called without an
active exception". It happens in plain torch too, and is likeliest with more ranks than cores.
"""

import atexit
import contextlib
import functools
import time
from pathlib import Path

_LONGEST_WAIT_SECONDS = 2


def _a_worker_is_runnable() -> bool:
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has just ended
            if b"(pt_gloo_runloop) R" in stat.read_bytes():
                return True
    return False


def _let_workers_finish() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    # Twice in a row, since a worker that waits for the GIL looks idle until it is offered.
    while (_a_worker_is_runnable() or _a_worker_is_runnable()) and time.monotonic() < deadline:
        time.sleep(0.001)


@functools.cache
def install() -> None:
    atexit.register(_let_workers_finish)
