"""Loads the C++ module, which works only with the torch that it was built against."""

import torch

from freestep import build

if torch.__version__ != build.TORCH:
    raise ImportError(
        f"freestep was built for torch {build.TORCH}, but torch {torch.__version__} is installed. "
        f"Build it again: {build.REBUILD}"
    )

from freestep import _native as native

__all__ = ["native"]
