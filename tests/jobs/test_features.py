"""Offloading, reproducibility, precision and statistics."""

import csv
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from deepspeed import utils

import freestep
import ranks
from scenarios import SCENARIOS, with_cpu_optimizer
from test_checkpoints import UNIFORM
from test_gradients import both_stages
from test_switch import adam
from toys import ROUTED, Routed, inputs
from training import assert_like_plain, check, config, seeded, start, take_steps, train_sharded


def _run_all(folder):
    return [run(folder) for _, run in SCENARIOS.values()]


def test_every_scenario(tmp_path, subtests):
    for name, results in zip(SCENARIOS, zip(*ranks.run(2, _run_all, tmp_path), strict=True), strict=True):
        with subtests.test(name):
            assert_like_plain(SCENARIOS[name][0], results)


def test_leaf_modules_and_a_type_for_communication():
    leaves = replace(ROUTED, zero={"stage3_module_granularity_threshold": 1000, "stage3_max_live_parameters": 70})
    check(leaves, replace(ROUTED, config={"communication_data_type": "bf16"}))


def _repeated(stage, transport):
    options = {"freestep": {"deterministic": True, "transport": transport}}
    case = replace(ROUTED, uneven=True, config=options, zero={"reduce_bucket_size": 1})
    return [train_sharded(case, stage) for _ in range(3)]


@pytest.mark.parametrize(("stage", "transport"), [(3, "auto"), (2, "auto"), (3, "peer")])
def test_a_deterministic_job_repeats_bit_for_bit(stage, transport):
    results = ranks.run(3, _repeated, stage, transport)
    assert_like_plain(replace(ROUTED, uneven=True), [runs[0] for runs in results])
    for run in results[0][1:]:
        torch.testing.assert_close(run, results[0][0], rtol=0, atol=0)


BATCHES = 8


def _bf16_gradients(stage):
    results = []
    for enabled in (False, True):
        top = {"bf16": {"enabled": True}, "gradient_accumulation_steps": BATCHES, "freestep": {"enabled": enabled}}
        engine = start(seeded(Routed), config(stage, **top), lambda params: torch.optim.SGD(params, lr=1))
        params = list(engine.module.parameters())
        before = [utils.safe_get_full_fp32_param(param).clone() for param in params]
        for batch in range(BATCHES):
            engine.backward(engine(inputs(batch + BATCHES * dist.get_rank()).bfloat16()).float().square().mean())
            engine.step()
        changes = [old - utils.safe_get_full_fp32_param(param) for old, param in zip(before, params, strict=True)]
        results.append(torch.cat([change.flatten() for change in changes]))
    return results


@both_stages
def test_in_bf16_the_error_is_no_larger_than_stocks(stage):
    model = seeded(Routed).bfloat16().double()
    for batch in range(2 * BATCHES):
        (model(inputs(batch).bfloat16()).square().mean() / (2 * BATCHES)).backward()
    exact = torch.cat([param.grad.flatten() for param in model.parameters()])
    stock, ours = ((each - exact).norm() / exact.norm() for each in ranks.run(2, _bf16_gradients, stage)[0])
    assert ours <= stock < 0.02


def _set_and_read(stage, offload):
    case = replace(ROUTED, config={"bf16": {"enabled": True}})
    case = with_cpu_optimizer(case) if offload else case
    engine = start(seeded(Routed), config(stage, case.zero, **case.config), adam)
    take_steps(case, engine, range(1))
    gain, values = engine.module.layers[4].gain, torch.arange(7.0)
    # Stock pads nothing, so the size has to divide evenly.
    utils.safe_set_full_fp32_param(gain, values)
    utils.safe_set_full_optimizer_state(gain, 2 * values, "exp_avg")
    assert torch.equal(utils.safe_get_full_fp32_param(gain), values)
    assert torch.equal(utils.safe_get_full_optimizer_state(gain, "exp_avg"), 2 * values)
    engine.backward(engine(inputs(0)).sum())
    utils.safe_set_full_grad(gain, 3 * values)
    assert torch.equal(utils.safe_get_full_grad(gain), 3 * values)
    if stage == 3:
        utils.safe_set_local_grad(gain, 4 * values)
        assert torch.equal(utils.safe_get_local_grad(gain), 4 * values)


def _set_and_read_in_all_modes():
    for stage in (2, 3):
        for offload in (False, True):
            _set_and_read(stage, offload)


def test_what_safe_set_writes_safe_get_reads():
    ranks.run(1, _set_and_read_in_all_modes)


def _counted(folder):
    assert freestep.stats() == {}
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    engine = start(seeded(Routed), config(csv_monitor=monitor))
    take_steps(UNIFORM, engine, range(3))
    return freestep.stats()


def test_nothing_is_prefetched_without_a_core_to_spare(tmp_path):
    stats = ranks.run(2, _counted, tmp_path, TEST_NO_SPARE_CORE="1")[0]
    assert stats["prefetch_misses"] > stats["prefetch_hits"] == 0
    assert stats["peak_resident_parameters"] == 63


def test_statistics_and_the_monitor(tmp_path):
    stats = ranks.run(2, _counted, tmp_path)[0]
    model_bytes, micro_batches = 4 * 6 * 63, 6
    assert stats["gradient_bytes"] == micro_batches * model_bytes
    assert micro_batches * model_bytes < stats["weight_bytes"] < 2.5 * micro_batches * model_bytes
    assert stats["prefetch_hits"] > stats["prefetch_misses"] > 0
    assert 0 < stats["peak_resident_parameters"] <= 2 * 63
    assert stats["waited_seconds"] > 0
    [log] = tmp_path.glob("job/*gradient_bytes.csv")
    assert [float(row[1]) for row in [*csv.reader(log.read_text().splitlines())][1:]] == [2 * model_bytes] * 3
