"""Tells the watchdog and the transport when the script has ended. Python then takes seconds more to shut down."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import traceback

from freestep.native import native

_runtime: native.Runtime | None = None


def as_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def describe(error: BaseException) -> str:
    return as_text("".join(traceback.format_exception_only(error)).strip())


def install(runtime: native.Runtime | None = None) -> None:
    """`runtime` then lives until the end, since other ranks may need it when this one has no engine left."""
    global _runtime
    _runtime = runtime or _runtime
    _register(os.getpid())


@functools.cache
def _register(process: int) -> None:
    # A child that multiprocessing has forked runs its finalizers, but no atexit handler. Each of these runs once.
    atexit.register(multiprocessing.util.Finalize(None, _end, exitpriority=0))


def _end() -> None:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    raised = describe(error) if error is not None and not isinstance(error, SystemExit) else None
    if raised is None:
        native.exiting()
    if _runtime is not None:
        _runtime.end_script(raised)
