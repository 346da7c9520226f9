"""Runs a seeded mixture of experts that is too large to hold, by widening a layer at a time.

The experts are nearly all of such a model. They stay in a compact form that loses nothing, and each
layer's take their full type only while that layer runs.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

NAMES = ("gate_up_proj", "down_proj")
# Gives the weights in full.
Widen = Callable[[], torch.Tensor]


def expert_modules(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def is_too_large(model: Any, dtype: torch.dtype, device: str) -> bool:
    """A fifth of a GPU is left for the activations."""
    if device == "cpu" or not expert_modules(model):
        return False
    needed = dtype.itemsize * sum(weight.numel() for weight in model.parameters())
    return bool(needed > 0.8 * torch.cuda.get_device_properties(device).total_memory)


@contextlib.contextmanager
def without_experts() -> Iterator[None]:
    """In a model that is built meanwhile, the experts' weights take no memory."""

    def hollow(_module: Any, name: str, weight: Any) -> Any:
        return torch.nn.Parameter(weight.to("meta")) if name in NAMES else None

    with torch.nn.modules.module.register_module_parameter_registration_hook(hollow):
        yield


def take_out(module: Any, name: str) -> torch.Tensor:
    weight: torch.Tensor = getattr(module, name).data
    delattr(module, name)
    return weight


def widen_in_turn(module: Any, weights: dict[str, Widen], dtype: torch.dtype) -> None:
    def widen(*_: Any) -> None:
        for name, whole in weights.items():
            setattr(module, name, whole().to(dtype))

    def release(*_: Any) -> None:
        for name in weights:
            delattr(module, name)

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(release)
