"""Real clients on trained weights: `openai` and LangChain on Granite, and lm-eval on SmolLM2."""

import json
import os
import sys
import tempfile
from pathlib import Path

import openai
import pydantic
from serving import expect, served

GRANITE = [
    "--model=ibm-granite/granite-3.1-1b-a400m-instruct",
    "--revision=0da7a48b0276d500ce5922fd2b33944091fc6c09",
]
SMOLLM2 = "target/engines/smollm2"
ASK = {"model": "granite", "temperature": 0}
WEATHER = [{"role": "user", "content": "What is the weather in Paris? Use the tool."}]
REPORT = "The temperature in Paris is 17 degrees."
ADA = "Ada is 36 years old. Give her name and age as JSON."
QUESTIONS = [
    ("The capital of France is", ["Rome", "Paris", "a kind of cheese"], 1),
    ("Water freezes at", ["zero degrees Celsius", "noon", "100 °C"], 0),
    ("A spider has this many legs:", ["6", "two", "eight", "1,000"], 2),
    ("Grüße is a word of", ["German", "日本語"], 0),
    ("Count on:  1  2\n\n 3", ["4", "9"], 0),
    ("The square root of 169 is", ["12", "13", "14"], 1),
]


class Person(pydantic.BaseModel):
    """A person."""

    name: str
    age: int


class get_weather(pydantic.BaseModel):  # noqa: N801
    """Get the current weather in a city."""

    city: str


def check_openai(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "http_client": direct, "_strict_response_validation": True}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", **options)
    function = {"name": "get_weather", "description": get_weather.__doc__}
    function["parameters"] = get_weather.model_json_schema()
    ask = ASK | {"tools": [{"type": "function", "function": function}], "max_tokens": 60}
    choice = client.chat.completions.create(messages=WEATHER, **ask).choices[0]
    calls = [
        (it.function.name, json.loads(it.function.arguments))
        for it in choice.message.tool_calls or []
    ]
    expect(
        (calls, choice.finish_reason), ([("get_weather", {"city": "Paris"})], "tool_calls"), choice
    )
    with client.chat.completions.stream(messages=WEATHER, **ask) as stream:
        streamed = stream.get_final_completion().choices[0].message.tool_calls[0].function
    expect((streamed.name, json.loads(streamed.arguments)), calls[0], "the streamed call")

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": REPORT}
    second = client.chat.completions.create(messages=[*WEATHER, choice.message, result], **ask)
    expect("17" in (second.choices[0].message.content or ""), True, second.choices[0])
    expect(second.usage.prompt_tokens_details.cached_tokens > 100, True, "the second turn's reuse")

    messages = [{"role": "user", "content": ADA}]
    parsed = client.chat.completions.parse(messages=messages, response_format=Person, **ASK)
    expect(parsed.choices[0].message.parsed, Person(name="Ada", age=36), "the parsed answer")
    with client.responses.stream(input=ADA, text_format=Person, **ASK) as stream:
        expect(
            stream.get_final_response().output_parsed, Person(name="Ada", age=36), "the response"
        )
    response = client.responses.create(
        input=WEATHER, tools=[{"type": "function"} | function], **ASK
    )
    expect([(it.name, json.loads(it.arguments)) for it in response.output], calls, "its call")


def check_langchain(url):
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, max_tokens=60, **ASK)
    calls = chat.bind_tools([get_weather]).invoke(WEATHER).tool_calls
    expect(
        [(it["name"], it["args"]) for it in calls], [("get_weather", {"city": "Paris"})], "a call"
    )
    for method in ("json_schema", "function_calling"):
        person = chat.with_structured_output(Person, method=method).invoke(ADA)
        expect(person, Person(name="Ada", age=36), f"the output by {method}")


def scores(folder, model, arguments):
    """Returns the task's metrics, and each choice's log-likelihood with whether it is greedy."""
    import lm_eval

    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": f"{folder}/data.jsonl"}, "cache_dir": folder},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    options = {"tasks": [task], "task_manager": manager, "batch_size": 4, "bootstrap_iters": 0}
    found = lm_eval.simple_evaluate(model, arguments, device="cpu", **options)
    metrics = [found["results"]["local"][name] for name in ("acc,none", "acc_norm,none")]
    return metrics, [it for sample in found["samples"]["local"] for it in sample["filtered_resps"]]


def check_lm_eval():
    import lm_eval.tasks  # noqa: F401

    flags = [f"--model={SMOLLM2}", "--precision=f32"]
    with tempfile.TemporaryDirectory() as folder, served(*flags) as url:
        rows = (dict(zip(("question", "choices", "answer"), it, strict=True)) for it in QUESTIONS)
        Path(folder, "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        ours = scores(
            folder, "local-completions", {"model": SMOLLM2, "base_url": f"{url}/v1/completions"}
        )
        theirs = scores(folder, "hf", {"pretrained": SMOLLM2, "dtype": "float32"})
    error = max(abs(a[0] - b[0]) for a, b in zip(ours[1], theirs[1], strict=True))
    expect(error < 1e-3, True, f"log-likelihoods that are {error} apart")
    expect([it[1] for it in ours[1]], [it[1] for it in theirs[1]], "which choices are greedy")
    expect(ours[0], theirs[0], "the scores")


def main():
    os.environ |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_DATASETS_OFFLINE": "1"}
    if sys.argv[1] == "lm-eval":
        check_lm_eval()
    else:
        with served(*GRANITE, "--served-model-name=granite") as url:
            check_openai(url)
            check_langchain(url)
    print("the client got what it asked for")


if __name__ == "__main__":
    main()
