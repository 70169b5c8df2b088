"""One rank of one measurement. bench.train starts it."""

import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from deepspeed import get_accelerator

from bench.engines import PEERS, make_trainer
from bench.workloads import WORKLOADS
from freestep import gloo_exit, local_job

WARM_UP_STEPS = 2


def bytes_in_use(device: torch.device) -> int:
    """This rank's share. A page, or a GPU, that n ranks use counts 1/n."""
    if device.type != "cuda":
        return int(psutil.Process().memory_full_info().pss)
    # The driver's count, since freestep keeps its shards outside torch's allocator.
    free, total = torch.cuda.mem_get_info(device)
    return (total - free) // len(range(device.index, dist.get_world_size(), torch.cuda.device_count()))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    finished, peak = threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while peak == 0 or not finished.wait(0.01):
            peak = max(peak, bytes_in_use(device))

    get_accelerator().empty_cache()
    dist.barrier()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    work()
    finished.set()
    watcher.join()
    return peak


def clock() -> float:
    """The time at which all ranks and their devices have finished."""
    get_accelerator().synchronize()
    dist.barrier()
    return time.perf_counter()


def measure(
    device: torch.device, workload: str, engine: str, width: int, depth: int, scale: int, steps: int
) -> dict[str, Any]:
    work = WORKLOADS[workload]
    torch.manual_seed(0)
    with device:
        model: Any = work.build(width, depth).train(work.new_tokens == 0)
    model.to(torch.float32 if device.type == "cpu" else torch.bfloat16)
    trainer = make_trainer(engine, model, work, width)

    def step(number: int) -> float:
        first = (number * dist.get_world_size() + dist.get_rank()) * work.micro_batches
        samples = [work.sample(first + index, engine in PEERS, scale, device) for index in range(work.micro_batches)]
        start = clock()
        if tokens := work.new_tokens:
            model.generate(samples[0]["input_ids"], min_new_tokens=tokens, max_new_tokens=tokens, use_cache=True)
        else:
            for sample in samples:
                trainer.after_micro_batch(trainer.forward(**sample).loss)
            trainer.after_step()
        return clock() - start

    seconds = [step(number) for number in range(WARM_UP_STEPS + steps)][WARM_UP_STEPS:]
    # In a step of its own, since watching takes time.
    memory = torch.tensor(peak_bytes(lambda: step(0), device), device=device)
    dist.all_reduce(memory)
    return {"seconds": statistics.mean(seconds), "bytes": memory.item(), "on": f"{device.type}, {dist.get_backend()}"}


if __name__ == "__main__":
    gloo_exit.install()
    result = measure(local_job.join(), **json.loads(sys.argv[1]))
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
    dist.destroy_process_group()
