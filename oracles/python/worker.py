"""Runs the oracle's jobs, one for each line of standard input, and answers with each exit code.

Importing torch takes longer than a small job, so it happens once. Each job runs in a fork, so
nothing that it patches or allocates outlives it.
"""

import json
import os
import sys
import traceback
from typing import Any

import capture
import generation
import save
import torch
import transformers

JOBS = {
    "locate": capture.locate,
    "capture": capture.run,
    "generation": generation.run,
    "save": save.run,
}


def work(job: dict[str, Any]) -> None:
    if job["log"] is not None:
        os.dup2(os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stderr.fileno())
    # Standard output is for the exit codes alone.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if job["threads"] is not None:
        torch.set_num_threads(job["threads"])
    torch.set_grad_enabled(False)
    JOBS[job["kind"]](job["job"])


def main() -> None:
    # transformers imports a model's code when it is first named.
    for name in ("LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3_5ForCausalLM", "AutoTokenizer"):
        getattr(transformers, name, None)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                work(json.loads(line))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
