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
from toys import ROUTED, Routed
from training import Case, config, seeded, start, take_steps, train_sharded, weights

OFFLOAD = {"offload_param": {"device": "cpu", "pin_memory": True}}
OFFLOAD_OPTIMIZER = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
OFFLOAD_ALL = OFFLOAD | OFFLOAD_OPTIMIZER
CLIPPED = replace(ROUTED, uneven=True, config={"gradient_clipping": 0.2}, zero={"sub_group_size": 60})
PICTURES = Case(multimodal.vl, multimodal.mixed_loss, {"gradient_clipping": 0.5}, multimodal.ROOMY, 2, tolerance=1e-3)
LORA = replace(PICTURES, build=partial(multimodal.vl_lora, False))


def trained(case, stage=3):
    return case, lambda _: train_sharded(case, stage)


def in_low_precision(case, stage):
    """In fp16, one rank overflows first."""
    return case, lambda _: gradients._in_low_precision(case, stage, "fp16" in case.config)


def with_cpu_optimizer(case, zero=OFFLOAD_OPTIMIZER):
    return replace(case, config=case.config | {"zero_force_ds_cpu_optimizer": False}, zero=case.zero | zero)


def mostly_frozen():
    model = Routed().requires_grad_(False)
    for layer in model.layers[::2]:
        layer.gain.requires_grad_(True)
    return model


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
    "offload-optimizer-zero3": trained(with_cpu_optimizer(CLIPPED)),
    "offload-optimizer-zero2": trained(with_cpu_optimizer(CLIPPED), 2),
    "offload-all-local-sums": trained(with_cpu_optimizer(replace(ROUTED, build=mostly_frozen), OFFLOAD_ALL)),
    "offload-all-fp16": in_low_precision(with_cpu_optimizer(gradients.FP16, OFFLOAD_ALL), 3),
    "offload-optimizer-fp16-zero2": in_low_precision(with_cpu_optimizer(gradients.FP16), 2),
    "bf16-zero3": in_low_precision(gradients.BF16, 3),
    "fp16-zero3": in_low_precision(gradients.FP16, 3),
    "fp16-zero2": in_low_precision(gradients.FP16, 2),
    **{
        use.__name__: trained(Case(uses.Wrapper, partial(uses.inside_forward, use)))
        for use in (uses.fused, uses.frozen_weights_in_a_checkpoint, uses.tiled, uses.gradient_penalty)
    },
    "moved": (ROUTED, moved_to_the_cpu_and_back),
    "checkpoint": (ROUTED, _rolled_back),
    "side-stream": (ROUTED, on_a_stream_of_its_own),
}
