"""Penalties, biases, a model's own defaults and `echo`, against transformers in F32."""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from serving import END, byte_model, expect, post, served, write_json

PROMPT = [5, 9, 5, 200, 31, 9, 77] * 10
TOKENS = 60
DRAWS = 500


def saved_model(folder):
    byte_model(folder)
    fields = json.loads((folder / "config.json").read_text())
    del fields["proofmark_seed"], fields["model_type"]
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**fields | {"hidden_size": 32, "initializer_range": 0.3})
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model


def generated(model, processors=(), **options):
    prompt = torch.tensor([PROMPT])
    options = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": END} | options
    ids = model.generate(prompt, logits_processor=list(processors), **options)
    return ids[0, len(PROMPT) :].tolist()


def openai_penalties(presence=0.0, frequency=0.0):
    """By OpenAI's definition, which counts the sampled tokens alone."""

    def process(ids, scores):
        counts = ids[0, len(PROMPT) :].bincount(minlength=scores.shape[-1])
        return scores - counts * frequency - (counts > 0) * presence

    return [process]


def complete(url, **fields):
    return post(f"{url}/v1/completions", prompt=PROMPT, return_token_ids=True, **fields)["choices"]


def check_fields(url, model):
    plain = generated(model)
    # The repetition penalty treats negative logits otherwise, and these biases make all of them so.
    lowered = dict.fromkeys(range(model.config.vocab_size), -20.0)
    for fields, wanted in [
        ({"repetition_penalty": 1.4}, generated(model, repetition_penalty=1.4)),
        ({"repetition_penalty": 0.8}, generated(model, repetition_penalty=0.8)),
        ({"presence_penalty": 0.4}, generated(model, openai_penalties(presence=0.4))),
        ({"frequency_penalty": 0.3}, generated(model, openai_penalties(frequency=0.3))),
        ({"frequency_penalty": -0.5}, generated(model, openai_penalties(frequency=-0.5))),
        (
            {"logit_bias": {plain[0]: -100, 9: 3.5}, "repetition_penalty": 1.2},
            generated(
                model, sequence_bias={(plain[0],): -100.0, (9,): 3.5}, repetition_penalty=1.2
            ),
        ),
        (
            {"logit_bias": lowered, "repetition_penalty": 1.1},
            generated(
                model,
                sequence_bias={(token,): bias for token, bias in lowered.items()},
                repetition_penalty=1.1,
            ),
        ),
        (
            {"logit_bias": {END: 100}, "min_tokens": 7},
            generated(model, sequence_bias={(END,): 100.0}, min_new_tokens=7),
        ),
    ]:
        assert wanted != plain, fields
        found = complete(url, temperature=0, max_tokens=TOKENS, **fields)[0]
        expect(found["token_ids"], wanted, fields)
        # Log-probabilities stay the model's own.
        logprobs = complete(url, temperature=0, max_tokens=TOKENS, logprobs=0, **fields)[0][
            "logprobs"
        ]
        rows = (
            model(torch.tensor([PROMPT + wanted])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
        )
        own = rows.gather(-1, torch.tensor(wanted)[:, None])[:, 0]
        error = (own - torch.tensor(logprobs["token_logprobs"])).abs().max().item()
        expect(error < 1e-3, True, f"the log-probabilities under {fields}")


def drawn(url, **fields):
    return {it["token_ids"][0] for it in complete(url, max_tokens=1, n=DRAWS, seed=0, **fields)}


def kept(model, *warpers):
    scores = model(torch.tensor([PROMPT])).logits[:, -1]
    for warper in warpers:
        scores = warper(None, scores)
    assert scores.softmax(-1)[scores.isfinite()].min() * DRAWS > 8, "a kept token may not be drawn"
    return set(scores[0].isfinite().nonzero()[:, 0].tolist())


def check_min_p(url, model):
    for temperature, min_p in [(2.5, 0.3), (1.5, 0.1)]:
        warpers = [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.MinPLogitsWarper(min_p),
        ]
        wanted = kept(model, *warpers)
        assert len(wanted) > 1
        expect(drawn(url, temperature=temperature, min_p=min_p), wanted, "the tokens of `min_p`")


def check_echo(url, model):
    for count in (0, 3):
        choice = complete(url, temperature=0, max_tokens=count, echo=True, logprobs=2)[0]
        ids = torch.tensor(PROMPT + choice["token_ids"])
        rows = model(ids[None]).logits[0, :-1].log_softmax(-1)
        listed, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        expect(
            (len(listed), listed[0], tops[0]), (len(PROMPT) + count, None, None), "an echo's start"
        )
        found = torch.tensor([listed[1:], [max(top.values()) for top in tops[1:]]])
        wanted = torch.stack([rows.gather(-1, ids[1:, None])[:, 0], rows.amax(-1)])
        expect((found - wanted).abs().max().item() < 1e-3, True, "the prompt's log-probabilities")
    text = "é </s> ab"
    body = {"prompt": text, "temperature": 0, "max_tokens": 4, "logprobs": 0}
    plain, echoed = (
        post(f"{url}/v1/completions", **body, echo=it)["choices"][0] for it in (False, True)
    )
    expect(echoed["text"], text + plain["text"], "an echo's text")
    expect(echoed["logprobs"]["text_offset"][:8], [0, 0, 1, 2, 6, 7, 8, 9], "an echo's offsets")


def check_defaults(folder, model):
    plain = generated(model)
    flags = [f"--model={folder}", "--precision=f32"]
    for defaults in [
        {"repetition_penalty": 1.4, "max_new_tokens": 33},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.7},
        {"suppress_tokens": plain[3:5], "begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[2:4], [plain[5], plain[0]]]},
        {"sequence_bias": [[[plain[1], END], 100.0], [[END], 50.0]], "min_new_tokens": 5},
    ]:
        defaults = {"do_sample": False, "max_new_tokens": TOKENS} | defaults
        write_json(folder / "generation_config.json", defaults)
        with served(*flags) as url:
            expect(complete(url)[0]["token_ids"], generated(model, **defaults), defaults)
    with served(*flags, "--ignore-sampling-defaults") as url:
        found = complete(url, temperature=0, max_tokens=TOKENS)[0]["token_ids"]
        expect(found, plain, "ignored defaults")
    sampling = {"do_sample": True, "temperature": 2.0, "top_k": 12, "top_p": 0.6}
    write_json(folder / "generation_config.json", sampling | {"stop_strings": "e"})
    with served(*flags) as url:
        heat = transformers.TemperatureLogitsWarper(2.0)
        wanted = kept(
            model, heat, transformers.TopKLogitsWarper(12), transformers.TopPLogitsWarper(0.6)
        )
        expect(drawn(url), wanted, "the default filters")
        wanted = kept(model, heat, transformers.TopKLogitsWarper(12))
        expect(drawn(url, top_p=1), wanted, "a request's own filter")
        letter = transformers.AutoTokenizer.from_pretrained(folder).encode("e")[0]
        stopped = complete(url, logit_bias={letter: 100})[0]
        expect((stopped["token_ids"], stopped["text"]), ([letter], ""), "the default stop")


def main():
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as name:
        model = saved_model(Path(name))
        # With three slots, a pass has more rows than the head takes at once.
        with served(f"--model={name}", "--precision=f32", "--slots=3", "--prefill-chunk=48") as url:
            check_fields(url, model)
            check_min_p(url, model)
            check_echo(url, model)
        check_defaults(Path(name), model)
    print("the client got what it asked for")


if __name__ == "__main__":
    main()
