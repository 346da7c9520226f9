"""Captures an oracle pin from Hugging Face transformers.

A capture writes `outputs.safetensors` and `capture.json` into its folder. No engine is involved.
"""

import contextlib
import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import experts
import names
import torch
import transformers
import widening
from checkpoint import MODEL_FILES, SHARD_INDEX, compact, fill, original_config
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

TOP = 20
# The attention scores of a longer pass would not fit in 80 GB.
LONGEST_PASS = 4608
FP8_MAX = 448
BF16_STEP = 2**-8
EXACT_UPDATE = transformers.DynamicCache.update

Ids = list[int]
# A run's log-probabilities of the pinned tokens, and its own choices.
Rerun = tuple[list[float], Ids]


def pretrained(kind: Any, source: Path, **options: Any) -> Any:
    """From a folder, or from a GGUF file, whose weights transformers dequantises."""
    if source.is_file():
        return kind.from_pretrained(source.parent, gguf_file=source.name, **options)
    return kind.from_pretrained(source, **options)


def load(source: Path, dtype: torch.dtype, device: str, make: widening.Make = compact) -> Any:
    """Loads in `dtype`: casting a loaded model would also round its RoPE frequencies."""
    if source.is_file() and original_config(source).exists():
        config = transformers.AutoConfig.from_pretrained(original_config(source)).get_text_config()
        if config.model_type == "mistral":
            # llama.cpp stores a Mistral as a Llama, and transformers reads it only as that.
            fields = {key: it for key, it in config.to_dict().items() if key != "model_type"}
            config = transformers.LlamaConfig(**fields)
        model = pretrained(transformers.AutoModelForCausalLM, source, config=config, dtype=dtype)
        return model.to(device).eval()
    config = pretrained(transformers.AutoConfig, source)
    seed = getattr(config, "proofmark_seed", None)
    if seed is None:
        return pretrained(transformers.AutoModelForCausalLM, source, dtype=dtype).to(device).eval()
    return load_seeded(config, dtype, device, make=make)


def load_seeded(
    config: Any,
    dtype: torch.dtype,
    device: str,
    in_turn: bool = False,
    make: widening.Make = compact,
) -> Any:
    """With `in_turn`, or if they would not fit, the experts are widened one layer at a time."""
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    in_turn = in_turn or widening.is_too_large(shapes, dtype, device)
    with torch.device(device), widening.without_experts() if in_turn else contextlib.nullcontext():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for prefix, module in widening.expert_modules(model).items() if in_turn else ():
        sizes = {name: widening.take_out(module, name).shape for name in widening.NAMES}
        weights = {name: make(config, f"{prefix}.{name}", sizes[name], device) for name in sizes}
        widening.widen_in_turn(module, weights, dtype)
    for name, weight in model.named_parameters():
        fill(config, name, weight)
    return model.eval()


def round_caches(to_fp8: bool, nudge: float = 0) -> None:
    """From now on, keys and values are rounded again on their way into any cache.

    Each first moves at random by up to `nudge` of itself. With `to_fp8`, it saturates, in E4M3.
    """

    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.float()
        if nudge:
            moved = moved * torch.empty_like(moved).uniform_(1 - nudge, 1 + nudge)
        if to_fp8:
            moved = moved.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        return moved.to(tensor.dtype)

    def rounding_update(cache: Any, keys: Any, values: Any, *rest: Any, **named: Any) -> Any:
        return EXACT_UPDATE(cache, rounded(keys), rounded(values), *rest, **named)

    transformers.DynamicCache.update = rounding_update


def logprobs(logits: torch.Tensor) -> torch.Tensor:
    return logits.double().log_softmax(-1).float()


def last_logits(model: Any, ids: torch.Tensor, cache: Any, mask: Any = None) -> Any:
    """Runs `ids` behind `cache`. A `mask` covers both, and its zeros are padding."""
    for start in range(0, ids.shape[1], LONGEST_PASS):
        piece, padding = ids[:, start : start + LONGEST_PASS], {}
        if mask is not None:
            seen = mask[:, : mask.shape[1] - ids.shape[1] + start + piece.shape[1]]
            positions = (seen.cumsum(-1) - 1).clamp(min=0)[:, -piece.shape[1] :]
            padding = {"attention_mask": seen, "position_ids": positions}
        out = model(piece, past_key_values=cache, use_cache=True, logits_to_keep=1, **padding)
        cache = out.past_key_values
    return out


def greedy(model: Any, prompt: Ids, count: int) -> torch.Tensor:
    """Log-probabilities at each output position. EOS neither stops nor is masked."""
    rows, cache = [], None
    ids = torch.tensor([prompt], device=model.device)
    for _ in range(count):
        out = last_logits(model, ids, cache)
        rows.append(logprobs(out.logits[0, -1]))
        ids, cache = rows[-1].argmax().view(1, 1), out.past_key_values
    return torch.stack(rows)


def forced(model: Any, prompt: Ids, tokens: Ids, shift: int, lose: bool) -> torch.Tensor:
    """Teacher-forces `tokens`, with their positions shifted or the last prompt slot lost."""
    device, total = model.device, len(prompt) + len(tokens)
    first = last_logits(model, torch.tensor([prompt], device=device), None)
    mask = torch.ones(1, total, dtype=torch.long, device=device)
    mask[0, len(prompt) - 1] = not lose
    rest = model(
        torch.tensor([tokens], device=device),
        attention_mask=mask,
        position_ids=torch.arange(len(prompt), total, device=device)[None] + shift,
        past_key_values=first.past_key_values,
    )
    return logprobs(torch.cat([first.logits[0], rest.logits[0, :-1]]))


def in_one_batch(
    model: Any, prompts: list[Ids], counts: list[int], tokens: list[Ids] | None = None
) -> list[torch.Tensor]:
    """Runs all requests together, left-padded, step by step: greedily, or forced on `tokens`."""
    device, width = model.device, max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
    steps, cache = [], None
    for step in range(max(counts)):
        out = last_logits(model, ids, cache, mask)
        steps.append(logprobs(out.logits[:, -1]))
        if tokens is None:
            ids = steps[-1].argmax(-1, keepdim=True)
        else:
            ids = torch.tensor([[t[min(step, len(t) - 1)]] for t in tokens], device=device)
        mask, cache = torch.cat([mask, torch.ones_like(ids)], dim=1), out.past_key_values
    rows = torch.stack(steps, dim=1)
    return [rows[index, :count] for index, count in enumerate(counts)]


def prompt_ids(source: Path, requests: list[dict[str, Any]]) -> list[Ids]:
    if all("prompt_ids" in request for request in requests):
        return [request["prompt_ids"] for request in requests]
    tokenizer = pretrained(transformers.AutoTokenizer, source)
    return [r.get("prompt_ids") or tokenizer(r["prompt"]).input_ids for r in requests]


def capture(source: Path, job: dict[str, Any]) -> tuple[dict[str, torch.Tensor], list[Rerun]]:
    """Returns the pin's tensors, and the nudged runs."""
    requests, device = job["requests"], job["device"]
    prompts = prompt_ids(source, requests)
    model = load(source, torch.float32, device)
    print("running FP32", file=sys.stderr)
    counts = [request["max_tokens"] for request in requests]
    if widening.is_widened_in_turn(model):
        # Each pass then costs far more than its rows do.
        truth = in_one_batch(model, prompts, counts)
    else:
        truth = [greedy(model, p, count) for p, count in zip(prompts, counts, strict=True)]
    tokens = [rows.argmax(-1).tolist() for rows in truth]
    top = torch.cat(truth).topk(TOP)
    tensors = {
        "prompt_lengths": torch.tensor([len(p) for p in prompts]).int(),
        "prompt_ids": torch.tensor(sum(prompts, [])).int(),
        "output_lengths": torch.tensor([len(t) for t in tokens]).int(),
        "output_ids": torch.tensor(sum(tokens, [])).int(),
        "top_ids": top.indices.int(),
        "top_logprobs": top.values,
    }

    def record(name: str, rerun: Callable[[], list[torch.Tensor]]) -> None:
        print(f"running {name}", file=sys.stderr)
        rows = torch.cat(rerun())
        tensors[f"{name}.logprobs"] = rows.gather(-1, top.indices)
        tensors[f"{name}.choices"] = rows.argmax(-1).int()

    def each(shift: int = 0, lose: bool = False) -> list[torch.Tensor]:
        return [forced(model, p, t, shift, lose) for p, t in zip(prompts, tokens, strict=True)]

    record("control-position", lambda: each(shift=1))
    record("control-slot", lambda: each(lose=True))
    routed = experts.router_logits(model, each) if experts.mixtures(model) else []
    model = None  # So that its memory serves the next one.
    model = load(source, torch.bfloat16, device)
    if job["fp8_cache"]:
        round_caches(to_fp8=True)
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        record(f"bf16-{attention}", each)
    rounded = experts.router_logits(model, each) if routed else []
    router_errors = [a - b for a, b in zip(rounded, routed, strict=True)]
    if routed:
        with experts.breaking_ties(model, router_errors):
            record("bf16-near-ties", each)
    record("held-out", lambda: in_one_batch(model, prompts, counts, tokens))

    nudged: list[Rerun] = []

    def record_nudged(nudge: float) -> None:
        round_caches(job["fp8_cache"], nudge)
        rows = torch.cat(each())
        nudged.append((rows.gather(-1, top.indices).flatten().tolist(), rows.argmax(-1).tolist()))

    torch.manual_seed(0)
    # BF16 runs share most of their roundings, and an engine that rounds less shares none of those.
    for dtype in (torch.bfloat16, torch.float32) if job["nudged_runs"] else ():
        model = model if model.dtype == dtype else load(source, dtype, device)
        for _ in range(job["nudged_runs"]):
            record_nudged(BF16_STEP)
    if nudged and routed:
        with experts.breaking_ties(model, router_errors):
            record_nudged(0)
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, nudged


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_of(job: dict[str, Any]) -> Path:
    if job["revision"] is None:
        return Path(job["model"])
    patterns = [*MODEL_FILES, "tokenizer_config.json", "special_tokens_map.json"]
    return Path(snapshot_download(job["model"], revision=job["revision"], allow_patterns=patterns))


def locate(job: dict[str, Any]) -> None:
    """Fetches the model if it is on the hub, and hashes the files that decide its results."""
    found: dict[str, Any]
    try:
        source = source_of(job)
        files = [source] if source.is_file() else [f for it in MODEL_FILES for f in source.glob(it)]
        if (source / "model.safetensors").exists():
            files = [path for path in files if path.name != SHARD_INDEX]
        found = {"Ok": {"path": str(source), "files": {path.name: sha256(path) for path in files}}}
    except (OSError, ValueError) as error:
        found = {"Err": str(error)}
    (Path(job["out"]) / "located.json").write_text(json.dumps(found))


def run(job: dict[str, Any]) -> None:
    torch.set_float32_matmul_precision("highest")
    source, device, out = Path(job["model"]), job["device"], Path(job["out"])
    tensors, nudged = capture(source, job)
    save_file(tensors, out / "outputs.safetensors")
    facts: dict[str, Any] = {
        "nudged": nudged,
        "tool": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "device": "cpu" if device == "cpu" else torch.cuda.get_device_name(device),
    }
    if job["names"]:
        outputs = tensors["output_ids"].split(tensors["output_lengths"].tolist())
        facts["names"] = names.of_pin(
            pretrained(transformers.AutoTokenizer, source),
            job["requests"],
            [output.tolist() for output in outputs],
            tensors["top_ids"].flatten().tolist(),
        )
    (out / "capture.json").write_text(json.dumps(facts))
