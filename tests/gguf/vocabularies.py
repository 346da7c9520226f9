"""Checks the engine's reading of GGUF tokenizers against llama.cpp's own test vectors.

Each of its vocabulary files gets one layer of zeros, so that the engine will run it.
"""

import hashlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

MODELS = Path("target/engines/source/models")
# Writing the models takes a minute, so they stay until this file or llama.cpp changes.
KEPT = MODELS / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
WIDTH = 16
SIZES = {"block_count": 1, "context_length": 1024, "attention.head_count": 1}
NARROWING = ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]


def write_zero_model(writer: gguf.GGUFWriter, width: int, tokens: int) -> None:
    """Adds whatever a Llama of one layer still lacks, and writes the file."""
    inner = min(width, 32)
    sizes = {"embedding_length": width, "feed_forward_length": inner, "attention.key_length": inner}
    for key, size in (SIZES | sizes).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes: dict[str, tuple[int, ...]] = {f"blk.0.{name}": (inner, width) for name in NARROWING}
    shapes |= {f"blk.0.{name}": (width, inner) for name in ("attn_output", "ffn_down")}
    shapes |= {name: (width,) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    shapes["output" if writer.tensors[0] else "token_embd"] = (tokens, width)
    for name, shape in shapes.items():
        if f"{name}.weight" not in writer.tensors[0]:
            writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(vocabulary: Path, path: Path) -> None:
    fields, writer = gguf.GGUFReader(vocabulary).fields, gguf.GGUFWriter(path, "llama")
    for key, field in fields.items():
        if key.startswith("tokenizer.ggml."):
            writer.add_key_value(key, field.contents(), *field.types)
    write_zero_model(writer, WIDTH, len(fields["tokenizer.ggml.tokens"].data))


def check(name: str, first: list[int], folder: Path) -> int:
    vocabulary, model = MODELS / f"ggml-vocab-{name}.gguf", KEPT / f"{name}.gguf"
    if not model.exists():
        KEPT.mkdir(exist_ok=True)
        write_model(vocabulary, model.with_suffix(".part"))
        model.with_suffix(".part").rename(model)
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    cases = [(t, [*map(int, ids.split())]) for t, ids in zip(texts, lines, strict=False) if t]
    requests = [json.dumps({"prompt": text, "forced_ids": ids}) for text, ids in cases]
    (folder / "requests").write_text("\n".join(requests))
    command = [os.environ["PROOFMARK_ENGINE"], "generate", "--json", "--model", str(model)]
    printed = subprocess.check_output([*command, "--requests", str(folder / "requests")])
    for (text, ids), line in zip(cases, printed.splitlines(), strict=True):
        found = json.loads(line)
        same = (found["prompt_ids"], found["text"]) == (first + ids, text)
        assert same, f"{name} tokenizes differently: {text!r} gives {found}, not {ids}"
    return len(cases)


def main() -> None:
    firsts = {"llama-spm": [1], "llama-bpe": [128000], "gpt-2": [], "qwen2": [], "qwen35": []}
    firsts["refact"] = []
    with tempfile.TemporaryDirectory() as folder:
        counts = [check(name, first, Path(folder)) for name, first in firsts.items()]
    assert min(counts) > 40
    print(f"{sum(counts)} texts tokenize alike")


if __name__ == "__main__":
    main()
