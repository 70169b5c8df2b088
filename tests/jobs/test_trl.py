"""TRL's trainers, against the same trainer in one process without DeepSpeed."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

import freestep
import ranks
from bench import models
from test_trainer import CONFIGS, use_deepspeed
from training import assert_same_update

TEXTS = [" ".join(f"w{(index * 7 + word) % 40}" for word in range(3 + index % 4)) for index in range(8)]


def save_model(folder, seed):
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(TEXTS, vocab_size=300, show_progress=False)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    models.llama(64, 2, initializer_range=0.2).save_pretrained(folder)


def sft(folder, options):
    lora = peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
    return trl.SFTTrainer, trl.SFTConfig(**options), {"text": TEXTS}, {"peft_config": lora}


def dpo(folder, options):
    """With a reference model of its own."""
    data = {"prompt": TEXTS, "chosen": [" w1 w2"] * 8, "rejected": [f" {text}" for text in TEXTS]}
    return trl.DPOTrainer, trl.DPOConfig(**options), data, {}


def dpo_with_the_adapter_off(folder, options):
    return *dpo(folder, options)[:3], {"peft_config": peft.LoraConfig(target_modules="all-linear")}


def distillation(folder, options):
    """It gathers the student and removes its hooks to generate."""
    arguments = trl.DistillationConfig(**options, max_completion_length=4, top_k=1, shuffle_dataset=False)
    return trl.DistillationTrainer, arguments, {"prompt": TEXTS}, {"teacher_model": str(folder / "teacher")}


def fit(job, folder, output, **options):
    options |= {"per_device_train_batch_size": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    options |= {"optim": "sgd", "learning_rate": 0.1, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
    trainer_class, arguments, data, more = job(folder, options | {"output_dir": folder / output})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "student")
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder / "student")
    torch.manual_seed(0)
    data = datasets.Dataset.from_dict(data)
    trainer = trainer_class(model, args=arguments, train_dataset=data, processing_class=tokenizer, **more)
    if output == "plain":
        trainer.save_model(folder / "initial")
    trainer.train()
    trainer.save_model()


def _fit_sharded(job, folder, path):
    fit(job, folder, "sharded", **use_deepspeed(path), gradient_accumulation_steps=2)
    assert freestep.is_active()


@pytest.mark.parametrize("job", [sft, dpo, dpo_with_the_adapter_off, distillation])
def test_it_saves_what_it_would_without_deepspeed(job, tmp_path):
    save_model(tmp_path / "student", 0)
    save_model(tmp_path / "teacher", 1)
    fit(job, tmp_path, "plain", gradient_accumulation_steps=4, use_cpu=True)
    for stage in (2, 3):
        ranks.run(2, _fit_sharded, job, tmp_path, CONFIGS / f"trainer_zero{stage}.json")
        saved = [load_file(next((tmp_path / name).glob("*.safetensors"))) for name in ("initial", "plain", "sharded")]
        assert_same_update(*saved, tolerance=2e-3)
