"""Several engines in a process, and the life of one."""

import gc
import os
import weakref
from dataclasses import replace
from functools import partial

import deepspeed
import psutil
import pytest
import torch
import torch.distributed as dist

import freestep
import ranks
from toys import ROUTED, Routed, inputs, routed_loss
from training import assert_like_plain, config, seeded, start, take_steps, weights


def _assorted(seed):
    """More than a bucket of the broadcast, with frozen and integer parameters."""
    torch.manual_seed(seed)
    model = ROUTED.build()
    model.large = torch.nn.Parameter(torch.rand(600, 600))
    model.codes = torch.nn.Parameter(torch.randint(99, (9,), dtype=torch.uint8), requires_grad=False)
    return model


def _started_apart():
    model = _assorted(dist.get_rank())
    # As on a GPU without room for a second copy.
    deepspeed.get_accelerator().available_memory = lambda *_: 0
    return weights(start(model, config(2)).module)


def test_all_ranks_start_from_the_weights_of_rank_0():
    for result in ranks.run(2, _started_apart):
        torch.testing.assert_close(result, weights(_assorted(0)), rtol=0, atol=0)


def _listed_twice():
    with pytest.raises(AssertionError, match=r"layers\.0\.gain occurs multiple times"):
        start(seeded(Routed), config(), lambda params: torch.optim.SGD([*params, params[0]]))


def test_a_parameter_that_the_optimizer_lists_twice_is_named():
    ranks.run(1, _listed_twice)


def distillation_loss(teacher, forward, model, key):
    with torch.no_grad():
        target = teacher(inputs(key), [key % 4] * (key % 3))
    # The teacher also passes a gradient back, and keeps none for itself.
    return (teacher(forward(inputs(key)), [key % 4]) - target).square().mean()


def _distil(stage, teacher_stage):
    teacher = start(seeded(partial(Routed, 4)), config(teacher_stage), optimizer=None)
    student = start(seeded(ROUTED.build), config(stage))
    losses = take_steps(replace(ROUTED, loss=partial(distillation_loss, teacher)), student, range(ROUTED.steps))
    return weights(student.module), losses


@pytest.mark.parametrize(("stage", "teacher_stage"), [(3, 3), (2, 3)])
def test_a_student_and_a_teacher_without_an_optimizer(stage, teacher_stage):
    case = replace(ROUTED, loss=partial(distillation_loss, seeded(partial(Routed, 4))))
    assert_like_plain(case, ranks.run(2, _distil, stage, teacher_stage))


def _unsharded_reference():
    model = seeded(Routed)
    engine = deepspeed.initialize(model=model, config=config(0))[0]
    return freestep.is_active(), engine(inputs(0)).detach()


def test_a_reference_model_at_stage_0_is_left_alone():
    [(active, output)] = ranks.run(1, _unsharded_reference)
    assert not active
    assert torch.equal(output, seeded(Routed)(inputs(0)))


def _interleaved():
    engines = [start(seeded(ROUTED.build), config(stage)) for stage in (3, 2, 3)]
    losses = [{} for _ in engines]
    for step in range(ROUTED.steps):
        for engine, seen in zip(engines, losses, strict=True):
            seen |= take_steps(ROUTED, engine, [step])
    return [(weights(engine.module), seen) for engine, seen in zip(engines, losses, strict=True)]


def test_engines_that_train_in_turn():
    for results in zip(*ranks.run(2, _interleaved), strict=True):
        assert_like_plain(ROUTED, results)


def _evaluated_then_trained():
    model = seeded(ROUTED.build)
    start(model, config(), optimizer=None)(inputs(0))
    engine = start(model, config())
    start(model, config(), optimizer=None)(inputs(0))
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    return weights(model), losses


def test_a_model_is_initialized_for_inference_before_and_after_training():
    assert_like_plain(ROUTED, ranks.run(2, _evaluated_then_trained))


def _sharing_a_layer():
    teacher, student = seeded(partial(Routed, 4)), seeded(ROUTED.build)
    teacher.layers[0] = student.layers[1]
    engines = [start(teacher, config(), optimizer=None), start(student, config())]
    losses = take_steps(ROUTED, engines[1], range(ROUTED.steps))
    result = weights(student), losses
    intruder = seeded(Routed)
    intruder.layers[0] = teacher.layers[2]
    with pytest.raises(ValueError, match="also part of engine 1, a different model"):
        start(intruder, config())
    return result


def test_two_models_may_share_frozen_weights_but_a_later_one_may_not_train_them():
    assert_like_plain(ROUTED, ranks.run(2, _sharing_a_layer))


def shared_mappings():
    with open("/proc/self/maps") as maps:
        return sum("memfd:freestep" in line for line in maps)


def _destroyed(stage):
    start(seeded(Routed), config(stage)).destroy()
    gc.collect()
    before = shared_mappings()
    model = seeded(ROUTED.build)
    engine = start(model, config(stage))
    take_steps(ROUTED, engine, range(ROUTED.steps))
    assert shared_mappings() > before
    engine.destroy()
    assert not freestep.is_active()
    assert {type(param) for param in model.parameters()} == {torch.nn.Parameter}
    alive = weakref.ref(model)
    del engine, model
    gc.collect()
    assert alive() is None
    assert shared_mappings() == before


@pytest.mark.parametrize("stage", [2, 3])
def test_destroy_frees_the_engine(stage):
    ranks.run(2, _destroyed, stage)


def _read_after_destroy(stage):
    engine = start(seeded(ROUTED.build), config(stage))
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    engine.destroy()
    return weights(engine.module), losses


@pytest.mark.parametrize("stage", [2, 3])
def test_destroy_keeps_the_weights(stage):
    assert_like_plain(ROUTED, ranks.run(2, _read_after_destroy, stage))


def _evaluate_after_the_other_rank_has_exited():
    engine = start(seeded(ROUTED.build), config())
    take_steps(ROUTED, engine, range(1))
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    expected = routed_loss(engine, engine.module, 5).item()
    if dist.get_rank() == 0:
        psutil.wait_procs([process for process in psutil.process_iter() if process.pid == pids[1]])
        engine.empty_partition_cache()
        assert routed_loss(engine, engine.module, 5).item() == expected


def test_the_shards_of_a_rank_that_has_exited_stay_readable():
    ranks.run(2, _evaluate_after_the_other_rank_has_exited)
