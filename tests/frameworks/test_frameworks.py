"""LLaMA-Factory or ms-swift, whichever is installed, against itself in one process. See scripts/test-frameworks."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from examples import toy

ROOT = Path(__file__).parents[2]
SWIFT = importlib.util.find_spec("swift") is not None
FRAMEWORK = "ms-swift" if SWIFT else "llamafactory"
RECIPE = yaml.safe_load((ROOT / "configs" / f"{FRAMEWORK}.yaml").read_text())


def shipped(name):
    return name if SWIFT else f"{os.environ['LLAMAFACTORY_CONFIGS']}/ds_{name.replace('zero', 'z')}_config.json"


def write_inputs(folder):
    """One step's worth of samples, so that their order does not matter."""
    records = [json.loads(line) for line in toy.write_data(folder, 20).read_text().splitlines()]
    chosen = [each for each in records if "image" in each][:1] + [each for each in records if "image" not in each][:3]
    samples = [
        {
            "messages": [
                {"role": "user", "content": "<image>" * ("image" in each) + each["prompt"]},
                {"role": "assistant", "content": each["text"]},
            ],
            "images": [str(folder / each["image"])] if "image" in each else [],
        }
        for each in chosen
    ]
    data = folder / "samples.jsonl"
    data.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    model = str(toy.write_model(folder, [each["prompt"] + each["text"] for each in records]))
    if SWIFT:
        options = {"model": model, "model_type": "qwen2_5_vl", "dataset": [str(data)], "torch_dtype": "float32"}
        return options | {
            "template": "qwen2_5_vl",
            "add_version": False,
            "lora_dropout": 0,
            "dataloader_num_workers": 0,
            "fp16": False,
        }
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    columns = {"messages": "messages", "images": "images"}
    about = {"file_name": data.name, "formatting": "sharegpt", "columns": columns, "tags": tags}
    (folder / "dataset_info.json").write_text(json.dumps({"samples": about}))
    return {"model_name_or_path": model, "dataset": "samples", "dataset_dir": str(folder)}


def train(folder, options, ranks, **environment):
    """The adapter's weights."""
    (folder / "options.json").write_text(json.dumps(options | {"output_dir": str(folder)}))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    job = [Path(__file__).with_name("job.py"), FRAMEWORK, folder / "options.json"]
    command = [sys.executable, *(launcher if "deepspeed" in options else []), *job]
    subprocess.run(command, cwd=ROOT, env=os.environ | environment, check=True, timeout=500)
    assert (folder / "active").read_text() == str("deepspeed" in options)
    return load_file(max(folder.glob("checkpoint-*")) / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    # With Adam's default epsilon, rounding would decide the updates.
    steady = {"bf16": False, "learning_rate": 1e-2, "adam_epsilon": 1e-2, "optim": "adamw_torch", "report_to": "none"}
    return RECIPE | write_inputs(tmp_path_factory.mktemp("inputs")) | steady | {"save_steps": 3}


@pytest.fixture(scope="module")
def expected(options, tmp_path_factory):
    alone = {key: value for key, value in options.items() if key != "deepspeed"} | {"gradient_accumulation_steps": 4}
    return train(tmp_path_factory.mktemp("plain"), alone, 1, CUDA_VISIBLE_DEVICES="0")


@pytest.mark.parametrize("config", ["recipe", "zero2", "zero3", "zero3_offload"])
def test_two_ranks_train_the_adapter_of_one_process(config, options, expected, tmp_path):
    ranks = 1 if torch.cuda.device_count() == 1 else 2
    options = options | {"gradient_accumulation_steps": 4 // ranks}
    if config == "recipe":
        actual = train(tmp_path, options, ranks)
    else:
        actual = train(tmp_path, options | {"deepspeed": shipped(config)}, ranks, FREESTEP="1")
    assert actual.keys() == expected.keys()
    # These start at zero.
    names = [name for name in expected if "lora_B" in name]
    assert any("visual" in name for name in names)
    wanted, got = (torch.cat([weights[name].flatten() for name in names]) for weights in (expected, actual))
    assert (got - wanted).norm() < 5e-3 * wanted.norm()
