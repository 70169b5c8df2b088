"""The Hugging Face Trainer, on the configs that are made for it."""

import operator
import os
from pathlib import Path

import accelerate
import pytest
import transformers

import freestep
import ranks
from bench import models
from training import assert_same_update, seeded, weights

CONFIGS = Path(__file__).parents[2] / "configs"
# Offloading compiles DeepSpeed's CPU Adam.
SHARDING = [
    pytest.param(path, id=path.name, marks=[pytest.mark.long] * ("offload" in path.name))
    for path in sorted(CONFIGS.glob("trainer_zero*.json"))
]
# In each step, rank 0 has a picture and rank 1 has none.
SAMPLES = [models.sample(index, 8, 4 * (index % 4 == 0)) for index in range(12)]


def fit(folder, output, **options):
    arguments = transformers.TrainingArguments(
        folder / output,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="adamw_torch",
        # With the default, rounding would decide the updates.
        adam_epsilon=1e-2,
        learning_rate=0.01,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "initial")
    trainer = transformers.Trainer(model, arguments, operator.itemgetter(0), SAMPLES)
    trainer.train()
    trainer.save_model()
    return freestep.is_active()


def use_deepspeed(path):
    """The arguments for it. Without a GPU, accelerate uses DeepSpeed only if its state is made beforehand."""
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")
    return {"deepspeed": str(path), "accelerator_config": {"use_configured_state": True}}


def _fit_sharded(folder, path):
    assert fit(folder, "sharded", **use_deepspeed(path), gradient_accumulation_steps=2)


def compare_with_plain(path, tmp_path, **environment):
    seeded(lambda: models.qwen_vl(64, 2)).save_pretrained(tmp_path / "initial")
    fit(tmp_path, "plain", gradient_accumulation_steps=4, use_cpu=True)
    ranks.run(2, _fit_sharded, tmp_path, path, **environment)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert_same_update(*(weights(load(tmp_path / name)) for name in ("initial", "plain", "sharded")), tolerance=1e-3)


@pytest.mark.parametrize("path", SHARDING)
def test_the_trainer_saves_what_it_would_without_deepspeed(path, tmp_path):
    compare_with_plain(path, tmp_path)


def _observed(folder):
    options = use_deepspeed(CONFIGS / "trainer_observe.json")
    SAMPLES[:] = SAMPLES[1:4] * 2
    assert not fit(folder, "observed", **options)
    return [path.name for path in Path(os.environ["FREESTEP_RECORDS"]).glob("*/*.flight")]


def test_the_config_that_only_observes(tmp_path):
    seeded(lambda: models.qwen_vl(64, 2)).save_pretrained(tmp_path / "initial")
    records = ranks.run(2, _observed, tmp_path, FREESTEP_RECORDS=str(tmp_path / "records"))[0]
    assert "rank-0.flight" in records
    assert (tmp_path / "observed" / "model.safetensors").exists()
