"""What the watchdog costs a step: torchrun --standalone --nproc-per-node 2 -m bench.watchdog

One job takes steps with and without it in turn, on the module tree of the workload vl-lora. Its tensors are tiny, so
that the cost, which does not depend on their size, stands out from the noise.
"""

import statistics
import time
from typing import Any

import psutil
import torch
import torch.distributed as dist

from bench.engines import make_trainer
from bench.workloads import WORKLOADS
from freestep import local_job, watch
from freestep.adapters import watched
from freestep.config import Options
from freestep.native import native

WIDTH, DEPTH, PAIRS = 64, 20, 60


def main() -> None:
    device = local_job.join()
    work = WORKLOADS["vl-lora"]
    torch.manual_seed(0)
    trainer = make_trainer("freestep", work.build(WIDTH, DEPTH).train(), work, WIDTH)
    engine: Any = trainer.forward
    sample = work.sample(0, False, 1, device)

    def step(with_watchdog: bool) -> float:
        if with_watchdog:
            watched.attach(engine, Options())
        dist.barrier()
        start = time.perf_counter()
        for _ in range(work.micro_batches):
            trainer.after_micro_batch(engine(**sample).loss)
        seconds = time.perf_counter() - start
        if with_watchdog:
            detach()
        return seconds

    def detach() -> None:
        dist.barrier()
        for hook in engine.__dict__.pop("_watch_hooks"):
            hook.remove()
        engine.__class__ = engine.__class__.__bases__[-1]
        native.start_watching(None)
        watch._watched.clear()

    # Its thread wakes five times a second, whatever the step does.
    process, seconds = psutil.Process(), 5
    dist.barrier()
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    idle = (sum(process.cpu_times()[:2]) - before) / seconds
    detach()
    pairs = [{on: step(on) for on in (pair % 2 == 0, pair % 2 != 0)} for pair in range(PAIRS)]
    costs = [1000 * (pair[True] - pair[False]) for pair in pairs]
    low, median, high = statistics.quantiles(costs)
    if dist.get_rank() == 0:
        print(f"a step takes {1000 * statistics.median(pair[False] for pair in pairs):.0f} ms without the watchdog")
        print(f"and {median:+.2f} ms with it (median of {PAIRS} pairs; quartiles {low:+.2f} and {high:+.2f})")
        print(f"its thread takes at most {idle:.2%} of a core")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
