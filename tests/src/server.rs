//! A running `proofmark-engine serve`, on a seeded model whose tokens are bytes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{command, engine, run};

pub const COMPLETE: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const CHAT: &str = "/v1/chat/completions";
/// A request for this many tokens runs for far longer than any test.
pub const ENDLESS: usize = 500_000;
/// The special tokens, which follow the 256 bytes.
pub const START: u64 = 256;
pub const END: u64 = 257;
const PATIENCE: Duration = Duration::from_secs(10);
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}
  {% if m.role == 'nobody' %}{{ raise_exception('who is that') }}{% endif %}
{{ m.role.upper() }}: {{ m.content }}
{% endfor %}
{% if add_generation_prompt %}{{ cue | default('>') }}{% endif %}";

/// A byte that is not printable is spelled as one of the characters from U+0100 on.
pub fn spell(byte: u8) -> char {
    let mut unprintable = (0..=32).chain(127..=160).chain([173]);
    let rank = unprintable.position(|it| it == byte);
    rank.map_or(byte.into(), |rank| char::from_u32(0x100 + rank as u32).unwrap())
}

/// Returns `body` with more fields.
pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

pub fn byte_model() -> TempDir {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128,
        "num_attention_heads": 2, "vocab_size": 258, "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5, "proofmark_seed": 5,
    });
    let vocab = Map::from_iter((0..=255).map(|byte| (spell(byte).into(), byte.into())));
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let special = |id: u64, content: &str| {
        json!({
            "id": id, "content": content, "special": true, "single_word": false, "lstrip": false,
            "rstrip": false, "normalized": false,
        })
    };
    let frame = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let tokenizer = json!({
        "added_tokens": [special(START, "<s>"), special(END, "</s>")],
        "pre_tokenizer": bytes, "decoder": bytes,
        "post_processor": {
            "type": "TemplateProcessing", "single": frame, "pair": frame,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    });
    let chat =
        json!({"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "eos_token": "</s>"});
    let folder = tempfile::tempdir().unwrap();
    for (name, json) in [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", chat)] {
        fs::write(folder.path().join(format!("{name}.json")), json.to_string()).unwrap();
    }
    folder
}

pub struct Server {
    pub child: Child,
    /// The host and the port.
    pub address: String,
    _model: TempDir,
}

impl Server {
    pub fn start(flags: &str) -> Self {
        Self::on(byte_model(), flags)
    }

    pub fn on(model: TempDir, flags: &str) -> Self {
        Self::from_command(engine(), model, flags)
    }

    pub fn from_command(mut engine: Command, model: TempDir, flags: &str) -> Self {
        engine.args("serve --json --port=0 --threads=1 --served-model-name=tiny".split(' '));
        let is_on_cpu = !flags.contains("--backend");
        let roomy = is_on_cpu && !flags.contains("--kv-tokens");
        engine.args(roomy.then(|| format!("--kv-tokens={}", ENDLESS + 1000)));
        engine.args(flags.split_whitespace()).args(is_on_cpu.then_some("--backend=cpu"));
        engine.arg("--model").arg(model.path()).env_remove("PROOFMARK_API_KEY");
        let mut child = engine.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let said: Value = serde_json::from_str(&line.expect("it starts").unwrap()).unwrap();
        let address = said["url"].as_str().unwrap().trim_start_matches("http://").into();
        Self { child, address, _model: model }
    }

    pub fn request(&self, method: &str, route: &str) -> ureq::Request {
        let agent = ureq::builder().timeout_read(6 * PATIENCE).build();
        agent.request(method, &format!("http://{}{route}", self.address))
    }

    /// Whatever its status.
    pub fn send(&self, route: &str, body: &Value) -> ureq::Response {
        answered(self.request("POST", route).send_string(&body.to_string()))
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: &Value) -> Value {
        let response = self.send(route, body);
        assert_eq!(response.status(), 200, "{}", json_of(response));
        json_of(response)
    }

    /// Returns the message of a refusal with status 400.
    #[track_caller]
    pub fn refusal(&self, route: &str, body: &Value) -> String {
        let response = self.send(route, body);
        assert_eq!(response.status(), 400, "{body}");
        json_of(response)["error"]["message"].as_str().unwrap().into()
    }

    pub fn stream(&self, route: &str, mut body: Value) -> impl Iterator<Item = Value> + use<> {
        body["stream"] = true.into();
        events(self.send(route, &body))
    }

    /// Whether it comes to have so many requests running and waiting.
    pub fn reaches(&self, running: usize, waiting: usize) -> bool {
        eventually(|| {
            let health = json_of(answered(self.request("GET", "/health").call()));
            health["running"] == running && health["waiting"] == waiting
        })
    }

    pub fn terminate(&self) {
        run(command("sh").args(["-c", &format!("kill -s TERM {}", self.child.id())]), "").exits(0);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub fn answered(outcome: Result<ureq::Response, ureq::Error>) -> ureq::Response {
    ureq::OrAnyStatus::or_any_status(outcome).unwrap()
}

pub fn json_of(response: ureq::Response) -> Value {
    serde_json::from_reader(BufReader::new(response.into_reader())).unwrap()
}

/// Up to `[DONE]`, or to where the connection broke.
pub fn events(response: ureq::Response) -> impl Iterator<Item = Value> {
    let lines = BufReader::new(response.into_reader()).lines().map_while(Result::ok);
    let data = lines.filter_map(|line| Some(line.strip_prefix("data: ")?.to_owned()));
    data.take_while(|data| data != "[DONE]").map(|data| serde_json::from_str(&data).unwrap())
}

/// The first choice's token ids, over all of these answers or chunks.
pub fn token_ids(chunks: &[Value]) -> Vec<u64> {
    let lists = chunks.iter().filter_map(|chunk| chunk["choices"][0]["token_ids"].as_array());
    lists.flatten().map(|id| id.as_u64().unwrap()).collect()
}

pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if holds() {
            return true;
        }
        thread::sleep(Duration::from_millis(10));
    }
    false
}
