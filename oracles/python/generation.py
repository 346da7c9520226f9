"""Captures a generation pin: what transformers' `generate` makes of a server's requests, in FP32.

A request's `fields` are those of OpenAI's completions route, with vLLM's additions. What it leaves
out comes from the model's generation config, and otherwise from that API. No engine is involved.
"""

import json
import sys
from pathlib import Path
from typing import Any

import capture
import torch
import transformers

API_DEFAULTS = {"temperature": 1.0, "max_new_tokens": 16}
# These fields are options of `generate`, by the names that it has for them.
OPTIONS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
OPTIONS |= {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
FIELDS = [*OPTIONS, "presence_penalty", "frequency_penalty", "logit_bias", "stop_token_ids"]
FIELDS += ["echo", "logprobs"]
# A token is pinned only if it stays while the scores move by twice what the precise rule allows,
# since a penalty can double an error, and the draw's number moves by more than rounding can.
SCORE_NUDGE = 2e-3
DRAW_NUDGE = 2e-4
NUDGED_TRIES = 8
WORD = (1 << 64) - 1


def split_mix_64(state: int) -> int:
    value = (state + 0x9E3779B97F4A7C15) & WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = ((value ^ value >> shift) * factor) & WORD
    return value ^ value >> 31


def warpers(options: dict[str, Any]) -> Any:
    chosen = [transformers.TemperatureLogitsWarper(float(options["temperature"]))]
    if options.get("top_k", 0) > 0:
        chosen.append(transformers.TopKLogitsWarper(options["top_k"]))
    if options.get("top_p", 1) < 1:
        chosen.append(transformers.TopPLogitsWarper(options["top_p"]))
    if "min_p" in options:
        chosen.append(transformers.MinPLogitsWarper(options["min_p"]))
    return transformers.LogitsProcessorList(chosen)


class Chooser:
    """The last logits processor. It adds OpenAI's two penalties, and leaves a single token.

    A sampled token is the draw that docs/protocol.md defines, from transformers' distribution.
    """

    def __init__(self, request: dict[str, Any], options: dict[str, Any], prompt: int) -> None:
        self.fields, self.options, self.prompt = request, options, prompt
        self.first_near_tie: int | None = None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        made = ids[0, self.prompt :]
        counts = made.bincount(minlength=scores.shape[-1])
        scores = scores.double() - counts * self.fields.get("frequency_penalty", 0)
        scores = scores - (counts > 0) * self.fields.get("presence_penalty", 0)
        signs = torch.randint(2, (NUDGED_TRIES // 2, scores.shape[-1])) * 2 - 1
        tokens = self.choose(scores + SCORE_NUDGE * torch.cat([signs, -signs]), len(made))
        if len(tokens) > 1 and self.first_near_tie is None:
            self.first_near_tie = len(made)
        return torch.nn.functional.one_hot(tokens[:1], scores.shape[-1]).log()

    def choose(self, rows: torch.Tensor, position: int) -> torch.Tensor:
        """Returns every token that some row may give."""
        if self.options["temperature"] == 0:
            return (rows >= rows.amax(-1, keepdim=True) - SCORE_NUDGE).nonzero()[:, 1].unique()
        uniform = (split_mix_64(split_mix_64(self.fields["seed"]) ^ position) >> 32) / 2**32
        from_the_end = warpers(self.options)(None, rows).softmax(-1).flip(-1).cumsum(-1)
        numbers = torch.tensor([uniform - DRAW_NUDGE, uniform + DRAW_NUDGE]).double()
        numbers = numbers.clamp(0, 1 - 1e-9).repeat(len(rows), 1)
        return (rows.shape[-1] - 1 - torch.searchsorted(from_the_end, numbers, right=True)).unique()


def options_of(fields: dict[str, Any], defaults: dict[str, Any], prompt: int) -> dict[str, Any]:
    options = API_DEFAULTS | defaults
    if defaults.get("do_sample") is False:
        options["temperature"] = 0
    if "max_new_tokens" not in defaults and defaults.get("max_length", 0) > prompt:
        options["max_new_tokens"] = min(options["max_new_tokens"], defaults["max_length"] - prompt)
    options |= {OPTIONS[name]: value for name, value in fields.items() if name in OPTIONS}
    biases = {tuple(ids): float(bias) for ids, bias in defaults.get("sequence_bias", [])}
    for token, bias in fields.get("logit_bias", {}).items():
        biases[int(token),] = biases.get((int(token),), 0.0) + bias
    ends = torch.tensor(defaults.get("eos_token_id", [])).flatten().tolist()
    ends += fields.get("stop_token_ids", [])
    return options | {"sequence_bias": biases or None, "eos_token_id": ends or None}


def generate(
    model: Any, tokenizer: Any, prompt: list[int], fields: dict[str, Any], defaults: dict[str, Any]
) -> tuple[list[int], str | None]:
    """Returns the tokens, and why they end. That is nothing if a near-tie cuts them short."""
    options = options_of(fields, defaults, len(prompt))
    if options["max_new_tokens"] == 0:
        return [], "length"
    chooser = Chooser(fields, options, len(prompt))
    ids = torch.tensor([prompt])
    greedy = dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "max_length"])
    penalty = float(options.get("repetition_penalty", 1))
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=[chooser],
        tokenizer=tokenizer,
        **options | greedy | {"do_sample": False, "repetition_penalty": penalty},
    )
    tokens = made[0, len(prompt) :].tolist()
    if chooser.first_near_tie is not None:
        return tokens[: chooser.first_near_tie], None
    stops = options.get("stop_strings")
    has_stop = stops and transformers.StopStringCriteria(tokenizer, stops)(made, None)
    has_ended = tokens[-1] in (options["eos_token_id"] or [])
    return tokens, "stop" if has_stop or has_ended else "length"


def offsets(tokenizer: Any, prompt: list[int], text: str) -> list[int | None]:
    """Where each token of an echo starts in its text, and then the answer, if it has one place."""
    starts = [tokenizer.decode(prompt[:count]) for count in range(len(prompt))]
    return [len(it) if text.startswith(it) else None for it in starts] + [len(text)]


def listing(model: Any, ids: list[int], first: int, count: int) -> list[dict[str, Any]]:
    """Lists the tokens from `first` on, each with the likeliest of the `count` others beside it."""
    rows = capture.logprobs(model(torch.tensor([ids])).logits[0, first - 1 : -1])
    own = rows.gather(-1, torch.tensor(ids[first:]).long()[:, None])[:, 0]
    pairs = zip(own.tolist(), (rows.amax(-1) if count else own).tolist(), strict=True)
    return [{"logprob": logprob, "likeliest": likeliest} for logprob, likeliest in pairs]


def answer(
    model: Any, tokenizer: Any, request: dict[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    fields, text = request["fields"], request.get("prompt")
    prompt = request.get("prompt_ids") or tokenizer(text).input_ids
    tokens, reason = generate(model, tokenizer, prompt, fields, defaults)
    listed = []
    if "logprobs" in fields:
        first = 1 if fields.get("echo") else len(prompt)
        listed = listing(model, prompt + tokens, first, fields["logprobs"])
    if fields.get("echo") and text:
        for entry, offset in zip(listed, offsets(tokenizer, prompt, text)[1:], strict=False):
            entry["offset"] = offset
    return {
        "prompt_ids": prompt,
        "prompt_text": text and tokenizer.decode(prompt, skip_special_tokens=True),
        "output_ids": tokens,
        "finish_reason": reason,
        "listing": listed,
    }


def run(job: dict[str, Any]) -> None:
    for index, request in enumerate(job["requests"]):
        for name in sorted(request["fields"].keys() - {*FIELDS, "seed"}):
            sys.exit(
                f"request {index} has the field `{name}`: the oracle knows {', '.join(FIELDS)}"
            )
    source = Path(job["model"])
    model = capture.load(source, torch.float32, "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if (source / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    defaults = model.generation_config.to_diff_dict()
    for name in ("transformers_version", "_from_model_config"):
        defaults.pop(name, None)
    torch.manual_seed(0)
    generations = [answer(model, tokenizer, request, defaults) for request in job["requests"]]
    found = {"tool": f"transformers {transformers.__version__}", "generations": generations}
    (Path(job["out"]) / "generation.json").write_text(json.dumps(found))
