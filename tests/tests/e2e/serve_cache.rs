//! The prefix cache of `proofmark-engine serve`, as its clients and its metrics show it.

use proofmark_tests::server::{COMPLETE, Server, answered, json_of, token_ids, with};
use serde_json::{Value, json};

fn ask(server: &Server, prompt: &[u64], more: Value) -> Value {
    let body = json!({
        "prompt": prompt, "max_tokens": 40, "seed": 3, "logprobs": 0, "return_token_ids": true,
    });
    server.post(COMPLETE, &with(body, more))
}

fn cached(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn a_second_turn_reuses_the_first_ones_prompt_and_gets_the_bits_of_a_cold_server() {
    let warm = Server::start("");
    let first = Vec::from_iter(0..100);
    let answer = ask(&warm, &first, json!({}));
    let second = [first, token_ids(std::slice::from_ref(&answer)), vec![1, 2, 3]].concat();
    let cold = ask(&Server::start("--prefix-cache off"), &second, json!({}));
    assert_eq!([cached(&answer), cached(&cold)], [0, 0], "a wrong reuse");
    // The first answer's own rows are prefilled once, when they come back in a prompt.
    for (more, reused) in [(json!({}), 96), (json!({}), 128), (json!({"cache_salt": "mine"}), 0)] {
        let again = ask(&warm, &second, more);
        assert_eq!(
            (cached(&again), &again["choices"]),
            (reused, &cold["choices"]),
            "a wrong reuse"
        );
    }
    let body = json!({"prompt": second, "max_tokens": 1, "logprobs": 0, "echo": true});
    let scored = json_of(warm.send(COMPLETE, &body));
    let listed = scored["choices"][0]["logprobs"]["token_logprobs"].as_array().map(Vec::len);
    assert_eq!(listed, Some(second.len() + 1), "a wrong reuse: {scored}");
    assert_eq!(cached(&scored), 0, "a wrong reuse");
    warm.post("/reset_prefix_cache", &json!({}));
    assert_eq!(cached(&ask(&warm, &second, json!({}))), 0, "a wrong reuse");
}

#[test]
fn each_prompt_counts_once_in_the_usage_however_many_choices_it_has() {
    let server = Server::start("");
    let prompts = [40, 70, 100].map(|length| Vec::from_iter(length..2 * length));
    prompts.iter().for_each(|prompt| _ = ask(&server, prompt, json!({})));
    for (count, prompted, reused) in [(1, 40, 32), (2, 110, 96), (3, 210, 192)] {
        for repeats in 1..=3 {
            let body = json!({
                "prompt": prompts[..count], "n": repeats, "max_tokens": 2, "ignore_eos": true,
            });
            let generated = 2 * count * repeats;
            let expected = json!({
                "prompt_tokens": prompted, "prompt_tokens_details": {"cached_tokens": reused},
                "completion_tokens": generated, "total_tokens": prompted + generated,
            });
            assert_eq!(server.post(COMPLETE, &body)["usage"], expected, "a wrong usage");
        }
    }
}

#[test]
fn the_metrics_count_what_the_clients_were_told() {
    let server = Server::start("");
    let prompt = Vec::from_iter(0..70);
    ask(&server, &prompt, json!({"echo": true}));
    ask(&server, &prompt, json!({}));
    server.refusal(COMPLETE, &json!({}));
    assert!(server.reaches(0, 0));
    let page = answered(server.request("GET", "/metrics").call());
    assert_eq!(page.content_type(), "text/plain");
    let page = page.into_string().unwrap();
    for line in [
        "proofmark_prompt_tokens_total 140",
        "proofmark_cached_tokens_total 64",
        "proofmark_generated_tokens_total 80",
        "proofmark_requests_running 0",
        "proofmark_kv_cache_usage_ratio 0",
        "proofmark_time_to_first_token_seconds_count 2",
        "proofmark_responses_total{route=\"/v1/completions\",status=\"200\"} 2",
        "proofmark_responses_total{route=\"/v1/completions\",status=\"400\"} 1",
    ] {
        assert!(page.lines().any(|it| it == line), "a wrong metric: no `{line}` in\n{page}");
    }
}
