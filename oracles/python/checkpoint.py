"""A model's files, and the weights of a seeded one."""

import hashlib
import math

import torch

MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]
EMBEDDING_DEVIATION = 0.02
LOGIT_DEVIATION = 2.5
WORD = 0xFFFFFFFF


def mix(x: torch.Tensor) -> torch.Tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & WORD
    return x ^ (x >> 15)


def fill_seeded(seed: int, name: str, weight: torch.Tensor) -> None:
    """The same function as `Seeded` in the protocol crate."""
    width = weight.shape[-1]
    if name == "model.norm.weight":
        offset, scale = 2.0, LOGIT_DEVIATION / (EMBEDDING_DEVIATION * math.sqrt(width)) / 2
    elif weight.dim() == 1:
        offset, scale = 2.0, 0.5
    elif name in ("model.embed_tokens.weight", "lm_head.weight"):
        offset, scale = 0.0, EMBEDDING_DEVIATION * math.sqrt(3)
    else:
        offset, scale = 0.0, 1 / math.sqrt(width) * math.sqrt(3)
    key = int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:4], "little")
    index = torch.arange(weight.numel(), device=weight.device)
    uniform = (mix((mix(index) + key) & WORD) >> 8).float() / (1 << 23) - 1
    values = (offset + uniform) * torch.tensor(scale, dtype=torch.float32, device=weight.device)
    weight.copy_(values.bfloat16().view(weight.shape))
