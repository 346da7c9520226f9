"""A model that babbles is held to schemas and forced calls. `jsonschema` judges its answers."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
from serving import END, byte_model, expect, post, served
from tokenizers import Tokenizer

CHOICES = 16
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
VALUES = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[0-9]{3}$"},
    {"type": "string", "format": "ipv4"},
    {"type": "string", "enum": ["7", "true", '"a"', "</tool_call>", "\n</parameter>"]},
    {"type": ["string", "null"]},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 12},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"type": "number", "exclusiveMinimum": 1, "maximum": 1.5},
    {"type": "number", "minimum": -0.5, "exclusiveMaximum": 0},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"anyOf": [{"type": "boolean"}, {"const": [1, "é"]}]},
    {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 3},
    {"$ref": "#/$defs/tree"},
]
TEMPLATES = {
    "Qwen3": "<tool_call>",
    "Qwen3.5": "<tool_call> <function= <parameter=",
    "Llama 3": "<|start_header_id|>ipython",
    "Granite": "<|tool_call|>",
}
ASKED = [{"role": "user", "content": "hi"}]


def holding(value):
    properties = {"it": value, "flag": {"type": "boolean"}}
    closed = {"required": ["it"], "additionalProperties": False, "$defs": {"tree": TREE}}
    return {"type": "object", "properties": properties} | closed


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def finished(url, bias, **fields):
    """Returns the messages that were not cut short. The bias makes most of them end."""
    body = {"messages": ASKED, "n": CHOICES, "seed": 1, "temperature": 2, "max_tokens": 400}
    answer = post(f"{url}/v1/chat/completions", **body, logit_bias=bias, **fields)
    expect(answer.get("error"), None, fields)
    messages = [it["message"] for it in answer["choices"] if it["finish_reason"] != "length"]
    expect(len(messages) > 0, True, f"the end of any answer to {fields}")
    return messages


def validate(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as why:
        expect(str(why), None, f"{text!r} under {schema}")


def check_formats(url, bias):
    for schema in [*VALUES[:-1], *map(holding, VALUES)]:
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        for message in finished(url, bias, response_format=wanted):
            validate(message["content"], schema)
    for message in finished(url, bias, response_format={"type": "json_object"}):
        validate(message["content"], {"type": "object"})


def check_calls(url, bias, family):
    # Random bytes never close a plain string of Qwen3.5's, which ends at a long tag.
    values = VALUES[1:] if family == "Qwen3.5" else VALUES
    schemas = {f"f{number}": holding(value) for number, value in enumerate(values)}
    tools = [tool(*it) for it in schemas.items()]
    named = [{"type": "function", "function": {"name": name}} for name in schemas]
    for choice in ["required", *named]:
        for message in finished(url, bias, tools=tools, tool_choice=choice):
            calls = [it["function"] for it in message.get("tool_calls", [])]
            expect((bool(calls), message["content"]), (True, None), f"a forced call of {family}")
            if choice != "required":
                expect([it["name"] for it in calls], [choice["function"]["name"]], "the tool")
            for call in calls:
                validate(call["arguments"], schemas[call["name"]])


def check_neighbours(url):
    def answer(fields):
        body = {"prompt": "a", "seed": 2, "max_tokens": 300, "logprobs": 0, "ignore_eos": True}
        return post(f"{url}/v1/completions", **body, **fields)["choices"]

    requests = [{}, {"response_format": {"type": "json_object"}}, {"presence_penalty": 1}]
    alone = [answer(fields) for fields in requests]
    with ThreadPoolExecutor(12) as pool:
        expect(list(pool.map(answer, requests * 4)) == alone * 4, True, "its bits among others")


def main():
    for family, marks in TEMPLATES.items():
        with tempfile.TemporaryDirectory() as folder:
            model = byte_model(
                Path(folder), chat_template=f"{{# {marks} #}}{{{{ tools | length if tools }}}}>"
            )
            closing = Tokenizer.from_file(f"{folder}/tokenizer.json").encode('"]}').ids
            bias = dict.fromkeys([*closing, END], 5)
            with served(f"--model={model}") as url:
                if family == "Qwen3":
                    check_formats(url, bias)
                    check_neighbours(url)
                check_calls(url, bias, family)
    print("the client got what it asked for")


if __name__ == "__main__":
    main()
