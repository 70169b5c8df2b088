"""Time and peak memory of freestep beside its peers, on GPUs if there are any.

The peers are stock DeepSpeed, stock with each layer as a leaf module, and FSDP2. Their ranks must run the same
modules, so their text samples carry a tiny picture, and they call every expert. The floor is forward and backward
of the unsharded model, with no communication and no optimizer. Ranks that share a GPU communicate over Gloo,
which is slow for the peers. DS_ACCELERATOR=cpu selects the CPU on a machine with GPUs.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from deepspeed import get_accelerator
from torch.multiprocessing.spawn import ProcessException, start_processes

from bench import rank, report
from bench.engines import ENGINES, PEERS, can_run
from bench.workloads import WORKLOADS
from freestep.cli import positive

# What each rank would otherwise take seconds to import.
_SLOW_IMPORTS = [
    "bench.rank",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
    "transformers.trainer",
]


def run(job: rank.Job) -> report.Result | None:
    """None if a peer fails, as they do on some models."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            start_processes(rank.main, (job, folder), job.ranks, start_method="forkserver")
        except ProcessException as error:
            if job.engine in PEERS:
                print(f"{job.workload} failed on {job.engine}: {str(error).strip().splitlines()[-1]}", flush=True)
                return None
            logs = "".join(log.read_text(errors="replace") for log in folder.glob("*.log"))
            sys.exit(f"{logs}{error}\n{job.workload} failed on {job.engine}")
        figures, on = json.loads((folder / "result").read_text())
    return figures, on


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--ranks", type=positive, default=2, help="each with one thread (default: 2)")
    parser.add_argument("--width", type=positive, default=320, help="hidden size, a multiple of 64 (default: 320)")
    parser.add_argument("--depth", type=positive, default=20, help="decoder layers, at least 2 (default: 20)")
    parser.add_argument("--scale", type=positive, default=1, help="samples have its square times the tokens")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 on GPUs, else float32")
    parser.add_argument("--steps", type=positive, default=4, help="timed steps in each round (default: 4)")
    parser.add_argument("--rounds", type=positive, default=1, help="turns of all engines; the median is printed")
    parser.add_argument("--set-up", action="store_true", help="time initialize, checkpoints and from_pretrained")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the step times; needs matplotlib")
    args = parser.parse_args()
    if args.plot and args.set_up:
        parser.error("--plot draws step times, which --set-up does not measure")
    if args.width % 64 or args.depth < 2:
        parser.error("--width must be a multiple of 64, and --depth at least 2")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ["OMP_NUM_THREADS"] = "1"
    # Ranks are forked from a process that has done the imports. Some start CUDA, which no fork survives.
    multiprocessing.set_forkserver_preload(_SLOW_IMPORTS if get_accelerator().device_name() == "cpu" else ["torch"])
    tables = []
    for name in args.workloads:
        work = WORKLOADS[name]
        engines = [engine for engine in args.engines if can_run(engine, work)]
        if not engines or (args.set_up and work.through_trainer):
            continue
        width, depth = work.size or (args.width, args.depth)
        runs: dict[str, list[report.Result]] = {}
        for engine in engines * args.rounds:
            job = rank.Job(name, engine, args.ranks, width, depth, args.scale, args.steps, args.dtype, args.set_up)
            if result := run(job):
                runs.setdefault(engine, []).append(result)
        if runs:
            tables.append(report.Table.of(name, runs))
            print(tables[-1], flush=True)
    if args.plot and tables:
        report.plot(tables, args.ranks, args.plot)


if __name__ == "__main__":
    main()
