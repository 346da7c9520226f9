"""Gives each part of transformers' model the engine's own input, and measures the engine's output.

The verifier writes one job to a line of standard input, and reads one reply. For each place and
row, a reply has the engine's distance from the FP32 part, and the oracle's own noise on that
input, in BF16 and in F32. Nothing here decides what is a fault.
"""

import base64
import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import experts
import taps
import torch
import transformers
import widening
from capture import load, pretrained
from checkpoint import MODEL_FILES, compact
from huggingface_hub import snapshot_download
from taps import BadInput, Sequence

FAMILIES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text"),
    *("granitemoe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text"),
)
CACHE_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
# A part starts with an RMS norm, so scaling its input changes nothing but the roundings. Each
# scale thus gives another sample of the noise. One sample can be small by chance.
BF16_SCALES = (0.5773, 0.6931, 0.7854, 0.9189)
F32_SCALES = (0.6931, 0.9189)
# Implementations of `pow` differ by an ulp or two, and a late position magnifies that.
F32_FREQUENCY_ERROR = 2.0**-22
# F32 rounds 2^16 times more finely than BF16. This leaves a factor of 64 for the order of a sum.
F32_SHARE_OF_BF16 = 2.0**-10
# Attention takes this many queries at a time, which bounds the memory of its scores.
QUERY_ROWS = 512


@dataclass
class Oracle:
    """One way of running transformers' parts."""

    model: Any
    cache_type: torch.dtype = torch.float32
    frequency_error: float = 0.0


class Cache:
    """The keys and values of one layer, which saturate and round on their way in."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.held: list[list[torch.Tensor]] = [[], []]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> list[torch.Tensor]:
        most = min(torch.finfo(self.dtype).max, torch.finfo(keys.dtype).max)
        for held, new in zip(self.held, [keys, values], strict=True):
            held.append(new.clamp(-most, most).to(self.dtype).to(new.dtype))
        return [torch.cat(held, dim=2) for held in self.held]


def angles(oracle: Oracle, rows: torch.Tensor) -> Any:
    rotary = oracle.model.model.rotary_emb
    positions = torch.arange(len(rows), device=rows.device)[None]
    if oracle.model.config.model_type.startswith("qwen3_5"):
        positions = positions.expand(3, 1, -1)
    frequencies = rotary.inv_freq
    rotary.inv_freq = frequencies * (1 + oracle.frequency_error)
    found = rotary(rows, positions)
    rotary.inv_freq = frequencies
    return found


def attend(oracle: Oracle, attention: Any, rows: torch.Tensor) -> torch.Tensor:
    cos, sin = angles(oracle, rows)
    owner = attention.config if attention.config.model_type == "mistral" else attention
    window = getattr(owner, "sliding_window", None) or len(rows)
    positions = torch.arange(len(rows), device=rows.device)
    cache = Cache(oracle.cache_type)
    outputs = []
    for start in range(0, len(rows), QUERY_ROWS):
        own = slice(start, start + QUERY_ROWS)
        behind = positions[own, None] - positions[None, : own.stop]
        mask = torch.where((behind >= 0) & (behind < window), 0.0, -torch.inf).to(rows.dtype)
        output, _ = attention(
            hidden_states=rows[None, own],
            position_embeddings=(cos[:, own], sin[:, own]),
            attention_mask=mask[None, None],
            past_key_values=cache,
        )
        outputs.append(output[0])
    return torch.cat(outputs)


def mixture(oracle: Oracle, place: int) -> Any:
    """The mixture of experts that leads to a place, if one does."""
    layers = oracle.model.model.layers
    index, is_mlp = divmod(place - 1, 2)
    mlp = experts.mlp_of(layers[index]) if is_mlp and index < len(layers) else None
    return mlp if experts.router_of(mlp) is not None else None


def part(oracle: Oracle, place: int) -> tuple[Any, Callable[[torch.Tensor], torch.Tensor]]:
    """The norm, and what follows it, that lead to a place. The head follows the last layer."""
    decoder = oracle.model.model
    index, is_mlp = divmod(place - 1, 2)
    if index == len(decoder.layers):
        return decoder.norm, oracle.model.lm_head
    layer = decoder.layers[index]
    if is_mlp:
        return layer.post_attention_layernorm, lambda rows: experts.mlp_of(layer)(rows[None])[0]
    if hasattr(layer, "linear_attn"):
        return layer.input_layernorm, lambda rows: layer.linear_attn(rows[None])[0]
    return layer.input_layernorm, functools.partial(attend, oracle, layer.self_attn)


def normed(oracle: Oracle, place: int, scaled: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """The part's norm of an input that was multiplied by `scale`."""
    norm = part(oracle, place)[0]
    field = "eps" if hasattr(norm, "eps") else "variance_epsilon"
    epsilon = getattr(norm, field)
    setattr(norm, field, epsilon * scale**2)
    rows = norm(scaled.to(oracle.model.dtype))
    setattr(norm, field, epsilon)
    return rows


def run(oracle: Oracle, place: int, rows: torch.Tensor, choices: Any = None) -> torch.Tensor:
    """What the part adds to the stream, for these normed rows. Any experts are the `choices`."""
    config = oracle.model.config
    multiplier = getattr(config, "residual_multiplier", 1.0)
    if place > 2 * config.num_hidden_layers:
        multiplier = 1 / getattr(config, "logits_scaling", 1.0)
    with contextlib.ExitStack() as stack:
        if choices is not None:
            stack.enter_context(experts.choosing(mixture(oracle, place), lambda _: choices))
        return (part(oracle, place)[1](rows) * multiplier).float()


def norms(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float64)


def coarsest(*types: torch.dtype) -> torch.dtype:
    return max([*types, torch.float32], key=lambda dtype: torch.finfo(dtype).eps)


def kept_in(rows: torch.Tensor) -> torch.dtype:
    """The type that an engine held these values in, which may be coarser than they were saved."""
    values = rows.float()
    holds = [it for it in (torch.bfloat16, torch.float16) if values.to(it).float().equal(values)]
    return coarsest(rows.dtype, *holds)


def rounding(dtype: torch.dtype, *tensors: torch.Tensor) -> torch.Tensor:
    """The typical error of storing a row of the largest of these tensors."""
    info = torch.finfo(dtype)
    sizes = [norms(rows.abs().clamp(min=info.tiny)) for rows in tensors]
    return torch.stack(sizes).amax(0) * info.eps / 4


@dataclass
class Comparison:
    exact: Oracle
    f32: Oracle
    bf16: Oracle

    def embedding(self, sequence: Sequence) -> list[torch.Tensor]:
        device = self.exact.model.device
        given = sequence.stream[0].to(device)
        truth = self.exact.model.model.embed_tokens(sequence.ids.to(device))
        truth = truth * getattr(self.exact.model.config, "embedding_multiplier", 1.0)
        # A quantised table has few distinct values, which may all round as badly as any can.
        bf16 = 2 * rounding(coarsest(given.dtype, torch.bfloat16), truth)
        f32 = rounding(coarsest(given.dtype), truth) + bf16 * F32_SHARE_OF_BF16
        return [norms(given.float() - truth), bf16, f32]

    def choices(self, place: int, x: torch.Tensor, added: torch.Tensor) -> Any:
        """Of each row's right choices of experts, the one nearest to what was `added`."""
        mlp = mixture(self.exact, place)
        if mlp is None:
            return None
        rows = normed(self.exact, place, x)
        logits = experts.logits(mlp, rows)
        inputs = (normed(self.bf16, place, x * scale, scale) for scale in BF16_SCALES)
        errors = torch.stack(
            [experts.logits(mixture(self.bf16, place), it) - logits for it in inputs]
        )
        noise = errors.square().mean((0, 2)).sqrt()
        best = logits.topk(experts.router_of(mlp).top_k).indices
        least = norms(added - run(self.exact, place, rows, best))
        for tied, other in experts.near_ties(logits, noise, best.shape[1]):
            distance = norms(added[tied] - run(self.exact, place, rows[tied], other))
            is_nearer = distance < least[tied]
            best[tied[is_nearer]] = other[is_nearer]
            least[tied[is_nearer]] = distance[is_nearer]
        return best

    def at(self, place: int, sequence: Sequence) -> list[torch.Tensor]:
        """Each row's error, the noise of BF16, and the noise of F32."""
        if place == 0:
            return self.embedding(sequence)
        before = sequence.stream[place - 1]
        is_head = place == len(sequence.stream)
        if not is_head:
            after = sequence.stream[place]
        elif sequence.logits is None:
            return [torch.zeros(0, dtype=torch.float64)] * 3
        else:
            after = sequence.logits
            before = before[-len(after) :]
        saved_in = coarsest(before.dtype, after.dtype)
        held_in = coarsest(saved_in, kept_in(after))
        x = before.to(self.exact.model.device).float()
        y = after.to(x.device).float()
        choices = self.choices(place, x, y - x) if not is_head else None
        truth = run(self.exact, place, normed(self.exact, place, x), choices)
        residual = torch.zeros_like(truth) if is_head else x

        def noise(oracle: Oracle, scales: tuple[float, ...], dtype: torch.dtype) -> torch.Tensor:
            inputs = (normed(oracle, place, (x * scale).to(dtype), scale) for scale in scales)
            runs = (run(oracle, place, rows, choices) for rows in inputs)
            return torch.stack([norms(rows - truth) for rows in runs]).square().mean(0).sqrt()

        def with_storage(own: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            return own.hypot(rounding(dtype, residual, residual + truth))

        bf16 = noise(self.bf16, BF16_SCALES, coarsest(saved_in, torch.bfloat16))
        f32 = noise(self.f32, F32_SCALES, saved_in) + bf16 * F32_SHARE_OF_BF16
        error = norms(y.double() - residual.double() - truth.double())
        return [error, with_storage(bf16, held_in), with_storage(f32, saved_in)]

    def places(self, sequences: list[Sequence]) -> Iterator[dict[str, str]]:
        has_head = any(sequence.logits is not None for sequence in sequences)
        for place in range(len(sequences[0].stream) + has_head):
            found = [[it.cpu() for it in self.at(place, sequence)] for sequence in sequences]
            error, bf16, f32 = (torch.cat(rows) for rows in zip(*found, strict=True))
            yield {"error": encoded(error), "bf16": encoded(bf16), "f32": encoded(f32)}
            # The later parts would have no finite input to be judged on.
            if not error.isfinite().all():
                return


def encoded(values: torch.Tensor) -> str:
    return base64.b64encode(values.float().numpy().astype("<f4").tobytes()).decode()


def locate(model: str, revision: str | None) -> Path:
    if revision is None:
        return Path(model)
    return Path(snapshot_download(model, revision=revision, allow_patterns=MODEL_FILES))


def text_config(source: Path) -> Any:
    config = pretrained(transformers.AutoConfig, source)
    if config.model_type not in FAMILIES:
        raise BadInput(f"it is a `{config.model_type}`, and not one of {', '.join(FAMILIES)}")
    return config.get_text_config()


def unless_unreadable(model: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as why:
        raise BadInput(f"cannot use the model {model}: {why}") from why


class Server:
    """Keeps the last model loaded, since one spec has several runs of it."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.key: Any = None
        self.models: list[Any] = []

    def answer(self, job: dict[str, Any]) -> dict[str, Any]:
        name = job["model"]
        source = unless_unreadable(name, lambda: locate(name, job["revision"]))
        config = unless_unreadable(name, lambda: text_config(source))
        if "file" in job["taps"]:
            sequences = [taps.from_file(job["taps"]["file"], config)]
        else:
            sequences = [taps.recorded(entry, config) for entry in job["taps"]["recorded"]]
        fp32, bf16 = unless_unreadable(name, lambda: self.loaded(source))
        if job["kv_dtype"] not in CACHE_TYPES:
            raise BadInput(f"the oracle cannot round its cache to `{job['kv_dtype']}`")
        cache_type = CACHE_TYPES[job["kv_dtype"]]
        comparison = Comparison(
            exact=Oracle(fp32),
            f32=Oracle(fp32, cache_type, F32_FREQUENCY_ERROR),
            bf16=Oracle(bf16, cache_type),
        )
        return {
            "tool": f"transformers {transformers.__version__}, torch {torch.__version__}",
            "layers": config.num_hidden_layers,
            "lengths": [len(sequence.ids) for sequence in sequences],
            "places": list(comparison.places(sequences)),
        }

    def loaded(self, source: Path) -> list[Any]:
        # A caller may write another model to the same path.
        files = [source] if source.is_file() else sorted(source.iterdir())
        key = [(path, path.stat().st_mtime_ns) for path in files if path.is_file()]
        if key != self.key:
            self.key = None
            self.models = []  # So that their memory serves the next ones.
            make = widening.made_on_demand(compact)
            types = (torch.float32, torch.bfloat16)
            self.models = [load(source, it, self.device, make) for it in types]
            for model in self.models:
                # It rounds its scores too, so it is the noisier of the oracle's two.
                model.set_attn_implementation("eager")
            self.key = key
        return self.models


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    replies = sys.stdout
    sys.stdout = sys.stderr
    server = Server(sys.argv[1])
    for line in sys.stdin:
        reply: dict[str, Any]
        try:
            reply = {"Ok": server.answer(json.loads(line))}
        except BadInput as why:
            reply = {"Err": str(why)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
