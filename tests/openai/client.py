"""The official `openai` client against `serve`. transformers is the oracle of chat prompts."""

import contextlib

import openai
import serving
from serving import expect
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
FROM_HUB = [f"--model={MODEL}", f"--revision={REVISION}"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
DIALOGUE = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "Grüß dich 🦀 <b>{{ 1 }}</b>"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHello."},
    *QUESTION,
]


@contextlib.contextmanager
def served(*flags):
    with serving.served("--api-key=sesame", "--served-model-name=smol", *flags) as url:
        direct = openai.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "http_client": direct, "_strict_response_validation": True}
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", **options)


def check_prompts(client, tokenizer):
    for messages, variables in [(QUESTION, {}), (DIALOGUE, {"enable_thinking": False})]:
        extra = {"return_token_ids": True, "chat_template_kwargs": variables}
        reply = client.chat.completions.create(
            model="smol", messages=messages, max_completion_tokens=1, extra_body=extra
        )
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
        wanted = rendered["input_ids"]
        expect(reply.prompt_token_ids, wanted, f"the prompt {tokenizer.decode(wanted)!r}")


def check_chat(client):
    ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 60}
    reply = client.chat.completions.create(**ask, logprobs=True, top_logprobs=3)
    choice = reply.choices[0]
    expect(("Paris" in choice.message.content, choice.finish_reason), (True, "stop"), "the answer")
    tokens = choice.logprobs.content
    spelled = b"".join(bytes(token.bytes) for token in tokens).decode()
    expect(spelled, choice.message.content + "<|im_end|>", "the tokens")
    expect(reply.usage.completion_tokens, len(tokens), "the usage")
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        final = stream.get_final_completion()
    expect(final.choices[0].message.content, choice.message.content, "the streamed answer")
    expect(final.usage, reply.usage, "the streamed usage")


def check_completion(client, tokenizer):
    ask = {"model": "smol", "prompt": "你好，世界。你好，世界。你好，", "temperature": 0}
    extra = {"return_token_ids": True, "ignore_eos": True}
    whole = client.completions.create(**ask, max_tokens=24, logprobs=2, extra_body=extra).choices[0]
    expect(whole.text, tokenizer.decode(whole.token_ids), "the text")
    expect(any(token.startswith("bytes:") for token in whole.logprobs.tokens), True, "a split")
    # The client's own type has no null for the reason of a chunk that does not end the choice.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = lenient.completions.create(**ask, max_tokens=24, stream=True, extra_body=extra)
    expect("".join(chunk.choices[0].text for chunk in chunks), whole.text, "the streamed text")
    stop = whole.text[1:3]
    stopped = client.completions.create(**ask, max_tokens=24, stop=stop).choices[0]
    expect((stopped.text, stopped.finish_reason), (whole.text.split(stop)[0], "stop"), "the stop")


def check_errors(client):
    for error, asker, changes in [
        (openai.AuthenticationError, client.with_options(api_key="other"), {}),
        (openai.NotFoundError, client, {"model": "other"}),
        (openai.BadRequestError, client, {"max_tokens": 10**6}),
    ]:
        with contextlib.suppress(error):
            expect(
                asker.completions.create(**{"model": "smol", "prompt": "x"} | changes),
                error,
                "an error",
            )


def main():
    tokenizer = AutoTokenizer.from_pretrained("target/engines/smollm2")
    with served(*FROM_HUB) as client:
        expect([model.id for model in client.models.list()], ["smol"], "the models")
        expect(client.models.retrieve("smol").id, "smol", "the model")
        check_prompts(client, tokenizer)
        check_chat(client)
        check_completion(client, tokenizer)
        check_errors(client)
    with served("--model=target/models/smollm2-gguf/smollm2.gguf") as client:
        check_prompts(client, tokenizer)
    print("the client got what it asked for")


if __name__ == "__main__":
    main()
