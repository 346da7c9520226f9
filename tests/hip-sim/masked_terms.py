"""Prefills the same prompts at other places in the batch, and in other passes."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

SHAPE = json.loads(Path("specs/fixtures/models/qwen3-4b-shape/config.json").read_text())
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8, "vocab_size": 256}
DICE = random.Random(0)
PROMPTS = [[DICE.randrange(256) for _ in range(4)] for _ in range(96)]


def answers(folder, ahead, chunk):
    """The log-probability of each prompt's next token, behind a prompt of `ahead` tokens."""
    requests = [{"prompt_ids": ids, "max_tokens": 1} for ids in [[1] * ahead, *PROMPTS]]
    (folder / "requests").write_text("".join(json.dumps(it) + "\n" for it in requests))
    command = [os.environ["PROOFMARK_ENGINE"], "generate", "--json", f"--model={folder}"]
    command += [f"--backend={os.environ['PROOFMARK_BACKEND']}", f"--prefill-chunk={chunk}"]
    command += [f"--requests={folder / 'requests'}", f"--concurrency={len(requests)}"]
    ran = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    replies = sorted(map(json.loads, ran.stdout.splitlines()), key=lambda it: it["index"])
    if len(replies) != len(requests):
        sys.exit(3 if ran.returncode == 3 else "the engine did not answer")
    return [reply["logprobs"] for reply in replies[1:]]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(SHAPE | SMALL))
        first = answers(folder, 1, 512)
        for how, ahead, chunk in [("behind a longer prompt", 4, 512), ("cut in two", 1, 2)]:
            pairs = zip(first, answers(folder, ahead, chunk), strict=True)
            if changed := sum(a != b for a, b in pairs):
                sys.exit(f"{how}, {changed} prompts changed their bits")
    print("every prompt kept its bits")


if __name__ == "__main__":
    main()
