"""DeepSpeed's other ways to make, read and change gradients, and other precisions."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed import get_accelerator, utils

import ranks
from toys import ROUTED, Routed, inputs, routed_loss
from training import ACCUMULATION, assert_like_plain, check, config, seeded, start, take_steps, weights

both_stages = pytest.mark.parametrize("stage", [2, 3])


class LossAndLogits(Routed):
    def forward(self, x, route):
        logits = super().forward(x, route)
        return logits.square().mean(), logits


def first_output(forward, model, key):
    return forward(inputs(key), [key % 6, 0])[0]


TWO_OUTPUTS = replace(ROUTED, build=LossAndLogits, loss=first_output)


def _driven_by(drive, stage, top):
    engine = start(seeded(TWO_OUTPUTS.build), config(stage, **top))
    for step in range(TWO_OUTPUTS.steps):
        drive(engine, (first_output(engine, None, key) for key in TWO_OUTPUTS.keys(step, dist.get_rank())))
    return weights(engine.module), {}


def plain_backward(engine, losses):
    for loss in losses:
        loss.backward()
        engine.step()


def two_halves(engine, losses):
    for loss in losses:
        engine.backward(loss / 2, retain_graph=True)
        engine.backward(loss / 2)
        engine.step()


def scaled_by_the_caller(engine, losses):
    for loss in losses:
        engine.backward(loss / ACCUMULATION, scale_wrt_gas=False)
    engine.step()


@both_stages
@pytest.mark.parametrize(
    ("drive", "top"),
    [(plain_backward, {}), (two_halves, {}), (scaled_by_the_caller, {"managed_gradient_accumulation": False})],
)
def test_the_gradient_is_divided_once(stage, drive, top):
    assert_like_plain(TWO_OUTPUTS, ranks.run(2, _driven_by, drive, stage, top))


def sometimes_constant(forward, model, key):
    return routed_loss(forward, model, key) if key % 3 == 0 else torch.tensor(0)


@both_stages
def test_a_loss_without_a_graph_is_an_empty_backward(stage):
    check(replace(ROUTED, loss=sometimes_constant, config={"wall_clock_breakdown": True}), stage=stage)


def first_half(params):
    return torch.optim.SGD(params[: len(params) // 2], lr=0.05)


@both_stages
def test_parameters_outside_the_optimizer_stay_as_they_are(stage):
    check(replace(ROUTED, optimizer=first_half), stage=stage)


def plain_gradients(world):
    model = seeded(Routed)
    for rank in range(world):
        (model(inputs(rank), [rank, 5]).sum() / world).backward()
    return [torch.zeros_like(param) if param.grad is None else param.grad for param in model.parameters()]


def one_backward(stage, **top):
    ds_config = config(stage, {"round_robin_gradients": True}, gradient_accumulation_steps=1, **top)
    engine = start(seeded(Routed), ds_config, lambda params: torch.optim.SGD(params, lr=1))
    engine.backward(engine(inputs(dist.get_rank()), [dist.get_rank(), 5]).sum())
    return engine


def _read_and_replace(stage):
    engine = one_backward(stage)
    gradients = [utils.safe_get_full_grad(param) for param in engine.parameters()]
    gain = engine.module.layers[4].gain
    before = weights(engine.module)["layers.4.gain"]
    utils.safe_set_full_grad(gain, torch.arange(7.0))
    engine.step()
    return gradients, before - weights(engine.module)["layers.4.gain"]


@both_stages
def test_full_gradients_can_be_read_and_replaced(stage):
    for gradients, change in ranks.run(3, _read_and_replace, stage):
        torch.testing.assert_close(gradients, plain_gradients(3))
        torch.testing.assert_close(change, torch.arange(7.0))


def _norm(stage, top):
    engine = one_backward(stage, **top)
    engine.step()
    return float(engine.get_global_grad_norm())


@pytest.mark.parametrize(("stage", "top", "factor"), [(3, {}, 1), (2, {}, 1), (2, {"gradient_allreduce_op": "sum"}, 2)])
def test_the_reported_norm(stage, top, factor):
    expected = factor * torch.nn.utils.get_total_norm(plain_gradients(2)).item()
    assert ranks.run(2, _norm, stage, top) == pytest.approx([expected] * 2, rel=1e-5)


def _discarded():
    engine = start(seeded(ROUTED.build), config())
    engine.backward(engine(inputs(7)).sum())
    engine.optimizer.zero_grad()
    if dist.get_rank() == 0:
        engine.optimizer.zero_grad()
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    return weights(engine.module), losses


def test_zero_grad_drops_what_has_been_accumulated():
    assert_like_plain(ROUTED, ranks.run(2, _discarded))


def _in_low_precision(case, stage, overflow):
    # DeepSpeed allows fp16 only on processors that are fast at it.
    get_accelerator().is_fp16_supported = lambda: True
    engine = start(seeded(case.build), config(stage, case.zero, **case.config))
    if overflow:
        factor = 1e9 if dist.get_rank() == dist.get_world_size() - 1 else 1
        for _ in range(ACCUMULATION):
            engine.backward(engine(inputs(0), [4]).sum() * factor)
            engine.step()
    losses = take_steps(case, engine, range(case.steps))
    assert engine.skipped_steps == overflow
    masters = {name: utils.safe_get_full_fp32_param(param) for name, param in engine.module.named_parameters()}
    return {
        name: value if masters[name] is None else masters[name] for name, value in weights(engine.module).items()
    }, losses


def rounded(dtype):
    return ROUTED.build().to(dtype).float()


BF16 = replace(ROUTED, build=partial(rounded, torch.bfloat16), config={"bf16": {"enabled": True}}, tolerance=0.05)
FP16 = replace(
    ROUTED,
    build=partial(rounded, torch.float16),
    config={"fp16": {"enabled": True, "initial_scale_power": 8}},
    tolerance=0.01,
)


@both_stages
def test_bf16(stage):
    assert_like_plain(BF16, ranks.run(2, _in_low_precision, BF16, stage, False))


@both_stages
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all_and_leaves_nothing_behind(stage):
    assert_like_plain(FP16, ranks.run(2, _in_low_precision, FP16, stage, True))
