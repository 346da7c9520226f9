"""Holds each kernel's counts on a gfx1151 to `budgets.json`. `--write` sets them to today's."""

import json
import sys
import tempfile
from pathlib import Path

import bound

BUDGETS = Path(__file__).with_name("budgets.json")
# Another release of hiprtc schedules a little differently.
SLACK = 1.02
# The first layer of a Q4_K_M model is all in four bits, and the second has six-bit matrices too.
SMALL = {"num_hidden_layers": 2, "vocab_size": 4096}
# The model, the rows, and the context, which is 0 for a prefill pass.
PASSES = [
    ("qwen3-4b-q4km", 1, 260),
    ("qwen3-4b-q4km", 128, 0),
    ("qwen3-4b-q4km", 4, 1),
    ("qwen3-4b-q4km", 32, 1),
    ("qwen3-4b-shape", 1, 1),
    ("qwen3-4b-shape", 128, 0),
]
LEAST_WMMA_SHARE = 0.7
# In GB/s, by rows.
LEAST_CEILINGS = {1: 450, 4: 450, 32: 300}


def count(model, rows, context):
    config = json.loads(Path("specs/fixtures/models", model, "config.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | SMALL))
        card = bound.CARDS["strix-halo"]
        return bound.kernels(Path(folder), card, rows, context, ["--plan=none"])


def require(holds, what):
    if not holds:
        sys.exit(f"over budget: {what}")


def main():
    is_writing = sys.argv[1:] == ["--write"]
    budgets = {} if is_writing else json.loads(BUDGETS.read_text())
    for model, rows, context in PASSES:
        for kernel in count(model, rows, context):
            name = f"{model}, {rows} rows behind {context}: {kernel.name}"
            # In a prefill pass, the head takes only the last row.
            if kernel.name.startswith("product") and kernel.counts["words"][0] == rows:
                share, ceiling = kernel.wmma_share, kernel.ceiling_gb_s
                require(context or share >= LEAST_WMMA_SHARE, f"{name} is {share:.0%} WMMA")
                require(not context or ceiling >= LEAST_CEILINGS[rows], f"{name}: {ceiling} GB/s")
            costs = [kernel.cycles, kernel.counts["bytes"], kernel.counts["trips"]]
            require(is_writing or name in budgets, f"{name} has none")
            limits = zip(
                ["cycles", "bytes", "trips"], costs, budgets.setdefault(name, costs), strict=True
            )
            for unit, cost, most in limits:
                require(cost <= most * SLACK, f"{name} takes {cost} {unit}, and may take {most}")
    if is_writing:
        lines = ",\n".join(f"  {json.dumps(name)}: {it}" for name, it in budgets.items())
        BUDGETS.write_text(f"{{\n{lines}\n}}\n")
    print("every kernel is within its budget")


if __name__ == "__main__":
    main()
