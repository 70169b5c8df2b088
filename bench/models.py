"""Real architectures at any size with random weights, and random samples for them."""

from typing import Any

import peft
import torch
import transformers
from torch import nn

Sample = dict[str, torch.Tensor]

WORDS = 1000
IMAGE_TOKEN, VISION_START = WORDS, WORDS + 1
HEAD = 32
PIXELS_IN_A_PATCH = 3 * 2 * 14 * 14


def _decoder(width: int, depth: int) -> dict[str, Any]:
    return {
        "vocab_size": WORDS + 8,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // HEAD,
        "num_key_value_heads": width // HEAD // 2,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "use_cache": False,
    }


def llama(width: int, depth: int, **options: Any) -> nn.Module:
    model: nn.Module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_decoder(width, depth), **options))
    return model


class Experts(nn.Module):
    """Sends each token to one of many small networks."""

    run_all = False  # even those without a token, as engines need whose ranks must keep in step

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width // 4, bias=False), nn.SiLU(), nn.Linear(width // 4, width, bias=False))
            for _ in range(count)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, choice = self.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for index in range(len(self.experts)) if self.run_all else choice.unique().tolist():
            chosen = choice == index
            result[chosen] = self.experts[index](x[chosen])
        return result.mul(weight[..., None])


def with_experts(width: int, depth: int) -> nn.Module:
    model: Any = llama(width, depth)
    for layer in model.model.layers:
        layer.mlp = Experts(width, 16)
    result: nn.Module = model
    return result


def qwen_vl(width: int, depth: int, vision_depth: int | None = None) -> nn.Module:
    """Qwen2.5-VL with a vision tower half as wide as its decoder, and by default half as deep."""
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [HEAD // 4, HEAD // 8, HEAD // 8]}
    tower = {"hidden_size": width // 2, "intermediate_size": width, "out_hidden_size": width}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_decoder(width, depth) | {"rope_parameters": rope},
        vision_config=tower
        | {"depth": vision_depth or depth // 2, "num_heads": width // 2 // HEAD, "fullatt_block_indexes": [0]},
        image_token_id=IMAGE_TOKEN,
        vision_start_token_id=VISION_START,
    )
    model: nn.Module = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return model


def checkpointed(model: Any, reentrant: bool = False) -> nn.Module:
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    result: nn.Module = model
    return result


def lora(model: nn.Module, **options: Any) -> nn.Module:
    adapted: nn.Module = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", **options))
    return adapted


def sample(seed: int, words: int, patches_a_side: int = 0, device: torch.device | str = "cpu") -> Sample:
    """Text, behind a picture unless `patches_a_side` is zero."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, WORDS, (words,), generator=generator)
    picture = {}
    if patches := patches_a_side**2:
        ids = torch.cat([torch.tensor([VISION_START] + [IMAGE_TOKEN] * (patches // 4)), ids])
        picture = {
            "pixel_values": torch.randn(patches, PIXELS_IN_A_PATCH, generator=generator),
            "image_grid_thw": torch.tensor([[1, patches_a_side, patches_a_side]]),
        }
    text = {"input_ids": ids[None], "labels": ids[None], "position_ids": torch.arange(len(ids))[None]}
    return {name: tensor.to(device) for name, tensor in (text | picture).items()}
