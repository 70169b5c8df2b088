"""DeepSpeed's CPU communication back end."""

import os
from pathlib import Path

import torch.distributed as dist


def unlink_all_reduce_buffer() -> None:
    """Call once all ranks have initialised: they keep their mappings, and the kernel frees them with the job.

    The back end never removes its files, and so leaves 66 MiB a rank in /dev/shm after every job.
    """
    address, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    name = f"deepspeed_allreduce_buffer_{os.getuid()}_{address}_{port}_{dist.get_rank()}"
    Path("/dev/shm", name).unlink(missing_ok=True)
