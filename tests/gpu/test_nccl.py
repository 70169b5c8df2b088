"""The collective transport on NCCL, with each rank as a host of its own. A rehearsal uses the fake NCCL."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed import get_accelerator

import ranks
from freestep import groups
from scenarios import SCENARIOS
from test_failures import _one_rank_ends, killed
from toys import Routed
from training import assert_like_plain, config, seeded, start

ON_NCCL = {"FREESTEP_TRANSPORT": "collective", "TEST_BACKEND": get_accelerator().communication_backend_name()}


def _connect():
    dist.all_reduce(torch.ones(1, device=ranks.device))
    # The stand-in's own collectives are Gloo's.
    with mock.patch("freestep.runtime.groups", wraps=groups) as patched:
        patched.backend_of.return_value = "nccl"
        assert start(seeded(Routed), config()).optimizer._seat.runtime.transport == "collective (NCCL)"


def _run_all(folder):
    _connect()
    return {name: run(folder) for name, (_, run) in SCENARIOS.items()}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return ranks.run(2, _run_all, tmp_path_factory.mktemp("job"), **ON_NCCL)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_weights_are_those_of_a_plain_process(job, name):
    assert_like_plain(SCENARIOS[name][0], [results[name] for results in job])


def _one_is_killed():
    _connect()
    _one_rank_ends(3, killed)


def test_a_killed_rank_is_an_error_on_the_other():
    survivor, _ = ranks.outcomes(2, _one_is_killed, **ON_NCCL)
    assert "rank 1" in survivor.error.partition("freestep: ")[2]
