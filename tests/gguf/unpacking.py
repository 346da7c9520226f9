"""Checks a back end's unpacking of every quantised type against the `gguf` package, bit for bit.

Each type gets a model whose embedding is blocks of random bytes, which reach every code and scale.
The engine's first tap is then the unpacked row. Its other weights are zeros.
"""

import base64
import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from vocabularies import write_zero_model

TYPES = (
    "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS MXFP4".split()
)
ROWS, WIDTH = 48, 512
BACKEND = os.environ["PROOFMARK_BACKEND"]


def random_blocks(kind):
    """Leaves out the blocks whose scales no trained model has."""
    size, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = ROWS * WIDTH // size
    blocks = np.random.default_rng(0).integers(0, 256, (40 * count, size_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = np.abs(gguf.dequantize(blocks, kind))
    is_usual = ((values == 0) | (values > 1e-12) & (values < 1e4)).all(axis=1)
    return blocks[is_usual][:count].reshape(ROWS, -1)


def replies(model, precision, tokens, kind):
    command = [os.environ["PROOFMARK_ENGINE"], "protocol", f"--backend={BACKEND}"]
    command += [f"--model={model}", f"--precision={precision}", "--slots=1", "--prefill-chunk=4"]
    job = {"taps": {"concurrency": 1, "requests": [{"prompt_ids": tokens, "max_tokens": 1}]}}
    printed = subprocess.run(
        command, input=json.dumps(job), text=True, stdout=-1, check=True
    ).stdout
    found = [reply[kind] for reply in map(json.loads, printed.splitlines()) if kind in reply]
    return np.stack([np.frombuffer(base64.b64decode(it["values"]), "<f4")[:WIDTH] for it in found])


def check_vector(folder, kind, blocks):
    """Gains are unpacked at load. Between ones and an identity, the last are the logits."""
    writer = gguf.GGUFWriter(Path(folder) / f"{kind.name}-gains.gguf", "llama")
    writer.add_tensor("token_embd.weight", np.ones((WIDTH, WIDTH), np.float32))
    writer.add_tensor("output.weight", np.eye(WIDTH, dtype=np.float32))
    writer.add_tensor("output_norm.weight", blocks, raw_dtype=kind)
    write_zero_model(writer, WIDTH, WIDTH)
    wanted = nearest_bf16(gguf.dequantize(blocks, kind))
    is_same = np.allclose(replies(writer.path, "bf16", [0], "logits")[0], wanted, rtol=1e-4, atol=0)
    assert is_same, f"{kind.name} unpacks differently as a vector"


def nearest_bf16(values):
    kind = gguf.GGMLQuantizationType.BF16
    return gguf.dequantize(gguf.quantize(values, kind), kind)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name in TYPES:
            kind = gguf.GGMLQuantizationType[name]
            blocks = random_blocks(kind)
            writer = gguf.GGUFWriter(Path(folder) / f"{name}.gguf", "llama")
            writer.add_tensor("token_embd.weight", blocks, raw_dtype=kind)
            write_zero_model(writer, WIDTH, ROWS)
            exact = gguf.dequantize(blocks, kind)
            wanted = {"bf16": nearest_bf16(exact)} | ({"f32": exact} if BACKEND == "cpu" else {})
            for precision, values in wanted.items():
                # The sign of a zero is left open.
                wrong = np.argwhere(
                    replies(writer.path, precision, [*range(ROWS)], "tap") != values
                )
                assert not len(wrong), f"{name} unpacks differently in {precision}, at {wrong[0]}"
            check_vector(folder, kind, blocks[0])
    print(f"{len(TYPES)} types unpack alike")


if __name__ == "__main__":
    main()
