"""Writes `specs/fixtures/models/gguf`, with the converter of llama.cpp and with llama-quantize.

Run it as `target/engines/bin/python tests/gguf/make.py`, after `.ci/engines`. `unpacked.json` gets
the digest of each quantised tensor's F32 values, as the `gguf` package unpacks them.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
SOURCE, OUT = ROOT / "target/engines/source", ROOT / "specs/fixtures/models/gguf"
sys.path[:0] = map(str, [SOURCE, SOURCE / "gguf-py", ROOT / "oracles/python"])

import convert_hf_to_gguf  # noqa: E402
import gguf  # noqa: E402
import torch  # noqa: E402
from capture import load  # noqa: E402
from checkpoint import original_config  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from save import quantise, save_tokenizer  # noqa: E402

COMMON = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 272,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
    "proofmark_seed": 8,
}
# Each has its own config, its pre-tokenizer, and the tensors that are not as Q4_K_M has them.
MODELS: dict[str, tuple[dict[str, Any], str, list[str]]] = {
    # Rows that are no multiple of 256 long fall back to Q5_0 and Q8_0.
    "llama": (
        {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 96, "head_dim": 32}
        | {"num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": False},
        "smollm",
        ["blk.0.attn_output=f16", "blk.1.attn_output=bf16"],
    ),
    # transformers takes the heads of any Qwen3 file to be 128 wide.
    "qwen3": (
        {"model_type": "qwen3", "num_hidden_layers": 1, "head_dim": 128}
        | {"num_attention_heads": 2, "num_key_value_heads": 1},
        "qwen2",
        ["ffn_up=q5_k"],
    ),
    "qwen35": (
        {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 2}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 32, "linear_value_head_dim": 64},
        "qwen35",
        ["attn_qkv=q5_k", "ssm_alpha=q8_0"],
    ),
    "qwen3-moe": (
        {"model_type": "qwen3_moe", "num_hidden_layers": 2, "head_dim": 32}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "norm_topk_prob": True}
        | {"num_experts": 6, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
        "qwen2",
        [f"blk.0.{rule}" for rule in ("attn_q.w=iq3_s", "attn_k.w=iq3_xxs", "attn_v=q3_k")]
        + [f"blk.1.{rule}" for rule in ("attn_q.w=q4_0", "attn_k.w=q4_0", "attn_v=q4_0")]
        + ["blk.0.attn_output=q4_1", "blk.1.attn_output=q5_1"]
        + ["blk.0.ffn_(gate|up)_exps=q2_k", "blk.1.ffn_(gate|up)_exps=iq4_xs"]
        + ["blk.0.ffn_down=mxfp4", "blk.1.ffn_down=iq4_nl"],
    ),
}


def make(name: str, folder: Path) -> Path:
    own, pre_tokenizer, types = MODELS[name]
    (folder / "config.json").write_text(json.dumps(COMMON | own))
    model = load(folder, torch.bfloat16, "cpu")
    del model.config.proofmark_seed
    model.config.full_attention_interval = own.get("full_attention_interval")
    model.save_pretrained(folder)
    save_tokenizer(folder)
    # The converter knows pre-tokenizers by the hashes of published vocabularies.
    TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
    whole, quantised = folder / "whole.gguf", OUT / f"{name}.gguf"
    sys.argv = ["", str(folder), "--outtype=bf16", f"--outfile={whole}", f"--model-name={name}"]
    sys.argv += ["--no-mtp"] * (name == "qwen35")
    convert_hf_to_gguf.main()
    quantise(str(ROOT / "target/engines/bin/llama-quantize"), whole, quantised, "Q4_K_M", types)
    if name == "qwen3-moe":
        original_config(quantised).write_text((folder / "config.json").read_text())
    return quantised


def main() -> None:
    torch.set_grad_enabled(False)
    digests = {}
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            path = make(name, Path(folder))
        for tensor in gguf.GGUFReader(path).tensors:
            if len(tensor.shape) >= 2:
                values = gguf.dequantize(tensor.data, tensor.tensor_type).astype("<f4")
                key = f"{path.name} {tensor.name} {tensor.tensor_type.name}"
                digests[key] = hashlib.sha256(values.tobytes()).hexdigest()
    (OUT / "unpacked.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    main()
