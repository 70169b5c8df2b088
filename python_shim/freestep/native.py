"""Loads the C++ module, which works only with the torch that it was built against."""

from importlib import resources

import torch

_BUILT_FOR = resources.files("freestep").joinpath("torch_version.txt").read_text()
if torch.__version__ != _BUILT_FOR:
    raise ImportError(
        f"freestep was built for torch {_BUILT_FOR}, but torch {torch.__version__} is installed. Build it again: "
        "pip install --force-reinstall --no-deps --no-cache-dir <the freestep folder or URL>"
    )

from freestep import _native as native  # noqa: E402

__all__ = ["native"]
