"""Llama and Qwen3 in PyTorch, as a careful user would write them for speed.

The QKV and MLP weights are fused. On a GPU each decode layer goes through `torch.compile`, and
each decode step, with its choice of token, is one CUDA graph. So is each shape of prefill. The
chosen tokens stay on the device, so that the host can submit a step while the one before it runs.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from checkpoint import fill_seeded
from safetensors.torch import load_file
from torch import Tensor

F = torch.nn.functional


def norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * gain
    return scaled.to(gain.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def layer(
    x: Tensor,
    weights: dict[str, Tensor],
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    angles: Tensor,
    epsilon: float,
) -> Tensor:
    """`x` is rows x tokens x hidden, and a cache is slots x KV heads x context x head size."""
    (rows, count, _), (_, kv_heads, context, size) = x.shape, keys.shape
    qkv = F.linear(norm(x, weights["input"], epsilon), weights["qkv"]).view(rows, count, -1, size)
    q, k, v = qkv.split([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    if "q_norm" in weights:
        q, k = norm(q, weights["q_norm"], epsilon), norm(k, weights["k_norm"], epsilon)
    cos, sin = angles[positions].unsqueeze(2).chunk(2, -1)
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    heads = torch.arange(kv_heads, device=x.device)
    place = (slots[:, None, None], heads[None, None, :], positions[:, :, None])
    keys[place], values[place] = k, v
    if count == 1:
        # The query heads of one KV head stand in for tokens, so that no key is repeated.
        visible = torch.arange(context, device=x.device) <= positions[:, :, None, None]
        mixed = F.scaled_dot_product_attention(
            q.reshape(rows, kv_heads, -1, size), keys[:rows], values[:rows], visible
        )
    else:
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        mixed = mixed.transpose(1, 2)
    x = x + F.linear(mixed.reshape(rows, count, -1), weights["output"])
    gate, up = F.linear(norm(x, weights["mlp"], epsilon), weights["gate_up"]).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, weights["down"])


class Decoder:
    """Row `i` of a decode step is slot `i`. One more slot takes a prefill's padding rows."""

    def __init__(self, folder: Path, device: str, slots: int, context: int) -> None:
        config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_parameters") or config
        scaled = config.get("rope_scaling") or rope.get("rope_type", "default") != "default"
        if config["model_type"] not in ("llama", "qwen3") or scaled:
            raise ValueError("the baseline runs Llama and Qwen3, without RoPE scaling")
        self.device, self.slots, self.epsilon = device, slots, config["rms_norm_eps"]
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        kv_heads, size = config["num_key_value_heads"], config.get("head_dim") or hidden // heads
        mlp, vocab = config["intermediate_size"], config["vocab_size"]
        stored: dict[str, Tensor] = {}
        for shard in folder.glob("model*.safetensors"):
            stored |= load_file(shard, device=device)

        def load(name: str, *shape: int) -> Tensor:
            if "proofmark_seed" not in config:
                return stored.pop(f"{name}.weight").bfloat16()
            weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
            fill_seeded(config["proofmark_seed"], f"{name}.weight", weight)
            return weight

        def load_layer(at: str) -> dict[str, Tensor]:
            widths = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
            qkv = [load(f"{at}.self_attn.{p}_proj", rows, hidden) for p, rows in widths.items()]
            gate_up = [load(f"{at}.mlp.{part}_proj", mlp, hidden) for part in ("gate", "up")]
            norms = ("q_norm", "k_norm") if config["model_type"] == "qwen3" else ()
            return {name: load(f"{at}.self_attn.{name}", size) for name in norms} | {
                "input": load(f"{at}.input_layernorm", hidden),
                "qkv": torch.cat(qkv),
                "output": load(f"{at}.self_attn.o_proj", hidden, heads * size),
                "mlp": load(f"{at}.post_attention_layernorm", hidden),
                "gate_up": torch.cat(gate_up),
                "down": load(f"{at}.mlp.down_proj", hidden, mlp),
            }

        self.embedding = load("model.embed_tokens", vocab, hidden)
        tied = config.get("tie_word_embeddings", False)
        self.head = self.embedding if tied else load("lm_head", vocab, hidden)
        self.gain = load("model.norm", hidden)
        self.layers = [load_layer(f"model.layers.{i}") for i in range(config["num_hidden_layers"])]
        cache = (slots + 1, kv_heads, context, size)
        self.caches = [[self.head.new_zeros(cache) for _ in range(2)] for _ in self.layers]
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2, device=device) / size)
        turns = torch.arange(context, device=device)[:, None] * frequencies
        self.angles = torch.cat([turns.cos(), turns.sin()], -1)
        self.latest = torch.zeros(slots + 1, dtype=torch.long, device=device)
        self.graphs = device != "cpu"
        # torch orders its sums differently on each kind of processor. With a residual stream in
        # BF16, that decides whether the baseline is inside its band. Nothing is timed on a CPU.
        self.stream_dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self.compiled = torch.compile(layer, dynamic=False) if self.graphs else layer
        self.passes: dict[tuple[int, int], Callable[[Tensor], tuple[Tensor, Tensor]]] = {}

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each row of `inputs` is its slot, its last position, and its prompt if it has one."""
        slots, last, tokens = inputs[:, 0].clone(), inputs[:, 1].clone(), inputs[:, 2:]
        if tokens.numel() == 0:
            tokens = self.latest[slots, None]
        rows, count = tokens.shape
        x = self.embedding[tokens].to(self.stream_dtype)
        if count == 1:
            run, positions = self.compiled, last[:, None]
        else:
            run, positions = layer, torch.arange(count, device=self.device).expand(rows, count)
        for weights, (keys, values) in zip(self.layers, self.caches, strict=True):
            x = run(x, weights, keys, values, slots, positions, self.angles, self.epsilon)
        x = x[:, 0] if count == 1 else x[torch.arange(rows, device=self.device), last]
        normed = F.rms_norm(x.to(self.gain.dtype), self.gain.shape, self.gain, self.epsilon)
        logits = F.linear(normed, self.head)
        self.latest[slots] = chosen = logits.argmax(-1)
        return chosen, logits

    def capture(self, first: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """Running a pass twice writes the same cache rows twice, so the first inputs warm it up."""
        inputs, graph = first.to(self.device), torch.cuda.CUDAGraph()
        latest = self.latest.clone()
        self.forward(inputs)
        self.latest.copy_(latest)
        with torch.cuda.graph(graph):
            outputs = self.forward(inputs)

        def replay(fresh: Tensor) -> tuple[Tensor, Tensor]:
            inputs.copy_(fresh, non_blocking=True)
            graph.replay()
            return outputs

        return replay

    def submit(self, rows: list[list[int]]) -> tuple[Callable[[], list[int]], Tensor]:
        """A wait for the top token of each row, and the logits, which the next pass overwrites."""
        inputs, shape = torch.tensor(rows), (len(rows), len(rows[0]))
        if shape not in self.passes:
            self.passes[shape] = self.capture(inputs) if self.graphs else self.forward
        tokens, logits = self.passes[shape](inputs)
        if not self.graphs:
            return tokens.tolist, logits
        copied, done = tokens.to("cpu", non_blocking=True), torch.cuda.Event()
        done.record()

        def wait() -> list[int]:
            done.synchronize()
            return list(copied.tolist())

        return wait, logits
