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

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("trainer_*.json"))
# In each step, rank 0 has a picture and rank 1 has none.
SAMPLES = [models.sample(index, 8, 4 * (index % 4 == 0)) for index in range(12)]


def fit(folder, output, **options):
    arguments = transformers.TrainingArguments(
        folder / output,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.1,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "initial")
    trainer = transformers.Trainer(model, arguments, operator.itemgetter(0), SAMPLES)
    trainer.train()
    trainer.save_model()


def _fit_sharded(folder, path):
    # Without a GPU, accelerate uses DeepSpeed only if its state is made beforehand.
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")
    state = {"use_configured_state": True}
    fit(folder, "sharded", deepspeed=str(path), gradient_accumulation_steps=2, accelerator_config=state)
    assert freestep.is_active()


def compare_with_plain(path, tmp_path, **environment):
    seeded(lambda: models.qwen_vl(64, 2)).save_pretrained(tmp_path / "initial")
    fit(tmp_path, "plain", gradient_accumulation_steps=4, use_cpu=True)
    ranks.run(2, _fit_sharded, tmp_path, path, **environment)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert_same_update(*(weights(load(tmp_path / name)) for name in ("initial", "plain", "sharded")), tolerance=1e-3)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_the_trainer_saves_what_it_would_without_deepspeed(path, tmp_path):
    compare_with_plain(path, tmp_path)
