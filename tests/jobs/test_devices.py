"""What freestep says and does about devices, as far as the CPU shows it. tests/gpu has the rest."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed import get_accelerator

import ranks
from freestep import build, doctor
from freestep.config import ConfigError
from toys import ROUTED, Routed, inputs
from training import assert_like_plain, check, config, seeded, start, take_steps, weights


def test_offload_param():
    check(replace(ROUTED, zero={"offload_param": {"device": "cpu"}, "stage3_param_persistence_threshold": 7}))


def _converted_and_back():
    model = seeded(ROUTED.build)
    engine = start(model, config(zero={"stage3_param_persistence_threshold": 7}))
    with deepspeed.zero.GatheredParameters(model.parameters()):
        model.double().float()
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    return weights(model), losses


def test_gradients_still_arrive_after_the_model_was_converted_and_back():
    assert_like_plain(ROUTED, ranks.run(2, _converted_and_back))


def placed(placement):
    return config(freestep={"placement": placement})


def _misplaced():
    with pytest.raises(RuntimeError, match='"placement" is "device", but this job runs on the CPU'):
        start(Routed(), placed("device"))
    start(Routed(), placed("host"))
    start(Routed(), placed("auto"))
    with pytest.raises(ConfigError, match="All engines of a process share one transport"):
        start(Routed(), placed("device"))


def test_a_placement_that_cannot_be_had_is_an_error():
    ranks.run(2, _misplaced)


def _on_another_accelerator(name):
    from freestep.adapters import support

    model = Routed()
    ds_config = start(Routed(), config())._config
    with (
        mock.patch.multiple(build, CUDA="", NO_CUDA_BECAUSE="nvcc was not found"),
        mock.patch.object(get_accelerator(), "device_name", return_value=name),
    ):
        support.check(ds_config, {"model": model})


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda", "since nvcc was not found. With nvcc 12.1"), ("npu", "not supported yet: the npu accelerator")],
)
def test_an_accelerator_that_the_build_lacks_is_named_with_the_remedy(name, message):
    [outcome] = ranks.outcomes(1, _on_another_accelerator, name)
    assert message in outcome.error
    assert ("FREESTEP_CUDA=ON pip install" in outcome.error) == (name == "cuda")


def _profiled():
    engine = start(seeded(ROUTED.build), config())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.backward(engine(inputs(0), [1, 4]).sum())
    return {event.name for event in profile.events() if event.name.startswith("freestep")}


def test_the_profiler_shows_transfers_by_the_name_of_their_unit():
    for names in ranks.run(2, _profiled):
        assert {"freestep: fetch layers.1.gain (frozen)", "freestep: fetch layers.4.linear"} <= names
        assert any(name.startswith("freestep: add layers.4") for name in names)


def _adds_seen_after(collective):
    engine = start(seeded(Routed), config(2))
    take_steps(ROUTED, engine, range(1))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        experimental_config=torch._C._profiler._ExperimentalConfig(profile_all_threads=True),
    ) as profile:
        engine.backward(engine(inputs(0), [4]).sum())
        with torch.inference_mode():
            collective(torch.ones(1))
    # One range on the model's side, and one around the adds themselves.
    return sum(event.name.startswith("freestep: add") for event in profile.events())


def test_a_collective_of_the_script_waits_for_this_ranks_adds():
    assert ranks.run(2, _adds_seen_after, dist.all_reduce) == [2, 2]


def test_the_doctor_names_the_transport_and_trains():
    ended = subprocess.run(
        [Path(sys.executable).with_name("freestep"), "doctor"], capture_output=True, text=True, timeout=400
    )
    assert ended.returncode == 0, ended.stderr
    for expected in (torch.__version__, "ulimit -l", "peer (host memory)", "weights of one plain process"):
        assert expected in ended.stdout


def test_the_doctor_shows_peer_access_and_a_build_that_cannot_use_the_gpus(monkeypatch, capsys):
    gpu = SimpleNamespace(name="RTX 4090", major=8, minor=9, total_memory=24 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *pair: 2 not in pair)
    monkeypatch.setattr(build, "CUDA", "")
    assert doctor.run(None, "auto") == 1
    out, err = capsys.readouterr()
    assert "GPU 2         RTX 4090, sm_89, 24.0 GiB" in out
    assert "from 1      yes   -     no" in out
    assert "FREESTEP_CUDA=ON pip install" in err


@pytest.mark.parametrize(
    ("torch_list", "expected"),
    [
        ("", "80-real;89-real;90-real;90-virtual"),
        ("8.6;9.0a 12.0+PTX", "86-real;90a-real;120-real;120-virtual"),
        ("Ampere 8.0", "80-real;86-real;86-virtual"),
        ("sm_90", 'TORCH_CUDA_ARCH_LIST has "sm_90"'),
    ],
)
def test_torch_cuda_arch_list(torch_list, expected, tmp_path):
    module = Path(__file__).parents[2] / "cmake" / "cuda_architectures.cmake"
    script = tmp_path / "script.cmake"
    script.write_text(f'include("{module}")\nfreestep_cuda_architectures("{torch_list}" out)\nmessage("${{out}}.")')
    printed = subprocess.run(["cmake", "-P", script], capture_output=True, text=True).stderr
    assert printed == f"{expected}.\n" or ("Error" in printed and expected in printed)
