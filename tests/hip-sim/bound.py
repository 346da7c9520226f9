"""Prints an upper bound on a step's rate, for a model on an AMD card. Nothing is measured.

The interpreter counts what each kernel of one pass does. A kernel then takes at least its vector
and WMMA cycles, spread evenly over all SIMDs, and at least its bytes at the memory's peak rate.
Waits, launches and caches cost nothing here, so a real card is slower.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
RUNTIME = FOLDER.parent.parent / "target/hip-interpreter"
ENGINE = os.environ.get("PROOFMARK_ENGINE", RUNTIME.parent / "release/proofmark-engine")


@dataclass
class Card:
    device: int
    simds: int
    hertz: float
    bytes_per_s: float
    wmma_cycles: int


# The device is the interpreter's ordinal for the card's architecture.
CARDS = {
    "strix-halo": Card(device=0, simds=80, hertz=2.9e9, bytes_per_s=256e9, wmma_cycles=32),
    "rx-9060-xt": Card(device=1, simds=64, hertz=3.13e9, bytes_per_s=320e9, wmma_cycles=16),
    "rx-7900-xtx": Card(device=2, simds=192, hertz=2.5e9, bytes_per_s=960e9, wmma_cycles=32),
}


@dataclass
class Kernel:
    name: str
    launches: int
    counts: dict
    card: Card

    @property
    def cycles(self) -> int:
        return self.counts["vector"] + self.card.wmma_cycles * self.counts["wmma"]

    @property
    def arithmetic_s(self) -> float:
        return self.cycles / self.card.simds / self.card.hertz

    @property
    def least_s(self) -> float:
        return max(self.arithmetic_s, self.counts["bytes"] / self.card.bytes_per_s)

    @property
    def wmma_share(self) -> float:
        return 1 - self.counts["vector"] / self.cycles

    @property
    def ceiling_gb_s(self) -> float:
        """The rate at which its arithmetic could take in its largest input: a product's weights."""
        return self.counts["largest_bytes"] / self.arithmetic_s / 1e9


def build() -> None:
    if subprocess.run([FOLDER / "build.sh", "interpreter"], check=False).returncode != 0:
        sys.exit(3)


def last_pass(model: Path, card: Card, rows: int, context: int, flags: list[str]) -> list[dict]:
    """Decodes `rows` requests behind `context` tokens each, or with no context prefills `rows`."""
    requests = rows if context else 1
    # Every request must still be decoding when the last has been prefilled.
    tokens = [4 + 2 * ((requests - index) * context // 512) for index in range(requests)]
    lines = [
        {"prompt_ids": [1] * (context or rows), "max_tokens": count if context else 1}
        for count in tokens
    ]
    with tempfile.TemporaryDirectory() as folder:
        path, log = Path(folder, "requests.jsonl"), Path(folder, "counts.jsonl")
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        kv_tokens = requests * ((context or rows) + tokens[0] + 32)
        command = [ENGINE, "generate", "--backend=hip", f"--device={card.device}", "--graph=off"]
        command += [f"--model={model}", f"--requests={path}", f"--concurrency={requests}"]
        command += [f"--kv-tokens={kv_tokens}", "--ignore-eos", "--json", *flags]
        command += [] if context else [f"--prefill-chunk={rows}"]
        runtime = {"ROCM_PATH": RUNTIME, "PROOFMARK_HIPRTC": RUNTIME / "compiler"}
        environment = os.environ | runtime | {"PROOFMARK_SIM_COUNTS": log}
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if ran.returncode != 0 or not log.exists():
            print(f"the engine counted nothing: {ran.stderr}", file=sys.stderr)
            sys.exit(3 if ran.returncode == 3 else 2)
        passes: list[list[dict]] = [[]]
        for launch in map(json.loads, log.read_text().splitlines()):
            passes += [[]] if launch["kernel"] == "embed" else []
            passes[-1].append(launch)
    attention = "attend_decode" if context else "attend_prefill"
    whole = (it for it in passes[1:] if it[0]["blocks"] == rows)
    return next(it for it in whole if any(launch["kernel"] == attention for launch in it))


def kernels(model: Path, card: Card, rows: int, context: int, flags: list[str]) -> list[Kernel]:
    """In the order of their first launches. A product is named after its outputs."""
    launches = Counter(map(json.dumps, last_pass(model, card, rows, context, flags)))
    names: Counter[str] = Counter()
    found = []
    for line, count in launches.items():
        counts = json.loads(line)
        is_product = counts["kernel"].startswith("linear")
        name = f"product {counts['words'][1]}" if is_product else counts["kernel"]
        names[name] += 1
        name += f" #{names[name]}" if names[name] > 1 else ""
        found.append(Kernel(name, count, counts, card))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the engine.")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--card", choices=CARDS, default="strix-halo")
    parser.add_argument("--rows", type=int, default=1, help="requests, or rows of a prompt")
    parser.add_argument("--context", type=int, default=128, help="0 counts a prefill pass")
    arguments, flags = parser.parse_known_args()
    build()
    card = CARDS[arguments.card]
    found = kernels(arguments.model, card, arguments.rows, arguments.context, flags)
    print(
        "launches  least us       MB  cycles (M)  in WMMA  ceiling GB/s  trips  registers  kernel"
    )
    for it in found:
        print(
            f"{it.launches:8}  {it.least_s * 1e6:8.1f}  {it.counts['bytes'] / 1e6:7.2f}"
            f"  {it.cycles / 1e6:10.2f}  {it.wmma_share:7.0%}  {it.ceiling_gb_s:12.0f}"
            f"  {it.counts['trips']:5}  {it.counts['registers']:9}  {it.name}"
        )
    rate = arguments.rows / sum(it.launches * it.least_s for it in found)
    print(f"MODELLED, not measured: at most {rate:.0f} tok/s on {arguments.card}")


if __name__ == "__main__":
    main()
