"""Tells a router's near-tie from a wrong expert, by the oracle alone.

A router's logits carry rounding noise. Where two of them lie within that noise of each other,
either expert is a right choice. Any other is a fault.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

# Two logits tie if they lie within this many deviations of the noise on their difference.
TIE_DEVIATIONS = 4.0
# So many experts on each side of the last choice may change places.
NEIGHBOURS = 3


def router_of(mlp: Any) -> Any:
    """Returns None for a dense MLP."""
    return getattr(mlp, "router", getattr(mlp, "gate", None))


def logits(mlp: Any, normed: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(normed, router_of(mlp).weight).float()


@contextlib.contextmanager
def choosing(mlp: Any, choices: torch.Tensor) -> Iterator[None]:
    """Makes the router choose these experts for each row. Their weights are still its own."""
    router = router_of(mlp)

    def replace(_router: Any, _inputs: Any, outputs: tuple[torch.Tensor, ...]) -> Any:
        is_granite = hasattr(mlp, "router")
        own = outputs[2 if is_granite else 0]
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
