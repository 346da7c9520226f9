"""The PyTorch baseline: continuous batching over `decoder.py`, behind the verifier's protocol."""

import argparse
import base64
import hashlib
import json
import os
import platform
import struct
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Libraries may print, and standard output belongs to the protocol.
REPLIES = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def emit(kind: str, body: Any) -> None:
    print(json.dumps({kind: body}), file=REPLIES, flush=True)


def refuse(kind: Any, message: str, code: int) -> SystemExit:
    emit("error", {"kind": kind, "message": message})
    return SystemExit(code)


try:
    import torch
    from checkpoint import MODEL_FILES
    from decoder import Decoder
except ImportError as error:
    raise refuse("absent", f"{sys.executable} has no {error.name}: install it", 3) from error

PROMPT_BUCKET = 16


@dataclass
class Sequence:
    index: int
    prompt: list[int]
    max_tokens: int
    probe_ids: list[list[int]]
    submitted: int = 0
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    probes: list[float] = field(default_factory=list)


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Engine:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, Path(options.model)
        self.context = options.kv_tokens // options.slots
        on_gpu = options.backend != "cpu"
        vendor = "hip" if torch.version.hip else "cuda"
        if on_gpu and (vendor != options.backend or options.device >= torch.cuda.device_count()):
            raise refuse("absent", f"torch has no such {options.backend} device: install one", 3)
        if on_gpu:
            torch.cuda.set_device(options.device)
        if options.threads:
            torch.set_num_threads(options.threads)
        self.decoder = Decoder(
            self.folder, "cuda" if on_gpu else "cpu", options.slots, self.context
        )
        self.tokenizer = None
        if (self.folder / "tokenizer.json").exists():
            from tokenizers import Tokenizer

            self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def hello(self) -> dict[str, Any]:
        device = {"site": "cpu", "name": "CPU", "architecture": platform.machine()}
        if self.decoder.graphs:
            gpu = torch.cuda.get_device_properties()
            amd = gpu.gcnArchName.split(":")[0] if torch.version.hip else None
            architecture = amd or f"sm_{gpu.major}{gpu.minor}"
            device = {"site": "physical", "name": gpu.name, "architecture": architecture}
        source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        settings = {
            "backend": self.options.backend,
            "version": torch.__version__,
            "graph": "on" if self.decoder.graphs else "off",
            "slots": self.decoder.slots,
            "kv-tokens": self.decoder.slots * self.context,
            "threads": torch.get_num_threads(),
        }
        files = [path.name for pattern in MODEL_FILES for path in self.folder.glob(pattern)]
        return {
            "protocol": 1,
            "engine": f"pytorch {torch.__version__}",
            "build": hashlib.sha256(source).hexdigest(),
            "capabilities": ["token-stream"],
            "settings": {name: str(value) for name, value in settings.items()},
            "device": device,
            "model": {"folder": str(self.folder), "files": files, "revision": None},
        }

    def accept(self, index: int, request: dict[str, Any]) -> Sequence:
        prompt = request.get("prompt_ids")
        if prompt is None and self.tokenizer:
            prompt = self.tokenizer.encode(request["prompt"]).ids
        if not prompt or len(prompt) + request["max_tokens"] > self.context:
            why = f"request {index} has no prompt ids, or is longer than a slot's {self.context}"
            raise refuse("bad_input", why, 2)
        if request.get("temperature"):
            raise refuse({"lacks": "sampling"}, "the baseline decodes greedily", 3)
        return Sequence(index, prompt, request["max_tokens"], request.get("probe_ids", []))

    def submit(self, rows: list[list[int]], sequences: dict[int, Sequence]) -> Callable[[], None]:
        """Starts the rows. What it returns waits for them, and gives each sequence its token."""
        wait, logits = self.decoder.submit(rows)
        for sequence in sequences.values():
            sequence.submitted += 1

        def collect() -> None:
            tokens = wait()
            for row, sequence in sequences.items():
                if sequence.probe_ids:
                    logprobs = logits[row].float().log_softmax(-1).cpu()
                    sequence.probes += logprobs[sequence.probe_ids[len(sequence.output)]].tolist()
                    sequence.logprobs.append(logprobs[tokens[row]].item())
                sequence.output.append(tokens[row])

        return collect

    def prefill(self, fresh: dict[int, Sequence]) -> None:
        longest = max(len(sequence.prompt) for sequence in fresh.values())
        width = min(-(-longest // PROMPT_BUCKET) * PROMPT_BUCKET, self.context)
        rows = [
            [slot, len(s.prompt) - 1, *s.prompt, *[0] * (width - len(s.prompt))]
            for slot, s in fresh.items()
        ]
        rows += [[self.decoder.slots, 0, *[0] * width]] * (bucket(len(rows)) - len(rows))
        self.submit(rows, dict(enumerate(fresh.values())))()
        for sequence in fresh.values():
            emit("first_token", {"index": sequence.index})

    def decode(self, live: dict[int, Sequence], width: int, stream: bool) -> int:
        """Steps until a sequence ends, with the host a step ahead unless it needs the logits."""
        count = min(s.max_tokens - s.submitted for s in live.values())
        ahead = 0 if any(s.probe_ids for s in live.values()) else 1
        pending: deque[Callable[[], None]] = deque()
        for step in range(count):
            rows = [[slot, 0] for slot in range(width)]
            for slot, s in live.items():
                rows[slot] = [slot, len(s.prompt) + s.submitted - 1]
            pending.append(self.submit(rows, live))
            while len(pending) > (ahead if step + 1 < count else 0):
                pending.popleft()()
                if stream:
                    emit("tokens", {"indices": [sequence.index for sequence in live.values()]})
        return count

    def complete(self, sequence: Sequence) -> None:
        probes = struct.pack(f"<{len(sequence.probes)}f", *sequence.probes)
        completion = {
            "index": sequence.index,
            "prompt_ids": sequence.prompt,
            "output_ids": sequence.output,
            "text": self.tokenizer.decode(sequence.output) if self.tokenizer else "",
            "finish_reason": "length",
            "logprobs": sequence.logprobs,
            "probes": base64.b64encode(probes).decode(),
        }
        emit("completion", completion)

    def run(self, job: dict[str, Any]) -> None:
        width = job["concurrency"]
        if not job.get("ignore_eos") or not 1 <= width <= self.decoder.slots:
            raise refuse("bad_input", "a job must ignore EOS, and fit the slots", 2)
        queue = deque(self.accept(index, request) for index, request in enumerate(job["requests"]))
        live: dict[int, Sequence] = {}
        steps: list[dict[str, int]] = []
        while queue or live:
            vacant = [slot for slot in range(width) if slot not in live][: len(queue)]
            if vacant:
                fresh = {slot: queue.popleft() for slot in vacant}
                self.prefill(fresh)
                live |= fresh
            else:
                count = self.decode(live, width, job.get("stream", False))
                steps += [{"live": len(live), "padded": width}] * count
            for slot in [slot for slot, s in live.items() if len(s.output) == s.max_tokens]:
                self.complete(live.pop(slot))
        counter = "graph_replays" if self.decoder.graphs else "eager_steps"
        emit("done", {"counters": {counter: len(steps)}, "steps": steps})


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("verb", choices=["protocol"])
    parser.add_argument("--backend", required=True)
    parser.add_argument("--model", required=True)
    for name, default in {"device": 0, "slots": 32, "kv-tokens": 8192, "threads": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    torch.set_grad_enabled(False)
    engine = Engine(parser.parse_args())
    emit("hello", engine.hello())
    for line in sys.stdin:
        engine.run(json.loads(line)["run"])


if __name__ == "__main__":
    main()
