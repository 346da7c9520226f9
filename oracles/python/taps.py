"""Reads an engine's taps: from a taps file, or from the rows that the verifier recorded."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

PARTS = ("mixer", "mlp")
CONTENTS = "it needs `input_ids`, `embed`, and `layers.N.mixer` and `layers.N.mlp` for each layer"


class BadInput(Exception):
    """The user's files are wrong. The message says what to do."""


@dataclass
class Sequence:
    ids: torch.Tensor
    # The residual stream, as [rows, hidden], at each place from the embedding on.
    stream: list[torch.Tensor]
    # The engine's logits for the last rows of the stream, if it gave any.
    logits: torch.Tensor | None = None


def names(layers: int) -> list[str]:
    return ["embed", *(f"layers.{layer}.{part}" for layer in range(layers) for part in PARTS)]


def recorded(entry: dict[str, Any], config: Any) -> Sequence:
    """Maps files of little-endian F32 rows, which may be larger than memory."""

    def rows(path: str, count: int, *shape: int) -> torch.Tensor:
        size = Path(path).stat().st_size // 4
        if size != torch.Size([count, *shape]).numel():
            raise BadInput(f"the engine's rows have {size // count} values, not {list(shape)}")
        return torch.from_file(path, size=size, dtype=torch.float32).view(count, *shape)

    ids = torch.tensor(entry["ids"])
    stream = rows(entry["taps"], len(ids), 2 * config.num_hidden_layers + 1, config.hidden_size)
    outputs = entry["outputs"]
    logits = rows(entry["logits"], outputs, config.vocab_size) if outputs else None
    return Sequence(checked_ids(ids, config), list(stream.unbind(1)), logits)


def from_file(path: str, config: Any) -> Sequence:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}
    except Exception as why:
        raise BadInput(f"cannot read {path} as safetensors: {why}") from why
    try:
        return checked(tensors, config)
    except BadInput as why:
        raise BadInput(f"{path}: {why}") from why


def checked(tensors: dict[str, torch.Tensor], config: Any) -> Sequence:
    layers = config.num_hidden_layers
    wanted = names(layers)
    for name in ["input_ids", *wanted]:
        if name not in tensors:
            raise BadInput(f"there is no `{name}`: {CONTENTS}, and the model has {layers}")
    for name in tensors:
        if re.fullmatch(r"layers\.\d+\.(mixer|mlp)", name) and name not in wanted:
            raise BadInput(f"it has `{name}`, and the model has {layers} layers: check --model")
    ids = checked_ids(unbatched("input_ids", tensors["input_ids"], 1), config)
    stream = [unbatched(name, tensors[name], 2) for name in wanted]
    shape = [len(ids), config.hidden_size]
    for name, tensor in zip(wanted, stream, strict=True):
        if list(tensor.shape) != shape:
            raise BadInput(
                f"`{name}` has the shape {list(tensor.shape)}, and must have {shape}: "
                "a row for each of `input_ids`, as wide as the model's hidden size"
            )
        if not tensor.is_floating_point():
            raise BadInput(f"`{name}` holds {tensor.dtype}: save it as a float type")
    return Sequence(ids, stream)


def unbatched(name: str, tensor: torch.Tensor, dimensions: int) -> torch.Tensor:
    """Drops a leading batch dimension of one."""
    if tensor.dim() == dimensions + 1 and len(tensor) == 1:
        return tensor[0]
    if tensor.dim() != dimensions:
        wanted = "[T]" if dimensions == 1 else "[T, hidden]"
        raise BadInput(
            f"`{name}` has the shape {list(tensor.shape)}: save one sequence, as {wanted}"
        )
    return tensor


def checked_ids(ids: torch.Tensor, config: Any) -> torch.Tensor:
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise BadInput(f"`input_ids` holds {ids.dtype}: save it as an integer type")
    if len(ids) == 0:
        raise BadInput("`input_ids` is empty: tap at least one token")
    ids = ids.long()
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if len(outside):
        raise BadInput(
            f"the token id {outside[0]} is outside the model's vocabulary of {config.vocab_size}"
        )
    return ids
