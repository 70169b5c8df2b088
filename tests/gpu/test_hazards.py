"""What can go wrong on GPUs alone: ranks that end, NCCL beside freestep, and memory that is nearly full."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed import get_accelerator

import ranks
import test_trainer
from test_failures import _one_rank_ends, killed
from toys import ROUTED, routed_loss
from training import assert_like_plain, config, seeded, start, train_sharded, weights

ON_CUDA = get_accelerator().device_name() == "cuda"


def test_a_killed_rank_is_an_error_on_the_other():
    survivor, _ = ranks.outcomes(2, _one_rank_ends, 3, killed)
    assert "freestep: rank 1 exited" in survivor.error


def end_early(status):
    """As scripts, since the processes of `ranks` skip exit handlers."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = Path(__file__).with_name("ends_early.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *launcher, script, str(status)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=ranks.PATIENCE_SECONDS)


def test_a_rank_that_has_finished_stays_for_one_that_still_evaluates():
    ended = end_early(0)
    assert ended.returncode == 0, ended.stderr
    assert "evaluated alone" in ended.stdout


def test_a_rank_that_fails_does_not_stay():
    assert "exitcode  : 7" in end_early(7).stderr


def _beside_nccl():
    if dist.get_backend() != "nccl":
        # NCCL accepts ranks that share a GPU if it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = str(dist.get_rank())
    group = dist.new_group(backend=get_accelerator().communication_backend_name())
    try:
        dist.all_reduce(torch.ones(1, device=ranks.device), group=group)
    except RuntimeError as error:
        return str(error)
    engine = start(seeded(ROUTED.build), config(zero={"reduce_bucket_size": 1}))
    first_launches = iter([torch.erfinv, torch.digamma, torch.i0, torch.sinc, torch.frac, torch.asinh])
    for step in range(ROUTED.steps):
        for key in ROUTED.keys(step, dist.get_rank()):
            loss = routed_loss(engine, engine.module, key)
            engine.backward(loss)
            # With adds under way, and then two calls that wait for the GPU under the context lock.
            dist.all_reduce(loss.detach().clone(), group=group)
            next(first_launches)(loss.detach())
            get_accelerator().empty_cache()
            engine.step()
    return weights(engine.module), {}


def test_collectives_first_launches_and_cache_flushes_between_transfers():
    results = ranks.run(2, _beside_nccl)
    if isinstance(results[0], str):
        pytest.skip(f"NCCL does not run here: {results[0]}")
    assert_like_plain(ROUTED, results)


def _with_little_room():
    if ON_CUDA:
        # Everything that needs room for good, such as cuBLAS, has it before the rest is taken.
        train_sharded(ROUTED, 3)
        torch.cuda.empty_cache()
        _ballast = torch.empty(torch.cuda.mem_get_info()[0] - 200 * 2**20, dtype=torch.uint8, device=ranks.device)
    # ZeRO-2 goes by this.
    get_accelerator().available_memory = lambda *_: 0
    return [train_sharded(ROUTED, stage) for stage in (2, 3)]


def test_weights_pass_through_the_host_where_the_gpu_has_no_room_for_two_copies():
    [outcome] = ranks.outcomes(1, _with_little_room, STAND_IN_MIB="200")
    assert not outcome.error, outcome.error
    for result in outcome.value:
        assert_like_plain(ROUTED, [result])


@pytest.mark.skipif(not ON_CUDA, reason="accelerate does not know the stand-in")
@pytest.mark.parametrize("path", test_trainer.SHARDING)
def test_the_trainer(path, tmp_path):
    test_trainer.compare_with_plain(path, tmp_path)
