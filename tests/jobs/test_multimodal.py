"""Real architectures, on batches in which only some samples have a picture."""

from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist

import ranks
from bench import models
from training import Case, assert_like_plain, check, config, seeded, start, take_steps, weights

vl = partial(models.qwen_vl, 64, 4)
ROOMY = {"stage3_max_live_parameters": 100_000, "stage3_param_persistence_threshold": 300}


def mixed_loss(forward, model, key):
    return forward(**models.sample(key, 6 + key % 5, 4 * (key % 2), ranks.device)).loss


def vl_lora(reentrant):
    return models.lora(models.checkpointed(vl(), reentrant), init_lora_weights=False, modules_to_save=["lm_head"])


def merger_only(depth=4):
    model = models.qwen_vl(64, depth).requires_grad_(False)
    model.model.visual.merger.requires_grad_(True)
    return model


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("build", [vl, partial(vl_lora, True), partial(vl_lora, False), merger_only])
def test_pictures_on_some_ranks(build, stage):
    check(Case(build, mixed_loss, {"gradient_clipping": 0.5}, ROOMY, tolerance=1e-3), stage=stage)


def _loaded_under_zero_init(case, folder):
    import transformers

    ds_config = config(zero=ROOMY)
    keep_alive = transformers.integrations.HfDeepSpeedConfig(ds_config)
    model = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(folder).train()
    assert keep_alive.is_zero3()
    assert all(hasattr(param, "ds_id") for param in model.parameters())
    losses = take_steps(case, start(model, ds_config), range(case.steps))
    return weights(model), losses


def test_from_pretrained_under_zero_init(tmp_path):
    case = Case(vl, mixed_loss, tolerance=1e-3)
    seeded(vl).save_pretrained(tmp_path)
    assert_like_plain(case, ranks.run(2, _loaded_under_zero_init, case, tmp_path))


def generate(model, length):
    return model.generate(
        models.sample(length, 5, 0, ranks.device)["input_ids"], max_new_tokens=length, use_cache=True
    ).tolist()


tied_llama = partial(models.llama, 64, 4, tie_word_embeddings=True)


def _generate():
    model = seeded(tied_llama).eval()
    engine = start(model, config(zero=ROOMY), optimizer=None)
    length = 3 + 4 * dist.get_rank()
    with torch.inference_mode():
        hooked = generate(model, length)
    with deepspeed.runtime.zero.stage3.unwrap_model_for_generation(engine):
        gathered = generate(model, length)
    return hooked, gathered, generate(model, length)


def test_ranks_generate_to_different_lengths():
    model = seeded(tied_llama).eval()
    assert ranks.run(2, _generate) == [(generate(model, length),) * 3 for length in (3, 7)]
