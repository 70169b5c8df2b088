"""Time and memory, as all ranks of a job see them together."""

import contextlib
import mmap
import threading
import time
from collections.abc import Callable, Iterator

import psutil
import torch
import torch.distributed as dist
from deepspeed import get_accelerator


def clock() -> float:
    """The time at which all ranks and their devices have finished."""
    get_accelerator().synchronize()
    dist.barrier()
    return time.perf_counter()


def warm_memory(size: int) -> None:
    """A hypervisor may take free huge pages back, and their next touch then costs over ten times as much."""
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def _bytes_in_use(device: torch.device) -> int:
    """This rank's share. A page, or a GPU, that n ranks use counts 1/n."""
    if device.type != "cuda":
        return int(psutil.Process().memory_full_info().pss)
    # The driver's count, since freestep keeps its shards outside torch's allocator.
    free, total = torch.cuda.mem_get_info(device)
    return (total - free) // len(range(device.index, dist.get_world_size(), torch.cuda.device_count()))


@contextlib.contextmanager
def watching_memory(device: torch.device, report: Callable[[float], object]) -> Iterator[None]:
    """Reports the sum of the ranks' peaks, in MiB. Watching takes time."""
    finished, peak = threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while peak == 0 or not finished.wait(0.01):
            peak = max(peak, _bytes_in_use(device))

    get_accelerator().empty_cache()
    dist.barrier()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    finished.set()
    watcher.join()
    total = torch.tensor(peak, device=device)
    dist.all_reduce(total)
    report(total.item() / 2**20)
