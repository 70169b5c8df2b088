"""Divergent jobs in both placements, against one plain process on the CPU.

Starting a job on a GPU takes longer than running it, so each job runs all scenarios in turn.
"""

import os

import pytest

import ranks
import test_gathered_parameters as gathered
from scenarios import OFFLOAD, SCENARIOS
from test_hazards import ON_CUDA
from toys import Routed
from training import assert_like_plain, config, seeded, start


def _run_all(folder):
    assert ranks.device.type != "cpu", "DeepSpeed has found no GPU"
    results = {name: run(folder) for name, (_, run) in SCENARIOS.items()}
    results["written"] = gathered._written_by_the_last_rank()
    results["shards"] = gathered._shards_written_directly()
    engine = start(seeded(Routed), config(zero=OFFLOAD))
    results["offloaded"] = {param.ds_tensor.device.type for param in engine.module.parameters()}
    results["transport"] = engine.optimizer._seat.runtime.transport
    return results


@pytest.fixture(scope="module", params=["device", "host"])
def placement(request):
    return request.param


@pytest.fixture(scope="module", params=[1, 2, 4] if ON_CUDA else [3])
def world(request):
    return request.param


@pytest.fixture(scope="module")
def job(world, placement, tmp_path_factory):
    ended = ranks.outcomes(world, _run_all, tmp_path_factory.mktemp("job"), TEST_PLACEMENT=placement)
    errors = [outcome.error for outcome in ended if outcome.error]
    if errors and "has no peer access" in errors[0]:
        pytest.skip("these GPUs have no peer access")
    assert not errors, os.linesep.join(errors)
    return lambda name: [outcome.value[name] for outcome in ended]


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_weights_are_those_of_a_plain_process(job, name):
    assert_like_plain(SCENARIOS[name][0], job(name))


def test_writes_reach_every_rank(job):
    gathered.assert_rewritten(job("written"))
    gathered.assert_halved(job("shards"))


def test_the_memory_is_where_it_was_asked_for(job, world, placement):
    assert job("transport") == [f"peer ({'GPU' if placement == 'device' else 'pinned host'} memory)"] * world
    assert job("offloaded") == [{"cpu"}] * world
