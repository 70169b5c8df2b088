"""DeepSpeed ZeRO-2 and ZeRO-3 for ranks that run different modules.

Python imports this package at start-up, through `freestep.pth`, so it imports next to nothing.
"""

import sys

from freestep import import_hook

__all__ = ["is_active"]


def is_active() -> bool:
    """Whether a DeepSpeed engine in this process runs on freestep."""
    engine = sys.modules.get("freestep.adapters.engine")
    return engine is not None and len(engine.ACTIVE) > 0


def _install_switch() -> None:
    from freestep.adapters import switch

    switch.install()


import_hook.after_import("deepspeed", _install_switch)
