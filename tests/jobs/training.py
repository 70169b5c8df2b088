"""Trains a case on freestep and in one plain PyTorch process, and compares the two."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import freestep
import ranks

ACCUMULATION = 2


def sgd(params):
    # Momentum and decay make a gradient of zero differ from a skipped parameter.
    groups = [{"params": params[::2], "weight_decay": 0.1}, {"params": params[1::2], "lr": 0.02}]
    return torch.optim.SGD([group for group in groups if group["params"]], lr=0.05, momentum=0.5)


@dataclass
class Case:
    build: Callable[[], nn.Module]
    loss: Callable[..., torch.Tensor]  # (what to call, the model, a number that only this micro-batch has)
    config: dict = field(default_factory=dict)
    zero: dict = field(default_factory=dict)
    steps: int = 3
    uneven: bool = False  # ranks have different numbers of micro-batches
    optimizer: Callable = sgd
    tolerance: float = 1e-4

    def keys(self, step, rank):
        count = 1 + (step + rank) % 3 if self.uneven else ACCUMULATION
        return [step * 101 + rank * 11 + micro for micro in range(count)]


def config(stage=3, zero=(), **top):
    """With no room to spare, so that every unit is evicted as soon as it can be."""
    tight = {"stage3_max_live_parameters": 0, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 500}
    return {
        "freestep": {"enabled": True, "placement": os.environ.get("TEST_PLACEMENT", "auto")},
        "zero_optimization": {"stage": stage, **tight, **dict(zero)},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        **top,
    }


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad and getattr(param, "ds_numel", param.numel())]


def seeded(build):
    torch.manual_seed(0)
    return build()


def start(model, ds_config, optimizer=sgd):
    engine = deepspeed.initialize(model=model, optimizer=optimizer and optimizer(trainable(model)), config=ds_config)[0]
    options = ds_config["freestep"]
    assert freestep.is_active() or not options["enabled"] or options.get("mode") == "observe"
    return engine


def weights(model):
    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {name: param.detach().float().clone() for name, param in model.named_parameters()}


def train_plainly(case, world):
    """The weights before and after, and each micro-batch's loss."""
    model = seeded(case.build)
    before, losses, params = weights(model), {}, trainable(model)
    optimizer = case.optimizer(params)
    for step in range(case.steps):
        for param in params:
            param.grad = torch.zeros_like(param)
        for key in (key for rank in range(world) for key in case.keys(step, rank)):
            loss = case.loss(model, model, key)
            losses[key] = loss.item()
            if loss.requires_grad:
                (loss / (world * ACCUMULATION)).backward()
        if limit := case.config.get("gradient_clipping"):
            nn.utils.clip_grad_norm_(params, limit)
        optimizer.step()
    return before, weights(model), losses


def take_steps(case, engine, steps):
    losses = {}
    for step in steps:
        keys = case.keys(step, dist.get_rank())
        for key in keys:
            if case.uneven:
                engine.set_gradient_accumulation_boundary(key == keys[-1])
            loss = case.loss(engine, engine.module, key)
            losses[key] = loss.item()
            engine.backward(loss)
            engine.step()
    return losses


def train_sharded(case, stage):
    model = seeded(case.build)
    engine = start(model, config(stage, case.zero, **case.config), case.optimizer)
    losses = take_steps(case, engine, range(case.steps))
    return weights(model), losses


def assert_same_update(before, expected, actual, tolerance=1e-4):
    assert any(not torch.equal(before[name], expected[name]) for name in before), "nothing was trained"
    for name, start_value in before.items():
        error = (actual[name] - expected[name]).norm()
        allowed = tolerance * (expected[name] - start_value).norm() + 1e-6 * start_value.norm() + 1e-7
        assert error <= allowed, f"{name} is off by {error:.1e}"


def assert_like_plain(case, results):
    """`results` has each rank's weights and losses."""
    before, expected, expected_losses = train_plainly(case, len(results))
    for actual, losses in results:
        assert_same_update(before, expected, actual, case.tolerance)
        wanted = {key: expected_losses[key] for key in losses}
        torch.testing.assert_close(losses, wanted, rtol=case.tolerance, atol=1e-6)


def _train_each(cases, stage):
    return [train_sharded(case, stage) for case in cases]


def check(*cases, stage=3, world=2, **environment):
    """Trains the cases one after another in one job."""
    for index, results in enumerate(zip(*ranks.run(world, _train_each, cases, stage, **environment), strict=True)):
        try:
            assert_like_plain(cases[index], results)
        except AssertionError as error:
            raise AssertionError(f"{cases[index]}: {error}") from error
