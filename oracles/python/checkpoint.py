"""A model's files, and the weights of a seeded one."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from widening import Widen

SHARD_INDEX = "model.safetensors.index.json"
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "model*.safetensors",
    SHARD_INDEX,
]
TABLES = ("model.embed_tokens.weight", "lm_head.weight")
EMBEDDING_DEVIATION = 0.02
LOGIT_DEVIATION = 2.5
ROUTER_DEVIATION = 2.0
BIAS_DEVIATION = 0.5
ROUTERS = ("gate.weight", "router.weight")
WORD = 0xFFFFFFFF
# Hashing a whole embedding at once would take more memory than the model.
PIECE = 1 << 24

# Groups of two halves of 16 codes, with the steps and minimums of the groups or their halves.
Coded = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def original_config(gguf: Path) -> Path:
    """Where the config that a GGUF file was converted from may lie.

    transformers reads neither RoPE scaling nor every head size from the file's own metadata.
    """
    return gguf.with_suffix(".config.json")


def mix(x: torch.Tensor) -> torch.Tensor:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & WORD
    return x ^ (x >> 15)


def hashes(seed: int, name: str, index: torch.Tensor) -> torch.Tensor:
    key = int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:4], "little")
    return mix((mix(index) + key) & WORD)


def spread(name: str, weight: torch.Tensor, hybrid: bool) -> tuple[float, float]:
    """Values are `(offset + u) * scale`, with `u` uniform in [-1, 1)."""
    width = weight.shape[-1]
    if name in TABLES:
        return 0.0, EMBEDDING_DEVIATION * math.sqrt(3)
    if name.endswith(ROUTERS):
        return 0.0, ROUTER_DEVIATION / math.sqrt(width) * math.sqrt(3)
    if name.endswith("_proj.bias"):
        return 0.0, BIAS_DEVIATION * math.sqrt(3)
    if weight.dim() > 1:
        return 0.0, (2.0 if "conv1d" in name else 1 / math.sqrt(width)) * math.sqrt(3)
    if name.endswith("A_log"):
        return -0.75, 3.0
    mean = 0.25 if "linear_attn" in name else 4.0 if hybrid and "q_norm" in name else 1.0
    if name == "model.norm.weight":
        mean = LOGIT_DEVIATION / (EMBEDDING_DEVIATION * math.sqrt(width))
    from_one = hybrid and "linear_attn" not in name
    return (2 - 2 / mean if from_one else 2.0), mean / 2


def expert_tensors(name: str, weight: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields a weight under the name that seeds it. Each expert has tensors of its own."""
    name = name.replace("block_sparse_moe.", "mlp.").replace("mlp.router.", "mlp.gate.")
    prefix, _, stacked = name.rpartition(".")
    parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(stacked)
    if parts is None:
        yield name, weight
        return
    for expert, own in enumerate(weight):
        for part, rows in zip(parts, own.chunk(len(parts)), strict=True):
            yield f"{prefix}.{expert}.{part}.weight", rows


def is_quantised(config: Any) -> bool:
    return getattr(config, "proofmark_quantization", None) == "q4_k_m"


def fill(config: Any, whole_name: str, whole: torch.Tensor) -> None:
    """Gives one of a seeded model's weights its values."""
    seed = config.proofmark_seed
    for name, weight in expert_tensors(whole_name, whole):
        if is_quantised(config) and weight.dim() == 2 and not name.endswith(ROUTERS):
            fill_q4_k_m(seed, name, weight, config.num_hidden_layers)
        else:
            fill_seeded(seed, name, weight, config.model_type.startswith("qwen3_5"))


def fill_seeded(seed: int, name: str, weight: torch.Tensor, hybrid: bool = False) -> None:
    """The same function as `Seeded` in the protocol crate."""
    offset, scale = spread(name, weight, hybrid)
    factor = torch.tensor(scale, dtype=torch.float32, device=weight.device)
    for number, piece in enumerate(weight.view(-1).split(PIECE)):
        index = torch.arange(len(piece), device=weight.device) + number * PIECE
        uniform = (hashes(seed, name, index) >> 8).float() / (1 << 23) - 1
        piece.copy_(((offset + uniform) * factor).bfloat16())


def has_six_bits(name: str, layers: int) -> bool:
    """Where llama-quantize's Q4_K_M uses Q6_K, in a model with tied embeddings."""
    if not name.endswith(("v_proj.weight", "down_proj.weight")):
        return name in TABLES
    layer = int(name.split(".")[2])
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def q4_k_m(seed: int, name: str, weight: torch.Tensor, layers: int) -> Iterator[Coded]:
    """Yields the pieces of `Quant::seeded` in the protocol crate. `weight` gives only the shape."""
    device, groups = weight.device, weight.numel() // 32
    scale = torch.tensor(spread(name, weight, False)[1], dtype=torch.float32, device=device)
    column = torch.arange(32, device=device)
    for first in range(0, groups, PIECE // 32):
        group = torch.arange(first, min(first + PIECE // 32, groups), device=device)[:, None]
        words = hashes(seed, name, group * 16 + column[:8])
        codes = (words.repeat_interleave(4, 1) >> column % 4 * 8).view(-1, 2, 16)
        own = hashes(seed, name, group * 16 + 8)
        unit = scale * (78 + (hashes(seed, name, group // 8 * 128 + 9) & 15)).float()
        if has_six_bits(name, layers):
            own = own >> column[:2] * 8
            steps = (unit * 2.0**-18).half().float() * (64 + (own & 63)) * (1 - (own >> 5 & 2))
            yield (codes & 63).byte(), steps[..., None], 32 * steps[..., None]
        else:
            unit, factor = unit * 2.0**-15, 32 + (own & 31)
            least = (unit * 7.5).half().float() * (factor ^ (own >> 8 & 3))
            yield (codes & 15).byte(), (unit.half().float() * factor)[..., None], least[..., None]


def decoded(coded: Coded) -> torch.Tensor:
    codes, steps, least = coded
    return (steps * codes).sub_(least)


def fill_q4_k_m(seed: int, name: str, weight: torch.Tensor, layers: int) -> None:
    pieces = weight.view(-1, 2, 16).split(PIECE // 32)
    for piece, coded in zip(pieces, q4_k_m(seed, name, weight, layers), strict=True):
        piece.copy_(decoded(coded))


def compact(config: Any, name: str, shape: torch.Size, device: str) -> Widen:
    """Makes a layer's seeded experts in their smallest exact form."""
    weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if not is_quantised(config):
        fill(config, name, weight)
        return lambda chosen: weight[chosen]
    parts = expert_tensors(name, weight)
    seed, layers = config.proofmark_seed, config.num_hidden_layers
    pieces = [piece for own, rows in parts for piece in q4_k_m(seed, own, rows, layers)]
    codes, steps, least = (
        torch.cat(part).unflatten(0, (shape[0], -1)) for part in zip(*pieces, strict=True)
    )
    return lambda chosen: decoded((codes[chosen], steps[chosen], least[chosen])).view(
        -1, *shape[1:]
    )
