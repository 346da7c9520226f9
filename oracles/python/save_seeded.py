"""Writes a seeded model's weights as a BF16 checkpoint, for an engine that cannot make them itself.

Usage: save_seeded.py SEEDED_FOLDER OUT_FOLDER. The bytes are the same on any device.
"""

import json
import sys
from pathlib import Path

import torch
from capture import load
from safetensors.torch import save_file


def save(source: Path, out: Path) -> None:
    model = load(source, torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
    config = json.loads((source / "config.json").read_text())
    del config["proofmark_seed"]
    config["architectures"] = [type(model).__name__]
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(config, indent=2))
    save_file(dict(model.named_parameters()), out / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    save(*map(Path, sys.argv[1:]))
