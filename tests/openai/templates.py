"""Chat prompts against `apply_chat_template`: over real templates, and over Jinja's idioms."""

import copy
import html
import json
import tempfile
from pathlib import Path

from idioms import IDIOMS, VARIABLES
from serving import byte_model, expect, post, served
from transformers import AutoTokenizer

FOLDERS = ["target/engines/source/models/templates", "target/engines/trl-templates"]
LEAST_TEMPLATES = 250
# It adds its tools to a `safe` text, so Python escapes them as HTML. The engine does not.
ESCAPES_TOOLS = "meetkai-functionary-medium-v3.1.jinja"
PARAMETERS = {
    "type": "object",
    "properties": {
        "place": {"type": "string", "description": "Grüße & <b>'both'</b> \"kinds\""},
        "days": {"type": "integer", "description": "How many", "minimum": 1, "default": 3},
        "unit": {"type": ["string", "null"], "description": "Which", "enum": ["°C", "K"]},
        "at": {"type": "array", "description": "Where", "items": {"type": "number"}},
        "extra": {
            "type": "object",
            "description": "More",
            "properties": {"a": {"type": "boolean"}},
        },
    },
    "required": ["place"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "weather", "description": "Tells\nthe weather.", "parameters": PARAMETERS},
    {"name": "now", "description": "", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {"place": "Köln 'x'", "days": 2, "unit": None, "at": [1e-7, 2.0], "extra": {"a": True}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


ASKED = said("user", "Is it warm?")
CALLS = [call(1, "weather", ARGUMENTS), call(2, "now", {})]
RESULTS = [said("tool", '{"warm": true}', tool_call_id=it["id"]) for it in CALLS]
TURNS = [
    said("system", " Be brief. "),
    said("user", "Grüß dich 🦀 <b>{{ 1 }}</b>\n"),
    said("assistant", "<think>\nhm\n</think>\n\nHello."),
    ASKED,
]
CHATS = [
    ([ASKED], None, {}),
    (TURNS, None, {"enable_thinking": False}),
    (TURNS, TOOLS, {"enable_thinking": True}),
    ([ASKED, said("assistant", None, tool_calls=CALLS[:1]), RESULTS[0]], TOOLS, {}),
    (
        [ASKED, said("assistant", "So.", reasoning_content="Hm.", tool_calls=CALLS), *RESULTS],
        TOOLS,
        {},
    ),
    (
        [
            *TURNS,
            said("assistant", "", tool_calls=CALLS[:1]),
            RESULTS[0],
            said("assistant", "Yes."),
            ASKED,
        ],
        TOOLS,
        {},
    ),
]


def rendered(tokenizer, template, messages, tools, variables):
    """Returns None if the template refuses."""
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, **options, **variables)
    except Exception:
        return None


def wanted_prompt(tokenizer, template, messages, *rest):
    """A null content stays null, unless the template fails on that or prints it."""
    blank = [message | {"content": message["content"] or ""} for message in messages]
    as_given, as_blank = (rendered(tokenizer, template, it, *rest) for it in (messages, blank))
    if as_given is None or (as_blank and as_given.count("None") > as_blank.count("None")):
        return as_blank
    return as_given


def as_clients_send(messages):
    messages = copy.deepcopy(messages)
    for message in messages:
        for each in message.get("tool_calls", []):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return messages


def difference(url, tokenizer, wanted, messages, **more):
    """Returns None if the server's prompt is `wanted`."""
    body = {"messages": as_clients_send(messages), "max_tokens": 1, "return_token_ids": True}
    answer = post(f"{url}/v1/chat/completions", **body, **more)
    if "error" in answer:
        return answer["error"]["message"]
    if answer["prompt_token_ids"] == tokenizer.encode(wanted, add_special_tokens=False):
        return None
    found = tokenizer.decode(answer["prompt_token_ids"])
    at = next((at for at, (a, b) in enumerate(zip(found, wanted, strict=False)) if a != b), 0)
    near = slice(max(at - 30, 0), at + 60)
    return f"{found[near]!r}, not {wanted[near]!r}"


def template_differences(model, tokenizer):
    paths = [path for folder in FOLDERS for path in sorted(Path(folder).glob("*.jinja"))]
    templates = {path.read_text(): path for path in paths}
    assert len(templates) >= LEAST_TEMPLATES, "run .ci/engines"
    compared = 0
    for template, path in templates.items():
        wanted = [wanted_prompt(tokenizer, template, *chat) for chat in CHATS]
        if path.name == ESCAPES_TOOLS:
            wanted = [html.unescape(text) for text in wanted]
        if not any(wanted):
            continue
        with served(f"--model={model}", f"--chat-template={path}", "--threads=1") as url:
            for number, (messages, tools, variables) in enumerate(CHATS):
                if not wanted[number]:
                    continue
                # With "none", a template that has no use for tools is not refused.
                more = {"tools": tools, "tool_choice": "none", "chat_template_kwargs": variables}
                compared += 1
                if why := difference(url, tokenizer, wanted[number], messages, **more):
                    yield f"{path.name}, chat {number}: {why}"
    print(f"{compared} prompts of {len(templates)} templates")


def idiom_differences(model, tokenizer):
    path = model / "idiom.jinja"
    for idiom in IDIOMS:
        template = f"[{idiom}]"
        path.write_text(template)
        wanted = rendered(tokenizer, template, [ASKED], None, VARIABLES)
        assert wanted is not None, idiom
        try:
            with served(f"--model={model}", f"--chat-template={path}", "--threads=1") as url:
                why = difference(url, tokenizer, wanted, [ASKED], chat_template_kwargs=VARIABLES)
        except json.JSONDecodeError:
            why = "the server does not start"
        if why:
            yield f"{idiom}: {why}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = byte_model(Path(folder))
        with served(f"--model={model}"):
            pass
        tokenizer = AutoTokenizer.from_pretrained(model)
        for differences in (idiom_differences, template_differences):
            found = list(differences(model, tokenizer))
            print(*found, sep="\n")
            expect(len(found), 0, "this many prompts")
    print("the client got what it asked for")


if __name__ == "__main__":
    main()
