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

from bench.engines import PEERS, make_trainer
from bench.workloads import WORKLOADS
from freestep import gloo_exit

WARM_UP_STEPS = 2


def peak_bytes(work: Callable[[], object]) -> int:
    """The most memory seen during `work`. A page that n processes share counts 1/n."""
    process, finished, peak = psutil.Process(), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while peak == 0 or not finished.wait(0.01):
            peak = max(peak, process.memory_full_info().pss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    work()
    finished.set()
    watcher.join()
    return peak


def measure(workload: str, engine: str, width: int, depth: int, steps: int) -> dict[str, float]:
    work = WORKLOADS[workload]
    torch.manual_seed(0)
    model: Any = work.build(width, depth).train(work.new_tokens == 0)
    trainer = make_trainer(engine, model, work, width)

    def step(number: int) -> float:
        first = (number * dist.get_world_size() + dist.get_rank()) * work.micro_batches
        samples = [work.sample(first + index, engine in PEERS) for index in range(work.micro_batches)]
        dist.barrier()
        start = time.perf_counter()
        if tokens := work.new_tokens:
            model.generate(samples[0]["input_ids"], min_new_tokens=tokens, max_new_tokens=tokens, use_cache=True)
        else:
            for sample in samples:
                trainer.after_micro_batch(trainer.forward(**sample).loss)
            trainer.after_step()
        dist.barrier()
        return time.perf_counter() - start

    seconds = [step(number) for number in range(WARM_UP_STEPS + steps)][WARM_UP_STEPS:]
    # In a step of its own, since watching takes time.
    memory = torch.tensor(peak_bytes(lambda: step(0)))
    dist.all_reduce(memory)
    return {"seconds": statistics.mean(seconds), "bytes": memory.item()}


if __name__ == "__main__":
    gloo_exit.install()
    dist.init_process_group("gloo")
    result = measure(**json.loads(sys.argv[1]))
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
    dist.destroy_process_group()
