"""Does once, in the process that ranks are forked from, what would take each of them seconds."""

import contextlib
import importlib

from deepspeed.comm.torch import build_shm_op

for module in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "freestep.adapters.engine",
    "freestep.adapters.watched",
    "peft",
    "pytest",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.trainer",
):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(module)
build_shm_op()
