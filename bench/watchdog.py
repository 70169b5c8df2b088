"""What the watchdog costs a step: torchrun --standalone --nproc-per-node 2 -m bench.watchdog

One job takes steps with and without it in turn. The model has as many layer calls in a step as the workload vl-lora,
but next to no arithmetic, so that the cost, which does not depend on that, stands out from the noise.
"""

import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from bench import engines
from bench.workloads import WORKLOADS
from freestep import local_job, watch
from freestep.adapters import watched
from freestep.config import Options
from freestep.native import native

WIDTH, LAYERS, PAIRS, STEPS = 16, 66, 60, 5


def thread_seconds() -> float:
    """That the watchdog's thread has run."""
    tasks = (task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "freestep-watch\n")
    return int((next(tasks) / "schedstat").read_text().split()[0]) / 1e9


def main() -> None:
    device = local_job.join()
    work = WORKLOADS["vl-lora"]
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    config = engines.ds_config("freestep", work, WIDTH, LAYERS * WIDTH**2, torch.float32)
    engine = engines.DeepSpeed(model, work, config).engine
    sample = torch.ones(WIDTH, device=device)

    def train(steps: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps * work.micro_batches):
            engine.backward(engine(sample).sum())
            engine.step()
        return (time.perf_counter() - start) / steps

    def step(with_watchdog: bool) -> float:
        if with_watchdog:
            watched.attach(engine, Options())
        train(1)
        seconds = train(STEPS)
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

    before = thread_seconds()
    seconds = 200 * train(200)
    share = (thread_seconds() - before) / seconds
    detach()
    pairs = [{on: step(on) for on in (pair % 2 == 0, pair % 2 != 0)} for pair in range(PAIRS)]
    costs = [1000 * (pair[True] - pair[False]) for pair in pairs]
    low, median, high = statistics.quantiles(costs)
    if dist.get_rank() == 0:
        print(f"a step takes {1000 * statistics.median(pair[False] for pair in pairs):.0f} ms without the watchdog")
        print(f"and {median:+.2f} ms with it (median of {PAIRS} pairs; quartiles {low:+.2f} and {high:+.2f})")
        print(f"its thread takes {share:.2%} of a core")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
