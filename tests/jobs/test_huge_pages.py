"""The temporaries of an optimizer step on the CPU."""

import gc

import psutil
import pytest
import torch
from torch import nn

import ranks
from freestep.adapters.optimizer import huge_pages
from freestep.native import native
from training import Case, check, config, seeded, start

LARGE = 40 * 2**20


def resident():
    return psutil.Process().memory_info().rss


def _reuse():
    with huge_pages():
        state = torch.ones(LARGE, dtype=torch.uint8)
        torch.zeros_like(state)
    before = resident()
    with huge_pages():
        again = torch.zeros_like(state)
        assert resident() - before < LARGE / 2
        del again
        other_size = torch.zeros(LARGE + 1, dtype=torch.uint8)
        assert resident() - before < LARGE / 2
        del other_size
    assert state.all()
    del state
    assert before - resident() > LARGE / 2
    native.free_kept_pages()
    assert before - resident() > LARGE * 3 / 2


def test_a_temporary_is_kept_for_the_next_of_its_size_and_nothing_else_is():
    ranks.run(1, _reuse)


def wide():
    return nn.Linear(1, LARGE // 2, bias=False)


def wide_loss(forward, model, key):
    return (forward(torch.full((1,), key + 1.0, device=ranks.device)) - 1000).square().sum()


def adam(params):
    return torch.optim.Adam(params, lr=0.1)


def test_adam_on_kept_temporaries_trains_like_one_plain_process():
    check(Case(wide, wide_loss, optimizer=adam))


def _kept_after_the_engine(stage):
    engine = start(seeded(wide), config(stage, gradient_accumulation_steps=1), adam)
    engine.backward(wide_loss(engine, None, 0))
    engine.step()
    engine.destroy()
    del engine
    gc.collect()
    before = resident()
    native.free_kept_pages()
    return before - resident()


@pytest.mark.parametrize("stage", [2, 3])
def test_they_go_with_the_engine(stage):
    assert ranks.run(1, _kept_after_the_engine, stage)[0] < LARGE
