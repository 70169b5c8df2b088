"""Divergent jobs in both placements, against one plain process on the CPU.

Starting a job on a GPU takes longer than running it, so each job runs all scenarios in turn.
"""

import contextlib
import os
from dataclasses import replace
from functools import partial

import deepspeed
import pytest
import torch
from deepspeed import get_accelerator

import ranks
import test_gathered_parameters as gathered
import test_gradients as gradients
import test_multimodal as multimodal
import test_weight_uses as uses
from test_checkpoints import _rolled_back
from test_random_models import random_case
from toys import ROUTED, Routed
from training import Case, assert_like_plain, config, seeded, start, take_steps, train_sharded, weights

OFFLOAD = {"offload_param": {"device": "cpu", "pin_memory": True}}
PICTURES = Case(multimodal.vl, multimodal.mixed_loss, {"gradient_clipping": 0.5}, multimodal.ROOMY, 2, tolerance=1e-3)
LORA = replace(PICTURES, build=partial(multimodal.vl_lora, False))


def trained(case, stage=3):
    return case, lambda _: train_sharded(case, stage)


def in_low_precision(dtype, stage, tolerance):
    """In fp16, one rank overflows first."""
    half = dtype == torch.float16
    top = {"fp16": {"enabled": True, "initial_scale_power": 8}} if half else {"bf16": {"enabled": True}}
    case = replace(ROUTED, build=partial(gradients.rounded, dtype), tolerance=tolerance)
    return case, lambda _: gradients._in_low_precision(stage, top, half)


def on_a_stream_of_its_own(_):
    on_cuda = ranks.device.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream()) if on_cuda else contextlib.nullcontext():
        result = train_sharded(ROUTED, 3)
    get_accelerator().synchronize()
    return result


def moved_to_the_cpu_and_back(_):
    model = seeded(ROUTED.build)
    engine = start(model, config(zero={"stage3_param_persistence_threshold": 7}))
    with deepspeed.zero.GatheredParameters(model.parameters()):
        model.cpu()
    model.cpu().to(ranks.device)
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    return weights(model), losses


# The case that the plain process trains, and what a rank does in a folder that all share.
SCENARIOS = {
    "zero3": trained(replace(ROUTED, uneven=True)),
    "zero2": trained(replace(ROUTED, uneven=True), 2),
    **{f"random{seed}": trained(random_case(seed), 2 + seed % 2) for seed in range(4)},
    "pictures-zero3": trained(PICTURES),
    "pictures-zero2": trained(PICTURES, 2),
    "lora": trained(LORA),
    "offload": trained(replace(ROUTED, zero=OFFLOAD | {"stage3_param_persistence_threshold": 7})),
    "offload-lora": trained(replace(LORA, build=partial(multimodal.vl_lora, True), zero=multimodal.ROOMY | OFFLOAD)),
    "bf16-zero3": in_low_precision(torch.bfloat16, 3, 0.05),
    "fp16-zero3": in_low_precision(torch.float16, 3, 0.01),
    "fp16-zero2": in_low_precision(torch.float16, 2, 0.01),
    **{
        use.__name__: trained(Case(uses.Wrapper, partial(uses.inside_forward, use)))
        for use in (uses.fused, uses.frozen_weights_in_a_checkpoint, uses.tiled, uses.gradient_penalty)
    },
    "moved": (ROUTED, moved_to_the_cpu_and_back),
    "checkpoint": (ROUTED, _rolled_back),
    "side-stream": (ROUTED, on_a_stream_of_its_own),
}


def _run_all(folder):
    assert ranks.device.type != "cpu", "DeepSpeed has found no GPU"
    results = {name: run(folder) for name, (_, run) in SCENARIOS.items()}
    results["written"] = gathered._written_by_the_last_rank()
    results["shards"] = gathered._shards_written_directly()
    engine = start(seeded(Routed), config(zero=OFFLOAD))
    results["offloaded"] = {param.ds_tensor.device.type for param in engine.module.parameters()}
    results["transport"] = engine.optimizer._runtime.transport
    return results


@pytest.fixture(scope="module", params=[2, 4])
def world(request):
    return request.param


@pytest.fixture(scope="module", params=["device", "host"])
def placement(request):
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
