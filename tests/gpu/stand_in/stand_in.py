"""torch.standin, as much of torch.cuda as torch itself asks of a device."""

import contextlib
import sys
import warnings

import torch

NAME = "standin"


def register():
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, sys.modules[__name__])
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it replaces c10d's kernels
        import freestep.native  # noqa: F401


def is_available():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 2


def current_device():
    return torch.accelerator.current_device_index()


def set_device(index):
    torch.accelerator.set_device_index(index)


def device(_):
    return contextlib.nullcontext()


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


# Its operators draw from the CPU's generator.


def manual_seed_all(_):
    pass


def get_rng_state(*_):
    return torch.get_rng_state()


def set_rng_state(state, *_):
    torch.set_rng_state(state)
