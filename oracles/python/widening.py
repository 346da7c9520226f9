"""Runs a seeded mixture of experts that is too large to hold, by widening a layer at a time.

The experts are nearly all of such a model. They stay in a compact form that loses nothing, and
those that a layer's router chose take their full type only while that layer runs.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

NAMES = ("gate_up_proj", "down_proj")
# Gives in full the weights of the experts with these numbers.
Widen = Callable[[torch.Tensor], torch.Tensor]
# Makes that of one tensor of experts, from a config, its name, its shape and a device.
Make = Callable[[Any, str, torch.Size, str], Widen]


def expert_modules(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def is_too_large(model: Any, dtype: torch.dtype, device: str) -> bool:
    """Most of a GPU is left free, for activations and for whatever else runs there."""
    if device == "cpu" or not expert_modules(model):
        return False
    needed = dtype.itemsize * sum(weight.numel() for weight in model.parameters())
    return bool(needed > 0.4 * torch.cuda.get_device_properties(device).total_memory)


def is_widened_in_turn(model: Any) -> bool:
    return any(not hasattr(module, NAMES[0]) for module in expert_modules(model).values())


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


def made_on_demand(make: Make) -> Make:
    """Keeps one layer's experts at a time, for a caller that finishes a layer before the next."""
    held: dict[str, Widen] = {}

    def promise(config: Any, name: str, shape: torch.Size, device: str) -> Widen:
        def widen(chosen: torch.Tensor) -> torch.Tensor:
            if name not in held:
                if len(held) == len(NAMES):
                    held.clear()
                held[name] = make(config, name, shape, device)
            return held[name](chosen)

        return widen

    return promise


def widen_in_turn(module: Any, weights: dict[str, Widen], dtype: torch.dtype) -> None:
    """The experts that no row chose are NaN, so a use of one cannot go unseen."""

    def widen(_module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        chosen = inputs[1].unique()
        for name, of_experts in weights.items():
            own = of_experts(chosen).to(dtype)
            whole = own.new_full((module.num_experts, *own.shape[1:]), torch.nan)
            setattr(module, name, whole.index_copy_(0, chosen, own))

    def release(*_: Any) -> None:
        for name in weights:
            delattr(module, name)

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(release)
