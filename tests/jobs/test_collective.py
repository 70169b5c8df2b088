"""The collective transport: forced on one host, and chosen by itself on two."""

import re
from dataclasses import replace
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist

import hosts
import ranks
import test_gathered_parameters as gathered
import test_multimodal as multimodal
import test_trainer
from bench import models
from scenarios import SCENARIOS
from test_failures import _one_rank_ends, killed, out_of_batches
from toys import ROUTED, Routed, inputs
from training import Case, assert_like_plain, config, seeded, start, take_steps, train_sharded
from watched_jobs import run_job

FORCED = {"FREESTEP_TRANSPORT": "collective"}


def _beside_other_collectives():
    """In each part, some ranks wait for others that still need their weights."""
    rank, model = dist.get_rank(), seeded(multimodal.tied_llama).eval()
    transport = start(model, config(), optimizer=None).optimizer._seat.runtime.transport
    prompt = models.sample(0, 5)["input_ids"]
    texts = [multimodal.generate(model, 3)] if rank == 0 else []
    pair = dist.new_group([0, 2])
    if rank == 1:
        texts.append(multimodal.generate(model, 3))
    else:
        dist.all_reduce(torch.ones(1), group=pair)
    dist.barrier()
    synced = model.generate(prompt, max_new_tokens=2 + rank, synced_gpus=True).tolist()
    if rank == 2:
        texts.append(multimodal.generate(model, 3))
    dist.destroy_process_group(pair)
    everyones = [None] * 3
    dist.all_gather_object(everyones, texts)
    with pytest.raises(RuntimeError, match="send is not supported under the collective transport"):
        dist.send(torch.ones(1), (rank + 1) % 3)
    return transport, everyones, synced


def _run_all(folder):
    results = {name: run(folder) for name, (_, run) in SCENARIOS.items()}
    results["written"] = gathered._written_by_the_last_rank()
    results["shards"] = gathered._shards_written_directly()
    results["beside"] = _beside_other_collectives()
    return results


def test_every_scenario_on_three_ranks(tmp_path, subtests):
    ended = ranks.run(3, _run_all, tmp_path, **FORCED)
    results = {name: [each[name] for each in ended] for name in ended[0]}
    for name, (case, _) in SCENARIOS.items():
        with subtests.test(name):
            assert_like_plain(case, results[name])
    gathered.assert_rewritten(results["written"])
    gathered.assert_halved(results["shards"])
    model = seeded(multimodal.tied_llama).eval()
    for rank, (transport, texts, synced) in enumerate(results["beside"]):
        assert transport == "collective (Gloo)"
        assert texts == [[multimodal.generate(model, 3)]] * 3
        assert synced == model.generate(models.sample(0, 5)["input_ids"], max_new_tokens=2 + rank).tolist()


def test_the_trainer(tmp_path):
    test_trainer.compare_with_plain(test_trainer.CONFIGS / "trainer_zero3.json", tmp_path, **FORCED)


@pytest.mark.parametrize("end", [killed, out_of_batches])
def test_a_lost_rank_is_an_error_on_all_others(end):
    first, _, last = ranks.outcomes(3, _one_rank_ends, 3, end, **FORCED)
    for outcome in (first, last):
        assert re.search("freestep: rank 1 .*(exited|was killed)", outcome.error), outcome.error


def test_a_deadlock_ends_every_rank_with_its_call_sites(tmp_path):
    for status, output in run_job(tmp_path, "save", transport="collective"):
        assert status == 70, output
        assert re.search(r"rank 0  waits at the optimizer step.*\n  rank 1  waits in .* through save_check", output)


def _with_different_wishes():
    start(seeded(Routed), config(freestep={"transport": ["peer", "collective"][dist.get_rank()]}))


def test_ranks_that_want_different_transports_are_told():
    for outcome in ranks.outcomes(2, _with_different_wishes):
        assert 'the transport is "peer" on rank 0, but "collective" on rank 1' in outcome.error


def _divergent(cases):
    results = [train_sharded(case, stage) for case, stage in cases]
    return results, start(seeded(Routed), config()).optimizer._seat.runtime.transport


@pytest.mark.system
@pytest.mark.parametrize("delay", [0, 0.002])
def test_a_divergent_job_on_two_hosts_with_two_ranks_each(delay):
    uneven = replace(ROUTED, uneven=True)
    cases = [(uneven, 3), (uneven, 2), (SCENARIOS["pictures-zero3"][0], 3)]
    with hosts.two_hosts(delay) as names:
        results, transports = zip(*ranks.run(4, _divergent, cases, hosts=names), strict=True)
    assert set(transports) == {"collective (Gloo)"}
    for (case, _), each in zip(cases, zip(*results, strict=True), strict=True):
        assert_like_plain(case, each)


def _cut_during_backward(host, stage):
    engine = start(seeded(Routed), config(stage, freestep={"enabled": True, "link_seconds": 1}))
    take_steps(ROUTED, engine, range(1))
    shards = [getattr(param, "ds_tensor", param) for param in engine.module.parameters()]
    before = [shard.clone() for shard in shards]
    if dist.get_rank() == 3:
        engine.module.layers[2].gain.register_hook(lambda _: hosts.ip(host, "link set wire down"))
    with pytest.raises(RuntimeError) as error:
        take_steps(Case(Routed, lambda forward, _, key: forward(inputs(key)).sum()), engine, range(1))
    return str(error.value), all(map(torch.equal, before, shards))


@pytest.mark.system
@pytest.mark.parametrize("stage", [2, 3])
def test_a_cut_link_ends_every_rank_with_its_cause_and_no_part_of_the_step(stage):
    with hosts.two_hosts() as names:
        for message, unchanged in ranks.run(4, _cut_during_backward, names[1], stage, hosts=names):
            assert re.search(r"the link .* is cut", message), message
            assert unchanged


def _traffic(stage, enabled):
    """Of a uniform job, after DeepSpeed has traced it."""
    case = Case(partial(models.llama, 128, 6), lambda forward, _, key: forward(**models.sample(key, 8)).loss)
    zero = {"stage3_max_live_parameters": 400_000, "stage3_max_reuse_distance": 400_000, "reduce_bucket_size": 200_000}
    engine = start(seeded(case.build), config(stage, zero, freestep={"enabled": enabled}))
    take_steps(case, engine, range(2))
    dist.barrier()
    before = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
    with torch.profiler.profile() as profile:
        take_steps(case, engine, range(1))
    sent = psutil.net_io_counters(pernic=True)["wire"].bytes_sent - before
    calls = sum(event.name.startswith(("c10d::", "freestep: fetch", "freestep: add")) for event in profile.events())
    return sent, calls


def _traffic_of_both(stage):
    return _traffic(stage, False), _traffic(stage, True)


@pytest.mark.system
@pytest.mark.parametrize("stage", [2, 3])
def test_uniform_ranks_send_no_more_than_stock(stage):
    with hosts.two_hosts() as names:
        stock, ours = ranks.run(2, _traffic_of_both, stage, hosts=names)[0]
    assert 0 < ours[0] <= stock[0]
    assert stage == 2 or 3 * ours[1] < stock[1]
