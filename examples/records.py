"""Reads a JSON Lines file of {"text": ..., "prompt": ..., "image": ...}, of which only "text" is required."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

KEYS = ("text", "prompt", "image")


@dataclass(frozen=True)
class Record:
    text: str
    prompt: str
    image: Path | None

    def encode(self, processor: Any) -> dict[str, torch.Tensor]:
        """The model's inputs for one exchange, with labels on the answer alone."""
        question: list[dict[str, Any]] = [{"type": "text", "text": self.prompt}]
        if self.image:
            question.insert(
                0, {"type": "image", "image": ImageOps.exif_transpose(Image.open(self.image)).convert("RGB")}
            )
        chat = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": [{"type": "text", "text": self.text}]},
        ]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = dict(processor.apply_chat_template(chat, **options))
        asked = processor.apply_chat_template(chat[:1], add_generation_prompt=True, **options)["input_ids"].shape[1]
        inputs["labels"] = inputs["input_ids"].clone()
        inputs["labels"][:, :asked] = -100
        return inputs


def read(path: Path) -> list[Record]:
    """Raises OSError, or ValueError with the line and the cause."""
    records = []
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    records.append(_parse(json.loads(line), path.parent))
            except (ValueError, OSError) as error:
                raise ValueError(f"{path}, line {number}: {error}") from error
    if not records:
        raise ValueError(f"{path} has no records")
    return records


def _parse(fields: object, folder: Path) -> Record:
    if not isinstance(fields, dict) or not fields.get("text"):
        raise ValueError('expected one object on each line, with a "text"')
    for key, value in fields.items():
        if key not in KEYS:
            raise ValueError(f'unknown key "{key}"; the keys are {", ".join(KEYS)}')
        if not isinstance(value, str | None):
            raise ValueError(f'"{key}" must be a string')
    image = folder / fields["image"] if fields.get("image") else None
    if image:
        Image.open(image).close()
    return Record(fields["text"], fields.get("prompt") or "", image)
