"""With this folder on PYTHONPATH, every Python process takes the stand-in for its accelerator."""

from freestep import import_hook


def _register():
    import stand_in

    stand_in.register()


def _select():
    from deepspeed.accelerator import real_accelerator

    from stand_in_accelerator import StandIn

    real_accelerator.ds_accelerator = StandIn()


import_hook.after_import("torch", _register)
import_hook.after_import("deepspeed.accelerator.real_accelerator", _select)
