"""Jobs that users of stock DeepSpeed have reported, at small size."""

import gc
import sys
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import ranks
from bench import models
from scenarios import OFFLOAD_ALL, with_cpu_optimizer
from test_architectures import noise, words
from test_gradients import _in_low_precision
from test_multimodal import ROOMY, merger_only, mixed_loss, vl
from test_weight_uses import Project
from training import Case, assert_like_plain, check, config, seeded, start, take_steps, weights
from watched_jobs import run_job

AUDIO, IMAGE, VIDEO = 50, 51, 52
DECODER = {"vocab_size": 56, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
DECODER |= {"num_key_value_heads": 1, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def omni():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2]}
    audio = {"num_mel_bins": 8, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "d_model": 16}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "fullatt_block_indexes": [0]}
    thinker = transformers.Qwen2_5OmniThinkerConfig(
        text_config=DECODER | {"num_hidden_layers": 2, "rope_parameters": rope, "tie_word_embeddings": False},
        audio_config=audio | {"output_dim": 32, "n_window": 4},
        vision_config=vision | {"out_hidden_size": 32},
        audio_token_index=AUDIO,
        image_token_index=IMAGE,
        video_token_index=VIDEO,
    )
    model = transformers.Qwen2_5OmniThinkerForConditionalGeneration(thinker)
    adapted = models.lora(model, init_lora_weights=False, modules_to_save=["embed_tokens", "lm_head"])
    return adapted.half().float()


def omni_loss(forward, model, key):
    clips, images, videos = key % 3, key // 2 % 3, key // 3 % 2
    dtype = next(model.parameters()).dtype
    media = {}
    if clips:
        media["input_features"] = noise(key, clips, 8, 12).to(dtype)
        media["feature_attention_mask"] = torch.ones(clips, 12, dtype=torch.long)
    if images:
        media["pixel_values"] = noise(key, 4 * images, models.PIXELS_IN_A_PATCH)
        media["image_grid_thw"] = torch.tensor([[1, 2, 2]] * images)
    if videos:
        media["pixel_values_videos"] = noise(key, 8 * videos, models.PIXELS_IN_A_PATCH)
        media["video_grid_thw"] = torch.tensor([[2, 2, 2]] * videos)
    ids = torch.tensor([[AUDIO] * 3 * clips + [IMAGE] * images + [VIDEO] * 2 * videos + words(key)[0].tolist()])
    positions = torch.arange(ids.shape[1]).expand(3, 1, -1)
    return forward(input_ids=ids, labels=ids, position_ids=positions, **media).loss


@pytest.mark.parametrize("offload", [False, True])
def test_omni_with_lora_and_trained_embeddings_in_fp16(offload):
    case = Case(omni, omni_loss, {"fp16": {"enabled": True, "initial_scale_power": 10}}, ROOMY, tolerance=0.03)
    case = with_cpu_optimizer(case, OFFLOAD_ALL) if offload else case
    assert_like_plain(case, ranks.run(2, _in_low_precision, case, 3, False))


def vl_with_a_saved_head():
    return models.lora(vl(), init_lora_weights=False, modules_to_save=["lm_head", "embed_tokens"])


def fused_loss(forward, model, key):
    """Neither the last norm nor the head is called."""
    inner = model.base_model.model
    norm, head = inner.model.language_model.norm, inner.lm_head.modules_to_save["default"]
    norm.forward = lambda hidden: hidden
    sample = models.sample(key, 6, 4 * (key % 2))
    labels = sample.pop("labels")[0]
    hidden = inner.model(**sample).last_hidden_state[0]
    del norm.forward
    logits = Project.apply(nn.functional.rms_norm(hidden, hidden.shape[1:], norm.weight, 1e-6), head.weight)
    return nn.functional.cross_entropy(logits[:-1], labels[1:])


def _then_evaluated_and_saved(case, folder):
    engine = start(seeded(case.build), config(3, ROOMY | {"stage3_gather_16bit_weights_on_model_save": True}))
    losses = take_steps(case, engine, range(case.steps))
    engine.eval()
    with torch.no_grad():
        for key in range(1 + dist.get_rank()):
            assert case.loss(engine, engine.module, key).isfinite()
    engine.save_checkpoint(folder)
    engine.save_16bit_model(folder, "whole.bin")
    dist.barrier()
    return torch.load(folder / "whole.bin"), losses


@pytest.mark.parametrize("loss", [mixed_loss, fused_loss])
def test_modules_to_save_and_a_fused_loss_then_evaluation_and_saving(loss, tmp_path):
    case = Case(vl_with_a_saved_head, loss, tolerance=1e-3)
    assert_like_plain(case, ranks.run(2, _then_evaluated_and_saved, case, tmp_path))


small_llama = partial(models.llama, 64, 2)


def teacher():
    return seeded(partial(models.llama, 64, 3)).eval()


def imitation_loss(teacher, forward, model, key):
    text = teacher.generate(words(key), max_new_tokens=1 + key % 5, use_cache=True)
    with torch.no_grad():
        target = teacher(text).logits.softmax(-1)
    return nn.functional.kl_div(forward(text).logits.log_softmax(-1), target, reduction="sum")


def _distil():
    case = Case(small_llama, partial(imitation_loss, start(teacher(), config(), optimizer=None).module))
    student = start(seeded(case.build), config(2))
    losses = take_steps(case, student, range(case.steps))
    return weights(student.module), losses


def test_a_zero2_student_of_a_zero3_teacher_that_generates_to_different_lengths():
    assert_like_plain(Case(small_llama, partial(imitation_loss, teacher()), tolerance=1e-3), ranks.run(2, _distil))


@pytest.mark.parametrize("transport", ["peer", "collective"])
def test_an_exception_in_one_ranks_collator_ends_all_ranks_with_it(transport, tmp_path):
    for status, output in run_job(tmp_path, "collator", 2, transport=transport):
        assert status != 0
        assert "ValueError: sample 5 has no answer" in output


def mllama():
    vision = {"hidden_size": 16, "intermediate_size": 24, "attention_heads": 2, "vision_output_dim": 32}
    vision |= {"num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    vision |= {"image_size": 8, "patch_size": 4}
    text = DECODER | {"num_hidden_layers": 4, "cross_attention_layers": [1, 3]}
    model = transformers.MllamaForConditionalGeneration(
        transformers.MllamaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    )
    picked = ("language_model.layers.1.", "language_model.layers.2.mlp", "global_transformer", "multi_modal_projector")
    for name, param in model.named_parameters():
        param.requires_grad_(any(part in name for part in picked))
        if name.endswith("gate"):
            nn.init.constant_(param, 0.5)
    return models.checkpointed(model)


def mllama_loss(forward, model, key):
    ids, picture = words(key), {}
    if key % 2:
        picture = {
            "pixel_values": noise(key, 1, 1, 4, 3, 8, 8),
            "aspect_ratio_ids": torch.tensor([[6]]),
            "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
            "cross_attention_mask": torch.ones(1, ids.shape[1], 1, 4, dtype=torch.long),
        }
    return forward(input_ids=ids, labels=ids, **picture).loss


def test_mllama_with_a_few_layers_trained_and_checkpointing():
    check(Case(mllama, mllama_loss, tolerance=1e-3), Case(mllama, mllama_loss, zero=ROOMY, tolerance=1e-3))


def footprint():
    gc.collect()
    process = psutil.Process()
    return {
        "MiB": process.memory_info().rss / 2**20,
        "descriptors": process.num_fds(),
        "mappings": len(process.memory_maps(grouped=False)),
        "objects": len(gc.get_objects()),
        "references": sum(map(sys.getrefcount, (None, True, False, (), torch.float32, nn.Parameter))),
    }


def _resumed_again_and_again(case, folder):
    footprints = []
    for part in range(5):
        engine = start(seeded(case.build), config(2))
        if part > 0:
            engine.load_checkpoint(folder, tag="last")
        take_steps(case, engine, range(part * case.steps // 5, (part + 1) * case.steps // 5))
        engine.save_checkpoint(folder, tag="last")
        footprints.append(footprint())
        # A rank that ends closes the other's sockets to it.
        dist.barrier()
        trained = weights(engine.module)
        engine.destroy()
    return trained, engine.global_steps, footprints


@pytest.mark.parametrize("steps", [50, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_long_job_on_the_merger_alone_stays_flat(steps, tmp_path):
    case = Case(partial(merger_only, 2), mixed_loss, steps=steps, tolerance=1e-3)
    results = ranks.run(2, _resumed_again_and_again, case, tmp_path, patience=240 + steps)
    allowed = {"MiB": 16, "descriptors": 0, "mappings": 16, "objects": 200, "references": 200}
    for _, reached, footprints in results:
        print(footprints)
        assert reached == steps
        for name, slack in allowed.items():
            assert abs(footprints[-1][name] - footprints[2][name]) <= slack, footprints
    if steps < 100:
        assert_like_plain(case, [(trained, {}) for trained, _, _ in results])
