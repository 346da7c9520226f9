//! What `proofmark-engine serve` answers.

use std::fs;

use proofmark_tests::server::{
    CHAT, COMPLETE, END, START, Server, answered, byte_model, json_of, token_ids, with,
};
use serde_json::{Value, json};

/// Nearly random bytes.
fn noisy(more: Value) -> Value {
    let body = json!({
        "model": "tiny", "prompt": "abc", "max_tokens": 600, "temperature": 3, "seed": 1,
        "return_token_ids": true,
    });
    with(body, more)
}

fn usage(prompt: usize, made: usize) -> Value {
    json!({
        "prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made,
        "prompt_tokens_details": {"cached_tokens": 0},
    })
}

fn text(chunks: &[Value]) -> String {
    chunks.iter().filter_map(|chunk| chunk["choices"][0]["text"].as_str()).collect()
}

fn spelled(ids: &[u64]) -> String {
    let bytes = Vec::from_iter(ids.iter().filter_map(|id| u8::try_from(*id).ok()));
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn a_character_split_across_tokens_streams_whole() {
    let server = Server::start("");
    let chunks = Vec::from_iter(server.stream(COMPLETE, noisy(json!({}))));
    let (ids, whole) = (token_ids(&chunks), [server.post(COMPLETE, &noisy(json!({})))]);
    assert!(spelled(&ids).chars().any(|c| !c.is_ascii() && c != char::REPLACEMENT_CHARACTER));
    assert_eq!(text(&chunks), spelled(&ids), "a character was split");
    assert_eq!((text(&whole), token_ids(&whole)), (spelled(&ids), ids));
}

#[test]
fn a_stop_string_ends_the_text_before_any_of_it_is_sent() {
    let server = Server::start("");
    let ids = token_ids(&[server.post(COMPLETE, &noisy(json!({})))]);
    let at = 20 + ids[20..].windows(3).position(|ids| ids.iter().all(|id| *id < 128)).unwrap();
    let stop = spelled(&ids[at..at + 3]);
    let body =
        noisy(json!({"stop": ["never so", stop], "stream_options": {"include_usage": true}}));
    let (chunks, whole) =
        (Vec::from_iter(server.stream(COMPLETE, body.clone())), server.post(COMPLETE, &body));
    assert_eq!(text(&chunks), spelled(&ids[..at]), "a wrong stop");
    assert_eq!(whole["choices"][0]["text"], spelled(&ids[..at]), "a wrong stop");
    assert_eq!(whole["choices"][0]["finish_reason"], "stop");
    let usage = usage(4, at + 3);
    assert_eq!([&whole["usage"], &chunks.last().unwrap()["usage"]], [&usage; 2]);

    // What only began a stop string is text after all.
    let short = [server.post(COMPLETE, &with(body, json!({"max_tokens": at + 2})))];
    assert_eq!(text(&short), spelled(&ids[..at + 2]), "a wrong stop");
    assert_eq!(short[0]["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_chat_goes_through_the_checkpoints_template_and_ends_at_its_end_token() {
    let parts = json!([{"type": "text", "text": "{{ 1 }}"}, {"type": "text", "text": "<b>"}]);
    let body = json!({
        "messages": [{"role": "developer", "content": "hi"}, {"role": "user", "content": parts}],
        "max_completion_tokens": 3000, "temperature": 9, "seed": 1, "return_token_ids": true,
    });
    let prompt = |server: &Server, more| {
        let answer =
            server.post(CHAT, &with(with(body.clone(), more), json!({"max_completion_tokens": 1})));
        serde_json::from_value::<Vec<u64>>(answer["prompt_token_ids"].clone()).unwrap()
    };
    let server = Server::start("");
    let ids = |text: &str| Vec::from_iter([START].into_iter().chain(text.bytes().map(u64::from)));
    let turns = "SYSTEM: hi\nUSER: {{ 1 }}\n<b>\n";
    assert_eq!(prompt(&server, json!({})), ids(&format!("{turns}>")), "a wrong chat");
    let cued = prompt(&server, json!({"chat_template_kwargs": {"cue": "?"}}));
    assert_eq!(cued, ids(&format!("{turns}?")), "a wrong chat");

    let (whole, chunks) =
        ([server.post(CHAT, &body)], Vec::from_iter(server.stream(CHAT, body.clone())));
    assert_eq!(token_ids(&whole).last(), Some(&END), "a wrong chat");
    let deltas = chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str());
    let message = json!({"role": "assistant", "content": String::from_iter(deltas)});
    assert_eq!(whole[0]["choices"][0]["message"], message);
    assert_eq!(chunks[0]["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
    let going_on = server.post(CHAT, &with(body.clone(), json!({"ignore_eos": true})));
    assert_eq!(going_on["usage"]["completion_tokens"], 3000);

    let newer = byte_model();
    fs::write(newer.path().join("chat_template.jinja"), "{{ bos_token }}x\r\ny\r\n").unwrap();
    assert_eq!(prompt(&Server::on(newer, ""), json!({})), ids("x\ny"), "a wrong chat");
}

#[test]
fn each_prompt_and_repeat_is_a_choice_with_its_own_log_probabilities() {
    let server = Server::start("");
    let ask =
        |more| server.post(COMPLETE, &with(noisy(json!({"max_tokens": 9, "logprobs": 3})), more));
    let all = ask(json!({"prompt": [[1, 2], [3]], "n": 2}));
    let alone =
        |prompt: Value, seed| ask(json!({"prompt": prompt, "seed": seed}))["choices"][0].take();
    for (index, choice) in [alone(json!([1, 2]), 1), alone(json!([1, 2]), 2), alone(json!([3]), 1)]
        .into_iter()
        .enumerate()
    {
        assert_eq!(all["choices"][index], with(choice, json!({"index": index})));
    }
    assert_eq!(all["usage"], usage(3, 36));

    let messages = json!([{"role": "user", "content": "hi"}]);
    let body = json!({
        "messages": messages, "max_tokens": 40, "temperature": 0, "logprobs": true,
        "top_logprobs": 2, "ignore_eos": true, "return_token_ids": true,
    });
    let chat = [server.post(CHAT, &body)];
    let listed = chat[0]["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert_eq!(listed.len(), 40);
    for (entry, id) in listed.iter().zip(token_ids(&chat)).filter(|(_, id)| *id < START) {
        let top = &entry["top_logprobs"];
        assert_eq!((&entry["bytes"], &top[0]["bytes"]), (&json!([id]), &json!([id])));
        assert!(
            entry["logprob"] == top[0]["logprob"]
                && top[1]["logprob"].as_f64() <= top[0]["logprob"].as_f64()
        );
    }
}

#[test]
fn a_tokens_offset_counts_the_characters_before_it() {
    let answer = [Server::start("").post(COMPLETE, &noisy(json!({"logprobs": 0})))];
    let ids = token_ids(&answer);
    assert!(!spelled(&ids).is_ascii());
    let offsets = &answer[0]["choices"][0]["logprobs"]["text_offset"];
    // After an ASCII byte, no part of a character is held back.
    for position in (1..ids.len()).filter(|position| ids[position - 1] < 128) {
        assert_eq!(offsets[position], spelled(&ids[..position]).chars().count());
    }
}

#[test]
fn a_bad_request_is_told_why_and_harms_no_other() {
    let server = Server::start("");
    let expected = token_ids(&[server.post(COMPLETE, &noisy(json!({"max_tokens": 3000})))]);
    let beside = server.stream(COMPLETE, noisy(json!({"max_tokens": 3000})));
    let said =
        |role: &str, content: Value| json!({"messages": [{"role": role, "content": content}]});
    let refusals = [
        (COMPLETE, json!({}), 400, "`prompt` is missing"),
        (COMPLETE, json!({"prompt": []}), 400, "prompt is empty"),
        (COMPLETE, json!({"prompt": [258]}), 400, "outside the vocabulary"),
        (COMPLETE, json!({"prompt": [-1]}), 400, "`prompt`"),
        (COMPLETE, noisy(json!({"max_tokens": 1 << 20})), 400, "context"),
        (COMPLETE, noisy(json!({"max_tokens": 0})), 400, "no tokens"),
        (COMPLETE, noisy(json!({"temperature": "hot"})), 400, "`temperature`"),
        (COMPLETE, noisy(json!({"top_p": 2})), 400, "`top_p`"),
        (COMPLETE, noisy(json!({"logprobs": 21})), 400, "at most 20"),
        (COMPLETE, noisy(json!({"n": 100_000})), 400, "choices"),
        (COMPLETE, noisy(json!({"stop": "x".repeat(2000)})), 400, "stop string"),
        (COMPLETE, noisy(json!({"max_tokens": 99_999, "logprobs": 20})), 400, "stream it"),
        (CHAT, json!({"messages": vec![json!({"role": "u"}); 200_000]}), 400, "strings"),
        (CHAT, json!({"messages": [{"role": "u", "tool_calls": [{}]}]}), 400, "`tool_calls`"),
        ("/tokenize", json!({"prompt": "a", "more": 1}), 400, "unknown field `more`"),
        (COMPLETE, noisy(json!({"repeat_penalty": 1.1})), 400, "`repeat_penalty` is not"),
        (COMPLETE, noisy(json!({"presence_penalty": 2.5})), 400, "`presence_penalty`"),
        (COMPLETE, noisy(json!({"frequency_penalty": -3})), 400, "`frequency_penalty`"),
        (COMPLETE, noisy(json!({"repetition_penalty": 0})), 400, "`repetition_penalty`"),
        (COMPLETE, noisy(json!({"min_p": 1.5})), 400, "`min_p`"),
        (COMPLETE, noisy(json!({"logit_bias": {"258": 1}})), 400, "outside the vocabulary"),
        (COMPLETE, noisy(json!({"logit_bias": {"a": 1}})), 400, "`logit_bias"),
        (COMPLETE, noisy(json!({"logit_bias": {"1": 101}})), 400, "`logit_bias`"),
        (COMPLETE, noisy(json!({"max_token": 1})), 400, "unknown field `max_token`"),
        (COMPLETE, noisy(json!({"model": "other"})), 404, "serves `tiny`"),
        (CHAT, json!({"messages": []}), 400, "`messages`"),
        (CHAT, said("nobody", json!("x")), 400, "who is that"),
        (CHAT, said("user", json!([{"type": "image_url"}])), 400, "only text"),
        ("/v1/embeddings", json!({}), 404, "/v1/embeddings"),
        ("/health", json!({}), 405, "POST"),
    ];
    for (route, body, status, cause) in refusals {
        let response = server.send(route, &body);
        let (found, error) = (response.status(), json_of(response)["error"].take());
        assert!(
            found == status && error["message"].as_str().unwrap().contains(cause),
            "{cause}: {found} {error}"
        );
    }
    for (body, status) in
        [("{".into(), 400), ("[".repeat(99_999), 400), (" ".repeat((16 << 20) + 1), 413)]
    {
        let response = answered(server.request("POST", COMPLETE).send_string(&body));
        assert!(response.status() == status && json_of(response)["error"]["message"].is_string());
    }
    let harmless = json!({
        "presence_penalty": 0, "logit_bias": {}, "user": "u", "stop": "", "tool_choice": "auto",
        "tools": [], "cache_prompt": true, "keep_alive": "5m", "repeat_penalty": 1.0, "n": null,
    });
    assert_eq!(token_ids(&[server.post(COMPLETE, &noisy(harmless))]), expected[..600]);
    assert_eq!(token_ids(&Vec::from_iter(beside)), expected);
}

#[test]
fn a_setting_binds_the_files_beside_the_tokenizer() {
    let digest_with = |config: &str| {
        let model = byte_model();
        fs::write(model.path().join("tokenizer_config.json"), config).unwrap();
        let info = Server::on(model, "").request("GET", "/info").call().unwrap();
        let info = json_of(info);
        info["settings"]["tokenizer-config.sha256"].as_str().unwrap().to_owned()
    };
    let unlimited = r#"{"model_max_length": Infinity}"#;
    assert_eq!(digest_with(unlimited), digest_with(unlimited));
    assert_ne!(digest_with(unlimited), digest_with(r#"{"split_special_tokens": true}"#));
}

#[test]
fn a_setting_binds_the_config_that_picks_a_given_tokenizers_class() {
    let digest_with = |model_type: &str| {
        let other = byte_model();
        let config = json!({ "model_type": model_type });
        fs::write(other.path().join("config.json"), config.to_string()).unwrap();
        let flags = format!("--tokenizer={}", other.path().display());
        let info = Server::on(byte_model(), &flags).request("GET", "/info").call().unwrap();
        json_of(info)["settings"]["tokenizer-config.sha256"].as_str().unwrap().to_owned()
    };
    assert_eq!(digest_with("llama"), digest_with("llama"));
    assert_ne!(digest_with("llama"), digest_with("qwen2"));
}
