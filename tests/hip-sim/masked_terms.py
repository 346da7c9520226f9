"""Gives attention the same prompt rows at other places in the batch, and in other passes.

The queries are zero, so a row's result is the mean of its values. That often lies halfway between
two BF16 numbers, where the last bit of the sum decides the rounding.
"""

import json
import os
import subprocess
import sys

LENGTH = 70
POSITIONS = range(LENGTH)
# The other sequence has table 1.
TABLES = [[0, 1, 2], [3]]


def rows(positions, table=0):
    return [{"token": 0, "position": at, "length": at + 1, "table": table} for at in positions]


def attend(engine, group, batch):
    """The results of sequence 0, by position."""
    inputs = {"queries": 0, "keys": 1, "values": 1}
    operation = {name: {"key": 1, "offset": 0, "scale": scale} for name, scale in inputs.items()}
    operation["heads"] = {"query": group, "kv": 1, "size": 128}
    call = {"phase": "prefill", "rows": batch, "tables": TABLES, "operation": {"attend": operation}}
    print(json.dumps({"op": call}), file=engine.stdin, flush=True)
    reply = json.loads(engine.stdout.readline() or "{}")
    if "op" not in reply:
        sys.exit(f"the engine did not answer: {reply}")
    results = reply["op"]["operand"]["rows"]
    return {row["position"]: results[str(at)] for at, row in enumerate(batch) if row["table"] == 0}


def compare(engine, group):
    batches = {f"behind {count} rows": rows(range(count), 1) + rows(POSITIONS) for count in [1, 4]}
    for cut in [1, 2, 3, 4, 8, 16, 32, 40, 63, 64]:
        batches[f"in a pass that ends at {cut}"] = rows(POSITIONS[:cut])
        batches[f"in a pass that starts at {cut}"] = rows(POSITIONS[cut:])
    whole = attend(engine, group, rows(POSITIONS))
    for how, batch in batches.items():
        found = attend(engine, group, batch)
        if changed := [position for position in found if found[position] != whole[position]]:
            sys.exit(f"{how}, with {group} heads, rows changed their bits: {changed}")


def main():
    command = [os.environ["PROOFMARK_ENGINE"], "protocol", "--slots=1", "--prefill-chunk=1"]
    command += [f"--backend={os.environ['PROOFMARK_BACKEND']}"]
    command += ["--model=specs/fixtures/models/qwen3-micro"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as engine:
        if "hello" not in json.loads(engine.stdout.readline() or "{}"):
            sys.exit(3 if engine.wait() == 3 else "the engine did not start")
        # With one head, a span of rows covers two cache blocks.
        for group in [4, 1]:
            compare(engine, group)
    print("every row kept its bits")


if __name__ == "__main__":
    main()
