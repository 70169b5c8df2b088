"""Joins the ranks of a job that tests or measures one host, however few GPUs it has."""

import os
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import get_accelerator, init_distributed


def join(**options: Any) -> torch.device:
    """This rank's device. NCCL refuses ranks that share a GPU, so those use Gloo. `options` go to torch."""
    accelerator = get_accelerator()
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "gloo"
    if accelerator.device_name() != "cpu":
        gpus = accelerator.device_count()
        # DeepSpeed takes this for the number of the GPU.
        os.environ["LOCAL_RANK"] = str(rank % gpus)
        accelerator.set_device(rank % gpus)
        if world <= gpus:
            backend = accelerator.communication_backend_name()
    options.setdefault("backend", backend)
    dist.init_process_group(rank=rank, world_size=world, **options)
    init_distributed(options["backend"], verbose=False)
    return torch.device(accelerator.current_device_name())
