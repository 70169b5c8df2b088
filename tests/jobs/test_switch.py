"""The config key, the environment variable, and what is refused."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path

import deepspeed
import pytest
import torch

import freestep
import ranks
from freestep.config import ConfigError, read_options
from toys import ROUTED, Routed
from training import assert_like_plain, config, seeded, sgd, start, take_steps, trainable, weights

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("section", "variable", "enabled"),
    [
        ({}, "", False),
        ({"freestep": {"enabled": True}}, "", True),
        ({"freestep": {"enabled": False}}, "", False),
        ({"freestep": {}}, "", True),
        ({"freestep": True}, "", True),
        ({"freestep": True}, "0", False),
        ({"steps_per_print": 1}, "1", True),
    ],
)
def test_what_switches_it_on(section, variable, enabled, monkeypatch):
    monkeypatch.setenv("FREESTEP", variable)
    assert read_options(section).enabled is enabled


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"freestep": {"enable": True}}, 'unknown key "enable" under "freestep"; the nearest valid key is "enabled"'),
        ({"freestep": {"enabled": "true"}}, '"enabled" under "freestep" is \'true\'; it must be a bool'),
        ({"freestep": {"enabled": 1}}, '"enabled" under "freestep" is 1'),
        ({"freestep": {"placement": "gpu"}}, 'is \'gpu\'; it must be one of "auto", "device", "host"'),
        ({"freestep": {"stall_seconds": True}}, "it must be a positive number"),
        ({"freestep": {"mode": "observe", "watchdog": False}}, "need the watchdog"),
        ({"freestep": "on"}, "\"freestep\" is 'on'; it must be an object"),
        ({"free_step": True}, 'unknown key "free_step" in the DeepSpeed config; did you mean "freestep"'),
    ],
)
def test_a_mistake_is_named(section, message):
    with pytest.raises(ConfigError, match=message):
        read_options(section)


def test_a_bad_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("FREESTEP", "yes")
    with pytest.raises(ConfigError, match="FREESTEP is 'yes'"):
        read_options({})


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def test_start_up_arms_the_hook_and_imports_nothing_heavy():
    code = """
import importlib.util, sys
assert importlib.util.find_spec("deepspeed")
print(sorted(name for name in sys.modules if name.startswith(("freestep", "torch", "deepspeed"))))
import deepspeed
print(hasattr(deepspeed.DeepSpeedEngine.__init__, "__wrapped__"), "freestep._native" in sys.modules)
"""
    lines = python(code).splitlines()
    assert (lines[0], lines[-1]) == ("['freestep', 'freestep.import_hook']", "True False")


REFUSED = {
    "zero_optimization.stage 1": config(1),
    "zero_optimization.stage 0": config(0),
    "offload_optimizer to nvme": config(2, {"offload_optimizer": {"device": "nvme", "nvme_path": "."}}),
    "offload_param to nvme": config(3, {"offload_param": {"device": "nvme", "nvme_path": "."}}),
    "zero_hpz_partition_size": config(3, {"zero_hpz_partition_size": 2}),
    "zero_quantized_weights": config(3, {"zero_quantized_weights": True}),
    "zero_quantized_gradients": config(3, {"zero_quantized_gradients": True}),
    "torch_autocast": config(torch_autocast={"enabled": True}),
    "hybrid_engine": config(hybrid_engine={"enabled": True}),
    "deepcompile": config(compile={"deepcompile": True}),
    "Muon": config(optimizer={"type": "Muon", "params": {}}),
    "checkpoint.writer.decoupled": config(checkpoint={"writer": {"type": "python", "decoupled": True}}),
}


def _refusals():
    model = seeded(Routed)
    for name, ds_config in REFUSED.items():
        with pytest.raises(ConfigError, match=f"not supported yet: .*{name}"):
            start(model, ds_config)
    with pytest.raises(ConfigError, match="not supported yet: the Muon optimizer"):
        start(model, config(2), lambda params: torch.optim.SGD([{"params": params, "use_muon": True}]))
    assert not freestep.is_active()
    torch.testing.assert_close(model.state_dict(), seeded(Routed).state_dict())
    engine = start(model, config(3, {"offload_optimizer": {"device": "none"}}))
    for call in (engine.offload_states, engine.coalesce_grad_reduction):
        with pytest.raises(NotImplementedError, match=call.__name__):
            call()


def test_an_unsupported_setting_is_refused_by_name_before_the_model_is_touched():
    ranks.run(2, _refusals)


def _overridden(variable, enabled):
    os.environ["FREESTEP"] = variable
    model = Routed()
    engine = deepspeed.initialize(model=model, optimizer=sgd(trainable(model)), config=config(freestep=enabled))[0]
    return freestep.is_active(), type(engine.optimizer).__module__.split(".")[0], type(engine).__name__


def test_the_environment_overrides_the_key():
    assert ranks.run(1, _overridden, "0", True) == [(False, "deepspeed", "DeepSpeedEngine")]
    assert ranks.run(1, _overridden, "1", False) == [(True, "freestep", "DeepSpeedEngine")]


def _from_a_file(path):
    model = seeded(ROUTED.build)
    engine = deepspeed.initialize(model=model, optimizer=adam(trainable(model)), config=str(path))[0]
    assert freestep.is_active()
    losses = take_steps(ROUTED, engine, range(ROUTED.steps))
    return weights(model), losses


def adam(params):
    return torch.optim.AdamW(params, eps=1e-2)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("zero*.json")), ids=lambda path: path.name)
def test_the_configs_for_plain_scripts(path):
    case = replace(ROUTED, config=json.loads(path.read_text()), optimizer=adam, tolerance=1e-3)
    assert_like_plain(case, ranks.run(2, _from_a_file, path))


def _on_another_deepspeed(release, renamed, folder):
    deepspeed.__version__ = release
    if renamed:
        module = sys.modules["deepspeed.runtime.zero.stage3"]
        (folder / "stage3.py").write_text(Path(module.__file__).read_text().replace(renamed, "new_name"))
        module.__loader__ = SourceFileLoader(module.__name__, str(folder / "stage3.py"))
    start(seeded(Routed), config())


@pytest.mark.parametrize(
    ("release", "renamed", "message"),
    [
        ("0.15.4", "", "DeepSpeed 0.15.4 is too old"),
        ("1.0.0", "_prepare_sub_group", "which has no DeepSpeedZeroOptimizer_Stage3._prepare_sub_group. Install"),
    ],
)
def test_a_deepspeed_without_a_seam_is_refused(release, renamed, message, tmp_path):
    assert message in ranks.outcomes(1, _on_another_deepspeed, release, renamed, tmp_path)[0].error


def test_another_torch_is_an_error_with_the_remedy():
    with pytest.raises(subprocess.CalledProcessError) as ended:
        python("import torch; torch.__version__ = '2.0.0'; import freestep.native")
    assert "torch 2.0.0 is installed. Build it again: pip install --force-reinstall" in ended.value.stderr
