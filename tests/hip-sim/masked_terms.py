"""Gives attention the same prompt rows at other places in the batch, and in other passes.

The queries are zero, so a row's result is the mean of its values. Among thousands of those, some
cancel or lie halfway between two BF16 numbers, and there the last bit of the sum shows.
"""

import json
import os
import subprocess
import sys

# Query heads, KV heads, the prompt's length, and where it is cut. The matrix unit adds keys in
# pairs, so a cut matters where it is odd. With one head to a KV head, a span covers two blocks.
CASES = [(64, 16, 8, [3, 7]), (16, 16, 12, [3, 5, 9, 11]), (4, 4, 66, [33, 40, 63])]
# The other sequence has table 1.
TABLES = [[0, 1, 2], [3]]


def rows(positions, table=0):
    return [{"token": 0, "position": at, "length": at + 1, "table": table} for at in positions]


def attend(engine, heads, batch):
    """The results of sequence 0, by position."""
    inputs = {"queries": 0, "keys": 1, "values": 1}
    operation = {name: {"key": 1, "offset": 0, "scale": scale} for name, scale in inputs.items()}
    operation["heads"] = heads
    call = {"phase": "prefill", "rows": batch, "tables": TABLES, "operation": {"attend": operation}}
    print(json.dumps({"op": call}), file=engine.stdin, flush=True)
    reply = json.loads(engine.stdout.readline() or "{}")
    if "op" not in reply:
        sys.exit(f"the engine did not answer: {reply}")
    results = reply["op"]["operand"]["rows"]
    return {row["position"]: results[str(at)] for at, row in enumerate(batch) if row["table"] == 0}


def compare(engine, query, kv, length, cuts):
    heads = {"query": query, "kv": kv, "size": 128}
    prompt = rows(range(length))
    batches = {f"behind {count} rows": rows(range(count), 1) + prompt for count in [1, 4]}
    for cut in cuts:
        batches[f"in a pass that ends at {cut}"] = prompt[:cut]
        batches[f"in a pass that starts at {cut}"] = prompt[cut:]
    whole = attend(engine, heads, prompt)
    for how, batch in batches.items():
        found = attend(engine, heads, batch)
        if changed := [position for position in found if found[position] != whole[position]]:
            sys.exit(f"{how}, with {heads}, rows changed their bits: {changed}")


def main():
    command = [os.environ["PROOFMARK_ENGINE"], "protocol", "--slots=1", "--prefill-chunk=1"]
    command += [f"--backend={os.environ['PROOFMARK_BACKEND']}"]
    command += ["--model=specs/fixtures/models/qwen3-micro"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as engine:
        if "hello" not in json.loads(engine.stdout.readline() or "{}"):
            sys.exit(3 if engine.wait() == 3 else "the engine did not start")
        for case in CASES:
            compare(engine, *case)
    print("every row kept its bits")


if __name__ == "__main__":
    main()
