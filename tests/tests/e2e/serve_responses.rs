//! `/v1/responses`, which is a chat in another form.

use proofmark_tests::scripted::scripted_model;
use proofmark_tests::server::{CHAT, RESPONSES, Server, byte_model, with};
use serde_json::{Value, json};

use crate::serve_tools::{QWEN3, QWEN3_SCRIPT};

#[test]
fn its_items_are_the_thinking_the_text_and_the_calls_streamed_or_not() {
    let server = Server::on(scripted_model(QWEN3, QWEN3_SCRIPT), "--kv-tokens=4096");
    let tools = ["find", "wait"].map(|name| json!({"type": "function", "name": name}));
    let body = json!({"input": "hi", "tools": tools, "temperature": 0});
    let events = Vec::from_iter(server.stream(RESPONSES, body.clone()));
    for response in [&server.post(RESPONSES, &body), &events.last().unwrap()["response"]] {
        let items = response["output"].as_array().unwrap().iter();
        let said = items.map(|it| json!([it["type"], it["content"][0]["text"], it["name"]]));
        let expected = json!([
            ["reasoning", "No <tool_call> yet.", null],
            ["message", "I will look.", null],
            ["function_call", null, "find"],
            ["function_call", null, "wait"],
        ]);
        assert_eq!(Value::from_iter(said), expected, "a wrong response");
        assert_eq!(response["status"], "completed");
        assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
    }
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    let deltas = events.iter().filter(|event| event["type"] == "response.output_text.delta");
    assert_eq!(String::from_iter(deltas.map(|it| it["delta"].as_str().unwrap())), "I will look.");

    let cut = server.post(RESPONSES, &with(body.clone(), json!({"max_output_tokens": 2})));
    assert_eq!(cut["incomplete_details"]["reason"], "max_output_tokens", "a wrong response");
    for (more, name) in [
        (json!({"reasoning": {"summary": "auto", "efort": "none"}}), "`reasoning.efort`"),
        (json!({"client_metadata": {}, "max_output_tokens": 0}), "`max_output_tokens`"),
    ] {
        let why = server.refusal(RESPONSES, &with(body.clone(), more));
        assert!(why.contains(name), "{why}");
    }
    for name in ["previous_response_id", "conversation"] {
        let why = server.refusal(RESPONSES, &with(body.clone(), json!({name: "earlier"})));
        assert!(why.contains(name) && why.contains("stores nothing"), "{why}");
    }
}

/// Its prompts spell out every field of a chat.
fn verbatim_server() -> Server {
    let model = byte_model();
    let template = "{{ messages | tojson(sort_keys=true) }}{{ tools | tojson }}";
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    Server::on(model, "")
}

/// Returns an assistant's turn as a response's items, and as a chat's message.
fn turn(has_thought: bool, has_spoken: bool, calls: usize) -> (Vec<Value>, Value) {
    let mut items = Vec::new();
    let mut message = json!({"role": "assistant"});
    if has_thought {
        let content = json!([{"type": "reasoning_text", "text": "Hm."}]);
        items.push(json!({"type": "reasoning", "summary": [], "content": content}));
        message["reasoning_content"] = "Hm.".into();
    }
    if has_spoken {
        items.push(json!({"role": "assistant", "content": "So."}));
        message["content"] = "So.".into();
    }
    let call = |number: usize| {
        let id = format!("c{number}");
        let function = json!({"name": "find", "arguments": format!("{{\"a\": {number}}}")});
        items.push(with(function.clone(), json!({"type": "function_call", "call_id": id})));
        json!({"id": id, "type": "function", "function": function})
    };
    if calls > 0 {
        message["tool_calls"] = (0..calls).map(call).collect();
    }
    (items, message)
}

#[test]
fn the_items_of_any_turn_are_one_message() {
    let server = verbatim_server();
    // The prefix cache vouches only for whole blocks, so this fills the last one.
    let user = json!({"role": "user", "content": "x".repeat(32)});
    for (has_thought, has_spoken) in [(false, false), (false, true), (true, false), (true, true)] {
        for calls in usize::from(!has_spoken)..=3 {
            let (items, message) = turn(has_thought, has_spoken, calls);
            let messages = json!([user, message, user]);
            let chat = server.post(CHAT, &json!({"messages": messages, "max_tokens": 1}));
            let length = chat["usage"]["prompt_tokens"].as_u64().unwrap();
            let input = Vec::from_iter([&user].into_iter().chain(&items).chain([&user]));
            let body = json!({"input": input, "max_output_tokens": 1});
            let usage = server.post(RESPONSES, &body)["usage"].take();
            let found =
                json!([usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]]);
            assert_eq!(found, json!([length, (length - 1) / 32 * 32]), "a wrong prompt: {body}");
        }
    }
}

#[test]
fn its_input_is_the_prompt_of_the_same_chat() {
    let server = verbatim_server();
    let function =
        json!({"name": "find", "description": "Finds.", "parameters": {"type": "object"}});
    let call = json!({"name": "find", "arguments": "{\"b\": 1, \"a\": 2}"});
    let input = json!([
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]},
        with(call.clone(), json!({"type": "function_call", "call_id": "c"})),
        {"type": "function_call_output", "call_id": "c", "output": "found"},
    ]);
    let calls = json!([{"id": "c", "type": "function", "function": call}]);
    let messages = json!([
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": "found"},
    ]);
    let tools = json!([{"type": "function", "function": function}]);
    let chat = server.post(CHAT, &json!({"messages": messages, "tools": tools, "max_tokens": 1}));
    let tools = [with(json!({"type": "function"}), function)];
    let body = json!({"instructions": "Be brief.", "input": input, "tools": tools, "max_output_tokens": 1});
    let usage = server.post(RESPONSES, &body)["usage"].take();
    // Only the very same tokens are found in the prefix cache.
    let length = chat["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(usage["input_tokens"], length);
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], (length - 1) / 32 * 32);
    let other = server.post(RESPONSES, &json!({"input": "x".repeat(70), "max_output_tokens": 1}));
    let length = other["usage"]["input_tokens"].as_u64().unwrap();
    let details = json!({"cached_tokens": 0, "cache_write_tokens": length / 32 * 32});
    assert_eq!(other["usage"]["input_tokens_details"], details);
}
