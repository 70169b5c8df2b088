import os
import signal
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import ranks
from freestep.adapters import versions
from toys import ROUTED, Routed, inputs
from training import (
    Case,
    assert_like_plain,
    assert_same_update,
    config,
    seeded,
    start,
    take_steps,
    train_plainly,
    weights,
)

CACHED = {"stage3_max_live_parameters": 10**9, "stage3_param_persistence_threshold": 7, "sub_group_size": 60}
IN_TURN = {"pipeline_loading_checkpoint": True}


def every_layer(forward, model, key):
    return forward(inputs(key)).square().mean()


# Stock can run it.
UNIFORM = replace(ROUTED, loss=every_layer, steps=4)


class Unaccumulated(Case):
    """Under ZeRO-2, stock 0.18.2 keeps only the last micro-batch of a step."""

    def keys(self, step, rank):
        return super().keys(step, rank)[:1]


HALVES = Unaccumulated(UNIFORM.build, UNIFORM.loss, steps=4, uneven=True)


def _start_half(model, stage, enabled):
    if not enabled:
        # Now and then, stock 0.16.4 reads weights that Gloo has not gathered yet.
        versions.finish_gathers_in_order()
    return start(model, config(stage, CACHED, freestep={"enabled": enabled}))


def _first_half(stage, enabled, folder):
    engine = _start_half(seeded(UNIFORM.build), stage, enabled)
    take_steps(HALVES, engine, range(2))
    engine.save_checkpoint(folder)


def _second_half(stage, enabled, folder):
    torch.manual_seed(1)
    engine = _start_half(UNIFORM.build(), stage, enabled)
    with torch.no_grad():
        engine(inputs(0))
    engine.load_checkpoint(folder)
    losses = take_steps(HALVES, engine, range(2, 4))
    return weights(engine.module), losses


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("saved_by_freestep", "loaded_by_freestep"), [(True, True), (True, False), (False, True)])
def test_a_job_resumes_where_it_stopped(stage, saved_by_freestep, loaded_by_freestep, tmp_path):
    ranks.run(2, _first_half, stage, saved_by_freestep, tmp_path)
    assert_like_plain(HALVES, ranks.run(2, _second_half, stage, loaded_by_freestep, tmp_path))


def _rolled_back(folder, zero=(), stage=3):
    engine = start(seeded(ROUTED.build), config(stage, zero, zero_force_ds_cpu_optimizer=False))
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    engine.save_checkpoint(folder)
    take_steps(ROUTED, engine, range(1))
    engine.load_checkpoint(folder)
    return weights(engine.module), losses


def test_ranks_may_load_one_after_another(tmp_path):
    assert_like_plain(ROUTED, ranks.run(2, _rolled_back, tmp_path, IN_TURN))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_checkpoint_loads_into_an_offloaded_optimizer(stage, tmp_path):
    assert_like_plain(ROUTED, ranks.run(2, _rolled_back, tmp_path, {"offload_optimizer": {"device": "cpu"}}, stage))


def _export(folder):
    engine = start(seeded(ROUTED.build), config(3, CACHED | {"stage3_gather_16bit_weights_on_model_save": True}))
    take_steps(ROUTED, engine, range(ROUTED.steps))
    engine.save_checkpoint(folder)
    engine.save_16bit_model(folder, "whole.bin")


def test_whole_weights_can_be_exported(tmp_path):
    ranks.run(3, _export, tmp_path)
    before, expected, _ = train_plainly(ROUTED, 3)
    assert_same_update(before, expected, torch.load(tmp_path / "whole.bin"))
    assert_same_update(before, expected, get_fp32_state_dict_from_zero_checkpoint(tmp_path))


def _failed_load(folder):
    engine = start(seeded(ROUTED.build), config(3, CACHED))
    engine.save_checkpoint(folder)

    def fail(**_):
        raise KeyError("unreadable")

    with pytest.raises(KeyError, match="unreadable"):
        engine.load_checkpoint(folder, custom_load_fn=fail)
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    return weights(engine.module), losses


def test_training_goes_on_after_a_load_that_failed(tmp_path):
    assert_like_plain(ROUTED, ranks.run(2, _failed_load, tmp_path))


def _from_universal(stage, folder):
    ds_config = config(stage, CACHED | {"sub_group_size": 1e9}, checkpoint={"load_universal": True})
    torch.manual_seed(1)
    engine = start(WITH_ADAM.build(), ds_config | {"gradient_accumulation_steps": 4}, one_adam)
    engine.load_checkpoint(folder, tag="universal")
    for step in range(2, 4):
        for key in [*WITH_ADAM.keys(step, 0), *WITH_ADAM.keys(step, 1)]:
            engine.backward(every_layer(engine, None, key))
            engine.step()
    return weights(engine.module)


def one_adam(params):
    return torch.optim.AdamW(params, eps=1e-2)


WITH_ADAM = replace(UNIFORM, build=Routed, optimizer=one_adam)


def _to_universal(stage, folder):
    engine = start(seeded(WITH_ADAM.build), config(stage, CACHED | {"sub_group_size": 1e9}), one_adam)
    take_steps(WITH_ADAM, engine, range(2))
    engine.save_checkpoint(folder, tag="own", client_state={"universal_checkpoint_info": {}})


@pytest.mark.parametrize("stage", [2, 3])
def test_a_universal_checkpoint_moves_to_another_number_of_ranks(stage, tmp_path):
    ranks.run(2, _to_universal, stage, tmp_path)
    folders = ["--input_folder", tmp_path / "own", "--output_folder", tmp_path / "universal", "--inject_missing_state"]
    with mock.patch.object(sys, "argv", ["", *map(str, folders)]):
        ds_to_universal.main(ds_to_universal.parse_arguments())
    before, expected, _ = train_plainly(WITH_ADAM, 2)
    assert_same_update(before, expected, ranks.run(1, _from_universal, stage, tmp_path)[0], 1e-3)


def _killed_in(stage, where, folder):
    engine = start(seeded(UNIFORM.build), config(stage, CACHED))
    take_steps(HALVES, engine, range(2))
    engine.save_checkpoint(folder)
    if dist.get_rank() == 1:
        owner = engine.optimizer if where == "_optimizer_step" else engine
        setattr(owner, where, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    take_steps(HALVES, engine, range(1))
    engine.save_checkpoint(folder)


@pytest.mark.parametrize(("stage", "where"), [(2, "_optimizer_step"), (3, "_save_zero_checkpoint")])
def test_a_kill_in_a_step_or_a_save_leaves_the_last_checkpoint(stage, where, tmp_path):
    assert all(outcome.error for outcome in ranks.outcomes(2, _killed_in, stage, where, tmp_path))
    assert_like_plain(HALVES, ranks.run(2, _second_half, stage, True, tmp_path))
