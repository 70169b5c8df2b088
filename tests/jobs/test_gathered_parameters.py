from dataclasses import replace
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist

import ranks
from toys import ROUTED, Routed, inputs
from training import assert_like_plain, check, config, seeded, start, take_steps, weights

# Everything stays resident, so a stale copy would show. Gains and biases are persistent.
CACHED = {"stage3_max_live_parameters": 10**9, "stage3_param_persistence_threshold": 7}


def warmed_up():
    model = seeded(Routed)
    engine = start(model, config(zero=CACHED))
    return model, engine, engine(inputs(0)).detach()


def rewrite(model):
    with torch.no_grad():
        model.layers[0].linear.weight.mul_(2)
        model.layers[3].gain.data = torch.ones(7, device=ranks.device)


def _written_by_the_last_rank():
    model, engine, _ = warmed_up()
    last = dist.get_world_size() - 1
    with deepspeed.zero.GatheredParameters([model.layers[0].linear.weight, model.layers[3].gain], modifier_rank=last):
        if dist.get_rank() == last:
            rewrite(model)
    return engine(inputs(0)).detach()


def assert_rewritten(outputs):
    model = seeded(Routed)
    rewrite(model)
    for output in outputs:
        torch.testing.assert_close(output, model(inputs(0)))


@pytest.mark.parametrize("world", [1, 3])
def test_a_write_by_the_modifier_reaches_every_rank(world):
    assert_rewritten(ranks.run(world, _written_by_the_last_rank))


def _shards_written_directly():
    model, engine, _ = warmed_up()
    dist.barrier()
    for param in model.parameters():
        param.ds_tensor.mul_(0.5)
    engine.empty_partition_cache()
    dist.barrier()
    return engine(inputs(0)).detach()


def assert_halved(outputs):
    model = seeded(Routed)
    for param in model.parameters():
        param.data.mul_(0.5)
    for output in outputs:
        torch.testing.assert_close(output, model(inputs(0)))


def test_shards_can_be_written_directly_between_barriers():
    assert_halved(ranks.run(2, _shards_written_directly))


def _written_without_a_modifier():
    model, engine, before = warmed_up()
    if dist.get_rank() == 1:
        with deepspeed.zero.GatheredParameters(model.parameters()):
            rewrite(model)
            assert not torch.equal(engine(inputs(0)), before)
    assert torch.equal(engine(inputs(0)), before)


def test_one_rank_may_gather_alone_and_its_changes_end_with_the_context():
    ranks.run(2, _written_without_a_modifier)


def loss_with_gathered_head(forward, model, key):
    head = model.layers[key % 6].linear.weight
    with deepspeed.zero.GatheredParameters([head]):
        return (forward(inputs(key), [0, 3]) @ head).square().mean()


def test_backward_through_weights_that_were_gathered():
    check(replace(ROUTED, loss=loss_with_gathered_head))


def rewriting_loss(forward, model, key):
    """As AdaLoRA does: a collective write in the middle of a module's call."""
    layer = model.layers[0]

    def write(*_):
        with deepspeed.zero.GatheredParameters([layer.gain], modifier_rank=0):
            pass

    with layer.linear.register_forward_hook(write):
        return forward(inputs(key)).square().mean()


def test_a_write_while_the_unit_is_in_use():
    check(replace(ROUTED, loss=rewriting_loss, zero={"stage3_max_live_parameters": 130}))


def _initialised_in_a_context():
    with deepspeed.zero.Init(config_dict_or_path=config()):
        model = seeded(Routed)
    initial = weights(model)
    engine = start(model, config())
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    return initial, (weights(model), losses)


def with_weights(initial):
    model = Routed()
    model.load_state_dict(initial)
    return model


def test_a_model_made_under_zero_init():
    initial, results = zip(*ranks.run(3, _initialised_in_a_context), strict=True)
    assert_like_plain(replace(ROUTED, build=partial(with_weights, initial[0])), results)
