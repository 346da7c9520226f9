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

#[test]
fn its_input_is_the_prompt_of_the_same_chat() {
    let model = byte_model();
    let template = "{{ messages | tojson(sort_keys=true) }}{{ tools | tojson }}";
    std::fs::write(model.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::on(model, "");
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
