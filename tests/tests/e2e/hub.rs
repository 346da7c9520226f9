//! Hub downloads, against a stand-in hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use proofmark_protocol::Digest;
use proofmark_tests::checkpoint::Checkpoint;
use proofmark_tests::{Ran, engine, root, run};
use safetensors::Dtype;
use serde_json::json;

const COMMIT: &str = "0123456789012345678901234567890123456789";

/// Serves a folder as `owner/tiny`, until the process ends. `damage` changes each weight file on its way
/// out. `owner/old` is its former name, under which the first two requests find the hub busy.
pub fn serve(folder: PathBuf, damage: fn(&mut Vec<u8>)) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut refusals =
            ["429 -\r\nRetry-After: 0", "503 -\r\nRateLimit: \"api\";r=0;t=0"].into_iter();
        for mut stream in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let route = head[0].split(' ').nth(1).unwrap();
            if route.contains("/owner/old/") {
                let moved = format!("307 -\r\nLocation: {}", route.replace("/old/", "/tiny/"));
                let answer = refusals.next().unwrap_or(&moved);
                write!(
                    stream,
                    "HTTP/1.1 {answer}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                )
                .unwrap();
                continue;
            }
            let name = route.rsplit('/').next().unwrap();
            let content = match route.starts_with("/api/models/") {
                true => Ok(listing(&folder)),
                false => std::fs::read(folder.join(name)),
            };
            let authorised = head.iter().any(|line| line.ends_with("Bearer secret"));
            let from =
                head.iter().find_map(|line| line.strip_prefix("Range: bytes=")?.strip_suffix('-'));
            let (status, mut body) = match content {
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

fn listing(folder: &Path) -> Vec<u8> {
    let names = folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let siblings = Vec::from_iter(names.map(|name| json!({"rfilename": name.to_str()})));
    json!({"sha": COMMIT, "siblings": siblings}).to_string().into()
}

fn fetch(endpoint: &str, home: &Path, token: &str) -> Ran {
    fetch_with(endpoint, home, token, "0")
}

fn fetch_with(endpoint: &str, home: &Path, token: &str, offline: &str) -> Ran {
    fetch_model("owner/tiny", endpoint, home, token, offline)
}

fn fetch_model(model: &str, endpoint: &str, home: &Path, token: &str, offline: &str) -> Ran {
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
        format!("generate --backend=cpu --model={model} --requests=/dev/stdin --max-tokens=2");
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

#[test]
fn a_stored_token_opens_a_renamed_repository_on_a_busy_hub() {
    let model = Checkpoint::llama().save(Dtype::BF16, 1);
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("token"), "secret\n").unwrap();
    let hub = serve(model.path().into(), |_| {});
    let fetched = fetch_model("owner/old", &hub, home.path(), "", "0");
    assert!(!fetched.stdout.is_empty(), "the model was not fetched: {}", fetched.stderr);
    assert_eq!(fetched.exits(0).stderr.matches("the hub is busy: asking again in 0 s").count(), 2);
}

#[test]
fn a_tag_picks_one_gguf_file_which_then_serves_offline() {
    let [repository, home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let sound = root().join("specs/fixtures/models/gguf/llama.gguf");
    std::fs::copy(sound, repository.path().join("tiny-Q4_K_M.gguf")).unwrap();
    let others = [
        "tiny-Q8_0.gguf",
        "tiny-UD-Q4_K_M.gguf",
        "tiny-IQ4_K_M.gguf",
        "tiny-Q4_K_M_XL.gguf",
        "tiny-Q4_K_M.imatrix",
        "mmproj-Q4_K_M.gguf",
        "mtp-tiny-Q4_K_M.gguf",
        "tiny-Q4_K_M-00002-of-00002.gguf",
    ];
    others
        .iter()
        .for_each(|name| std::fs::write(repository.path().join(name), "no model").unwrap());
    let hub = serve(repository.path().into(), |_| {});
    let fetch = |model, offline| fetch_model(model, &hub, home.path(), "secret", offline);
    let online = fetch("owner/tiny:q4_k_m", "0");
    assert!(!online.stdout.is_empty(), "the tag did not pick its file: {}", online.stderr);
    assert!(!online.stderr.contains("Q8_0"), "another file was downloaded");
    fetch("owner/tiny", "0").exits(3).says("several GGUF models").says("tiny-Q8_0.gguf");
    assert_eq!(fetch("owner/tiny:Q4_K_M", "1").exits(0).stdout, online.stdout);
    fetch("owner/tiny:Q8_0", "1").exits(3).says("unset HF_HUB_OFFLINE");
}

#[test]
fn a_mistyped_path_is_named_and_the_hub_is_not_asked() {
    let home = tempfile::tempdir().unwrap();
    let hub = serve(home.path().into(), |_| {});
    // Where the engine runs, `tests` is a folder.
    for (model, has_owners_folder) in [
        ("./gone", true),
        ("tests/gone", true),
        ("tests/e2e/gone", false),
        (".gone/tiny", false),
        ("owner/ti+ny", false),
        ("owner/tiny.gguf", false),
    ] {
        let ran = fetch_model(model, &hub, home.path(), "", "0");
        assert!(!ran.stderr.contains("HF_TOKEN"), "the hub was asked for {model}");
        assert_eq!(ran.stderr.contains("makes it a path"), has_owners_folder, "{}", ran.stderr);
        assert_eq!(
            ran.stderr.contains("neither a folder"),
            !model.ends_with(".gguf"),
            "{}",
            ran.stderr
        );
        ran.exits(2);
    }
}
