"""`freestep doctor`: what a bug report needs, and whether a job would run."""

import importlib.metadata
import platform
import re
import subprocess
import sys
from collections.abc import Iterator

import psutil
import torch

from freestep import build

Row = tuple[str, str]

_PATIENCE_SECONDS = 300


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def _versions() -> Iterator[Row]:
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    installed = {package.name: package.version for package in reversed(list(importlib.metadata.distributions()))}
    for name in ("freestep", "deepspeed", "transformers", "accelerate", "peft"):
        yield name, installed.get(name, "not installed")
    yield "torch", f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA")


def _build() -> Iterator[Row]:
    yield "for torch", build.TORCH
    yield "CUDA", f"{build.CUDA}: {build.ARCHITECTURES}" if build.CUDA else f"none, since {build.NO_CUDA_BECAUSE}"


def _gpus() -> Iterator[Row]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    if not gpus:
        yield "GPUs", "none that torch can use"
    for index in gpus:
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {_gibibytes(gpu.total_memory)}"
    if len(gpus) > 1:
        yield "peer access", "".join(f"to {other:<3}" for other in gpus)
        for index in gpus:
            access = (
                "-" if i == index else "yes" if torch.cuda.can_device_access_peer(index, i) else "no" for i in gpus
            )
            yield f"  from {index}", "".join(f"{word:<6}" for word in access)


def _memory() -> Iterator[Row]:
    from freestep.native import native

    total = psutil.virtual_memory().total
    yield "host", f"{_gibibytes(native.available_host_bytes())} available to this job, of {_gibibytes(total)}"
    yield "ulimit -l", native.lockable_host_memory()


def _self_test(ranks: int, placement: str) -> Iterator[Row]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launcher, "-m", "freestep.self_test", placement]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output = job.communicate(timeout=_PATIENCE_SECONDS)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # unlike a kill, this lets the launcher end its ranks
            raise RuntimeError(f"{job.communicate()[0]}\nThe self-test did not end in {_PATIENCE_SECONDS} s.") from None
    if transport := re.search(r"^freestep: engine .* transport (.*)$", output, re.MULTILINE):
        yield "transport", transport[1]
    if job.returncode != 0:
        raise RuntimeError(f"{output}\nThe self-test failed, as shown above.")
    yield "result", "ranks that ran different layers ended on the weights of one plain process"


def _show(title: str, rows: Iterator[Row]) -> None:
    print(title, flush=True)
    for name, value in rows:
        print(f"  {name:14}{value}".rstrip(), flush=True)


def run(ranks: int | None, placement: str) -> int:
    """The exit status."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    ranks = ranks or gpus or 2
    try:
        _show("Versions", _versions())
        _show("Built", _build())
        _show("Devices", _gpus())
        _show("Memory", _memory())
        if gpus and not build.CUDA:
            raise RuntimeError(f"This build cannot use the GPUs. {build.REBUILD_WITH_CUDA}")
        _show(f"Self-test on {ranks} rank(s)", _self_test(ranks, placement))
    except (ImportError, RuntimeError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0
