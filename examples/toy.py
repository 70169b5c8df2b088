"""Makes a data set and a small Qwen2.5-VL out of nothing, in the formats that real ones have."""

import json
import random
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
ANIMALS = {"cow": "moos", "dog": "barks", "duck": "quacks", "owl": "hoots", "cat": "purrs", "bee": "hums"}
SPECIAL = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def write_data(folder: Path, count: int = 200) -> Path:
    """Captioned pictures and plain text, in random order."""
    draw = random.Random(0)
    records = []
    for index in range(count):
        if draw.random() < 0.5:
            animal = draw.choice(list(ANIMALS))
            records.append({"prompt": f"What does the {animal} do?", "text": f"The {animal} {ANIMALS[animal]}."})
            continue
        colour, shape, corner = draw.choice(COLOURS), draw.choice(("rectangle", "ellipse")), draw.randint(2, 20)
        picture = Image.new("RGB", (56, 56), "white")
        getattr(ImageDraw.Draw(picture), shape)((corner, corner, corner + 32, corner + 24), fill=colour)
        picture.save(folder / f"{index}.png")
        records.append({"image": f"{index}.png", "prompt": "What is this?", "text": f"A {colour} {shape}."})
    path = folder / "data.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_model(folder: Path, texts: Iterable[str]) -> Path:
    """An untrained model with its processor. The tokenizer is fitted to `texts`."""
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        texts, vocab_size=512, new_special_tokens=SPECIAL, show_progress=False
    )
    _, end, vision_start, vision_end, image, video = tokenizer.convert_tokens_to_ids(SPECIAL)
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": 128,
            "intermediate_size": 384,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 4, 4]},
            "bos_token_id": None,
            "eos_token_id": end,
        },
        vision_config={"depth": 2, "hidden_size": 96, "intermediate_size": 192, "num_heads": 3, "out_hidden_size": 128},
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=vision_start,
        vision_end_token_id=vision_end,
    )
    torch.manual_seed(0)
    path = folder / "model"
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(path)
    pictures = transformers.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=224 * 224)
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2_5_VLProcessor(pictures, tokenizer, videos, chat_template=CHAT_TEMPLATE).save_pretrained(path)
    return path
