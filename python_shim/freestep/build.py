"""What this installation was built with."""

import json
from importlib import resources

_BUILD: dict[str, str] = json.loads(resources.files("freestep").joinpath("build.json").read_text())

TORCH = _BUILD["torch"]
CUDA = _BUILD["cuda"]  # empty without CUDA
ARCHITECTURES = _BUILD["architectures"]
NO_CUDA_BECAUSE = _BUILD["no_cuda_because"]

REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <the freestep folder or URL>"
REBUILD_WITH_CUDA = f"With nvcc 12.1 or later on the PATH or under CUDA_HOME, run: FREESTEP_CUDA=ON {REBUILD}"
