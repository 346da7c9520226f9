//! Hub downloads, against a stand-in hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use proofmark_protocol::Digest;
use proofmark_tests::checkpoint::Checkpoint;
use proofmark_tests::{Ran, engine, run};
use safetensors::Dtype;

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// Serves a folder until the process ends. `damage` changes each weight file on its way out.
pub fn serve(folder: PathBuf, damage: fn(&mut Vec<u8>)) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let name = head[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
            let authorised = head.iter().any(|line| line.ends_with("Bearer secret"));
            let from =
                head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-'));
            let (status, mut body) = match std::fs::read(folder.join(name)) {
                _ if !authorised => (401, Vec::new()),
                Ok(body) => (if from.is_some() { 206 } else { 200 }, body),
                Err(_) => (404, Vec::new()),
            };
            let (from, tag) = (from.map_or(0, |from| from.parse().unwrap()), Digest::of(&body));
            let length = body.len() - from;
            let headers =
                format!("Content-Length: {length}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: {COMMIT}");
            write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}\r\n\r\n")
                .unwrap();
            if name.ends_with(".safetensors") {
                damage(&mut body);
            }
            if head[0].starts_with("GET") {
                stream.write_all(&body[from..]).unwrap();
            }
        }
    });
    endpoint
}

fn fetch(endpoint: &str, home: &Path, token: &str) -> Ran {
    fetch_with(endpoint, home, token, "0")
}

fn fetch_with(endpoint: &str, home: &Path, token: &str, offline: &str) -> Ran {
    let mut engine = engine();
    engine
        .env_clear()
        .envs(
            std::env::vars_os()
                .filter(|(name, _)| name.to_string_lossy().starts_with("PROOFMARK_")),
        )
        .env("HF_HUB_OFFLINE", offline)
        .env("HF_ENDPOINT", endpoint)
        .env("HF_HOME", home)
        .env("HF_TOKEN", token);
    let arguments =
        "generate --backend=cpu --model=owner/tiny --requests=/dev/stdin --max-tokens=2";
    run(engine.args(arguments.split(' ')), r#"{"prompt_ids": [1]}"#)
}

#[test]
fn a_damaged_download_is_never_used_and_a_whole_one_is_kept() {
    let (model, home) = (Checkpoint::llama().save(Dtype::BF16, 2), tempfile::tempdir().unwrap());
    let hub = |damage| serve(model.path().into(), damage);
    fetch_with(&hub(|_| {}), home.path(), "secret", "1").exits(3).says("unset HF_HUB_OFFLINE");
    fetch(&hub(|_| {}), home.path(), "").exits(3).says("HF_TOKEN");
    fetch(&hub(|body| body.truncate(5000)), home.path(), "secret").exits(3).says("cannot download");
    let damaged = fetch(&hub(|body| body[5000] ^= 1), home.path(), "secret");
    assert!(damaged.stdout.is_empty(), "a damaged download was used");
    damaged.exits(3).says("SHA-256");
    let online =
        fetch(&hub(|_| {}), home.path(), "secret").exits(0).says("downloading model-1.safetensors");
    assert_eq!(fetch(&hub(|_| {}), home.path(), "").exits(0).stdout, online.stdout);
}

#[test]
fn an_interrupted_download_goes_on_where_it_stopped() {
    let (model, home) = (Checkpoint::llama().save(Dtype::BF16, 1), tempfile::tempdir().unwrap());
    let hub = |damage| serve(model.path().into(), damage);
    fetch(&hub(|body| body.truncate(90_000)), home.path(), "secret")
        .exits(3)
        .says("run this again");
    // Only a download that started again would meet this damage.
    let resumed = fetch(&hub(|body| body[0] ^= 1), home.path(), "secret");
    assert!(!resumed.stderr.contains("SHA-256"), "the download started again");
    resumed.exits(0);
}
