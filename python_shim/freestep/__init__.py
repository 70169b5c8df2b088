"""DeepSpeed ZeRO-2 and ZeRO-3 for ranks that run different modules.

Python imports this package at start-up, through `freestep.pth`, so it imports next to nothing.
"""

import sys

from freestep import import_hook

__all__ = ["is_active", "stats"]


def is_active() -> bool:
    """Whether a DeepSpeed engine in this process runs on freestep."""
    engine = sys.modules.get("freestep.adapters.engine")
    return engine is not None and len(engine.ACTIVE) > 0


def stats() -> dict[str, float]:
    """What this rank's engines have fetched, sent and waited for so far. Empty unless `is_active()`."""
    result: dict[str, float] = sys.modules["freestep.adapters.engine"].stats() if is_active() else {}
    return result


def _install_switch() -> None:
    from freestep.adapters import switch

    switch.install()


import_hook.after_import("deepspeed", _install_switch)
