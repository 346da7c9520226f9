"""A Llama in numpy that speaks Proofmark's protocol. It needs numpy, safetensors and tokenizers.

It takes a prompt one token at a time, or with NUMPY_ENGINE_BATCHED_PREFILL=1 all at once.
"""

import argparse
import base64
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
from numpy.typing import NDArray
from tokenizers import Tokenizer

Array: TypeAlias = NDArray[Any]
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
BATCHED_PREFILL = os.environ.get("NUMPY_ENGINE_BATCHED_PREFILL") == "1"


def widened(tensor: dict[str, Any]) -> Array:
    if tensor["dtype"] == "BF16":
        values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]])
    return values.astype(np.float32).reshape(tensor["shape"])


def softmax(scores: Array) -> Array:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


class Llama:
    def __init__(self, folder: Path) -> None:
        self.config = config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if config["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
            raise ValueError("this engine runs only a Llama whose RoPE is not scaled")
        tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())
        self.weights = {name: widened(tensor) for name, tensor in tensors}
        self.heads = config["num_attention_heads"]
        self.head_size = size = config.get("head_dim") or config["hidden_size"] // self.heads
        base = rope.get("rope_theta", config.get("rope_theta", 1e4))
        self.frequencies = (base ** -(np.arange(0, size, 2) / size)).astype(np.float32)

    def linear(self, rows: Array, name: str) -> Array:
        return np.asarray(rows @ self.weights[f"{name}.weight"].T)

    def norm(self, rows: Array, name: str) -> Array:
        scale = (np.mean(rows * rows, -1, keepdims=True) + self.config["rms_norm_eps"]) ** -0.5
        return np.asarray(rows * scale * self.weights[f"{name}.weight"])

    def rotate(self, heads: Array, positions: Array) -> Array:
        angles = positions.astype(np.float32)[:, None] * self.frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        first, second = np.split(heads, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(self, rows: Array, name: str, positions: Array, cache: dict[str, Array]) -> Array:
        queries, keys, values = (
            self.linear(rows, f"{name}.{kind}_proj")
            .reshape(len(rows), -1, self.head_size)
            .swapaxes(0, 1)
            for kind in "qkv"
        )
        new = np.stack([self.rotate(keys, positions), values])
        cache[name] = np.concatenate([cache[name], new], 2) if name in cache else new
        keys, values = cache[name].repeat(self.heads // len(keys), 1)
        scores = self.rotate(queries, positions) @ keys.swapaxes(1, 2) * self.head_size**-0.5
        scores[:, np.arange(keys.shape[1]) > positions[:, None]] = -np.inf
        mixed = (softmax(scores) @ values).swapaxes(0, 1).reshape(len(rows), -1)
        return self.linear(mixed, f"{name}.o_proj")

    def forward(self, tokens: list[int], start: int, cache: dict[str, Array]) -> Array:
        """Adds the tokens to the cache, and returns the log-probabilities of the next one."""
        positions = np.arange(start, start + len(tokens))
        rows = self.weights["model.embed_tokens.weight"][tokens]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            normed = self.norm(rows, f"{layer}.input_layernorm")
            rows = rows + self.attend(normed, f"{layer}.self_attn", positions, cache)
            normed = self.norm(rows, f"{layer}.post_attention_layernorm")
            gate = self.linear(normed, f"{layer}.mlp.gate_proj")
            silu = gate * (1 + np.tanh(gate / 2)) / 2
            active = silu * self.linear(normed, f"{layer}.mlp.up_proj")
            rows = rows + self.linear(active, f"{layer}.mlp.down_proj")
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        logits = self.linear(self.norm(rows[-1], "model.norm"), head)
        logits -= logits.max()
        return np.asarray(logits - np.log(np.exp(logits).sum()))


def send(**reply: Any) -> None:
    print(json.dumps(reply), flush=True)


def complete(model: Llama, tokenizer: Any, index: int, request: dict[str, Any]) -> None:
    """No end token stops a request, since a gate's jobs all set `ignore_eos`."""
    prompt = request.get("prompt_ids") or tokenizer.encode(request["prompt"]).ids
    cache: dict[str, Array] = {}
    step = len(prompt) if BATCHED_PREFILL else 1
    for start in range(0, len(prompt), step):
        row = model.forward(prompt[start : start + step], start, cache)
    send(first_token={"index": index})
    output: list[int] = []
    top_ids, logprobs, probes = [], [], b""
    for position in range(request["max_tokens"]):
        if output:
            row = model.forward(output[-1:], len(prompt) + position - 1, cache)
        top_ids.append(int(row.argmax()))
        output.append(request.get("forced_ids", top_ids)[position])
        logprobs.append(float(row[output[-1]]))
        if "probe_ids" in request:
            probes += row[request["probe_ids"][position]].astype("<f4").tobytes()
    completion = {"index": index, "prompt_ids": prompt, "output_ids": output, "top_ids": top_ids}
    completion |= {"text": tokenizer.decode(output) if tokenizer else "", "finish_reason": "length"}
    completion |= {"logprobs": logprobs, "probes": base64.b64encode(probes).decode()}
    send(completion=completion)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verb", choices=["protocol"])
    parser.add_argument("--backend", choices=["cpu"], required=True)
    parser.add_argument("--model", type=Path, required=True)
    folder = parser.parse_args().model
    model = Llama(folder)
    # A sweep's models have no tokenizer, and its prompts are token ids.
    files = [name for name in FILES if (folder / name).exists()]
    tokenizer = Tokenizer.from_file(str(folder / FILES[2])) if FILES[2] in files else None
    hello = {
        "protocol": 1,
        "engine": "numpy-engine",
        "capabilities": ["teacher-forcing"],
        "settings": {"backend": "cpu", "precision": "f32", "slots": "1"},
        "device": {"site": "cpu", "name": "cpu", "architecture": platform.machine()},
        "model": {"folder": str(folder), "files": files},
    }
    send(hello=hello)
    for line in sys.stdin:
        requests = json.loads(line)["run"]["requests"]
        for index, request in enumerate(requests):
            complete(model, tokenizer, index, request)
        counters = {"batched_prefills": len(requests) if BATCHED_PREFILL else 0}
        send(done={"counters": counters, "steps": []})


if __name__ == "__main__":
    main()
