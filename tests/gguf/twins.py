"""Saves a random model in every layout. Each must score a text as transformers does.

transformers cannot read a GGUF file in parts, or most of those with experts, so it reads the
safetensors.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "oracles/python"))


MODELS = ["granite-moe-micro", "qwen35-moe-micro", "qwen2-micro"]
TOKENS = [(7 * index * index + 3) % 251 for index in range(40)]
PROMPT = 24
# The precise rule's bound.
MOST_ERROR = 0.001
# Saving takes a minute, so the files stay until one of these changes.
SOURCES = [Path(__file__), *sorted((ROOT / "oracles/python").glob("*.py"))]
SOURCES += [ROOT / "specs/fixtures/models" / name / "config.json" for name in MODELS]


def save_twins(name, folder):
    import save
    import torch
    from capture import load

    torch.set_grad_enabled(False)
    config = json.loads((ROOT / "specs/fixtures/models" / name / "config.json").read_text())
    del config["proofmark_seed"]
    if config["model_type"] == "granitemoe":
        # The converter ignores any other size.
        config["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    recipe = dict.fromkeys(
        ["mixes_types", "stores_tied_head", "sharded", "keeps_spelling", "repadded"]
    )
    recipe |= {"config": config | {"vocab_size": save.TOKENS}, "dtype": "f32", "seed": 1}
    save.save_safetensors(folder / "published", recipe)
    save.save_safetensors(folder / "fused", recipe | {"fused": True})
    save.convert(
        folder / "published", folder / "whole.gguf", recipe, ROOT / "target/engines/source"
    )
    split = [ROOT / "target/engines/bin/llama-gguf-split", "--split-max-tensors", "9"]
    subprocess.run(
        [*split, folder / "whole.gguf", folder / "part"], check=True, capture_output=True
    )
    logits = load(folder / "published", torch.float32, "cpu")(torch.tensor([TOKENS])).logits
    scores = (
        logits[0, PROMPT - 1 : -1].log_softmax(-1).gather(1, torch.tensor(TOKENS)[PROMPT:, None])
    )
    (folder / "scores.json").write_text(json.dumps(scores[:, 0].tolist()))


def scores(model, requests):
    command = [os.environ["PROOFMARK_ENGINE"], "generate", "--json", "--precision=f32"]
    printed = subprocess.check_output([*command, f"--model={model}", f"--requests={requests}"])
    return json.loads(printed)["logprobs"]


def main():
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES))
    kept = ROOT / "target/engines/twins" / digest.hexdigest()
    with tempfile.NamedTemporaryFile("w") as requests:
        json.dump({"prompt_ids": TOKENS[:PROMPT], "forced_ids": TOKENS[PROMPT:]}, requests)
        requests.flush()
        for name in MODELS:
            folder = kept / name
            if not (folder / "scores.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                save_twins(name, folder)
            wanted = json.loads((folder / "scores.json").read_text())
            first, *_, last = sorted(folder.glob("part-*.gguf"))
            for model in [
                folder / "published",
                folder / "fused",
                folder / "whole.gguf",
                first,
                last,
            ]:
                pairs = zip(scores(model, requests.name), wanted, strict=True)
                error = max(abs(found - right) for found, right in pairs)
                assert error <= MOST_ERROR, f"{name}/{model.name} scores differently, by {error}"
    print("every layout scores alike")


if __name__ == "__main__":
    main()
