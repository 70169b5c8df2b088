"""One rank of one measurement. bench.train starts it."""

import contextlib
import gc
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.integrations import HfDeepSpeedConfig

from bench import engines, meters, models
from bench.workloads import WORKLOADS
from freestep import local_job

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Job:
    workload: str
    engine: str
    ranks: int
    width: int
    depth: int
    scale: int
    steps: int
    dtype: str | None
    set_up: bool  # it times loading, `initialize` and checkpoints in place of steps


def _steps(job: Job, count: int, device: torch.device) -> engines.Steps:
    work = WORKLOADS[job.workload]
    firsts = ((step * job.ranks + dist.get_rank()) * work.micro_batches for step in range(count))
    return [
        [
            work.sample(first + index, job.engine in engines.PEERS, job.scale, device)
            for index in range(work.micro_batches)
        ]
        for first in firsts
    ]


def _time_steps(job: Job, model: Any, device: torch.device) -> dict[str, float]:
    """Memory is watched in a further step."""
    times: list[float] = []
    figures: dict[str, float] = {}
    last = WARM_UP_STEPS + job.steps
    with contextlib.ExitStack() as watching:

        def tick() -> None:
            times.append(meters.clock())
            watching.close()
            if len(times) == last + 1:
                figures["ms/step"] = 1000 * (times[last] - times[WARM_UP_STEPS]) / job.steps
                watching.enter_context(meters.watching_memory(device, lambda peak: figures.update({"peak MiB": peak})))

        engines.start(job.engine, model, WORKLOADS[job.workload], job.width).run(_steps(job, last + 1, device), tick)
    return figures


def _time_set_up(job: Job, model: Any, device: torch.device, folder: Path) -> dict[str, float]:
    """`from_pretrained` loads a Llama, whatever the workload."""
    work, figures = WORKLOADS[job.workload], {}
    room = 4 * sum(param.nbytes for param in model.parameters())

    def timed(name: str, call: Any, *args: Any) -> Any:
        meters.warm_memory(room)
        start = meters.clock()
        result = call(*args)
        figures[f"{name} ms"] = 1000 * (meters.clock() - start)
        return result

    config = engines.ds_config(job.engine, work, job.width, model.num_parameters(), model.dtype)
    pretrained: Any = models.llama(job.width, job.depth)
    pretrained.to(model.dtype).save_pretrained(folder / "model")
    # While this lives, transformers shards under ZeRO-3 as it loads.
    sharding = None if job.engine in ("fsdp2", "floor") else HfDeepSpeedConfig(config)
    timed("from_pretrained", type(pretrained).from_pretrained, folder / "model")
    del sharding
    engine = timed("initialize", engines.start, job.engine, model, work, job.width)
    timed("first step", engine.run, _steps(job, 1, device), lambda: None)
    # On a virtual machine, the first touch of the page cache takes longer than the rest of a save.
    engine.save(folder)
    timed("save", engine.save, folder)
    timed("load", engine.load, folder)
    return figures


def main(rank: int, job: Job, folder: Path) -> None:
    """Rank 0 leaves the figures in `folder`, and each rank its output."""
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.ranks), MASTER_ADDR="127.0.0.1")
    store = dist.FileStore(str(folder / "store"), job.ranks)  # type: ignore[attr-defined]
    device = local_job.join(store=store)
    work = WORKLOADS[job.workload]
    torch.manual_seed(0)
    with device:
        model: Any = work.build(job.width, job.depth).train(work.new_tokens == 0)
    dtype = job.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    model.to(getattr(torch, dtype))
    # A full collection of all that was imported takes as long as a step, and would fall on any engine by chance.
    gc.freeze()
    figures = _time_set_up(job, model, device, folder) if job.set_up else _time_steps(job, model, device)
    if rank == 0:
        (folder / "result").write_text(json.dumps([figures, f"{device.type}, {dist.get_backend()}, {dtype}"]))
    dist.barrier()
