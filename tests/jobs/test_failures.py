"""No wait is endless, and nothing is left behind."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

import ranks
from toys import ROUTED, Routed
from training import config, seeded, start, take_steps


def _one_rank_ends(stage, end):
    engine = start(seeded(Routed), config(stage))
    take_steps(ROUTED, engine, range(1))
    if dist.get_rank() == 1:
        return end()
    take_steps(ROUTED, engine, range(1))


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def out_of_batches():
    pass


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("end", [killed, out_of_batches])
def test_a_lost_rank_is_an_error_on_all_others(stage, end):
    first, _, last = ranks.outcomes(3, _one_rank_ends, stage, end)
    for outcome in (first, last):
        assert "freestep: rank 1 exited" in outcome.error
        assert "the optimizer step" in outcome.error


def _stuck_elsewhere(interrupt, fifo):
    engine = start(seeded(Routed), config())
    if dist.get_rank() == 1:
        return fifo.read_text()
    try:
        if interrupt:
            # A shell starts its background jobs with SIGINT ignored.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            # The step cannot end without the signal, whenever that comes.
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        take_steps(ROUTED, engine, range(1))
    finally:
        fifo.write_text("")


@pytest.mark.parametrize(
    ("interrupt", "timeout", "message"),
    [(False, 5, "rank 0 waited 5 s at the optimizer step of engine 1 for rank 1"), (True, 200, "KeyboardInterrupt")],
)
def test_a_wait_for_a_live_rank_ends_on_the_timeout_or_a_signal(interrupt, timeout, message, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    waiter, _ = ranks.outcomes(2, _stuck_elsewhere, interrupt, tmp_path / "fifo", timeout=timeout)
    assert message in waiter.error


def _stepping_different_engines():
    engines = [start(seeded(Routed), config()) for _ in range(2)]
    take_steps(ROUTED, engines[dist.get_rank()], range(1))


def test_ranks_that_step_different_engines_are_told():
    for outcome in ranks.outcomes(2, _stepping_different_engines):
        assert "rank 0 is at the optimizer step of engine 1, but rank 1 is at the optimizer step of engine 2" in (
            outcome.error
        )


def _frozen_on_one_rank(stage):
    model = seeded(Routed)
    model.layers[dist.get_rank()].requires_grad_(False)
    start(model, config(stage))


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_with_different_models_are_told(stage):
    for outcome in ranks.outcomes(2, _frozen_on_one_rank, stage):
        assert "with different parameters" in outcome.error


def _shard_replaced():
    engine = start(seeded(ROUTED.build), config())
    shard = engine.module.layers[1].gain.ds_tensor
    shard.data = 2 * shard
    ROUTED.loss(engine, engine.module, 0)


def test_a_shard_that_left_shared_memory_is_an_error_before_stale_weights_are_used():
    [outcome] = ranks.outcomes(1, _shard_replaced)
    assert "the shard (ds_tensor) of layers.1.gain was moved" in outcome.error


def _all_killed(before):
    # With LOCAL_SIZE, which its own launcher sets, DeepSpeed makes files here.
    assert set(Path("/dev/shm").iterdir()) - before
    take_steps(ROUTED, start(seeded(Routed), config()), range(1))
    dist.barrier()
    killed()


def test_a_killed_job_leaves_no_shared_memory():
    before = set(Path("/dev/shm").iterdir())
    ended = ranks.outcomes(2, _all_killed, before, LOCAL_SIZE="2", MASTER_PORT=str(os.getpid()))
    assert [outcome.error for outcome in ended] == ["exit code -9"] * 2
    assert set(Path("/dev/shm").iterdir()) <= before


def test_exit_waits_for_a_gloo_worker_that_is_still_running():
    job = """
import hashlib, os, pathlib, threading
from freestep import gloo_exit

def worker():
    pathlib.Path("/proc/thread-self/comm").write_text("pt_gloo_runloop")
    named.set()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 300_000)  # lets go of the GIL, and then needs it again
    os.write(1, b"released")

gloo_exit.install()
named = threading.Event()
threading.Thread(target=worker, daemon=True).start()
named.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", job]) == b"released"
