"""The watchdog inside a job."""

import re
import signal
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ranks
from freestep.diagnoses import NoneDrift
from toys import WIDTH, inputs
from training import config, start
from watched_jobs import ended, job, read_until, run_job


def report(output):
    return re.search(r"freestep: (deadlock|ranks ran).*Full record: .*?\n", output, re.DOTALL)[0]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("save", r"rank 0  waits at the optimizer step.*\n  rank 1  waits in .*py:\d+ through save_checkpoint"),
        ("mismatch", r"rank 0  is in torch.distributed.all_reduce of 4 bytes.*\n  rank 1 .* of 8 bytes"),
        ("fewer", r"rank 0  waits in torch.distributed.barrier, called from faulty_job.py:\d+"),
    ],
)
def test_a_deadlock_ends_every_rank_with_the_same_report(fault, expected, tmp_path):
    (status, output), (other_status, other_output) = run_job(tmp_path, fault)
    assert (status, other_status) == (70, 70), output
    assert report(output) == report(other_output)
    assert "deadlock at step 3" in output
    assert re.search(expected, output)


def test_a_survivor_names_the_rank_that_crashed_and_where(tmp_path):
    (status, output), _ = run_job(tmp_path, "crash")
    assert status != 0
    assert "rank 1  crashed with SIGABRT; at step 3 (micro-batch 1), in forward, last in layers.1" in output


def test_valid_calls_raise_no_alarm_and_a_job_that_ends_well_leaves_no_record(tmp_path):
    for status, output in run_job(tmp_path, "valid"):
        assert status == 0, output
    assert list(tmp_path.iterdir()) == []


def test_a_stopped_rank_is_a_stall_and_nothing_is_killed(tmp_path):
    with job(tmp_path, "stop", stall_seconds=2.5) as (first, last):
        read_until(first, "stall: rank 1 has held the others up")
        read_until(first, "rank 1  is stopped.*at step 3")
        last.send_signal(signal.SIGCONT)
        assert [ended(first)[0], ended(last)[0]] == [0, 0]


FORK = "  rank 0  ran layers.1 after layers.0"


def test_the_first_divergence_is_logged_once(tmp_path):
    results = run_job(tmp_path, "diverge", 2)
    assert [status for status, _ in results] == [0, 0]
    assert sum(output.count(FORK) for _, output in results) == 1


def test_observe_mode_catches_a_divergence_whose_sizes_match(tmp_path):
    # Stage 1 is one that the engine refuses.
    for status, output in run_job(tmp_path, "diverge", 1, mode="observe", on_divergence="error"):
        assert status == 70, output
        assert "rank 1  ran layers.4 after layers.0" in report(output)


class Ignoring(nn.Linear):
    def forward(self, x, _unused):
        return super().forward(x)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.projector = nn.Linear(WIDTH, WIDTH)
        self.frozen = Ignoring(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, x):
        return checkpoint(partial(self.frozen.__call__), x, self.projector(x), use_reentrant=True)


def _checkpoint_without_gradient():
    engine = start(Checkpointed(), config())
    engine.backward(torch.sum(engine(inputs(0))))


def test_a_reentrant_checkpoint_around_a_frozen_layer_is_named():
    [outcome] = ranks.outcomes(1, _checkpoint_without_gradient)
    assert "reentrant checkpointing around frozen, not ZeRO" in outcome.error
    assert "use_reentrant=False" in outcome.error


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="None is immortal")
def test_a_falling_count_of_none_is_foretold(tmp_path):
    (_, output), _ = run_job(tmp_path, "none-drift")
    rate, count, step, end = map(
        int, re.search(r"about (\d+) a step, and is (\d+) at step (\d+).*step (\d+)", output).groups()
    )
    assert rate == pytest.approx(100, abs=15)
    assert end == pytest.approx(step + count / 100, rel=0.2)


def test_a_count_that_drops_once_or_swings_is_no_drift():
    for count in (lambda step: 9000 - 4000 * (step > 20), lambda step: 9000 - 500 * (step % 7)):
        drift = NoneDrift()
        assert not any(drift.after_step(step, count(step)) for step in range(100))
