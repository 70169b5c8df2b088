"""Other families of models, whose modules reach their weights in ways of their own."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils import checkpoint

from toys import Routed, inputs
from training import Case, check

ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = ENCODER | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
VISION = ENCODER | {"image_size": 8, "patch_size": 4}


def words(key, rows=1):
    return torch.randint(3, 49, (rows, 4 + key % 3), generator=torch.Generator().manual_seed(key))


def noise(key, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(key))


def language_loss(forward, model, key):
    return forward(input_ids=words(key), labels=words(key)).loss


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT, num_key_value_heads=1))


def albert():
    return transformers.AlbertForMaskedLM(transformers.AlbertConfig(**TEXT, embedding_size=8))


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config).eval()


def mamba():
    return transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=2))


def clip():
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=8))


def clip_loss(forward, model, key):
    if key % 2:
        return model.get_text_features(words(key)).pooler_output.square().mean()
    return forward(words(key, 2), noise(key, 2, 3, 8, 8), return_loss=True).loss


def llava():
    vision, text = transformers.SiglipVisionConfig(**VISION), transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=49, vision_feature_select_strategy="full"
    )
    return transformers.LlavaForConditionalGeneration(config)


def llava_loss(forward, model, key):
    if key % 2:
        return language_loss(forward, model, key)
    ids = torch.cat([torch.full((1, 4), 49), words(key)], dim=1)
    return forward(input_ids=ids, labels=ids, pixel_values=noise(key, 1, 3, 8, 8)).loss


def torch_layers():
    return nn.ModuleList(
        [
            nn.LSTM(8, 8, num_layers=2),
            nn.TransformerEncoderLayer(8, 2, 12, dropout=0),
            nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 3, padding=1)),
            nn.PReLU(),
        ]
    )


def torch_layers_loss(forward, model, key):
    x = model[0](noise(key, 5, 3, 8))[0]
    return model[3](model[1 + key % 2](x)).tanh().mean()


def selectively_checkpointed(forward, model, key):
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint.checkpoint(forward, inputs(key), [key % 6, 2, 1], use_reentrant=False, context_fn=contexts).mean()


def compiled_loss(forward, model, key):
    if forward is not model:
        forward = torch.compile(model, backend="aot_eager")
    return forward(inputs(key), [key % 2, 2]).square().mean()


CASES = {
    "mixtral": (mixtral, language_loss),
    "albert": (albert, language_loss),
    "t5": (t5, language_loss),
    "mamba": (mamba, language_loss),
    "clip": (clip, clip_loss),
    "llava": (llava, llava_loss),
    "torch layers": (torch_layers, torch_layers_loss),
    "selective checkpointing": (Routed, selectively_checkpointed),
    "torch.compile": (Routed, compiled_loss),
}


@pytest.mark.parametrize("name", CASES)
def test_trains_like_one_plain_process(name):
    rooms = [{"stage3_max_live_parameters": room} for room in (0, 5000)]
    check(*(Case(*CASES[name], zero=zero, steps=2, tolerance=1e-3) for zero in rooms))
