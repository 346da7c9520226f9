//! Replays an oracle's pin in the dialect of vLLM or SGLang: `replay-server PIN FAULT FLAGS…`.
//!
//! It stands in for servers that need a GPU. It refuses a request that lacks what the real one
//! needs in order to give token ids and to ignore EOS.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Barrier, Mutex};
use std::time::Duration;

use proofmark_oracles::{Pin, Sequence, Truth};
use serde_json::{Map, Value, json};

/// Long enough for a client to have read all that was sent before it.
const PAUSE: Duration = Duration::from_millis(500);
const STEP_TOKENS: usize = 4;

struct Server {
    truth: Truth,
    arguments: Vec<String>,
    started: AtomicUsize,
    step: Barrier,
    /// A serial server makes tokens only while it holds this.
    turn: Mutex<()>,
}

impl Server {
    fn flag(&self, names: [&str; 2]) -> Option<&str> {
        let at = self.arguments.iter().position(|word| names.contains(&&**word))?;
        Some(&self.arguments[at + 1])
    }

    fn facts(&self, route: &str) -> Value {
        let size = |names| self.flag(names).unwrap().parse::<u64>().unwrap();
        let (fault, eager) = (&self.arguments[2], self.arguments[2] == "eager");
        let slots =
            size(["--max-num-seqs", "--max-running-requests"]) - u64::from(fault == "smaller");
        let tokens = size(["--max-model-len", "--max-total-tokens"]);
        match route {
            "/version" => json!({"version": "0.1.dev1+ge126687a9"}),
            "/server_info" => json!({
                "version": "0.1.dev1+ge126687a9", "model_path": self.flag(["--model-path"; 2]),
                "disable_cuda_graph": eager, "max_running_requests": slots, "max_total_num_tokens": tokens,
            }),
            "/server_info?config_format=json" if std::env::var("VLLM_SERVER_DEV_MODE").is_ok() => {
                json!({"vllm_config": {
                    "model_config": {"model": self.arguments[3], "enforce_eager": false},
                    "compilation_config": {"cudagraph_mode": if eager { json!(0) } else { json!([2, 1]) }},
                    "scheduler_config": {"max_num_seqs": slots},
                    "cache_config": {"num_gpu_blocks": tokens, "block_size": 16},
                }})
            }
            _ => json!({}),
        }
    }

    fn generate(&self, body: &Value, out: &mut TcpStream) {
        let is_vllm = body["input_ids"].is_null();
        let (options, mut prompt) = match is_vllm {
            true => (body, body["prompt"].clone()),
            false => (&body["sampling_params"], body["input_ids"].clone()),
        };
        assert!(
            options["ignore_eos"] == true && options["temperature"] == 0 && body["stream"] == true
        );
        assert!(!is_vllm || body["return_token_ids"] == true);
        let request =
            self.truth.sequences.iter().position(|s| json!(s.prompt_ids) == prompt).unwrap();
        if self.arguments[2] == "bos" {
            prompt.as_array_mut().unwrap().insert(0, json!(1));
        }
        let (ids, mut tops) = (&self.truth.sequences[request].output_ids, Vec::new());
        let fault = &self.arguments[2];
        let is_serial = fault.starts_with("serial");
        let held_back = match fault.as_str() {
            "serial-late" => Some(ids.len()),
            "serial-buffered" => Some(2 * ids.len() / 3),
            _ => None,
        };
        let keeps_step = !is_serial && self.started.fetch_add(1, Ordering::SeqCst) < 2;
        let mut turn = None;
        for count in 1..=ids.len() {
            let (top_ids, logprobs) = self.truth.top(request, count - 1..count);
            let (top, ending) =
                (top_ids.iter().zip(logprobs), (count == ids.len()).then_some("length"));
            tops.push(Vec::from_iter(top.clone().map(|(id, logprob)| json!([logprob, id, null]))));
            let named =
                Map::from_iter(top.map(|(id, logprob)| (format!("token_id:{id}"), json!(logprob))));
            let event = match is_vllm {
                true => json!({"choices": [{
                    "text": "", "token_ids": [ids[count - 1]], "finish_reason": ending,
                    "prompt_token_ids": (count == 1).then_some(&prompt),
                    "logprobs": (body["return_tokens_as_token_ids"] == true).then(|| json!({"top_logprobs": [named]})),
                }]}),
                false => json!({"text": "", "output_ids": ids[..count], "meta_info": {
                    "prompt_tokens": prompt.as_array().unwrap().len(), "completion_tokens": count,
                    "finish_reason": ending.map(|kind| json!({"type": kind})),
                    "output_top_logprobs": (body["return_logprob"] == true).then_some(&tops),
                }}),
            };
            if is_serial && count == if fault == "serial-early" { 2 } else { 1 } {
                turn = Some(self.turn.lock().unwrap());
                std::thread::sleep(PAUSE);
            } else if held_back == Some(count) {
                turn = None;
                std::thread::sleep(PAUSE + PAUSE / 2);
            }
            write!(out, "data: {event}\n\n").unwrap();
            // The first two requests keep in step, so that a client sees them take turns.
            if keeps_step && count % STEP_TOKENS == 0 && count < ids.len() {
                self.step.wait();
                std::thread::sleep(PAUSE / 4);
            }
        }
        // A serial server's stream closes only after the next answer has begun.
        if turn.take().is_some() {
            std::thread::sleep(PAUSE + PAUSE / 2);
        }
        write!(out, "data: [DONE]\n\n").unwrap();
    }

    /// Scores a prompt that ends in the oracle's output. vLLM lists nothing for the first token.
    fn echo(&self, body: &Value) -> Value {
        let mut sequences = self.truth.sequences.iter().enumerate();
        let whole = |it: &Sequence| [&it.prompt_ids[..], &it.output_ids].concat();
        let (request, sequence) =
            sequences.find(|it| json!(whole(it.1)) == body["prompt"]).unwrap();
        let name = |id: &u32| format!("token_id:{id}");
        let last = sequence.output_ids.len() - 1;
        let scores = (0..=last).map(|at| {
            let (ids, logprobs) = self.truth.top(request, at..at + 1);
            let error = f32::from(self.arguments[2] == "late-scores" && at == last);
            json!(Map::from_iter(
                ids.iter().zip(logprobs).map(|it| (name(it.0), json!(it.1 - error)))
            ))
        });
        let tops = sequence.prompt_ids.iter().map(|_| Value::Null).chain(scores).chain([json!({})]);
        let tokens = Vec::from_iter(whole(sequence).iter().chain([&0]).map(name));
        json!({"choices": [{"logprobs": {"tokens": tokens, "top_logprobs": Vec::from_iter(tops)}}]})
    }

    fn answer(&self, mut stream: TcpStream) {
        let mut reader = BufReader::new(&stream);
        let head = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let head = Vec::from_iter(head);
        let length =
            head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let body: Option<Value> =
            length.map(|length| serde_json::from_reader(reader.take(length)).unwrap());
        write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n").unwrap();
        match body {
            Some(body) if body["echo"] == true => drop(write!(stream, "{}", self.echo(&body))),
            Some(body) => self.generate(&body, &mut stream),
            None => drop(write!(stream, "{}", self.facts(head[0].split(' ').nth(1).unwrap()))),
        }
    }
}

fn main() {
    let arguments = Vec::from_iter(std::env::args());
    let truth = Pin::load(arguments[1].as_ref()).unwrap().unwrap().truth;
    match &*arguments[2] {
        "worker" => drop(std::process::Command::new("sleep").arg("600").spawn().unwrap()),
        "dies" => panic!("out of memory, with {}", arguments[3..].join(" ")),
        _ => {}
    }
    let server = &Server {
        truth,
        arguments,
        started: AtomicUsize::new(0),
        step: Barrier::new(2),
        turn: Mutex::new(()),
    };
    let [host, port] = ["--host", "--port"].map(|name| server.flag([name; 2]).unwrap());
    std::thread::scope(|scope| {
        for stream in TcpListener::bind(format!("{host}:{port}")).unwrap().incoming() {
            scope.spawn(move || server.answer(stream.unwrap()));
        }
    });
}
