//! Whom `proofmark-engine serve` lets in, and how its requests and its process end.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::time::Duration;

use proofmark_tests::checkpoint::Checkpoint;
use proofmark_tests::server::{
    CHAT, COMPLETE, ENDLESS, Server, answered, byte_model, events, eventually, json_of, token_ids,
};
use proofmark_tests::{command, engine, run};
use safetensors::Dtype;
use serde_json::{Value, json};

fn streamed(max_tokens: usize) -> Value {
    json!({"prompt": [1], "max_tokens": max_tokens, "stream": true, "return_token_ids": true})
}

/// A client that asks for an endless answer, and leaves when it is dropped.
fn occupy(server: &Server, stream: bool) -> TcpStream {
    let body = json!({"prompt": [1], "max_tokens": ENDLESS, "stream": stream}).to_string();
    let mut client = TcpStream::connect(&server.address).unwrap();
    write!(client, "POST {COMPLETE} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    client
}

#[test]
fn a_client_that_disconnects_frees_its_slot_or_its_place_in_the_queue() {
    let server = Server::start("--slots 1 --queue 1");
    for stream in [true, false] {
        let running = occupy(&server, stream);
        assert!(server.reaches(1, 0));
        let waiting = occupy(&server, stream);
        assert!(server.reaches(1, 1));
        drop(waiting);
        assert!(server.reaches(1, 0), "a departed client is still served");
        drop(running);
        assert!(server.reaches(0, 0), "a departed client is still served");
    }
}

#[test]
fn a_full_queue_answers_429_until_there_is_room() {
    let server = Server::start("--slots 1 --queue 1");
    let running = occupy(&server, false);
    assert!(server.reaches(1, 0));
    let waiting = server.send(COMPLETE, &streamed(7));
    let refused = server.send(COMPLETE, &streamed(7));
    assert_eq!((refused.status(), refused.header("retry-after")), (429, Some("1")), "no bound");
    drop(running);
    assert_eq!(token_ids(&Vec::from_iter(events(waiting))).len(), 7);
    assert_eq!(server.send(COMPLETE, &streamed(7)).status(), 200);
}

#[test]
fn sigterm_refuses_new_clients_and_finishes_those_that_wait() {
    let mut server = Server::start("--slots 1");
    let running = occupy(&server, false);
    assert!(server.reaches(1, 0));
    let waiting = server.send(COMPLETE, &streamed(50));
    server.terminate();
    assert!(eventually(|| TcpStream::connect(&server.address).is_err()));
    drop(running);
    assert_eq!(token_ids(&Vec::from_iter(events(waiting))).len(), 50, "it did not drain");
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn a_second_signal_stops_it_at_once_as_a_failure() {
    let mut server = Server::start("");
    let _running = occupy(&server, false);
    assert!(server.reaches(1, 0));
    server.terminate();
    assert!(eventually(|| TcpStream::connect(&server.address).is_err()));
    server.terminate();
    assert_eq!(server.child.wait().unwrap().code(), Some(1));
}

#[test]
fn it_listens_on_loopback_and_a_key_guards_all_but_its_health() {
    let (open, guarded) = (Server::start(""), Server::start("--api-key sesame"));
    assert!(open.address.starts_with("127.0.0.1:"));
    let status = |server: &Server, route, header, value| {
        answered(server.request("GET", route).set(header, value).call()).status()
    };
    for route in ["/v1/models", "/info", COMPLETE, CHAT, "/tokenize"] {
        for wrong in ["", "Bearer ", "Bearer sesam", "Bearer sesame2", "sesame"] {
            assert_eq!(
                status(&guarded, route, "Authorization", wrong),
                401,
                "it let a stranger in"
            );
        }
    }
    assert_eq!(status(&guarded, "/v1/models", "Authorization", "Bearer sesame"), 200);
    assert_eq!(status(&guarded, "/health", "Authorization", ""), 200);
    assert_eq!(
        status(&open, "/v1/models", "Origin", "http://page.invalid"),
        403,
        "it let a stranger in"
    );
    let models = json_of(answered(open.request("GET", "/v1/models").call()));
    assert_eq!(models["data"][0]["id"], "tiny");

    let taken = format!("--port={}", open.address.rsplit(':').next().unwrap());
    run(engine().args(["serve", "--model=.", &taken]), "").exits(2).says("another --port");
    run(engine().args(["serve", "--model=.", "--api-key="]), "").exits(2).says("--api-key");
}

#[test]
fn only_a_listed_origin_passes_the_preflight() {
    let page = "http://page.invalid:3000";
    for (key, status) in [("", 200), ("--api-key sesame", 401)] {
        let server = Server::start(&format!("--allow-origin {page} {key}"));
        let preflight = |origin| {
            let request = server.request("OPTIONS", CHAT).set("Origin", origin);
            let request = request.set("Access-Control-Request-Method", "POST");
            answered(request.set("Access-Control-Request-Headers", "authorization").call())
        };
        let allowed = preflight(page);
        assert_eq!(allowed.status(), 200);
        assert_eq!(allowed.header("access-control-allow-origin"), Some(page));
        assert_eq!(allowed.header("access-control-allow-headers"), Some("authorization"));
        let models = answered(server.request("GET", "/v1/models").set("Origin", page).call());
        assert_eq!(models.status(), status);
        assert_eq!(models.header("access-control-allow-origin"), Some(page));
        for other in ["http://page.invalid", "http://page.invalid:30001", "null"] {
            let refused = preflight(other);
            assert_eq!(refused.status(), 403, "it let a strange page in");
            assert!(json_of(refused)["error"]["message"].to_string().contains("--allow-origin"));
        }
    }
    let flags = ["serve", "--model=.", "--allow-origin=page.invalid/chat"];
    run(engine().args(flags), "").exits(2).says("SCHEME://HOST");
}

#[test]
fn a_slow_sender_is_cut_off_and_a_long_answer_is_not() {
    let server = Server::start("--request-timeout 1");
    let _running = occupy(&server, false);
    let head = format!("POST {COMPLETE} HTTP/1.1\r\nContent-Length: 99\r\n");
    let stalled = [(head.clone(), ""), (head + "\r\n{", "HTTP/1.1 408")].map(|(sent, expected)| {
        let mut client = TcpStream::connect(&server.address).unwrap();
        client.write_all(sent.as_bytes()).unwrap();
        client.set_read_timeout(Some(Duration::from_secs(8))).unwrap();
        (client, expected)
    });
    for (mut client, expected) in stalled {
        let mut said = String::new();
        let has_closed = client.read_to_string(&mut said).is_ok();
        assert!(has_closed && said.starts_with(expected), "a slow sender is kept: {said}");
    }
    assert!(server.reaches(1, 0));
}

#[test]
fn an_idle_connection_stays_open_until_a_head_is_slow() {
    let server = Server::start("--request-timeout 1");
    let mut client = TcpStream::connect(&server.address).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(8))).unwrap();
    let request = "GET /health HTTP/1.1\r\n\r\n";
    client.write_all(request.as_bytes()).unwrap();
    std::thread::sleep(Duration::from_secs(2));
    client.write_all(request.as_bytes()).unwrap();
    std::thread::sleep(Duration::from_secs(1));
    client.write_all(b"GET /hea").unwrap();
    let mut said = String::new();
    client.read_to_string(&mut said).unwrap();
    assert_eq!(said.matches("HTTP/1.1 200").count(), 2, "{said}");
}

#[test]
fn a_request_that_meets_nan_gets_an_error_and_the_server_goes_on() {
    let mut checkpoint = Checkpoint::llama();
    checkpoint.tensors.get_mut("model.embed_tokens.weight").unwrap().1[0] = f32::NAN;
    let server = Server::on(checkpoint.save(Dtype::BF16, 1), "");
    let (sound, poisoned) = (json!({"prompt": [1], "temperature": 0}), json!({"prompt": [0]}));
    let before = token_ids(&[server.post(COMPLETE, &sound)]);
    assert_eq!(server.send(COMPLETE, &poisoned).status(), 500);
    let last = server.stream(COMPLETE, poisoned).last().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains("NaN"));
    assert_eq!((before.len(), token_ids(&[server.post(COMPLETE, &sound)])), (16, before));
    let chat = server.send(CHAT, &json!({"messages": [{"role": "user", "content": "x"}]}));
    assert!(json_of(chat)["error"]["message"].as_str().unwrap().contains("no chat template"));
}

#[test]
fn it_drains_even_if_the_reader_of_its_log_has_gone() {
    let (mut engine, model) = (engine(), byte_model());
    engine.args(["serve", "--backend=cpu", "--port=0", "--model"]).arg(model.path());
    let mut child = engine.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    drop(child.stderr.take());
    run(command("sh").args(["-c", &format!("kill -s TERM {}", child.id())]), "").exits(0);
    assert!(child.wait().unwrap().success());
}
