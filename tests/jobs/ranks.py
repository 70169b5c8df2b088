"""Runs a function on the ranks of a new job."""

import datetime
import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch.utils import _pytree

from freestep import local_job, runtime
from hosts import FIRST, enter

PATIENCE_SECONDS = 240

# Where this process computes: the accelerator in a rank, and the CPU in the test that starts it.
device = torch.device("cpu")

# Ranks are forked from a process that has done the slow imports. Most of those start CUDA, which no fork survives.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["torch" if deepspeed.get_accelerator().device_name() == "cuda" else "warm_up"])
# That process does not get this one's sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))


@dataclass
class Outcome:
    value: object = None
    error: str | None = None  # the traceback, or how the process ended


def _rank_main(rank, world, environment, timeout, hosts, patience, folder, function, args):
    global device
    faulthandler.dump_traceback_later(patience, exit=True)
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    if hosts:
        enter(hosts[rank * len(hosts) // world])
        os.environ.update(GLOO_SOCKET_IFNAME="wire", MASTER_ADDR=FIRST)
    # Transfers run beside the model, as on a GPU, however few cores there are.
    runtime._compute_threads = lambda _: 10**6 if "TEST_NO_SPARE_CORE" in environment else 0
    options = {}
    if "TEST_BACKEND" in environment:
        # NCCL accepts ranks that share a GPU if it takes them for different hosts.
        os.environ["NCCL_HOSTID"], options["backend"] = str(rank), environment["TEST_BACKEND"]
    try:
        device = local_job.join(store=dist.FileStore(str(folder / "store"), world), **options)
        torch.backends.cudnn.allow_tf32 = False
        dist.barrier()
        if timeout:
            dist.set_timeout(datetime.timedelta(seconds=timeout))
        outcome = Outcome(value=_pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*args)))
    except BaseException:
        outcome = Outcome(error=traceback.format_exc())
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


def outcomes(world, function, *args, timeout=None, hosts=(), patience=PATIENCE_SECONDS, **environment):
    """How each rank ended. No launcher ends the survivors of a failure."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _PROCESSES.Process(
                target=_rank_main, args=(rank, world, environment, timeout, hosts, patience, folder, function, args)
            )
            for rank in range(world)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
        return [
            pickle.loads((folder / str(rank)).read_bytes())
            if process.exitcode == 0
            else Outcome(error=f"exit code {process.exitcode}")
            for rank, process in enumerate(processes)
        ]


def run(world, function, *args, **options):
    """What `function` returned on each rank."""
    ended = outcomes(world, function, *args, **options)
    errors = [f"rank {rank}: {outcome.error}" for rank, outcome in enumerate(ended) if outcome.error]
    assert not errors, "\n".join(errors)
    return [outcome.value for outcome in ended]
