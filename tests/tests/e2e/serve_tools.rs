//! Tool calls and thinking, in the format of each family, from models that follow a script.

use proofmark_tests::scripted::scripted_model;
use proofmark_tests::server::{CHAT, Server, with};
use serde_json::{Value, json};

/// Each has the marks by which its format is known.
pub const QWEN3: &str = "{# <tool_call> <think> #}{{ tools | tojson }}>";
const QWEN35: &str = "{# <tool_call> <function= <parameter= #}{{ tools | tojson }}<think>\n\n";
const LLAMA3: &str = "{# <|start_header_id|>ipython #}{{ tools | tojson }}>";
const GRANITE: &str = "{# <|tool_call|> #}{{ tools | tojson }}>";

fn asking(more: Value) -> Value {
    let properties = json!({"code": {"type": "string"}, "count": {"type": "integer"}});
    let find = json!({"name": "find", "parameters": {"type": "object", "properties": properties}});
    let tools =
        [find, json!({"name": "wait"})].map(|it| json!({"type": "function", "function": it}));
    let messages = json!([{"role": "user", "content": "hi"}]);
    with(json!({"messages": messages, "tools": tools, "temperature": 0}), more)
}

/// Joins a message, or the deltas of one.
fn joined(choices: &[Value], field: &str) -> Value {
    let parts = || choices.iter().map(|choice| &choice[field]);
    let text = |name| String::from_iter(parts().filter_map(|part| part[name].as_str()));
    let calls = parts().filter_map(|part| part["tool_calls"].as_array()).flatten();
    let calls = calls.enumerate().map(|(index, call)| {
        assert!(call["id"].is_string() && call["type"] == "function");
        assert!(field == "message" || call["index"] == index);
        let arguments = call["function"]["arguments"].as_str().unwrap();
        json!([call["function"]["name"], serde_json::from_str::<Value>(arguments).unwrap()])
    });
    let finish = &choices.last().unwrap()["finish_reason"];
    json!([text("reasoning_content"), text("content"), Vec::from_iter(calls), finish])
}

/// `expected` has the thinking, the content, the calls and the reason of the end.
#[track_caller]
fn check(template: &str, pieces: &[&str], more: Value, expected: Value) {
    let server = Server::on(scripted_model(template, pieces), "--kv-tokens=4096");
    let body = asking(more);
    let whole = server.post(CHAT, &body)["choices"][0].take();
    assert_eq!(joined(&[whole], "message"), expected, "a wrong message");
    let chunks = Vec::from_iter(server.stream(CHAT, body).map(|mut it| it["choices"][0].take()));
    assert_eq!(joined(&chunks, "delta"), expected, "a wrong message");
}

pub const QWEN3_SCRIPT: &[&str] = &[
    "<thi",
    "nk>\nNo <tool_call> yet.\n</th",
    "ink>\n\n",
    "I will look.\n<tool",
    "_call>\n{\"name\": \"find\", \"arguments\": {\"code\": \"</tool_call>\"",
    ", \"count\": 2}}\n</tool_call>\n",
    "<tool_call>\n{\"name\": \"wait\", \"arguments\": {}}\n</tool_call>",
];

#[test]
fn each_familys_calls_and_thinking_come_apart_streamed_or_not() {
    let find = |code| json!(["find", {"code": code, "count": 2}]);
    let wait = json!(["wait", {}]);
    let both = json!([find("</tool_call>"), wait]);
    let thought = "No <tool_call> yet.";
    check(QWEN3, QWEN3_SCRIPT, json!({}), json!([thought, "I will look.", both, "tool_calls"]));
    let first = json!([thought, "I will look.", [both[0]], "tool_calls"]);
    check(QWEN3, QWEN3_SCRIPT, json!({"parallel_tool_calls": false}), first);

    let pieces = [
        "Hm.\n</think>",
        "\n\n<tool_call>\n<function=find>\n<parameter=code>\n",
        "007\n 1\n</parameter>\n<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=find>\n<parameter=code>\n7\n</parameter>\n</function>\n</tool_call>",
    ];
    let calls = json!([find("007\n 1"), ["find", {"code": "7"}]]);
    check(QWEN35, &pieces, json!({}), json!(["Hm.", "", calls, "tool_calls"]));

    let call = "{\"name\": \"find\", \"parameters\": {\"code\": \";\", \"count\": 2}}";
    for pieces in [&[call][..], &["<|python_tag|>", call]] {
        check(LLAMA3, pieces, json!({}), json!(["", "", [find(";")], "tool_calls"]));
    }
    let list = "[{\"name\": \"find\", \"arguments\": {\"code\": \"]\", \"count\": 2}}, {\"name\": \"wait\"}]";
    for pieces in [&[list][..], &["<|tool_call|>", list]] {
        check(GRANITE, pieces, json!({}), json!(["", "", [find("]"), wait], "tool_calls"]));
    }
}

#[test]
fn a_string_argument_comes_back_as_it_was_written_in_each_format() {
    let edges = ["", " ", "    ", "\t", "\n", "\n\n", "\r\n", "\"", "\\", "<", "é"];
    let codes = edges.map(|edge| format!("{edge}a <b>{edge}c{edge}"));
    let codes = Vec::from_iter(codes.iter().map(String::as_str).chain(edges));
    let each = |write: fn(&str) -> String| Vec::from_iter(codes.iter().map(|code| write(code)));
    let objects = each(|code| json!({"name": "find", "arguments": {"code": code}}).to_string());
    let functions = each(|code| {
        format!("<function=find>\n<parameter=code>\n{code}\n</parameter>\n</function>")
    });
    let tagged = |calls: &[String]| {
        String::from_iter(calls.iter().map(|call| format!("<tool_call>\n{call}\n</tool_call>\n")))
    };
    let calls = Vec::from_iter(codes.iter().map(|code| json!(["find", {"code": code}])));
    for (template, text) in [
        (QWEN3, tagged(&objects)),
        (QWEN35, format!("</think>{}", tagged(&functions))),
        (LLAMA3, objects.join("; ")),
        (GRANITE, format!("[{}]", objects.join(", "))),
    ] {
        check(template, &[&text], json!({}), json!(["", "", calls, "tool_calls"]));
    }
}

#[test]
fn a_mark_is_found_wherever_two_tokens_split_it() {
    let text = "<think>Hm.</think>So.<tool_call>{\"name\": \"wait\"}</tool_call>";
    let expected = json!(["Hm.", "So.", [["wait", {}]], "tool_calls"]);
    // A piece of one byte would be a token twice over.
    for split in 2..=text.find('{').unwrap() {
        check(QWEN3, &<[&str; 2]>::from(text.split_at(split)), json!({}), expected.clone());
    }
}

#[test]
fn what_is_no_whole_call_of_a_given_tool_stays_text() {
    for (template, text) in [
        (QWEN3, "  Less <tool than <think> this \n"),
        (QWEN3, "So: <tool_call>\n{\"name\": \"find\", \"arguments\": {\"co"),
        (QWEN3, "<tool_call>\n{\"name\": \"other\", \"arguments\": {}}\n</tool_call>"),
        (LLAMA3, "{\"name\": \"Ada\", \"parameters\": {}}"),
        (GRANITE, "[1, 2]"),
    ] {
        check(template, &[text], json!({}), json!(["", text, [], "stop"]));
    }
    let all = QWEN3_SCRIPT.concat();
    let unparted = json!({"tool_choice": "none", "separate_reasoning": false});
    check(QWEN3, QWEN3_SCRIPT, unparted, json!(["", all, [], "stop"]));
    let cut = json!(["No <tool_call> yet.\n</th", "", [], "length"]);
    check(QWEN3, QWEN3_SCRIPT, json!({"max_tokens": 2}), cut);
}

#[test]
fn a_forced_call_and_a_schema_leave_the_thinking_free() {
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "wait"}}});
    let script = ["Hm {.\n</think>", "I would rather talk."];
    check(QWEN35, &script, named, json!(["Hm {.", "", [["wait", {}]], "tool_calls"]));
    let format =
        json!({"type": "json_schema", "json_schema": {"schema": {"const": "<tool_call>"}}});
    let script = ["<think>Hm {.</think>", "\"<tool_call>\""];
    let expected = json!(["Hm {.", "\"<tool_call>\"", [], "stop"]);
    check(QWEN3, &script, json!({"response_format": format}), expected);
}

#[test]
fn an_answer_ends_for_its_length_only_if_the_limit_cuts_it() {
    let server = Server::on(scripted_model(QWEN3, QWEN3_SCRIPT), "--kv-tokens=4096");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": "yes"}}});
    for (more, reason) in [
        (json!({"response_format": format}), "stop"),
        (json!({"stop": "look"}), "stop"),
        (json!({"tool_choice": "none"}), "stop"),
        (json!({}), "tool_calls"),
    ] {
        let body = asking(more);
        let whole = server.post(CHAT, &body)["usage"]["completion_tokens"].as_u64().unwrap();
        for (limit, expected) in [(whole - 1, "length"), (whole, reason), (whole + 1, reason)] {
            let answer = server.post(CHAT, &with(body.clone(), json!({"max_tokens": limit})));
            assert_eq!(answer["choices"][0]["finish_reason"], expected, "a wrong ending: {answer}");
        }
    }
}

#[test]
fn a_strict_tool_leaves_the_thinking_free_and_holds_a_later_call() {
    let function = json!({"name": "wait", "strict": true});
    let strict = json!({"tools": [{"type": "function", "function": function}]});
    for (template, opening) in [(QWEN3, "<think>No "), (QWEN35, "No ")] {
        let script = [opening, "<tool_call>", " yet.</think>", "Hello"];
        check(
            template,
            &script,
            strict.clone(),
            json!(["No <tool_call> yet.", "Hello", [], "stop"]),
        );
    }
    let script = ["<think>Hm.</think>", "So. ", "<tool_call>", "nonsense"];
    let server = Server::on(scripted_model(QWEN3, &script), "--kv-tokens=4096");
    let answer = server.post(CHAT, &asking(with(strict, json!({"max_tokens": 60}))));
    assert!(!answer.to_string().contains("<tool_call>nonsense"), "{answer}");
    // The script never names the tool, so only the grammar can have.
    assert!(answer["choices"][0]["message"].to_string().contains("wait"), "{answer}");
}

#[test]
fn a_bare_argument_is_a_string_however_its_schema_says_so() {
    let script = [
        "</think><tool_call>\n<function=f>\n<parameter=a>\n123\n</parameter>\n</function>\n</tool_call>",
    ];
    let reference = json!({"$ref": "#/$defs/text"});
    for (schema, value) in [
        (json!({"anyOf": [reference, {"type": "null"}]}), json!("123")),
        (json!({"oneOf": [{"const": "123"}, {"enum": ["4", null]}]}), json!("123")),
        (json!({"enum": ["4", 123]}), json!(123)),
        (json!({"$ref": "#/$defs/loop"}), json!(123)),
    ] {
        let definitions = json!({"text": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}});
        let function =
            json!({"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}});
        let tools = json!({"tools": [{"type": "function", "function": function}]});
        check(QWEN35, &script, tools, json!(["", "", [["f", {"a": value}]], "tool_calls"]));
    }
}

#[test]
fn a_message_that_would_be_lost_is_refused() {
    let template =
        "{% for it in messages if it.role in ['user', 'ipython'] %}{{ it.content }}{% endfor %}>";
    let server = Server::on(scripted_model(template, &["Hello"]), "--kv-tokens=4096");
    let asking = |message| json!({"messages": [message]});
    server.post(CHAT, &asking(json!({"role": "ipython", "content": "hi"})));
    for (message, cause) in [
        (json!({"role": "User", "content": "hi"}), "the role \"User\""),
        (json!({"role": "user", "text": "hi"}), "no `content`"),
    ] {
        let why = server.refusal(CHAT, &asking(message));
        assert!(why.contains(cause), "`{cause}` is not in: {why}");
    }
}

#[test]
fn tools_and_schemas_that_cannot_be_honoured_are_refused_by_name() {
    let server = Server::start("");
    let format = |schema: Value| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        json!({"tools": null, "response_format": format})
    };
    let lenient = json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}});
    let named = json!({"type": "function", "function": {"name": "other"}});
    for (more, cause) in [
        (json!({}), "chat template has no use for `tools`"),
        (json!({"tools": [{"type": "web_search"}]}), "`tools[0]"),
        (json!({"tool_choice": named}), "`other`"),
        (json!({"tool_choice": "required", "tools": []}), "`tool_choice`"),
        (json!({"tool_choice": "required", "stop": "}"}), "`stop`"),
        (format(lenient), "uniqueItems"),
        (format(json!({"$ref": "https://page.invalid/schema"})), "page.invalid"),
        (format(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (format(json!({"items": {"minProperties": 2}})), "`minProperties`"),
        (format(json!({"minimum": 1u64 << 60})), "`minimum`"),
        (format(json!({"properties": {"const": {"const": [1u64 << 60]}}})), "`const`"),
        (format(json!({"type": "string", "pattern": "^(?!a)b$"})), "`pattern`: look-around"),
        (format(json!({"oneOf": [{"type": "number"}, {"type": "integer"}]})), "use `anyOf`"),
        (format(json!({"$ref": "#"})), "no text can fit it"),
        (format(json!({"enum": Vec::from_iter(0..100_000)})), "too large"),
        (json!({"tools": null, "response_format": {"type": "regex"}}), "`response_format.type`"),
    ] {
        let why = server.refusal(CHAT, &asking(more));
        assert!(why.contains(cause), "`{cause}` is not in: {why}");
    }
}
