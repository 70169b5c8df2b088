"""Divergent jobs that every device and transport has to get right."""

import contextlib
from dataclasses import replace
from functools import partial

import deepspeed
import torch
from deepspeed import get_accelerator

import ranks
import test_gradients as gradients
import test_multimodal as multimodal
import test_weight_uses as uses
from test_checkpoints import _rolled_back
from test_random_models import random_case
from toys import ROUTED
from training import Case, config, seeded, start, take_steps, train_sharded, weights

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
