"""A job whose rank 1 exits with the given status, while rank 0 has more to do."""

import signal
import sys

import psutil
import pytest
import torch
import torch.distributed as dist

import ranks
from freestep import local_job
from toys import ROUTED, Routed, inputs
from training import config, seeded, start, take_steps

status = int(sys.argv[1])
expected = seeded(Routed)(inputs(0))
ranks.device = local_job.join()
ds_config = config()
# The watchdog would end rank 0 at its step, if rank 1's Python took over a second to shut down.
ds_config["freestep"]["watchdog"] = status != 0
frozen = start(seeded(Routed), ds_config, optimizer=None)
student = start(seeded(Routed), ds_config)
processes = [None, None]
dist.all_gather_object(processes, psutil.Process().pid)
if dist.get_rank() == 1:
    sys.exit(status)
if status != 0:
    signal.pause()  # until the launcher has seen the other rank's exit

with pytest.raises(RuntimeError, match="rank 1 exited"):
    take_steps(ROUTED, student, range(1))
if "GPU memory" in student.optimizer._seat.runtime.transport:
    assert psutil.Process(processes[1]).status() != psutil.STATUS_ZOMBIE
torch.testing.assert_close(frozen(inputs(0)).cpu(), expected)
print("evaluated alone")
