"""Step time and peak memory of freestep beside its peers: in bf16 on GPUs, and else in fp32 on the CPU.

The peers are stock DeepSpeed, stock with each layer as a leaf module, and FSDP2. They cannot mix
pictures and plain text, so their text samples carry a tiny picture. The floor is forward and backward
of the unsharded model, with no communication and no optimizer. Ranks that share a GPU communicate over Gloo,
which is slow for the peers. DS_ACCELERATOR=cpu selects the CPU on a machine with GPUs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.engines import ENGINES, PEERS
from bench.workloads import WORKLOADS
from freestep.cli import positive


def run(ranks: int, **job: Any) -> dict[str, Any]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.NamedTemporaryFile() as result:
        command = [*launcher, f"--nproc-per-node={ranks}", "-m", "bench.rank", json.dumps(job), result.name]
        ended = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True)
        # A peer that aborts while Python shuts down has been measured all the same.
        if os.path.getsize(result.name) == 0:
            sys.exit(f"{ended.stderr}\n{job['workload']} failed on {job['engine']}")
        figures: dict[str, Any] = json.load(result)
    return figures


def report(workload: str, runs: dict[str, list[dict[str, Any]]]) -> None:
    seconds = {engine: statistics.median(run["seconds"] for run in rounds) for engine, rounds in runs.items()}
    best_peer = min((seconds[peer] for peer in PEERS if peer in seconds), default=None)
    for engine, rounds in runs.items():
        mebibytes = statistics.median(run["bytes"] for run in rounds) / 2**20
        speed = f"{best_peer / seconds[engine]:.2f}x" if best_peer else "-"
        figures = f"{seconds[engine] * 1000:10.0f}{speed:>15}{mebibytes:10.0f}"
        print(f"{workload:16}{engine:12}{figures}  {rounds[0]['on']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--ranks", type=positive, default=2, help="each with one thread (default: 2)")
    parser.add_argument("--width", type=positive, default=320, help="hidden size, a multiple of 64 (default: 320)")
    parser.add_argument("--depth", type=positive, default=20, help="decoder layers, at least 2 (default: 20)")
    parser.add_argument("--scale", type=positive, default=1, help="samples have its square times the tokens")
    parser.add_argument("--steps", type=positive, default=4, help="timed steps in each round (default: 4)")
    parser.add_argument("--rounds", type=positive, default=1, help="turns of all engines; the median is printed")
    args = parser.parse_args()
    if args.width % 64 or args.depth < 2:
        parser.error("--width must be a multiple of 64, and --depth at least 2")
    size = {"width": args.width, "depth": args.depth, "scale": args.scale, "steps": args.steps}

    print(f"{'workload':16}{'engine':12}{'ms/step':>10}{'vs best peer':>15}{'peak MiB':>10}  on", flush=True)
    for workload in args.workloads:
        # Leaf modules mean nothing under ZeRO-2.
        engines = [engine for engine in args.engines if engine != "stock-leaf" or WORKLOADS[workload].stage == 3]
        runs: dict[str, list[dict[str, Any]]] = {engine: [] for engine in engines}
        for _ in range(args.rounds):
            for engine in engines:
                runs[engine].append(run(args.ranks, workload=workload, engine=engine, **size))
        report(workload, runs)


if __name__ == "__main__":
    main()
