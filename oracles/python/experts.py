"""Tells a router's near-tie from a wrong expert, by the oracle alone.

A router's logits carry rounding noise. Where two of them lie within that noise of each other,
either expert is a right choice. Any other is a fault.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Two logits tie if they lie within this many deviations of the noise on their difference.
TIE_DEVIATIONS = 4.0
# So many experts on each side of the last choice may change places.
NEIGHBOURS = 3
# A band's run breaks the ties this near. They hold 98% of those that noise would break.
BROKEN_DEVIATIONS = 2.0
# Of a normal distribution, the deviation over the median magnitude.
DEVIATION_OVER_MEDIAN = 1.4826
# The noise is measured on at most so many rows of each pass.
MEASURED_ROWS = 256


def router_of(mlp: Any) -> Any:
    """Returns None for a dense MLP."""
    return getattr(mlp, "router", getattr(mlp, "gate", None))


def mlp_of(layer: Any) -> Any:
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


def mixtures(model: Any) -> list[Any]:
    mlps = (mlp_of(layer) for layer in getattr(model.base_model, "layers", []) if is_known(layer))
    return [mlp for mlp in mlps if router_of(mlp) is not None]


def is_known(layer: Any) -> bool:
    return type(layer).__name__.startswith(("GraniteMoeDecoder", "Qwen3Moe", "Qwen3_5Moe"))


def logits(mlp: Any, normed: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(normed, router_of(mlp).weight).float()


@contextlib.contextmanager
def choosing(mlp: Any, choose: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Lets `choose` pick the experts from the logits. Their weights are still the router's."""
    router = router_of(mlp)

    def replace(_router: Any, _inputs: Any, outputs: tuple[torch.Tensor, ...]) -> Any:
        is_granite = hasattr(mlp, "router")
        own = outputs[2 if is_granite else 0]
        choices = choose(own.float())
        weights = own.float().softmax(-1).gather(-1, choices)
        if getattr(router, "norm_topk_prob", True):
            weights = own.float().gather(-1, choices).softmax(-1)
        weights = weights.to(outputs[1].dtype)
        return (choices, weights, own) if is_granite else (own, weights, choices)

    with router.register_forward_hook(replace):
        yield


def near_ties(
    exact: torch.Tensor, noise: torch.Tensor, chosen: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields each other right choice: the rows for which it is one, and their experts.

    `exact` has the FP32 logits, and `noise` the deviation of one logit in each row.
    """
    ranked, order = exact.sort(dim=-1, descending=True)
    sure = max(chosen - NEIGHBOURS, 0)
    doubtful = range(sure, min(chosen + NEIGHBOURS, exact.shape[-1]))
    # The first combination is the FP32 router's own.
    for taken in itertools.islice(itertools.combinations(doubtful, chosen - sure), 1, None):
        best_left = min(set(doubtful) - set(taken))
        gap = ranked[:, best_left] - ranked[:, taken[-1]]
        rows = (gap <= TIE_DEVIATIONS * 2**0.5 * noise).nonzero()[:, 0]
        if len(rows):
            yield rows, order[rows][:, [*range(sure), *taken]]


def router_logits(model: Any, run: Callable[[], Any]) -> list[torch.Tensor]:
    """Returns each router's logits over a run."""
    seen: dict[Any, list[torch.Tensor]] = {mlp: [] for mlp in mixtures(model)}

    def note(mlp: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        seen[mlp].append(logits(mlp, inputs[0].flatten(0, -2)[-MEASURED_ROWS:]))

    with contextlib.ExitStack() as stack:
        for mlp in seen:
            stack.enter_context(mlp.register_forward_pre_hook(note))
        run()
    return [torch.cat(passes) for passes in seen.values()]


@contextlib.contextmanager
def breaking_ties(model: Any, errors: list[torch.Tensor]) -> Iterator[None]:
    """Makes each router take the runner-up wherever that nearly ties with its last choice.

    `errors` are those of each router's logits. Their median ignores the rows that a tie has moved.
    """

    def choose(chosen: int, margin: float, own: torch.Tensor) -> torch.Tensor:
        ranked, order = own.topk(min(chosen + 1, own.shape[-1]))
        is_tied = ranked[:, chosen - 1] - ranked[:, -1] <= margin
        order[is_tied, chosen - 1] = order[is_tied, -1]
        return order[:, :chosen]

    with contextlib.ExitStack() as stack:
        for mlp, error in zip(mixtures(model), errors, strict=True):
            noise = DEVIATION_OVER_MEDIAN * error.abs().median().item()
            margin = BROKEN_DEVIATIONS * 2**0.5 * noise
            pick = functools.partial(choose, router_of(mlp).top_k, margin)
            stack.enter_context(choosing(mlp, pick))
        yield
