//! 256 clients on one server for a minute. `PROOFMARK_SOAK_FLAGS` may choose a back end.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use proofmark_tests::server::{COMPLETE, Server, answered, token_ids};
use serde_json::{Value, json};

const CLIENTS: u64 = 256;
const QUARTER: Duration = Duration::from_secs(15);

/// Most prompts start with one of a few prefixes. A third of the answers have a schema.
fn body(client: u64) -> Value {
    let prefix = (0..client % 5 * 24).map(|at| (client % 7 + at * 3) % 256);
    let own = (0..1 + client % 40).map(|at| (client + at * 7) % 256);
    let schema = json!({"type": "array", "items": {"type": "integer"}, "minItems": 8});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    json!({
        "prompt": Vec::from_iter(prefix.chain(own)), "max_tokens": 16 + client % 49,
        "temperature": 2, "seed": client, "return_token_ids": true,
        "response_format": client.is_multiple_of(3).then_some(format),
    })
}

/// How many whole answers it had. Every fourth request is abandoned after its first token.
fn client(server: &Server, client: u64, expected: &[u64], end: Instant) -> usize {
    let turns = (client..).take_while(|_| Instant::now() < end);
    let answered = turns.filter(|turn| {
        let (answer, wanted) = match turn % 4 {
            0 => (Vec::from_iter(server.stream(COMPLETE, body(client)).take(1)), &expected[..1]),
            1 => (Vec::from_iter(server.stream(COMPLETE, body(client))), expected),
            _ => (vec![server.post(COMPLETE, &body(client))], expected),
        };
        assert_eq!(token_ids(&answer), wanted, "client {client} had a lost or crossed answer");
        turn % 4 > 0
    });
    answered.count()
}

fn resident_kb_after(pause: Duration, server: &Server) -> u64 {
    thread::sleep(pause);
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn no_answer_is_lost_or_crossed_and_memory_is_flat() {
    let flags = std::env::var("PROOFMARK_SOAK_FLAGS").unwrap_or_default();
    let cold = Server::start(&format!("--kv-tokens=8192 --prefix-cache=off {flags}"));
    let alone =
        &Vec::from_iter((0..CLIENTS).map(|at| token_ids(&[cold.post(COMPLETE, &body(at))])));
    drop(cold);
    // This cache is too small for all the slots, so it both evicts and preempts.
    let server = &Server::start(&format!("--kv-tokens=2560 {flags}"));
    assert_eq!(BTreeSet::from_iter(alone).len() as u64, CLIENTS);
    let end = Instant::now() + 4 * QUARTER;
    let (answers, resident) = thread::scope(|scope| {
        let spawn = |at| scope.spawn(move || client(server, at, &alone[at as usize], end));
        let clients = Vec::from_iter((0..CLIENTS).map(spawn));
        let resident = [QUARTER; 4].map(|pause| resident_kb_after(pause, server));
        (Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap())), resident)
    });
    println!(
        "{} whole answers; resident kB by quarter: {resident:?}",
        answers.iter().sum::<usize>()
    );
    assert!(answers.iter().all(|count| *count > 0) && server.reaches(0, 0));
    let metrics = answered(server.request("GET", "/metrics").call()).into_string().unwrap();
    for name in ["cached_tokens", "evictions", "preemptions"] {
        let line = metrics.lines().find(|it| it.starts_with(&format!("proofmark_{name}_total ")));
        assert!(line.is_some_and(|line| !line.ends_with(" 0")), "there were no {name}");
    }
    // The allocator takes the first half to come near its high-water mark.
    assert!(resident[3] <= resident[1] + resident[1] / 10, "memory grew: {resident:?}");
}
